"""A run with folds: each study's score on every held-out fold, and its gain over ERM there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean, stdev
from typing import Any

import numpy as np

from ray_ood.evaluation.intervals import Hits, Interval, mean_interval, paired_interval
from ray_ood.evaluation.recommendation import recommend
from ray_ood.evaluation.selection import RULES
from ray_ood.reporting.report_data import ReportData, Winner, worst_in_words, worst_key
from ray_ood.reporting.scored import Scored
from ray_ood.reporting.verdict import Verdict
from ray_ood.runs.folds import fold_runs
from ray_ood.runs.leaderboard import percent
from ray_ood.runs.run import Run
from ray_ood.runs.winners import read_winner

BEST = "best on validation"
_PROTOCOLS = {
    "training_domain": "training-domain validation",
    "leave_one_domain_out": "leave-one-domain-out validation",
    None: "validation",
}
# By the label that a rule needs: what it judges the worst of.
_CELLS = {"attribute": "group", "identity": "identity group", None: "class"}


@dataclass(frozen=True)
class Score:
    """A mean over seeds, with their standard deviation where there are several."""

    value: float
    spread: float | None

    def spelt(self, plus_minus: str | None = "±") -> str:
        """In percent."""
        if self.spread is None or plus_minus is None:
            return percent(self.value)
        return f"{percent(self.value)} {plus_minus} {percent(self.spread)}"


@dataclass(frozen=True, eq=False)
class FoldWinner:
    run: Run
    study: str
    entry: dict[str, Any]
    model: str

    @property
    def validation(self) -> float:
        """The score by which its fold chose it."""
        entry = self.entry
        return float(entry.get("left_out_score", entry["validation"][entry["selection"]]))

    def hits(self, cell: str | None) -> Hits:
        """On the test rows, by `cell`, or else all together."""
        folders = self.run.winner(self.study), self.run.stored_rows(self.study)
        hits = Scored(*folders, self.entry, cell or "class").hits()[0]
        return hits if cell else replace(hits, groups=[np.arange(hits.correct.shape[1])])


@dataclass(frozen=True, eq=False)
class FoldRow:
    """The winner of each fold, of one study or of whichever did best on that fold's validation."""

    name: str
    winners: list[FoldWinner]
    # What its score is the worst of. None: it is the accuracy.
    cell: str | None

    @property
    def metric(self) -> str:
        return worst_key(self.cell) if self.cell else "accuracy"

    @property
    def scores(self) -> list[Score]:
        tests = (winner.entry["test"] for winner in self.winners)
        return [Score(test[self.metric], test.get("std", {}).get(self.metric)) for test in tests]

    @property
    def mean(self) -> Score:
        by_seed = [[s["test"][self.metric] for s in w.entry["seeds"]] for w in self.winners]
        means = [mean(folds) for folds in zip(*by_seed, strict=False)]
        spread = stdev(means) if means[1:] else None
        return Score(mean(score.value for score in self.scores), spread)

    @property
    def worst(self) -> Score:
        return min(self.scores, key=lambda score: score.value)

    @property
    def selection(self) -> str:
        protocol = _PROTOCOLS[self.winners[0].entry["fold_selection"]]
        rules = dict.fromkeys(winner.entry["selection"] for winner in self.winners)
        return f"{protocol} {' or '.join(rules)}"

    @property
    def validation(self) -> float:
        return mean(winner.validation for winner in self.winners)

    @property
    def model(self) -> str:
        return " or ".join(dict.fromkeys(winner.model for winner in self.winners))

    @property
    def is_erm(self) -> bool:
        configs = (winner.entry["config"] for winner in self.winners)
        return all(c["method"] == "erm" and c["sampler"] == "uniform" for c in configs)

    @cached_property
    def hits(self) -> list[Hits]:
        return [winner.hits(self.cell) for winner in self.winners]


@dataclass(frozen=True)
class FoldTable:
    """Studies by fold. It has only those that have a winner in every fold."""

    names: list[str]
    # What a fold is: "environment", or "fold" where the rows were dealt out at random.
    unit: str
    studies: list[FoldRow]
    # The choice among the studies, made in each fold without its test rows.
    best: FoldRow | None

    @property
    def rows(self) -> list[FoldRow]:
        return [*self.studies, *filter(None, [self.best])]

    @property
    def metric(self) -> str:
        cell = self.studies[0].cell
        return worst_in_words(cell) if cell else "accuracy"

    @property
    def title(self) -> str:
        seeds = {len(w.entry["seeds"]) for row in self.studies for w in row.winners}
        basis = "of the saved models" if seeds == {0} else "mean ± deviation over fresh seeds"
        return f"{self.metric.capitalize()} on each held-out {self.unit} (%, {basis})"

    @property
    def about_the_rest(self) -> str:
        """What sets the rest of a report apart from this table."""
        if self.unit == "fold":
            return "The rest is about the saved model, and the data's own splits."
        return (
            "The rest is about the saved model, which is trained on all environments. Its test "
            "rows come from those too, so expect the scores above in a new environment."
        )

    @cached_property
    def erm(self) -> FoldRow | None:
        """Plain ERM at its best on validation."""
        plain = (row for row in self.studies if row.is_erm)
        return max(plain, key=lambda row: row.validation, default=None)

    @cached_property
    def gains(self) -> dict[FoldRow, Interval]:
        """Each other row's mean minus ERM's."""
        if not (erm := self.erm):
            return {}
        return {
            row: mean_interval(list(map(paired_interval, row.hits, erm.hits)))
            for row in self.rows
            if row.winners != erm.winners
        }

    @property
    def verdict(self) -> Verdict | None:
        if not self.erm:
            return None
        gains = {row.name: self.gains[row] for row in self.studies if not row.is_erm}
        metric = f"mean {self.metric} on the held-out {self.unit}s"
        return Verdict(metric, self.erm.name, gains) if gains else None


def fold_tables(report_data: ReportData) -> list[FoldTable]:
    """The table of accuracy. Where the search was for groups or classes, their worst goes first."""
    if "folds" not in report_data.results:
        return []
    run, runs = report_data.run, fold_runs(report_data.run)
    found = {name: _winners(report_data, runs, name) for name in report_data.results["methods"]}
    if not (studies := {name: winners for name, winners in found.items() if winners}):
        return []
    best = [_best(winners) for winners in zip(*studies.values(), strict=True)]
    # With `count`, several environments share a fold.
    settings = run.stored()["identity"]["folds"]
    unit = "environment" if settings.get("by") and not settings.get("count") else "fold"
    return [
        FoldTable(
            list(runs),
            unit,
            [FoldRow(name, winners, cell) for name, winners in studies.items()],
            FoldRow(BEST, best, cell) if len(studies) > 1 else None,
        )
        for cell in dict.fromkeys([_cell(best), None])
    ]


def _winners(report_data: ReportData, runs: Mapping[str, Run], study: str) -> list[FoldWinner]:
    """That of every fold, or else none."""
    winners = []
    for name, run in runs.items():
        listed = report_data.results["methods"][study]["folds"][name]
        if not (listed["test"] and (stored := read_winner(run.winner(study)))):
            return []
        model = Winner(report_data, study, listed).model
        winners.append(FoldWinner(run, study, listed | stored, model))
    return winners


def _best(winners: tuple[FoldWinner, ...]) -> FoldWinner:
    if winners[0].entry["fold_selection"] == "leave_one_domain_out":
        return max(winners, key=lambda winner: winner.validation)
    name = recommend({winner.study: winner.entry for winner in winners})
    return next(winner for winner in winners if winner.study == name)


def _cell(winners: list[FoldWinner]) -> str | None:
    """What the search was for the worst of, as far as every fold's test rows can measure it."""
    rule = RULES[winners[0].entry["selection"]]
    if rule.name in ("accuracy", "worst_environment"):
        return None
    cell = _CELLS["attribute" if rule.inferred else rule.needs]
    metric = worst_key(cell)
    return cell if all(w.entry["test"].get(metric) is not None for w in winners) else "class"
