"""A search in three steps, which send events and print nothing: prepare, search, summarize."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.data.pins import RunPins
from ray_ood.datasets import BENCHMARKS
from ray_ood.errors import UserError
from ray_ood.groups.inference import check_inference, with_groups
from ray_ood.io import object_store
from ray_ood.io.events import Event, emit, note
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.runs.about import About
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.runs.run import Run
from ray_ood.search.backbones import pin_backbones
from ray_ood.search.decision import check_decision, check_limit, rule_of
from ray_ood.search.executor import Executor
from ray_ood.search.idle_ranges import without_idle_ranges
from ray_ood.search.plan import Plan
from ray_ood.search.preflight import check_studies, open_data
from ray_ood.search.repair import renew_row_names, repair
from ray_ood.search.resources import Layout, plan_layout
from ray_ood.search.results import Studies, write_results, write_trials
from ray_ood.search.rules import with_decision, with_rule
from ray_ood.search.scheduler import Scheduler
from ray_ood.search.starts import check_starts
from ray_ood.search.warm_start import with_first_trials
from ray_ood.search.winners import decide_again
from ray_ood.training.family import family_of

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
    experiment = without_idle_ranges(experiment, dataset, run, restart)
    if request.from_run:
        experiment = with_first_trials(experiment, request.from_run)
    check_decision(experiment.decision, experiment.search.select or "", dataset)
    check_limit(rule_of(experiment, dataset), dataset)
    dataset, pins = pin_backbones(experiment, dataset, run, restart)
    check_studies(experiment, dataset)
    check_starts(experiment, run, restart)
    check_inference(experiment, dataset)
    if request.plan:
        request.plan.announce([study.name for study in experiment.studies])
    executor.check_access(dataset, run.folder)
    return Prepared(request, experiment, dataset, run, layout, pins)


def search(prepared: Prepared, executor: Executor, lease: Lease) -> Scheduler:
    """Embed, open the run, infer groups, and run what is left of the studies."""
    experiment, dataset = _open_run(prepared, executor)
    run, layout = prepared.run, prepared.layout
    scheduler = Scheduler(experiment, dataset, run, lease, layout.concurrency)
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
    run.scratch.delete()
    run.folder.delete_partial_files()  # Of workers that were lost meanwhile.
    return scheduler


def summarize(scheduler: Scheduler) -> Summary:
    """Fit each winner's threshold as the run asks, and write the results and the trials."""
    run, decision = scheduler.run, scheduler.experiment.decision
    rule = rule_of(scheduler.experiment, scheduler.dataset)
    for name in run.studies():
        decide_again(run.winner(name), run.stored_rows(name), decision, scheduler.dataset, rule)
    studies = write_trials(run)
    return Summary(write_results(run, studies), studies)


def _open_run(prepared: Prepared, executor: Executor) -> tuple[Experiment, Dataset]:
    """The experiment and the data as the trials will see them: embedded, and with their groups."""
    request, run = prepared.request, prepared.run
    experiment, dataset = prepared.experiment, prepared.dataset
    run.folder.delete_partial_files()
    if embed := experiment.embed:
        run.kept(experiment, None, request.restart)
        dataset = Embedding(dataset, embed.backbone, embed.max_tokens).write(embed=executor.embed)
        check_studies(replace(experiment, embed=None), dataset)
        check_inference(replace(experiment, embed=None), dataset)
    experiment = run.open(experiment, dataset.manifest, request.restart)
    if prepared.pins:
        prepared.pins.write(run.folder)
    run.folder.restrict()
    repair(run, experiment)
    renew_row_names(run, dataset)
    if request.plan:
        request.plan.keep(run.folder)
    if experiment.kinds_of_groups:
        experiment, dataset = with_groups(experiment, dataset, run, executor.embed)
        check_studies(replace(experiment, embed=None), dataset)
    About.of(experiment, dataset, prepared.dataset).write(run, request.command)
    return experiment, dataset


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
        and runner.proposer.budget <= len(runner.trial_log.records) < runner.proposer.wanted
    ]
    if names:
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        note(
            f"Every configuration of {', '.join(names[:3])}{more} has been tried, so the search "
            "ended with trials to spare. To search further, widen a range or add a choice."
        )


def _layout(request: Request, executor: Executor) -> Layout:
    studies, search = request.experiment.studies, request.experiment.search
    asked = request.experiment.resources
    models = {trial.model for study in studies for trial in study.extremes()}
    heavy = any(family_of(model).is_heavy(model) for model in models)
    jobs = sum(max(study.budget(search.trials), search.seeds) for study in studies)
    try:
        return plan_layout(asked, executor.nodes(), heavy, executor.max_concurrent or jobs)
    except UserError as error:
        if not request.dry_run or executor.is_remote:
            raise
        # A login node makes a dry run for nodes that are larger than itself.
        note(f"This would not run on this machine. {error}")
        return Layout(asked.workers, 1, asked.gpus or 0, concurrency=1)
