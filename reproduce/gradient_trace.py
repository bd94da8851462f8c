"""Which training rows own RCSV_U's gradient. It reads no test row, and writes to reports/rcsv.md.

The training rows' attributes are read only to report on them.
"""

import argparse
import itertools
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ray_ood import UserError, as_command
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.evaluation.selection import RULES, Rule
from ray_ood.methods.base import Stage
from ray_ood.methods.step import RowFunction, Step
from ray_ood.runs.experiment import Experiment
from ray_ood.search.preflight import open_data
from ray_ood.training.forward import BatchForward
from ray_ood.training.loop import Loop
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig, TrialResult
from reproduce.build import hardware
from reproduce.figures import Row, markdown
from reproduce.pages import Pages

EXPERIMENTS = Path(__file__).parent / "traces"
# Landbirds that Waterbirds labels as waterbirds.
_MISLABELLED = ("Eastern_Towhee", "Western_Meadowlark", "Western_Wood_Pewee")


@dataclass(frozen=True)
class Traced:
    """A trial, with each training row's part in its gradient up to the step that was selected.

    That part is the L1 norm of the loss's gradient in the row's logits, summed over the steps.
    """

    outcome: TrialResult
    gradient: np.ndarray


def effective_rows(parts: np.ndarray) -> float:
    """Kish's effective sample size: how many rows with equal parts would be as concentrated."""
    return float(parts.sum() ** 2 / np.square(parts).sum()) if parts.any() else 0.0


def minority(labels: Labels) -> np.ndarray:
    """The rows that lack the commonest attribute of their class."""
    return np.asarray(labels.attribute != labels.group_counts().argmax(1)[labels.label])


class _TracingLoop(Loop):
    def __init__(self, trials: Sequence[TrialConfig], data: Dataset, rule: Rule) -> None:
        super().__init__(trials, data, rule)
        self.sums = torch.zeros(len(trials), data.rows("train"), dtype=torch.float64)
        self.at_evaluations: list[np.ndarray] = []
        self.context = replace(self.context, evaluated=self._note)

    def _note(self, _: object) -> None:
        self.at_evaluations.append(self.sums.numpy().copy())

    def backward(self, stage: Stage, step: Step, forward: BatchForward) -> Tensor:
        def add(gradient: Tensor) -> None:
            norms = gradient.abs().sum(-1).reshape(-1, len(step.rows)).double().cpu()
            running = self.board.running
            self.sums[running] = self.sums[running].index_add(1, step.rows.cpu(), norms)

        def hooked(function: RowFunction) -> Tensor:
            logits = step.map(function)
            logits.register_hook(add)
            return logits

        # The loop would find a `WeightedLoss`'s gradient without autograd, and so without hooks.
        by_autograd = replace(stage, loss=partial(stage.loss))
        return super().backward(by_autograd, replace(step, map=hooked), forward)


def trace(trials: Sequence[TrialConfig], data: Dataset, rule: Rule) -> list[Traced]:
    """Train one trial or one pack, of a method with one stage. Failed trials are left out."""
    loop = _TracingLoop(trials, data, rule)
    outcomes = loop.run().outcomes
    return [
        Traced(outcome, loop.at_evaluations[outcome.best][place])
        for place, outcome in enumerate(outcomes)
        if outcome.rank and outcome.best is not None
    ]


def best_traced(study: Study, trials: int, data: Dataset, rule: Rule) -> Traced:
    """The best of so many random trials."""
    draws = np.random.default_rng(0)
    points = [study.random_point(draws) for _ in range(study.budget(trials))]
    configs = sorted(map(study.trial, points), key=lambda trial: trial.pack_key)
    packs = itertools.groupby(configs, lambda trial: trial.pack_key if trial.packs else id(trial))
    traced = [each for _, pack in packs for each in trace(list(pack), data, rule)]
    if not traced:
        raise UserError(f"Every trial of {study.name} failed. Lower optimizer.lr.")
    return max(traced, key=lambda each: each.outcome.rank or ())


def table(experiment: Experiment, data: Dataset) -> list[Row]:
    """The shares of the gradient, below a first row with the shares of the training rows."""
    labels, rule = data.labels("train"), RULES[experiment.search.select or "accuracy"]
    names = data.columns("train", ["name"])["name"].to_pylist()
    rare = minority(labels)
    mislabelled = np.array([any(species in name for species in _MISLABELLED) for name in names])

    def row(name: str, score: str, gradient: np.ndarray) -> Row:
        shares = gradient / gradient.sum()
        cells = {
            "study": name,
            "validation": score,
            "minority": f"{100 * shares[rare].sum():.1f}",
            "top 1% of rows": f"{100 * np.sort(shares)[-max(1, len(shares) // 100) :].sum():.1f}",
            "effective minority rows": f"{effective_rows(shares[rare]):.0f}",
        }
        if mislabelled.any():
            cells["mislabelled"] = f"{100 * shares[mislabelled].sum():.1f}"
        return cells

    rows = [row("*every row alike*", "", np.ones(len(labels)))]
    for study in experiment.studies:
        best = best_traced(study, experiment.search.trials, data, rule)
        score = f"{100 * best.outcome.at_best('score'):.1f}"
        rows.append(row(f"`{study.name}`", score, best.gradient))
        print(*rows[-1].values(), sep="\t", flush=True)
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m reproduce.gradient_trace", description=__doc__)
    parser.add_argument("name", choices=sorted(file.stem for file in EXPERIMENTS.glob("*.yaml")))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--pages", type=Path, default=Path(__file__).parent.parent / "reports")
    asked = parser.parse_intermixed_args(arguments)
    experiment, data = open_data(
        Experiment.load(EXPERIMENTS / f"{asked.name}.yaml", None, asked.overrides)
    )
    shown = [word for word in asked.overrides if not word.startswith(("source=", "data="))]
    method = (
        f"Validation is `{experiment.search.select}`. Trials for each study: "
        f"{experiment.search.trials}. Seeds: 1. Run on {hardware()}, by "
        f"`{parser.prog} {shlex.join([asked.name, *shown])}`."
    )
    text = f"{markdown(table(experiment, data))}\n\n{textwrap.fill(method, 100)}"
    Pages(asked.pages).write(f"trace of {asked.name}", text)


if __name__ == "__main__":
    with as_command():
        main()
