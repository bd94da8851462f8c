"""Whether any method beats ERM, which is said before any score."""

from collections.abc import Mapping
from dataclasses import dataclass

from ray_ood.errors import some_of
from ray_ood.evaluation.intervals import Interval


def points(gain: Interval) -> str:
    low, value, high = (f"{100 * end:+.1f}" for end in (gain.low, gain.value, gain.high))
    return f"{value} points (95% interval {low} to {high})"


@dataclass(frozen=True)
class Verdict:
    # In words, such as "worst-group accuracy".
    metric: str
    # The name of ERM's study.
    erm: str
    # Each other method's score minus ERM's. There is at least one.
    gains: Mapping[str, Interval]

    @property
    def ahead(self) -> list[str]:
        """The studies whose whole interval is above ERM, with the largest gain first."""
        names = sorted(self.gains, key=lambda name: -self.gains[name].value)
        return [name for name in names if self.gains[name].low > 0]

    @property
    def sentence(self) -> str:
        against = "" if self.erm == "erm" else f" ERM is the study {self.erm}."
        if not self.ahead:
            best = max(self.gains, key=lambda name: self.gains[name].value)
            return (
                f"No method beats ERM beyond the 95% interval, in {self.metric}. The best of them, "
                f"{best}, differs from it by {points(self.gains[best])}.{against}"
            )
        first, *others = self.ahead
        also = f" So {'do' if others[1:] else 'does'} {some_of(others)}." if others else ""
        return f"{first} beats ERM in {self.metric}, by {points(self.gains[first])}.{also}{against}"
