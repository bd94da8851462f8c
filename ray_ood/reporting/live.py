"""The table that follows a running search. A log file gets one line now and then instead."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rich.live import Live

from ray_ood.console import LOG_INTERVAL_S, err, note
from ray_ood.reporting.tables import new_table, percent

_MOST_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class StudyRow:
    name: str
    phase: str
    ended: int
    trials: int
    pruned: int
    failed: int
    best: float | None


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class LiveTable:
    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.live = Live(console=err, auto_refresh=False, transient=True, redirect_stdout=False)
        self.began = time.monotonic()
        self.logged = self.began - LOG_INTERVAL_S * 2 / 3
        self.failures = 0

    def __enter__(self) -> Self:
        if err.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def failed(self, study: str, number: int, cause: str) -> None:
        self.failures += 1
        if self.failures <= _MOST_FAILURES_SHOWN:
            note(f"Trial {number} of {study} failed: {cause}")

    def update(self, rows: Sequence[StudyRow], seconds_left: float | None) -> None:
        now = time.monotonic()
        left = (
            "time left unknown" if seconds_left is None else f"about {duration(seconds_left)} left"
        )
        ended, trials = sum(row.ended for row in rows), sum(row.trials for row in rows)
        status = f"{ended:,} of {trials:,} trials in {duration(now - self.began)}, {left}"
        if err.is_terminal:
            headers = ["trials", "stopped early", "failed", f"best validation {self.rule}"]
            table = new_table(["study", "now"], headers)
            table.caption = status
            for row in rows:
                counts = [f"{row.ended}/{row.trials}", str(row.pruned), str(row.failed)]
                table.add_row(row.name, row.phase, *counts, percent(row.best))
            self.live.update(table, refresh=True)
        elif now - self.logged > LOG_INTERVAL_S:
            self.logged = now
            bests = ", ".join(f"{row.name} {percent(row.best)}" for row in rows)
            note(f"{status}. Best validation {self.rule}: {bests}")
