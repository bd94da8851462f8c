"""The folds of a run. Each is a whole run of its own, in `folds/`."""

from ray_ood.data.dataset import read_manifest
from ray_ood.data.manifest import MANIFEST
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, Location
from ray_ood.runs.about import ABOUT, About
from ray_ood.runs.run import Run


def fold_runs(run: Run) -> dict[str, Run]:
    """By the fold's name. A run without folds has none."""
    names = About.read(run).folds if run.folder.has(ABOUT) else []
    return {name: run.fold(name) for name in names}


def source_folder(run: Run, data: Location | None) -> Folder | None:
    """Where to look for a run's rows. Splits that were drawn again move with the run."""
    if "folds" in run.stored()["identity"] and run.folder.has(ABOUT) and not fold_runs(run):
        raise UserError(
            f"{run.folder} is a fold, which keeps no dataset to take rows from. Name its run."
        )
    source, redrawn = About.read(run).source or {}, run.redrawn
    if redrawn.has(MANIFEST) and read_manifest(redrawn).fingerprint == source.get("fingerprint"):
        return redrawn
    return Folder.at(data or source["folder"]) if data or source else None
