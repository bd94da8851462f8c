"""`tune --dry-run`: everything but the search itself, and an estimate of that."""

import importlib
import math
import os
import time
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ray_ood.backend.nodes import capacity, is_joined, launcher_nodes
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import SUMMARY
from ray_ood.errors import UserError
from ray_ood.groups.finders import FINDERS, View
from ray_ood.groups.inference import backbone_for_views, inference_on
from ray_ood.methods.xrm import TwinSettings
from ray_ood.models.embedding import Embedding
from ray_ood.models.hardware import local_cpus, own_threads, pick_device, usable_gpus
from ray_ood.reporting.terminal.tables import duration, new_table, say, show
from ray_ood.runs import WINNER, WINNER_FORMAT
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records
from ray_ood.search.estimate import Cost, study_cost, with_stand_in
from ray_ood.search.node_hours import most_node_hours, most_seconds
from ray_ood.search.preflight import check_studies
from ray_ood.search.resources import Layout, Nodes, layout_of
from ray_ood.search.steps import Prepared
from ray_ood.training.forward import DistContext
from ray_ood.training.study import Study
from ray_ood.training.timing import TIMED_REPEATS, fitted_rows_ratio


def estimate_search(prepared: Prepared) -> dict[str, Any]:
    """Building each model fetches its weights. Nothing is written to the run."""
    experiment, dataset, run = prepared.experiment, prepared.dataset, prepared.run
    (nodes, layout), restart = _cluster(prepared), prepared.request.restart
    embed = experiment.embed
    embedding = embed and Embedding.of(dataset, embed)
    if embedding and not embedding.rows_left():
        dataset, embedding = embedding.write(), None
    kept = run.kept(experiment, None if embedding else dataset.manifest, restart)
    distributed = DistContext(device=pick_device(layout.gpus if usable_gpus() else 0))
    kinds = [kind for kind in experiment.kinds_of_groups if not run.groups(kind).has(SUMMARY)]
    # Groups are inferred from a backbone's features, also where the trials read the raw inputs.
    backbone = backbone_for_views(experiment, dataset) if kinds else None
    # The run and its folds, each with the number of domains that a trial leaves out in turn.
    searches = {run: 0}
    if folds := prepared.folds:
        searches = {run: len(folds.whole.inner)}
        searches |= {run.fold(name): len(cut.inner) for name, cut in folds.cuts.items()}

    def inference(timed: Dataset) -> dict[str, float]:
        return {k: len(searches) * _inference_seconds(k, experiment, timed, dataset) for k in kinds}

    def costs(timed: Dataset) -> tuple[dict[str, Cost], dict[str, float]]:
        check_studies(replace(experiment, embed=None), timed)
        found = {study.name: summed(study, timed) for study in experiment.studies}
        return found, {} if backbone else inference(timed)

    def summed(study: Study, timed: Dataset) -> Cost:
        """A fold is taken to cost what the search on all rows does."""
        of = cache(partial(study_cost, study, experiment, timed, dataset, distributed))
        first, *others = (
            of(*(_done(own, study.name) if study.name in kept else (0, None))).leaving_out(inner)
            for own, inner in searches.items()
        )
        return sum(others, first)

    with own_threads(min(layout.cpus, local_cpus())) as threads:
        before, (found, groups) = (
            with_stand_in(embedding, distributed, costs) if embedding else (0.0, costs(dataset))
        )
        if backbone:
            embedding = Embedding(dataset, backbone)
            before, groups = with_stand_in(embedding, distributed, inference)
    processes = layout.concurrency * max(1, layout.workers)
    # Groups are inferred in this process alone.
    seconds = (before + sum(c.seconds for c in found.values())) / processes + sum(groups.values())

    table = new_table(["work"], ["trials left", "steps each", "time in one process"])
    if embedding:
        table.add_row(f"embedding {embedding.rows_left():,} rows", "", "", duration(before))
    for kind, taken in groups.items():
        table.add_row(f"inferring groups by {kind}", "", "", duration(taken))
    for name, cost in found.items():
        steps, searching = f"{cost.steps:,}", cost.seconds - cost.seed_seconds
        table.add_row(name, f"{cost.trials:,}", steps, duration(searching))
        if cost.seed_seconds:
            work = "fresh seeds" if cost.seeds else "averaging"
            table.add_row(f"{name}, {work}", f"{cost.seeds:,}", steps, duration(cost.seed_seconds))
    device = "GPU" if distributed.device.type != "cpu" else f"CPU, using {threads} thread(s)"
    show(f"Estimated from a few steps on this machine's {device}", table)
    if folds:
        say(f"Each row counts {len(folds.cuts)} folds, and the search on all rows.")
    say(f"\nAbout {duration(seconds)} in total, with {processes} process(es) working at a time.")
    searching = most_seconds(experiment, found, layout.concurrency)
    hours = most_node_hours(layout, nodes, searching, before, sum(groups.values()))
    each = ", ".join(
        f"{_rounded_up(taken)} of type {name}" for name, taken in hours.items() if name
    )
    say(f"At most {_rounded_up(sum(hours.values()))} node-hours{f': {each}' if each else ''}.")
    if layout.gpus and distributed.device.type == "cpu":
        say("This machine has no GPU. The trials will run on GPUs, so expect them to be faster.")
    say(f"All checks passed, and the data and weights are ready. {run.folder} was not changed.")
    studies = {name: asdict(cost) for name, cost in found.items()}
    return {
        "dry_run": True,
        "seconds": seconds,
        "node_hours": sum(hours.values()),
        "embedding_seconds": before,
        "inference_seconds": sum(groups.values()),
        "studies": studies,
    }


def _done(run: Run, study: str) -> tuple[int, int | None]:
    """The trials that have ended, and the seeds of a stored winner."""
    folder, seeds = run.winner(study), None
    if folder.has(WINNER):
        seeds = folder.read_json(WINNER, WINNER_FORMAT)["seeds_asked"]
    return len(stored_records(run.jobs(study))), seeds


def _cluster(prepared: Prepared) -> tuple[list[Nodes], Layout]:
    """Before a cluster exists, `RAY_OOD_CLUSTER_FILE` can name the file that will start it."""
    file = os.environ.get("RAY_OOD_CLUSTER_FILE")
    if not file or is_joined() or not prepared.experiment.resources.ray:
        return capacity(), prepared.layout
    if not (nodes := launcher_nodes(Path(file))):
        raise UserError(
            f"RAY_OOD_CLUSTER_FILE names {file}, which is no cluster file with node types. Name "
            "one such as clusters/gpu.yaml, or unset the variable."
        )
    return nodes, layout_of(prepared.experiment, nodes)


def _rounded_up(hours: float) -> str:
    return f"{math.ceil(hours * 10) / 10:,.1f}"


def _inference_seconds(kind: str, experiment: Experiment, timed: Dataset, real: Dataset) -> float:
    """Infer the groups of `timed`, with fewer steps of XRM's twins, and scale the time up."""
    importlib.import_module("sklearn.linear_model")  # Else the first fit is timed with its import.
    settings, seed, repeats = experiment.inference, experiment.search.seed, 1.0
    if kind == "xrm":
        name, most = TIMED_REPEATS[kind]
        asked = getattr(TwinSettings.parse(settings.xrm, "inference.xrm"), name)
        settings = settings.model_copy(update={"xrm": settings.xrm | {name: min(asked, most)}})
        repeats = asked / min(asked, most)
    with own_threads(1):
        began = time.perf_counter()
        inference = replace(inference_on(timed, experiment), settings=settings)
        untimed = 0.0
        if repeats > 1:  # The twins are kept, so the choice below does not train them again.
            view, read = View(inference.dataset, inference.linear_view, seed), time.perf_counter()
            FINDERS[kind](view, settings, seed)
            untimed = (repeats - 1) * (time.perf_counter() - read)
        inference.choose(kind)[0].find()
        seconds = time.perf_counter() - began + untimed
    return seconds * fitted_rows_ratio(real, timed, "train")
