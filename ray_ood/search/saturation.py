"""Notices when validation cannot choose, because most of a study's trials tie at the top."""

from dataclasses import dataclass

from ray_ood.evaluation.ties import CHANCE
from ray_ood.runs.records import Record, ranked

# Nothing can beat a perfect score, so fewer trials are enough to show that it is easily reached.
_FEWEST_TIED, _FEWEST_PERFECT = 5, 4
_HIGH = 0.9


@dataclass(frozen=True)
class Saturation:
    """`tied` of `trials` have the best `score`."""

    score: float
    tied: int
    trials: int

    @property
    def is_perfect(self) -> bool:
        return self.score >= 1


def saturation(records: list[Record]) -> Saturation | None:
    """None unless most trials have exactly the best score, and that score shows some skill."""
    outcomes = [record.outcome for record in ranked(records)]
    if not outcomes:
        return None
    top = outcomes[0].at_best("score")
    # Trials that all predict one class tie too, but a better one may yet be found.
    if top <= CHANCE or outcomes[0].at_best("worst_class") == 0:
        return None
    below = [outcome for outcome in outcomes if outcome.at_best("score") < top]
    found = Saturation(top, len(outcomes) - len(below), len(outcomes))
    # One that was stopped early may only have been slower to get there. Far from a perfect score,
    # a few trials also tie just because a small group's accuracy has few values.
    rivals = sum(outcome.status == "complete" or top < _HIGH for outcome in below)
    fewest = _FEWEST_PERFECT if found.is_perfect else _FEWEST_TIED
    return found if found.tied >= fewest and found.tied > rivals else None
