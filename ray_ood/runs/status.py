"""`status.json`: how far a search has come, as its command last wrote it down."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from ray_ood.io.storage import Folder

FORMAT = 1
STATUS = "status.json"


class Phase(StrEnum):
    """A study goes through the first five in order. One that ends with no winner has failed."""

    SEARCHING = "searching"
    FINALISTS = "finalists"
    FRESH_SEEDS = "fresh seeds"
    SCORING = "scoring"
    DONE = "done"
    FAILED = "failed"


def in_fold(study: str, fold: str | None) -> str:
    """A study's name among those of all folds."""
    return study if fold is None else f"{study} (fold {fold})"


@dataclass(frozen=True)
class StudyRow:
    name: str
    # The value of a `Phase`.
    phase: str
    ended: int
    trials: int
    pruned: int
    failed: int
    best: float | None
    fold: str | None = None


@dataclass(frozen=True)
class Status:
    rule: str
    studies: list[StudyRow]
    # The title of each job that is out, and its share of steps done; None while it waits.
    jobs: dict[str, float | None]
    seconds: float
    seconds_left: float | None
    rows_per_second: float
    dashboard: str | None
    written: float = field(default_factory=time.time)

    def write(self, run: Folder) -> None:
        run.write_json(STATUS, FORMAT, asdict(self))

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> "Status":
        fields = {name: document[name] for name in cls.__dataclass_fields__}
        fields["studies"] = [StudyRow(**row) for row in document["studies"]]
        return cls(**fields)

    @property
    def count(self) -> str:
        ended, trials = (
            sum(getattr(r, name) for r in self.studies) for name in ("ended", "trials")
        )
        return f"{ended:,} of {trials:,} trials"


@dataclass(frozen=True)
class Observation:
    """A run as another process finds it. It has no `progress` until its search has begun."""

    state: str
    # The end of a sentence that begins with the run's name.
    text: str
    progress: Status | None
