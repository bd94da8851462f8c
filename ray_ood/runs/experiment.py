"""An experiment, checked and resolved; and the `experiment.yaml` of a run and of each winner.

A winner's folder is made to be shared, so the paths in its experiment are kept in the run's
`paths/STUDY.json`. They are put back when the file is read from its place in the run.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_ood.config.files import (
    Overrides,
    dump_yaml,
    parse_overrides,
    parse_yaml,
    read_experiment,
    with_override,
)
from ray_ood.config.folds import FoldSettings
from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import (
    DecisionSettings,
    EmbedSettings,
    ModelSettings,
    ResourceSettings,
    SearchSettings,
    TrackingSettings,
)
from ray_ood.data.pins import LOCAL, without_paths
from ray_ood.datasets import BENCHMARKS
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.selection import RULES
from ray_ood.io.checksums import sign_yaml, yaml_is_unchanged
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, Location
from ray_ood.methods import METHODS
from ray_ood.training.study import InferenceSettings, Study
from ray_ood.training.study_parsing import mapping, parse_studies
from ray_ood.training.trial import SECTIONS

_PATHS_FORMAT = 1
EXPERIMENT = "experiment.yaml"
# The folder of a run that holds the user's own methods and models, each file under its digest.
CODE = "code"
_ELSEWHERE = b"# This file holds no local path. Outside its run, add data=FOLDER to the command.\n"

FORMAT = 1
_KEYS = (
    "data",
    "source",
    "prepare",
    "embed",
    "methods",
    *SECTIONS,
    "search",
    "folds",
    "inference",
    "decision",
    "resources",
    "tracking",
    "format",
)
_EMBEDDERS = ("embed", "inference")


def read_own(folder: Folder) -> dict[str, Any] | None:
    """The folder's experiment, if it is still as we wrote it."""
    if not folder.has(EXPERIMENT):
        return None
    content = folder.read(EXPERIMENT)
    if (unchanged := yaml_is_unchanged(content)) is False:
        return None
    try:
        document = parse_yaml(content.decode(), EXPERIMENT)
    except (UserError, UnicodeDecodeError):
        return None
    # Without a checksum, ours is known by having exactly our layout.
    is_ours = isinstance(document, dict) and {"format", "resources"} <= document.keys()
    return document if unchanged or (is_ours and dump_yaml(document) == content) else None


def write_own(folder: Folder, document: Mapping[str, Any]) -> None:
    """Write the folder's experiment, unless a user's file has that name."""
    if folder.has(EXPERIMENT) and read_own(folder) is None:
        note(
            f"{folder / EXPERIMENT} has changed since ray-ood wrote it, so it is left alone and "
            "may be out of date. Delete it to have it written again."
        )
        return
    comment = b"" if "data" in document else _ELSEWHERE
    folder.write(EXPERIMENT, sign_yaml(comment + dump_yaml(document)))


def paths_file(winner: Folder) -> Folder:
    path = winner.uri.rsplit("/", 2)
    return Folder(f"{path[0]}/paths/{path[2]}.json", winner.access)


def write_for_winner(winner: Folder, document: Mapping[str, Any]) -> None:
    """An edited file would no longer describe the model beside it, so it gets another name."""
    shared, replaced = without_paths(document)
    for key in ("data", "source"):
        if key in shared and not (key == "data" and shared[key] in BENCHMARKS):
            replaced[key,] = shared.pop(key)
    paths = [{"keys": keys, "path": path} for keys, path in replaced.items()]
    paths_file(winner).write_json("", _PATHS_FORMAT, {"paths": paths})
    if winner.has(EXPERIMENT) and read_own(winner) is None:
        edited = winner.read(EXPERIMENT)
        winner.write(f"experiment-edited-{hashlib.sha256(edited).hexdigest()[:8]}.yaml", edited)
        winner.delete(EXPERIMENT)
    write_own(winner, shared)


def with_paths(file: str, document: dict[str, Any]) -> dict[str, Any]:
    """The experiment in `file`, with its paths if that lies in a winner's folder in a run."""
    path = Path(os.path.abspath(os.path.expanduser(file)))
    if path.parent.parent.name != "winners" or not path.is_file():
        return document
    if not (kept := paths_file(Folder.at(path.parent))).has():
        return document
    if not yaml_is_unchanged(path.read_bytes()):
        note(f"{file} has changed since ray-ood wrote it, so it may train a different model.")
    for entry in kept.read_json("", _PATHS_FORMAT)["paths"]:
        *outer, last = entry["keys"]
        section: Any = document
        for key in outer:
            section = section.get(key) if isinstance(section, dict) else None
        if not outer:
            document.setdefault(last, entry["path"])
        elif isinstance(section, dict):
            # A value that the user has set since then stays.
            written = without_paths({outer[-1]: {last: entry["path"]}})[0][outer[-1]][last]
            if section.get(last) == written:
                section[last] = entry["path"]
    return document


@dataclass(frozen=True)
class Experiment:
    data: str
    source: str | None
    prepare: Mapping[str, Any]
    embed: EmbedSettings | None
    studies: list[Study]
    search: SearchSettings
    resources: ResourceSettings
    decision: DecisionSettings
    inference: InferenceSettings
    # Of the file's first study, whichever are chosen. Groups are inferred with it in mind.
    lead_model: ModelSettings
    # Where `decision` came from, since a run that is continued weighs each against its own.
    decision_in_file: Mapping[str, Any] = field(default_factory=dict)
    decision_overrides: Mapping[str, Any] = field(default_factory=dict)
    # It is not written to a run's files, so that whoever repeats the run logs nothing unasked.
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    # The file's studies, whichever of them were chosen.
    in_file: list[Study] = field(default_factory=list, compare=False)
    folds: FoldSettings | None = None

    @classmethod
    def load(
        cls,
        experiment: Location | Mapping[str, Any],
        methods: Sequence[str] | None = None,
        overrides: Overrides | None = None,
    ) -> "Experiment":
        copies = None
        if not isinstance(experiment, Mapping):
            file = os.fspath(experiment)
            copies = Folder.at(Folder.at(file).uri.rpartition("/")[0] or "/") / CODE
            experiment = with_paths(file, read_experiment(file))
        document = dict(experiment)
        if isinstance(names := document.get("methods"), list):
            document["methods"] = {str(name): {} for name in names}
        parsed = parse_overrides(overrides)
        for key, value in parsed.items():
            document = _in_every_study(document, key, value)
        for key, value in parsed.items():
            document = with_override(document, key, value)
        for key in document:
            if key not in _KEYS:
                raise _unknown_key(key)
        if document.get("format", FORMAT) != FORMAT:
            raise UserError(f"The experiment has format {document['format']}. Upgrade ray-ood.")
        search = SearchSettings.parse(document.get("search") or {}, "search")
        if search.select is not None and search.select not in RULES:
            raise unknown("selection rule", search.select, RULES)
        embed, folds = document.get("embed"), document.get("folds")
        chosen = [methods] if isinstance(methods, str) else methods
        every, studies = _studies(document, chosen, copies)
        inference = InferenceSettings.parse(document.get("inference") or {}, "inference")
        if search.select and RULES[search.select].inferred and not inference.select_by:
            # Of the whole file, so that --method does not change what judges a run.
            kinds = (trial.groups for study in every for trial in study.extremes())
            first = next(filter(None, kinds), "weak_view")
            inference = inference.model_copy(update={"select_by": first})
        lead = (every or studies)[0]
        _refuse_left_out_backbone(document, studies)
        return cls(
            data=_path(document, "data") or _no_data(),
            source=_path(document, "source"),
            prepare=mapping(document.get("prepare"), "prepare"),
            embed=EmbedSettings.parse(embed, "embed") if embed else None,
            studies=studies,
            search=search,
            resources=ResourceSettings.parse(document.get("resources") or {}, "resources"),
            decision=DecisionSettings.parse(document.get("decision") or {}, "decision"),
            inference=inference,
            lead_model=lead.trial(lead.defaults()).model,
            decision_in_file=mapping(experiment.get("decision"), "decision"),
            decision_overrides={k: v for k, v in parsed.items() if k.split(".")[0] == "decision"},
            tracking=TrackingSettings.parse(document.get("tracking") or {}, "tracking"),
            in_file=every,
            folds=None if folds is None else FoldSettings.parse(folds, "folds"),
        )

    @property
    def judge(self) -> str | None:
        """The way of inferring the groups by which the search selects, if it selects by any."""
        select = self.search.select
        return self.inference.select_by if select and RULES[select].inferred else None

    @property
    def kinds_of_groups(self) -> list[str]:
        """Every way of inferring groups that the search needs."""
        kinds = [trial.groups for study in self.studies for trial in study.extremes()]
        return list(dict.fromkeys(filter(None, [self.judge, *kinds])))

    def inference_of(self, kind: str) -> dict[str, Any]:
        """All that the groups of one kind depend on, beside the data and `search.seed`."""
        own = self.inference.model_dump(include={"view", "decay" if kind == "weak_view" else kind})
        model = self.lead_model
        backbone = self.inference.backbone or (model.name if model.is_backbone else None)
        return own | {"backbone": backbone, "model.view": model.view}

    def document(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """This experiment as a file, with `entries` as its methods."""
        data = {
            "data": self.data,
            "source": self.source,
            "prepare": dict(self.prepare),
            "embed": self.embed and self.embed.model_dump(exclude_none=True),
        }
        optional = {
            "folds": self.folds and self.folds.model_dump(exclude_none=True),
            "inference": self.inference.model_dump(exclude_defaults=True),
            "decision": self.decision.model_dump(exclude_defaults=True),
        }
        return {
            "format": FORMAT,
            **{key: value for key, value in data.items() if value},
            "methods": dict(entries),
            "search": self.search.model_dump(exclude_none=True),
            **{key: value for key, value in optional.items() if value},
            "resources": self.resources.model_dump(exclude_none=True),
        }


def _in_every_study(document: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """An override of a shared section also replaces what the file's studies say of that key."""
    section, entries = key.partition(".")[0], document.get("methods")
    is_shared = section in SECTIONS or key == "search.trials"
    if not is_shared or not isinstance(entries, Mapping) or key.count(".") > 1:
        return document
    return document | {
        "methods": {
            name: with_override(entry, key, value)
            if isinstance(entry, Mapping) and section in entry
            else entry
            for name, entry in entries.items()
        }
    }


def _refuse_left_out_backbone(document: Mapping[str, Any], studies: list[Study]) -> None:
    names = {
        f"{key}.backbone": mapping(document.get(key), key).get("backbone") for key in _EMBEDDERS
    }
    attending = mapping(document.get("embed"), "embed").get("attention_backbone")
    for key, name in [
        *names.items(),
        ("embed.attention_backbone", attending),
        *(("model.name", s.fixed.get("model.name")) for s in studies),
    ]:
        if name == LOCAL:
            raise UserError(
                f"This experiment was saved without the path of its backbone. Add {key}=FOLDER."
            )


def _unknown_key(key: str) -> UserError:
    if key == "groups":
        return UserError("'groups' belongs in a study, as in `methods: {rcsv: {groups: xrm}}`.")
    sections = dict(SECTIONS)
    sections.update(search=SearchSettings, decision=DecisionSettings, resources=ResourceSettings)
    homes = [name for name, kind in sections.items() if key in kind.names()]
    homes += [f"methods.{name}" for name, method in METHODS.items() if key in method.Config.names()]
    if homes:
        return UserError(f"Unknown key '{key}'. Did you mean '{homes[0]}.{key}'?")
    return unknown("key", key, _KEYS)


def _path(document: Mapping[str, Any], key: str) -> str | None:
    value = document.get(key)
    if value is not None and not isinstance(value, str | os.PathLike):
        raise UserError(f"'{key}' must be a name or a path, not {value!r}.")
    return None if value is None else os.fspath(value)


def _no_data() -> str:
    raise UserError(
        "The experiment names no data. Add `data:` with a prepared dataset's folder, or add "
        "data=FOLDER to the command."
    )


def _studies(
    document: Mapping[str, Any], chosen: Sequence[str] | None, copies: Folder | None
) -> tuple[list[Study], list[Study]]:
    """All that the file names, and those that were chosen."""
    entries: dict[str, Any] = {
        name: {} for name in chosen or () if name in METHODS or is_plugin(name)
    }
    entries |= mapping(document.get("methods"), "methods")
    parsed = {
        name: parse_studies(name, entry, document, run_code=True, copies=copies)
        for name, entry in entries.items()
    }
    if not parsed and not chosen:
        raise UserError("The experiment names no method. Add `methods:`, or pass --method rcsv.")
    cells = {study.name: [study] for studies in parsed.values() for study in studies}
    studies: dict[str, Study] = {}
    for name in chosen or parsed:
        if name not in parsed | cells:
            raise unknown("method", name, dict.fromkeys([*parsed, *METHODS]))
        studies |= {study.name: study for study in (parsed | cells)[name]}
    in_file = [s for name in document.get("methods") or () for s in parsed[name]]
    return in_file, list(studies.values())
