"""Infers a run's groups once, before its first trial, and keeps them in the run."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import FORMAT, ROWS, SUMMARY, FoundGroups
from ray_ood.data.manifest import JOIN
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.recommendation import is_likely
from ray_ood.groups.choice import Inference
from ray_ood.groups.finders import Finding, ail_trial
from ray_ood.groups.shortcuts import SPLITS
from ray_ood.groups.simple_views import view_names
from ray_ood.io.events import Event, emit, note
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.models.hardware import own_threads
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run

_TYPICAL_ROWS = 6


@dataclass(frozen=True)
class GroupsInferred(Event):
    """`summary` is what `groups.json` holds, and `rows` is the file with each row's group."""

    kind: str
    summary: dict[str, Any]
    rows: Folder


def backbone_for_views(experiment: Experiment, dataset: Dataset) -> str | None:
    """The backbone that must first give the views, if the data has no vectors of its own."""
    kind, asked = dataset.manifest.inputs.kind, experiment.inference.backbone
    if experiment.embed or kind == "features" or (kind == "pixels" and not asked):
        return None
    if asked or experiment.lead_model.is_backbone:
        return asked or experiment.lead_model.name
    raise UserError(
        f"Groups are inferred from feature vectors, but {dataset.manifest.name} holds {kind}. "
        "Name a backbone to compute the features, with inference.backbone=NAME."
    )


def check_inference(experiment: Experiment, dataset: Dataset) -> None:
    """Refuse what can be known to fail before any embedding. This fetches the backbone."""
    kinds, settings = experiment.kinds_of_groups, experiment.inference
    if not kinds:
        return
    views = dataset.manifest.inputs.views
    if backbone := backbone_for_views(experiment, dataset):
        views = dict.fromkeys(Embedding(dataset, backbone).load_backbone().widths(), ())
    names = [*views, *(view_names(dataset.names_from or dataset) if "weak_view" in kinds else ())]
    if not experiment.embed and settings.view and settings.view not in names:
        raise unknown("view", settings.view, names, "inference")
    if "ail" in kinds:
        ail_trial(dataset, settings, experiment.search.seed)


def with_groups(
    experiment: Experiment,
    dataset: Dataset,
    run: Run,
    embed: Callable[[str], Dataset],
    shown: bool = True,
) -> tuple[Experiment, Dataset]:
    """The dataset with its inferred groups, and the experiment with the rule that is in force.

    `embed` gives the dataset's features from a backbone.
    """
    found, summaries = {}, {}
    for kind in experiment.kinds_of_groups:
        folder = run.groups(kind)
        asked = experiment.inference_of(kind)
        asked |= {"data": dataset.manifest.fingerprint, "seed": experiment.search.seed}
        if not folder.has(SUMMARY) or folder.read_json(SUMMARY, FORMAT)["asked"] != asked:
            folder.delete(SUMMARY)
            folder.write_json(
                SUMMARY, FORMAT, {"asked": asked} | _find(kind, experiment, dataset, folder, embed)
            )
        summaries[kind] = summary = folder.read_json(SUMMARY, FORMAT)
        names, pooled = tuple(summary["names"]), summary["probe"].get("likely", False)
        found[kind] = FoundGroups(kind, folder, names, summary["digest"], pooled)
        if shown:
            emit(GroupsInferred(kind, summary, folder / ROWS))
    dataset, judge = replace(dataset, found=tuple(found.values())), experiment.judge
    fallback = experiment.inference.fallback
    if judge and fallback and not is_likely(summaries[judge]["probe"]):
        note(f"So the search selects by {fallback} instead.")
        search = experiment.search.model_copy(update={"select": fallback})
        return replace(experiment, search=search), dataset
    return experiment, replace(dataset, judge=found.get(judge or ""))


def inference_on(dataset: Dataset, experiment: Experiment) -> Inference:
    """For a dataset of vectors. It has no way to the test rows."""
    source, view = dataset.names_from or dataset, experiment.lead_model.view
    own = view if view and set(view.split(JOIN)) <= set(dataset.manifest.inputs.views) else None
    settings, seed = experiment.inference, experiment.search.seed
    return Inference(dataset.only(*SPLITS), source.only(*SPLITS), settings, own, seed)


def _find(
    kind: str,
    experiment: Experiment,
    dataset: Dataset,
    folder: Folder,
    embed: Callable[[str], Dataset],
) -> dict[str, Any]:
    """Write the rows, and return their summary."""
    from threadpoolctl import threadpool_limits

    if backbone := backbone_for_views(experiment, dataset):
        dataset = embed(backbone)
    note(f"Inferring groups by {kind}.")
    # On one thread, so that the groups do not depend on the driver's machine.
    with own_threads(1), threadpool_limits(1):
        best, tested = inference_on(dataset, experiment).choose(kind)
        finding = best.find()
    tables = {split: _rows(dataset, finding, split) for split in SPLITS}
    folder.write_table(ROWS, FORMAT, pa.concat_tables(tables.values()))
    codes = np.concatenate([finding.attribute[split] for split in SPLITS])
    return {
        "view": best.view,
        "column": best.column,
        "names": list(finding.names),
        "digest": hashlib.sha256(codes.astype(np.int64).tobytes()).hexdigest()[:16],
        "probe": best.probe,
        "views": {candidate.view: candidate.probe["answer"] for candidate in tested},
        "groups": _described(dataset, finding, tables["train"]["name"]),
    }


def _rows(dataset: Dataset, finding: Finding, split: str) -> pa.Table:
    table = dataset.columns(split, ["row_id", "name", "label"])
    return pa.table(
        {
            "split": pa.repeat(split, len(table)),
            **{name: table[name] for name in table.column_names},
            "attribute": finding.attribute[split].astype(np.int32),
            "confidence": finding.confidence[split].astype(np.float32),
        }
    )


def _described(dataset: Dataset, finding: Finding, names: pa.ChunkedArray) -> list[dict[str, Any]]:
    count, described = len(finding.names), []
    group = {s: dataset.labels(s).label * count + finding.attribute[s] for s in SPLITS}
    for code in np.union1d(*group.values()).tolist():
        members = np.flatnonzero(group["train"] == code)
        typical = members[np.argsort(-finding.confidence["train"][members], kind="stable")]
        described.append(
            {
                "label": dataset.manifest.classes[code // count],
                "attribute": finding.names[code % count],
                **{split: int((group[split] == code).sum()) for split in SPLITS},
                "typical": [
                    {"row_id": row, "name": names[row].as_py()}
                    for row in typical[:_TYPICAL_ROWS].tolist()
                ],
            }
        )
    return described
