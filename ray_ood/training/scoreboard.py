"""Keeps each trial's validation history, and the weights of its best evaluation."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from ray_ood.evaluation.selection import Rule
from ray_ood.training.pruning import Pruner
from ray_ood.training.trial import Outcome


class Scoreboard:
    def __init__(self, outcomes: list[Outcome], rule: Rule) -> None:
        self.outcomes, self.rule = outcomes, rule
        self.best_weights: dict[int, dict[str, Tensor]] = {}

    @property
    def running(self) -> list[int]:
        """The trials that still train, in the order of the pack's leading dimension."""
        return [i for i, outcome in enumerate(self.outcomes) if outcome.status == "running"]

    @property
    def leader(self) -> int | None:
        """The best trial so far; the first of them on a tie."""
        ranked = [(o.rank, -i) for i, o in enumerate(self.outcomes) if o.rank is not None]
        return -max(ranked)[1] if ranked else None

    def record(
        self,
        step: int,
        figures: Mapping[str, np.ndarray],
        weights: Callable[[int], dict[str, Tensor]],
    ) -> None:
        """Take each running trial's figures at `step`. One that is not finite fails it."""
        columns = {name: np.reshape(values, -1).tolist() for name, values in figures.items()}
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
                rank = (row[self.rule.name], row[self.rule.tie_break])
                for name, value in {
                    "step": step,
                    "score": rank[0],
                    "tie_break": rank[1],
                    **row,
                }.items():
                    outcome.evaluations.setdefault(name, []).append(value)
                if outcome.rank is None or rank > outcome.rank:
                    outcome.best = len(outcome.evaluations["step"]) - 1
                    self.best_weights[index] = weights(member)

    def prune(self, pruner: Pruner) -> None:
        """Take the running trials over their next rung."""
        running: Sequence[Outcome] = [self.outcomes[index] for index in self.running]
        if not running:
            return
        scores = [outcome.at_best("score") for outcome in running]
        cut = pruner.cut(len(running[0].rungs), scores)
        for outcome, score in zip(running, scores, strict=True):
            outcome.rungs.append(score)
            if score < cut:
                outcome.status = "pruned"
