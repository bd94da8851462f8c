"""The trials of all studies in one ranking, for the terminal, the page and Ray's dashboard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # It imports torch, which `prepare` and `audit` print their tables without.
    from ray_ood.runs.records import Record

OUTSIDE = "outside the ranges"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def shown_score(score: float | None) -> str:
    """A trial over `search.limit` ranks by its excess, below zero, which is no percentage."""
    return "over the limit" if score is not None and score < 0 else percent(score)


def spelt(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def spelt_settings(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelt(value)}" for key, value in params.items()) or "fixed settings"


@dataclass(frozen=True)
class Leader:
    """One trial. Its score is that of its best evaluation so far, and a failed trial has none."""

    study: str
    record: "Record"

    @property
    def score(self) -> float | None:
        outcome = self.record.outcome
        return None if outcome.rank is None else outcome.at_best("score")

    @property
    def state(self) -> str:
        return self.record.outcome.status + ("" if self.record.eligible else f", {OUTSIDE}")

    @property
    def settings(self) -> str:
        return spelt_settings(self.record.params)

    def __str__(self) -> str:
        title = f"{self.study} trial {self.record.number}"
        return f"{shown_score(self.score):>5}  {title} ({self.state}): {self.settings}"


def leaderboard(studies: Mapping[str, Sequence["Record"]]) -> list[Leader]:
    """The best first. Trials outside the present ranges follow all others, and failed ones them."""

    def place(leader: Leader) -> tuple[Any, ...]:
        rank = leader.record.outcome.rank
        return rank is not None, leader.record.eligible, rank or (), -leader.record.number

    leaders = [Leader(name, record) for name, records in studies.items() for record in records]
    return sorted(leaders, key=place, reverse=True)
