"""`status`. It reads the run's folder alone, so it works wherever that can be read."""

import time
from dataclasses import asdict, replace
from typing import Any

from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.terminal.tables import (
    duration,
    headline,
    new_table,
    percent,
    say,
    show,
    status_table,
)
from ray_ood.runs import RESULTS, RUN
from ray_ood.runs.lease import holder, was_abandoned
from ray_ood.runs.status import FORMAT, STATUS, Observation, Phase, Status, StudyRow, in_fold

_SILENT_SECONDS = 60


def status(run: Location, *, quiet: bool = False) -> dict[str, Any]:
    """Print a run's progress, and return it.

    Parameters
    ----------
    run : str or path
        The run's folder, on disk or at an ``s3://`` address.
    quiet : bool, default False
        Print nothing.

    Returns
    -------
    dict
        ``"state"`` is ``"running"``, ``"silent"`` (no sign of life for a minute), ``"stopped"``
        or ``"finished"``. Once the search has begun, the other keys are those of ``status.json``.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> results = ray_ood.train("demo", out="run", method="erm", overrides=short)
    >>> ray_ood.status("run", quiet=True)["state"]
    'finished'
    """
    folder = Folder.at(run)
    seen = observe(folder)
    if not quiet:
        say(f"{folder} {seen.text}")
        _print(seen.progress, running=seen.state == "running")
    stored = {"format": FORMAT, **asdict(seen.progress)} if seen.progress else {}
    return {"state": seen.state, **stored}


def observe(folder: Folder) -> Observation:
    command = holder(folder)
    progress = Status.parse(folder.read_json(STATUS, FORMAT)) if folder.has(STATUS) else None
    if command is None and not folder.has(RUN):
        raise UserError(f"{folder} holds no run. Give the folder that `ray-ood tune` wrote.")
    state, text = _state(folder, command, progress)
    if progress and state in ("stopped", "silent"):
        progress = _recounted(folder, progress)
    return Observation(state, text, progress)


def _state(
    folder: Folder, command: dict[str, Any] | None, progress: Status | None
) -> tuple[str, str]:
    if command:
        # A command on another machine is known only by its last renewal of the lease.
        age = max(0.0, time.time() - command["renewed"])
        where = f"as process {command['pid']} on {command['host']}"
        if age < _SILENT_SECONDS:
            return "running", f"is running {where}, last heard from {duration(age)} ago."
        return "silent", f"was running {where}, which has been silent for {duration(age)}."
    if was_abandoned(folder):
        return "stopped", "has stopped, because its command died. The same command continues it."
    rows = progress.studies if progress else []
    done = all(row.phase == Phase.DONE and row.ended >= row.trials for row in rows)
    if done and folder.has(RESULTS):
        return "finished", "is finished."
    return "stopped", "has stopped. The same command continues it."


def _recounted(folder: Folder, progress: Status) -> Status:
    """Count the trials from their records, which may be newer than the last `status.json`."""
    # These import torch, which the status of a running or finished search does not need.
    from ray_ood.runs.records import best_record
    from ray_ood.runs.run import Run
    from ray_ood.runs.trial_log import stored_records

    runs = {r.fold: Run(folder).fold(r.fold) if r.fold else Run(folder) for r in progress.studies}
    studies = {fold: run.studies() for fold, run in runs.items()}

    def recount(row: StudyRow) -> StudyRow:
        name = row.name.removesuffix(in_fold("", row.fold))
        records = stored_records(runs[row.fold].jobs(name), studies[row.fold].get(name))
        statuses, best = [record.outcome.status for record in records], best_record(records)
        return replace(
            row,
            ended=len(records),
            trials=max(row.trials, len(records)),
            pruned=statuses.count("pruned"),
            failed=statuses.count("failed"),
            best=best.outcome.at_best("score") if best else None,
        )

    rows = [recount(row) for row in progress.studies]
    return replace(progress, studies=rows, jobs={}, seconds_left=None, rows_per_second=0.0)


def _print(progress: Status | None, running: bool) -> None:
    if progress is None:
        if running:
            say("It is preparing its data.")
        return
    if running and progress.dashboard:
        say(f"Its dashboard is at {progress.dashboard}, on that machine.")
    show(headline(progress) if running else progress.count, status_table(progress))
    if running and progress.jobs:
        table = new_table(["job"], ["done (%)"])
        for title, done in progress.jobs.items():
            table.add_row(title, "waiting" if done is None else percent(done))
        show(f"Running jobs, at {progress.rows_per_second:,.0f} rows per second", table)
