"""`tune` and `train`."""

import contextlib
import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_ood.api.dry_run import estimate_search
from ray_ood.backend.executor import choose_executor
from ray_ood.config.files import Overrides, parse_overrides
from ray_ood.config.sections import ResourceSettings
from ray_ood.errors import StorageError, UserError, some_of, unknown
from ray_ood.io.events import emit, listening, note
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.html.files import PAGE, TABLES, NotOurs, write_report
from ray_ood.reporting.report_data import ReportData
from ray_ood.reporting.terminal.live import SearchDisplay
from ray_ood.reporting.terminal.results import print_results
from ray_ood.reporting.terminal.tables import say
from ray_ood.reporting.tracking import Reported, Tracker
from ray_ood.runs.about import command_line
from ray_ood.runs.defaults import at_first_defaults
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.runs.run import Run
from ray_ood.search.plan import Plan, named_dataset
from ray_ood.search.resources import total
from ray_ood.search.scheduler import Scheduler
from ray_ood.search.steps import Request, prepare, search, summarize
from ray_ood.training.study import slug

_READ_BY_A_PLAN = ("model", "embed", "training", "search", "resources", "folds")


def tune(
    experiment: Location | Mapping[str, Any],
    *,
    out: Location | None = None,
    methods: Sequence[str] | None = None,
    overrides: Overrides | None = None,
    trials: int | None = None,
    from_run: Location | None = None,
    restart: Sequence[str] | None = None,
    dry_run: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Search each method's hyperparameters, and recommend the best model on validation.

    Parameters
    ----------
    experiment : str, path or dict
        A prepared dataset's folder, an experiment's YAML file, the name of a bundled experiment,
        or a dict with the content of such a file. For a dataset, ray-ood chooses the experiment.
    out : str or path, optional
        The run's folder, on disk or at an ``s3://`` address. The default is ``runs/NAME``.
        A run that is already there is resumed.
    methods : list of str, optional
        The studies to run, or methods that the experiment does not list. The default is all.
    overrides : dict or list of str, optional
        Settings to change, as ``{"search.trials": 8}`` or ``["search.trials=8"]``.
    trials : int, optional
        The number of trials in each study. It is short for the override ``search.trials``.
    from_run : str or path, optional
        Another run, whose best settings each study tries first. It may be of another model or
        dataset.
    restart : list of str, optional
        Studies whose trials are deleted, so that they start again.
    dry_run : bool, default False
        Only check the experiment, download what it needs, and estimate its running time.
    verbose : bool, default False
        Print every table of results before the summary.

    Returns
    -------
    dict
        The content of the run's ``results.json``. ``"recommended"`` names the best study, and
        ``"methods"`` has each study's settings and metrics. A dry run returns its estimate.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> short |= {"search.trials": 2, "search.seeds": 1}
    >>> results = ray_ood.tune("demo", out="run", methods=["rcsv"], overrides=short)
    >>> results["recommended"], results["methods"]["rcsv"]["trials"]
    ('rcsv', 2)
    """
    overrides, folder = parse_overrides(overrides), _out(out, _name(experiment))
    if trials is not None and overrides.setdefault("search.trials", trials) != trials:
        raise UserError("--trials and search.trials say different things. Give one of them.")
    restart = [restart] if isinstance(restart, str) else list(restart or ())
    request = request_for(experiment, folder, methods, overrides, from_run, restart)
    return execute(replace(request, dry_run=dry_run), verbose)


def request_for(
    experiment: Location | Mapping[str, Any],
    out: Folder,
    methods: Sequence[str] | None,
    overrides: Mapping[str, Any],
    from_run: Location | None = None,
    restart: Sequence[str] = (),
) -> Request:
    if plan := _plan(experiment, overrides):
        plan = plan.settled(out, methods)
    loaded = Experiment.load(plan.document if plan else experiment, methods, overrides)
    source = Folder.at(from_run) if from_run else None
    line = command_line("tune", experiment, methods, overrides, out, source, restart)
    return Request(loaded, out, plan, _restarted(loaded, restart), False, line, source)


def train(
    experiment: Location | Mapping[str, Any],
    *,
    out: Location | None = None,
    method: str | None = None,
    overrides: Overrides | None = None,
    verbose: bool = False,
) -> dict[str, Any]:
    """Train one method once. A setting that `tune` would search takes its default value.

    Parameters
    ----------
    experiment : str, path or dict
        A prepared dataset's folder, an experiment's YAML file, the name of a bundled experiment,
        or a dict with the content of such a file. For a dataset, ray-ood chooses the experiment.
    out : str or path, optional
        The run's folder, on disk or at an ``s3://`` address. The default is ``runs/NAME-METHOD``.
    method : str, optional
        The study or method to train. The default is the experiment's first study.
    overrides : dict or list of str, optional
        Settings to change, as ``{"search.trials": 8}`` or ``["search.trials=8"]``.
    verbose : bool, default False
        Print every table of results before the summary.

    Returns
    -------
    dict
        The content of the run's ``results.json``, as `tune` returns it.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> results = ray_ood.train("demo", out="run", method="erm", overrides=short)
    >>> results["methods"]["erm"]["trials"]
    1
    """
    overrides, name = parse_overrides(overrides), _name(experiment)
    if plan := _plan(experiment, overrides):
        out = _out(out, f"{name}-{slug(method or next(iter(plan.document['methods'])))}").uri
        plan = plan.settled(Folder.at(out), [method] if method else None)
    methods = [method] if method else None
    loaded = Experiment.load(plan.document if plan else experiment, methods, overrides)
    folder = _out(out, f"{name}-{slug(loaded.studies[0].name)}")
    Run(folder).check_target()
    study = at_first_defaults(loaded.studies[0], Run(folder).studies())
    if len(loaded.studies) > 1:
        others = some_of(other.name for other in loaded.studies[1:])
        note(f"Training {study.name}. To train another, use --method with one of: {others}.")
    search = loaded.search.model_copy(update={"trials": 1, "seeds": 0})
    loaded = replace(loaded, studies=[study], search=search)
    line = command_line("train", experiment, methods, overrides, folder)
    return execute(Request(loaded, folder, plan, command=line), verbose, one_job=True)


def count_gpus() -> int:
    """Count the GPUs that `tune` could use.

    Returns
    -------
    int
        The GPUs that the Ray cluster has, or may scale up to. With no cluster to join, it is
        the number on this machine.

    Examples
    --------
    >>> import ray_ood
    >>> ray_ood.count_gpus() >= 0
    True
    """
    return _gpus(ResourceSettings())


def _gpus(resources: ResourceSettings) -> int:
    executor = choose_executor(resources)
    with executor.connected():
        return int(total(executor.nodes(), "gpus"))


def _by_dotted_key(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`{"model": {"name": "mlp"}}` as `{"model.name": "mlp"}`, which is how a plan reads it."""
    dotted: dict[str, Any] = {}
    for key, value in overrides.items():
        is_section = key in _READ_BY_A_PLAN and isinstance(value, Mapping)
        dotted |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return dotted


def _plan(experiment: Location | Mapping[str, Any], overrides: Mapping[str, Any]) -> Plan | None:
    if (dataset := named_dataset(experiment)) is None:
        return None
    overrides = _by_dotted_key(overrides)
    spurned = overrides.get("resources.gpus") == 0 or dataset.manifest.inputs.kind == "features"
    resources = ResourceSettings(ray=overrides.get("resources.ray") is not False)
    return Plan.choose(dataset, 0 if spurned else _gpus(resources), overrides)


def _name(experiment: Location | Mapping[str, Any]) -> str:
    if isinstance(experiment, Mapping):
        return "experiment"
    path = Path(Folder.at(experiment).uri)
    return path.name if path.is_dir() else path.stem


def _out(out: Location | None, name: str) -> Folder:
    return Folder.at(out) if out else Folder.at(os.environ.get("RAY_OOD_RUNS") or "runs") / name


def execute(
    request: Request, verbose: bool = False, one_job: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Prepare, search and summarize, while the terminal listens unless it is to be `quiet`."""
    Run(request.out).check_target()
    executor = choose_executor(request.experiment.resources, one_job)
    display = contextlib.nullcontext() if quiet else listening(SearchDisplay())
    with _tracked(request), executor.connected(), display:
        prepared = prepare(request, executor)
        if request.dry_run:
            return estimate_search(prepared)
        with _continuable(request.out, request.restart), Lease(prepared.run.folder) as lease:
            scheduler = search(prepared, executor, lease)
            summary = summarize(scheduler)
            data = ReportData(prepared.run, summary.results, summary.studies, scheduler.is_whole)
            _write_page(data)
            emit(Reported(data))
    # Everything is written before it is printed, so that a closed pipe loses nothing.
    if not quiet:
        print_results(data, scheduler.dataset, verbose)
    _refuse_failures(scheduler, summary.results)
    if not quiet:
        _print_where(scheduler)
    return summary.results


def _tracked(request: Request) -> contextlib.AbstractContextManager[None]:
    if not (tracking := request.experiment.tracking).mlflow:
        return contextlib.nullcontext()
    return listening(Tracker(tracking, request.out))


def _refuse_failures(scheduler: Scheduler, results: dict[str, Any]) -> None:
    for name, runner in scheduler.runners.items():
        if runner.failure:
            raise UserError(f"In {name}, {runner.failure}. Run the same command to try again.")
    if not any(results["methods"][study.name]["test"] for study in scheduler.experiment.studies):
        where = ", in one fold or more" * ("folds" in results)
        raise UserError(
            f"Every trial failed{where}. Fix the errors above, and run the command again."
        )


def _print_where(scheduler: Scheduler) -> None:
    """Say what to open and run next; on a cluster, also how to fetch the run and stop paying."""
    out, file = scheduler.run.folder, os.environ.get("RAY_OOD_CLUSTER_FILE")
    if not scheduler.is_whole:
        say(f"\nThe time ran out after {scheduler.status().count}. Run it again to continue.")
    say(f"\nFull report: {out / PAGE}")
    manifest, run = scheduler.dataset.manifest, shlex.quote(str(out))
    if (
        manifest.inputs.kind != "features"
        or manifest.preprocessing
        or "backbone" in manifest.origin
    ):
        say(f"Next: ray-ood predict {run} --source NEW_DATA --out predictions.csv")
    else:  # No file of a user's holds a benchmark's own feature vectors.
        say(f"Next: ray-ood report {run}")
    there, here = shlex.quote(f"{out.uri}/"), shlex.quote(f"runs/{out.uri.rpartition('/')[2]}/")
    if out.uri.startswith("s3://"):
        say(f"To fetch the run:  aws s3 sync {there} {here}")
    elif file and out.is_local:
        say(f"To fetch the run:  mkdir -p runs && ray rsync-down {file} {there} {here}")
    if file:
        say(f"To take the cluster down:  ray down {file}")


def _write_page(report_data: ReportData) -> None:
    """Tables that `report` has written are renewed too, so that none is left with old metrics."""
    out = report_data.run.folder
    try:
        write_report(out, [report_data], tables=TABLES in out.names())
    except NotOurs as error:
        note(f"{error} `ray-ood report {out} --out DIR` writes the report elsewhere.")


@contextlib.contextmanager
def _continuable(out: Folder, restart: Collection[str]) -> Iterator[None]:
    """Say how to go on after Ctrl-C, SIGTERM or a failure of storage."""
    same = "the same command without --restart" if restart else "the same command"
    hint = f"The finished work is saved in {out}; {same} continues it."
    try:
        yield
    except KeyboardInterrupt:
        note(f"Stopped. {hint}")
        raise
    except StorageError as error:
        raise StorageError(f"{error} {hint}") from error


def _restarted(experiment: Experiment, names: Sequence[str]) -> set[str]:
    """The studies that these names stand for. A grid's name stands for all its cells."""
    studies, chosen = [study.name for study in experiment.studies], set()
    for name in names:
        if not (cells := {s for s in studies if s == name or s.startswith(f"{name}[")}):
            raise unknown("study to restart", name, studies)
        chosen |= cells
    return chosen
