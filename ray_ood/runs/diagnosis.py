"""`rows/diagnosis.json`: what `diagnose` found. It quotes the data, so it lies among the rows."""

import hashlib
from typing import Any

from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.models.description import DESCRIPTION
from ray_ood.runs import WINNER
from ray_ood.runs.run import Run

FORMAT = 1
DIAGNOSIS = "rows/diagnosis.json"


def _models_key(run: Run, diagnosis: dict[str, Any]) -> str:
    """It changes when a diagnosed study gets another winner, or another threshold."""
    key = hashlib.sha256()
    for winner in map(run.winner, filter(None, [diagnosis["model"], diagnosis["erm"]])):
        for name in (WINNER, DESCRIPTION):
            key.update(winner.read(name) if winner.has(name) else b"")
    return key.hexdigest()


def write_diagnosis(run: Run, target: Folder, diagnosis: dict[str, Any]) -> None:
    """`target` is the run's folder, with the permissions to write with."""
    target.write_json(
        DIAGNOSIS, FORMAT, {"models": _models_key(run, diagnosis), "diagnosis": diagnosis}
    )


def read_diagnosis(run: Run) -> dict[str, Any] | None:
    """None if there is none of the models that the run holds today."""
    if not run.folder.has(DIAGNOSIS):
        return None
    try:
        stored = run.folder.read_json(DIAGNOSIS, FORMAT)
    except DamagedFile as error:
        note(f"{error.fault} `ray-ood diagnose` writes it again.")
        return None
    diagnosis: dict[str, Any] = stored["diagnosis"]
    return diagnosis if stored["models"] == _models_key(run, diagnosis) else None
