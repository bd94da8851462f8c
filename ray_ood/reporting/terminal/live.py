"""Follows a running search on the terminal. A log file gets one line now and then instead."""

import shlex
import time

from rich.live import Live

from ray_ood.errors import some_of
from ray_ood.groups.inference import GroupsInferred
from ray_ood.io.console import LOG_INTERVAL_S, err
from ray_ood.io.events import Event, note
from ray_ood.reporting.advice import probe_sentence
from ray_ood.reporting.remarks import largest_groups
from ray_ood.reporting.terminal.tables import headline, new_table, say, show, status_table
from ray_ood.runs.leaderboard import shown_score
from ray_ood.runs.status import Status
from ray_ood.search.scheduler import StatusChanged, TrialFailed
from ray_ood.search.steps import SearchEnded, SearchStarted

_MOST_FAILURES_SHOWN = 5
_TYPICAL_ROWS = 2
_LONGEST_LIST = 90


class SearchDisplay:
    """A listener to the events of one search."""

    def __init__(self) -> None:
        self.live = Live(console=err, auto_refresh=False, transient=True, redirect_stdout=False)
        self.logged = 0.0
        self.failures = 0

    def __call__(self, event: Event) -> None:
        match event:
            case GroupsInferred():
                _print_inferred(event)
            case SearchStarted():
                note(_opening(event))
                if not event.scheduler.done:
                    run = shlex.quote(str(event.scheduler.run.folder))
                    note(f"To follow it in a browser: ray-ood watch {run}")
                self.logged = time.monotonic() - LOG_INTERVAL_S * 2 / 3
            case StatusChanged(status):
                self._update(status)
            case TrialFailed(study, number, cause):
                self.failures += 1
                if self.failures <= _MOST_FAILURES_SHOWN:
                    note(f"Trial {number} of {study} failed: {cause}")
            case SearchEnded():
                self.live.stop()

    def _update(self, status: Status) -> None:
        if err.is_terminal:
            table = status_table(status)
            table.caption = headline(status)
            self.live.start()
            self.live.update(table, refresh=True)
        elif (now := time.monotonic()) - self.logged > LOG_INTERVAL_S:
            self.logged = now
            note(f"{headline(status)}. Best validation {status.rule}: {_bests(status)}")


def _bests(status: Status) -> str:
    """The best studies, as many as fit in a line."""
    ranked = sorted(status.studies, key=lambda row: -(row.best or 0))
    return some_of((f"{row.name} {shown_score(row.best)}" for row in ranked), _LONGEST_LIST)


def _print_inferred(found: GroupsInferred) -> None:
    table = new_table(["label", "inferred group", "most typical rows"], ["train", "validation"])
    for group in largest_groups(found.summary):
        typical = "\n".join(row["name"] for row in group["typical"][:_TYPICAL_ROWS])
        sizes = (f"{group[split]:,}" for split in ("train", "validation"))
        table.add_row(group["label"], group["attribute"], typical, *sizes)
    show(f"Groups inferred by {found.kind}, from the input view '{found.summary['view']}'", table)
    say(f"Each row's group is saved in {found.rows}.\n{probe_sentence(found.summary)}")


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _opening(started: SearchStarted) -> str:
    scheduler, layout = started.scheduler, started.layout
    runners, seeds = scheduler.runners.values(), scheduler.experiment.search.seeds
    trials, kept = sum(runner.budget for runner in runners), scheduler.trials_ended
    studies, folds = len(scheduler.experiment.studies), len(scheduler.parts) - 1
    each = f"{layout.cpus:g} CPU" + (f" and {layout.gpus:g} GPU" if layout.gpus else "")
    place = f"a TorchTrainer with {_count(layout.workers, 'worker')} of " if layout.workers else ""
    return (
        f"Running {_count(trials, 'trial')} in {_count(studies, 'study', 'studies')} on "
        + scheduler.dataset.manifest.name
        + (f" and on each of its {folds} folds" if folds else "")
        + (f" ({kept:,} done already)" if kept else "")
        + (
            f", then training each study's best settings on {_count(seeds, 'fresh seed')}"
            if seeds
            else ""
        )
        + f". {_count(scheduler.concurrency, 'job')} at a time, each on {place}{each}."
    )
