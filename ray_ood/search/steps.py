"""A search in three steps, which send events and print nothing: prepare, search, summarize."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.data.pins import RunPins
from ray_ood.datasets import BENCHMARKS
from ray_ood.errors import UserError
from ray_ood.groups.inference import check_inference, with_groups
from ray_ood.ingest.folds import Cut
from ray_ood.io import object_store
from ray_ood.io.events import Event, emit, note
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.runs.about import About
from ray_ood.runs.defaults import with_first_views
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.runs.run import Run
from ray_ood.search.backbones import pin_backbones, with_precision
from ray_ood.search.decision import check_decision, check_limit, rule_of
from ray_ood.search.executor import Executor
from ray_ood.search.folds import FoldData, Folds, within
from ray_ood.search.idle_ranges import without_idle_ranges
from ray_ood.search.plan import Plan
from ray_ood.search.preflight import check_studies, open_data
from ray_ood.search.repair import renew_row_names, repair
from ray_ood.search.resources import Layout, plan_layout
from ray_ood.search.results import Studies, write_results, write_trials
from ray_ood.search.rules import with_decision, with_rule
from ray_ood.search.scheduler import Part, Scheduler
from ray_ood.search.starts import check_starts
from ray_ood.search.warm_start import with_first_trials
from ray_ood.search.winners import decide_again
from ray_ood.training.family import family_of
from ray_ood.training.study import slug

# After Ctrl-C, more trials than this are not exported: the run continues without that.
_MOST_EXPORTED = 2000


@dataclass(frozen=True)
class Request:
    """What a command asks for. `plan` is the experiment's origin, if ray-ood chose it."""

    experiment: Experiment
    out: Folder
    plan: Plan | None = None
    restart: Collection[str] = ()
    dry_run: bool = False
    command: str | None = None
    # The run whose best settings are tried first.
    from_run: Folder | None = None


@dataclass(frozen=True)
class Prepared:
    """A request that has passed every check. `experiment` has its open settings filled in."""

    request: Request
    experiment: Experiment
    dataset: Dataset
    run: Run
    layout: Layout
    pins: RunPins | None
    folds: Folds | None = None


@dataclass(frozen=True)
class SearchStarted(Event):
    scheduler: Scheduler
    layout: Layout


@dataclass(frozen=True)
class SearchEnded(Event):
    """No job runs any more, whether the search is done, has failed or was stopped."""


@dataclass(frozen=True)
class Summary:
    """`results` is what `results.json` holds."""

    results: dict[str, Any]
    studies: Studies


def prepare(request: Request, executor: Executor) -> Prepared:
    """Open the data, and refuse whatever can be known to fail. Nothing is written to the run."""
    experiment, restart = Run(request.out).with_shareable_names(request.experiment, request.restart)
    request = replace(request, experiment=experiment, restart=restart)
    layout = _layout(request, executor)
    experiment, dataset = open_data(experiment)
    # A benchmark lies in the cache, which may be private when its rows are not.
    made_from = experiment.source if experiment.data in BENCHMARKS else dataset.folder
    run = Run(request.out.as_private_as(made_from) if made_from else request.out)
    experiment = with_rule(with_decision(experiment, run), dataset, run, restart)
    experiment = with_first_views(experiment, run, restart)
    experiment = without_idle_ranges(experiment, dataset, run, restart)
    if request.from_run:
        experiment = with_first_trials(experiment, request.from_run)
    check_decision(experiment.decision, experiment.search.select or "", dataset)
    check_limit(rule_of(experiment, dataset), dataset)
    dataset, pins = pin_backbones(experiment, dataset, run, restart)
    experiment = with_precision(experiment, dataset, run, restart, executor.is_remote)
    check_studies(experiment, dataset)
    check_starts(experiment, run, restart)
    check_inference(experiment, dataset)
    if folds := Folds.of(experiment, dataset):
        layout = _layout(request, executor, searches=1 + len(folds.cuts))
    if request.plan:
        request.plan.announce([study.name for study in experiment.studies])
    executor.check_access(dataset, run.folder)
    return Prepared(request, experiment, dataset, run, layout, pins, folds)


def search(prepared: Prepared, executor: Executor, lease: Lease) -> Scheduler:
    """Embed, open the run, infer groups, and run what is left of the studies."""
    run, layout = prepared.run, prepared.layout
    scheduler = Scheduler(_open_parts(prepared, executor), lease, layout.concurrency)
    try:
        _run_jobs(scheduler, executor, layout)
    except KeyboardInterrupt:
        # A cluster's scheduler gives a command little time to stop.
        with object_store.leaving(), contextlib.suppress(UserError):
            scheduler.write_status()
            if scheduler.trials_ended <= _MOST_EXPORTED:
                write_trials(run)
        raise
    scheduler.write_status()
    _note_exhausted(scheduler)
    for part in scheduler.parts:
        part.run.scratch.delete()
    run.folder.delete_partial_files()  # Of workers that were lost meanwhile.
    return scheduler


def summarize(scheduler: Scheduler) -> Summary:
    """Fit each winner's threshold as the run asks, and write the results and the trials."""
    # The run's own results come last, since they hold those of its folds.
    summaries = [_summary(part) for part in reversed(scheduler.parts)]
    return summaries[-1]


def _summary(part: Part) -> Summary:
    run, decision = part.run, part.experiment.decision
    rule = rule_of(part.experiment, part.dataset)
    for name in run.studies():
        decide_again(run.winner(name), run.stored_rows(name), decision, part.dataset, rule)
    studies = write_trials(run)
    run.fold_data.delete()
    return Summary(write_results(run, studies), studies)


def _open_parts(prepared: Prepared, executor: Executor) -> list[Part]:
    """The run and its folds as their trials will see them: embedded, and with their groups."""
    request, run, folds = prepared.request, prepared.run, prepared.folds
    experiment, dataset, source = prepared.experiment, prepared.dataset, prepared.dataset

    @cache
    def features(backbone: str) -> Dataset:
        return Embedding(prepared.dataset, backbone).write(embed=executor.embed)

    run.folder.delete_partial_files()
    if embed := experiment.embed:
        run.kept(experiment, None, request.restart)
        dataset = Embedding.of(dataset, embed).write(embed=executor.embed)
        check_studies(replace(experiment, embed=None), dataset)
        check_inference(replace(experiment, embed=None), dataset)
    whole = _opened(prepared, run, dataset)
    if request.plan:
        request.plan.keep(run.folder)
    parts: list[Part] = []
    own_features: Callable[[str], Dataset] = features
    if folds:
        run.fold_data.delete()
        data = FoldData(folds.pool, experiment, dataset, features)
        out = run.fold_data / "whole"
        if splits := folds.whole.splits:
            source, dataset = data.redrawn(splits, run.redrawn)
            whole, own_features = replace(whole, dataset=dataset), data.features(splits, out)
        whole = replace(whole, inner=data.inner(folds.whole, out))
        parts = [_open_fold(prepared, data, name, cut) for name, cut in folds.cuts.items()]
    whole = _with_rows(whole, own_features)
    about = About.of(whole.experiment, whole.dataset, source)
    replace(about, folds=list(folds.cuts if folds else ())).write(run, request.command)
    return [whole, *parts]


def _open_fold(prepared: Prepared, data: FoldData, name: str, cut: Cut) -> Part:
    assert cut.splits is not None
    run, out = prepared.run.fold(name), prepared.run.fold_data / "folds" / slug(name)
    with within(f"In the fold {name}"):
        dataset, inner = data.dataset(cut.splits, out), data.inner(cut, out)
        part = replace(_opened(prepared, run, dataset), fold=name, inner=inner)
        part = _with_rows(part, data.features(cut.splits, out))
    replace(About.of(part.experiment, part.dataset, prepared.dataset), source=None).write(run, None)
    return part


def _opened(prepared: Prepared, run: Run, dataset: Dataset) -> Part:
    experiment = run.open(prepared.experiment, dataset.manifest, prepared.request.restart)
    if prepared.pins:
        prepared.pins.write(run.folder)
    run.folder.restrict()
    repair(run, experiment)
    return Part(experiment, dataset, run)


def _with_rows(part: Part, features: Callable[[str], Dataset]) -> Part:
    """Renew the rows' names in the run, and infer their groups."""
    renew_row_names(part.run, part.dataset)
    if not part.experiment.kinds_of_groups:
        return part
    shown = part.fold is None
    experiment, dataset = with_groups(part.experiment, part.dataset, part.run, features, shown)
    check_studies(replace(experiment, embed=None), dataset)
    return replace(part, experiment=experiment, dataset=dataset)


def _run_jobs(scheduler: Scheduler, executor: Executor, layout: Layout) -> None:
    """Listeners hear of the end at once, since the cleanup after Ctrl-C may be cut short."""
    emit(SearchStarted(scheduler, layout))
    try:
        if not scheduler.done:
            scheduler.publish()
            executor.run(scheduler, layout)
    finally:
        emit(SearchEnded())


def _note_exhausted(scheduler: Scheduler) -> None:
    names = [
        name
        for name, runner in scheduler.runners.items()
        if runner.study.ranges
        and runner.fold is None
        and runner.proposer.budget <= len(runner.trial_log.records) < runner.proposer.wanted
    ]
    if names:
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        note(
            f"Every configuration of {', '.join(names[:3])}{more} has been tried, so the search "
            "ended with trials to spare. To search further, widen a range or add a choice."
        )


def _layout(request: Request, executor: Executor, searches: int = 1) -> Layout:
    studies, search = request.experiment.studies, request.experiment.search
    asked = request.experiment.resources
    models = {trial.model for study in studies for trial in study.extremes()}
    heavy = any(family_of(model).is_heavy(model) for model in models)
    jobs = searches * sum(max(study.budget(search.trials), search.seeds) for study in studies)
    try:
        return plan_layout(asked, executor.nodes(), heavy, executor.max_concurrent or jobs)
    except UserError as error:
        if not request.dry_run or executor.is_remote:
            raise
        # A login node makes a dry run for nodes that are larger than itself.
        note(f"This would not run on this machine. {error}")
        return Layout(asked.workers, 1, asked.gpus or 0, concurrency=1)
