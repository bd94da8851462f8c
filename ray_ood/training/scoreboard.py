"""Keeps each trial's validation history and best weights, and stops weak trials early."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ray_ood.evaluation.selection import Rule
from ray_ood.evaluation.ties import CHANCE
from ray_ood.training.trial import TrialResult

REDUCTION = 3
RUNGS = 2
# Roughly what a stopped search takes of a whole one's steps.
SHARE_OF_STEPS = 0.35
# With fewer scores at a rung than this, its cut would be luck.
_FEWEST = 4


@dataclass(frozen=True)
class Pruner:
    """At each rung, a trial goes on only if it is in the best third of all that got there.

    `history` holds each rung's scores from before the trial was asked for. A trial therefore
    stops itself, needs no word from the driver, and decides the same when it is resumed.
    """

    history: Sequence[Sequence[float]] = ()

    def rungs(self, evaluations: Sequence[int]) -> list[int]:
        """The steps at which to decide: a ninth and a third of the way through a scored stage."""
        count = len(evaluations)
        places = {math.ceil(count / REDUCTION**power) for power in range(1, RUNGS + 1)}
        return [evaluations[place - 1] for place in sorted(places) if 0 < place < count]

    def cut(self, rung: int, scores: Sequence[float]) -> float:
        """The lowest score that goes on, given these new ones."""
        earlier = self.history[rung] if rung < len(self.history) else ()
        ranked = sorted([*earlier, *scores], reverse=True)
        if len(ranked) < _FEWEST:
            return -math.inf
        return ranked[math.ceil(len(ranked) / REDUCTION) - 1]


def thinned(scores: list[float], most: int) -> list[float]:
    """At most `most` of the scores, with nearly the same quantiles."""
    if len(scores) <= most:
        return scores
    ordered = sorted(scores)
    return [ordered[int((place + 0.5) * len(scores) / most)] for place in range(most)]


class Scoreboard:
    def __init__(self, outcomes: list[TrialResult], rule: Rule) -> None:
        self.outcomes, self.rule = outcomes, rule
        self.best_weights: dict[int, dict[str, Tensor]] = {}

    @property
    def running(self) -> list[int]:
        """The trials that still train, in the order of the pack's leading dimension."""
        return [i for i, outcome in enumerate(self.outcomes) if outcome.status == "running"]

    @property
    def leader(self) -> int | None:
        """The best trial so far. Of several that are equal even in their loss, the first."""
        ranked = [(o.rank, -i) for i, o in enumerate(self.outcomes) if o.rank is not None]
        return -max(ranked)[1] if ranked else None

    def record(
        self,
        step: int,
        metrics: Mapping[str, np.ndarray],
        weights: Callable[[int], dict[str, Tensor]],
        keeps_latest: bool = False,
    ) -> None:
        """Take each running trial's metrics at `step`. One that is not finite fails it."""
        columns = {name: np.reshape(values, -1).tolist() for name, values in metrics.items()}
        for member, index in enumerate(self.running):
            outcome = self.outcomes[index]
            outcome.steps = step
            row = {name: values[member] for name, values in columns.items()}
            if broken := [name for name, value in row.items() if not math.isfinite(value)]:
                what = "training loss" if "train_loss" in broken else "validation loss"
                outcome.status = "failed"
                outcome.cause = f"the {what} reached NaN or infinity by step {step}"
                self.best_weights.pop(index, None)
            elif self.rule.name in row:
                rank = self.rule.rank(row)
                row = {"step": step, "score": rank[0], "tie_break": rank[1], **row}
                # A trial that an earlier release began goes on with the metrics that it has.
                for name in list(outcome.evaluations or row):
                    outcome.evaluations.setdefault(name, []).append(row[name])
                if keeps_latest or self._is_best(outcome):
                    outcome.best = len(outcome.evaluations["step"]) - 1
                    self.best_weights[index] = weights(member)

    def _is_best(self, outcome: TrialResult) -> bool:
        if self.rule.evaluation is not None:
            return len(outcome.evaluations["step"]) <= self.rule.evaluation + 1
        return outcome.rank is None or outcome.rank_at(-1) > outcome.rank

    def prune(self, pruner: Pruner) -> None:
        """Take the running trials over their next rung."""
        running: Sequence[TrialResult] = [self.outcomes[index] for index in self.running]
        if not running:
            return
        scores = [outcome.at_best("score") for outcome in running]
        cut = pruner.cut(len(running[0].rungs), scores)
        for outcome, score in zip(running, scores, strict=True):
            outcome.rungs.append(score)
            if score < cut:
                outcome.status = "pruned"
        # Where validation is too easy, a whole pack ties at the cut and would all go on.
        tied = [o for o, score in zip(running, scores, strict=True) if score == cut > CHANCE]
        if len(tied) >= _FEWEST:
            ranks = sorted((o.rank or () for o in tied), reverse=True)
            for outcome in tied:
                if (outcome.rank or ()) < ranks[math.ceil(len(tied) / REDUCTION) - 1]:
                    outcome.status = "pruned"
