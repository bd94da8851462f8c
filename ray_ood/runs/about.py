"""`about.json`: a run's data and commands, which a report can read before the run has ended."""

import contextlib
import functools
import json
import os
import platform
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from typing import Any

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import FOCUS_MASK
from ray_ood.data.preparation import preparation
from ray_ood.evaluation.anonymity import shareable_labels
from ray_ood.evaluation.support import unmeasured
from ray_ood.io.storage import Folder, Location
from ray_ood.runs import RESULTS, RESULTS_FORMAT
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run

FORMAT = 1
ABOUT = "about.json"
_FOCUS_EXAMPLES = 12


def command_line(
    verb: str,
    experiment: Location | Mapping[str, Any],
    methods: Sequence[str] | None,
    overrides: Mapping[str, Any],
    out: Folder,
    from_run: Folder | None = None,
    restart: Iterable[str] = (),
) -> str:
    """The command that does what a call did. For a mapping, it names the run's own copy."""
    file = (
        str(out / "experiment.yaml") if isinstance(experiment, Mapping) else os.fspath(experiment)
    )
    names = [methods] if isinstance(methods, str) else methods or ()
    words = ["ray-ood", verb, file, *(word for name in names for word in ("--method", name))]
    for key, value in overrides.items():
        text = json.dumps(value, default=str, ensure_ascii=False)
        words.append(f"{key}={value if isinstance(value, str | os.PathLike) else text}")
    words += ["--from", str(from_run)] if from_run else []
    words += [word for name in sorted(restart) for word in ("--restart", name)]
    return shlex.join([*words, "--out", str(out)])


@functools.cache
def _packages() -> dict[str, str]:
    required = []
    with contextlib.suppress(metadata.PackageNotFoundError):  # It may run from a checkout.
        required = [line for line in metadata.requires("ray-ood") or () if "extra ==" not in line]
    return _versions(re.split(r"[^\w.-]", line)[0] for line in required)


def _versions(names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):  # Ray need not be installed.
            versions[name] = metadata.version(name)
    return versions


def _kept_patches(dataset: Dataset) -> list[dict[str, Any]]:
    if FOCUS_MASK not in dataset.manifest.inputs.views:
        return []
    rows = np.unique(np.linspace(0, dataset.rows("train") - 1, _FOCUS_EXAMPLES).astype(int))
    masks = dataset.viewed(FOCUS_MASK).inputs("train", rows).astype(int)
    return [
        {"row_id": row, "kept": "".join(map(str, mask))}
        for row, mask in zip(rows.tolist(), masks.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class About:
    # As in `results.json`.
    data: dict[str, Any]
    # The rule in force, which is `inference.fallback` where that has taken over.
    selection: str
    has_environments: bool
    versions: dict[str, str]
    commands: list[str] = field(default_factory=list)
    # The folder and the fingerprint of the data before any embedding, for a report's examples.
    source: dict[str, str] | None = None
    # The commands that made the data, and the version of every package that ray-ood requires.
    prepared_with: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)
    has_attributes: bool = True
    # The names of the run's folds.
    folds: list[str] = field(default_factory=list)
    # With a focus, a few training rows: each `row_id`, and a digit for each patch, 1 if `kept`.
    focus: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, experiment: Experiment, dataset: Dataset, source: Dataset) -> "About":
        manifest = dataset.manifest
        warnings = [*unmeasured(shareable_labels(dataset)), *manifest.warnings]
        data = {
            "name": manifest.public_name,
            **manifest.model_dump(mode="json", include={"fingerprint", "origin", "notes"}),
            "warnings": list(dict.fromkeys(warnings)),
        }
        packages = ("ray-ood", "ray", "torch", "optuna")
        return cls(
            data | {"splits": list(manifest.splits)},
            experiment.search.select or "",
            bool(manifest.splits["train"].known["environment"]),
            {"python": platform.python_version(), **_versions(packages)},
            source={"folder": source.folder.uri, "fingerprint": source.manifest.fingerprint},
            prepared_with=preparation(source.folder),
            packages=dict(_packages()),
            has_attributes=bool(manifest.splits["train"].known["attribute"]),
            focus=_kept_patches(dataset),
        )

    def write(self, run: Run, command: str | None) -> None:
        earlier = About.read(run).commands if run.folder.has(ABOUT) else []
        commands = [*earlier, command] if command and earlier[-1:] != [command] else earlier
        run.folder.write_json(ABOUT, FORMAT, asdict(replace(self, commands=commands)))

    @classmethod
    def read(cls, run: Run) -> "About":
        """A run may lack the file: an older ray-ood wrote none, and groups are inferred first."""
        if run.folder.has(ABOUT):
            stored = run.folder.read_json(ABOUT, FORMAT)
            return cls(
                **{name: stored[name] for name in cls.__dataclass_fields__ if name in stored}
            )
        stored, results = run.stored(), {}
        if run.folder.has(RESULTS):
            results = run.folder.read_json(RESULTS, RESULTS_FORMAT)
        name, identity = stored.get("data", {}).get("name", "the data"), stored["identity"]
        data = {"name": name, "fingerprint": identity["data"], "origin": {}, "notes": []}
        trained = any("train" in entry for entry in results.get("methods", {}).values())
        return cls(
            results.get("data", data),
            identity["search.select"],
            trained,
            results.get("versions", {}),
        )
