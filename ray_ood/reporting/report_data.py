"""A run as its report sees it: results, trials, and the ranking of its winners."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ray_ood.config.sections import ModelSettings
from ray_ood.evaluation.intervals import Hits, Interval, paired_interval, worst_interval
from ray_ood.evaluation.support import unmeasured
from ray_ood.io.storage import Folder
from ray_ood.reporting.effects import Effect, effects
from ray_ood.reporting.remarks import shift_warnings
from ray_ood.reporting.scored import Scored, attribute_support
from ray_ood.reporting.terminal.tables import MOST_STUDIES
from ray_ood.runs.about import About
from ray_ood.runs.abridging import OMITTED
from ray_ood.runs.records import LOGITS, Record, best_record
from ray_ood.runs.run import Run
from ray_ood.runs.winners import read_winner
from ray_ood.search.ablation import stored_ablation
from ray_ood.search.results import Studies

# Methods compete within a level, from most labels to fewest: its name in tables, and on the page.
LEVELS = {
    "Group labels in training": "Uses group labels in training",
    "Group labels on validation, to fit": "Is fitted on validation rows and their group labels",
    "Group labels on validation, only to select": "Uses group labels only for model selection",
    "No group labels": "Uses no group labels",
}


def worst_key(cell: str) -> str:
    """The key in METRICS of the worst "group", "identity group", "class" or "environment"."""
    return f"worst_{cell.replace(' ', '_')}"


def worst_in_words(cell: str) -> str:
    return f"worst-{cell.replace(' ', '-')} accuracy"


@dataclass(frozen=True)
class ReportData:
    run: Run
    results: dict[str, Any]
    studies: Studies
    finished: bool

    @cached_property
    def without_folds(self) -> dict[str, Any]:
        """`results`, in which each `test` is of the dataset's own test split, as the rows are."""
        entries = {
            name: entry | {"test": entry["test"] and entry.get("test_without_folds", entry["test"])}
            for name, entry in self.results["methods"].items()
        }
        return self.results | {"methods": entries}

    @cached_property
    def winners(self) -> dict[str, "Winner"]:
        entries = self.without_folds["methods"]
        return {name: Winner(self, name, entry) for name, entry in entries.items() if entry["test"]}

    @property
    def recommended(self) -> "Winner | None":
        return self.winners.get(self.results["recommended"])

    @cached_property
    def about(self) -> About:
        return About.read(self.run)

    @cached_property
    def warnings(self) -> list[str]:
        """What must be read before any score."""
        return shift_warnings(self.without_folds) + self._data_warnings()

    def _data_warnings(self) -> list[str]:
        """For a run that stored none, its rows tell."""
        if "warnings" in self.results["data"]:
            return list(self.results["data"]["warnings"])
        if self.recommended is None:
            return []
        attributes = self.run.stored().get("data", {}).get("list of attributes", [])
        return unmeasured(self.recommended.scored().labels(attributes))

    @cached_property
    def chosen(self) -> dict[str, Record]:
        """The trial that won each study, or until one has, its best so far."""
        found = {}
        for name, (_, records) in self.studies.items():
            number = self.results["methods"][name].get("trial")
            won = (record for record in records if record.number == number and record.eligible)
            if record := next(won, None) or best_record(records):
                found[name] = record
        return found

    @cached_property
    def effects(self) -> dict[str, list[Effect]]:
        """Of the best studies that search a setting. One whose trials tie has no effects."""
        entries, first = self.results["methods"], self.results["recommended"]
        names = [name for name in self.chosen if self.studies[name][0].ranges]
        names.sort(key=lambda name: (name == first, self.chosen[name].outcome.rank), reverse=True)
        found: dict[str, list[Effect]] = {name: [] for name in names[:MOST_STUDIES]}
        for name in found:
            ablation = stored_ablation(self.run.jobs(name))
            if ablation or not entries[name].get("saturation"):
                found[name] = effects(*self.studies[name], self.chosen[name], ablation)
        return found

    @cached_property
    def limit(self) -> dict[str, float]:
        """The largest fairness gaps that `search.limit` allows."""
        return self.run.stored()["identity"].get("search.limit") or {}

    @property
    def rule(self) -> str:
        return self.about.selection


@dataclass(frozen=True, eq=False)
class Winner:
    report_data: ReportData
    name: str
    entry: dict[str, Any]

    @property
    def rows_folder(self) -> Folder:
        return self.report_data.run.stored_rows(self.name)

    @property
    def level(self) -> str:
        used = self.entry["labels_used"]
        fitted = self.entry.get("fitted_on_validation", [])
        tests = (used["train"][1:], fitted[1:], used["validation"][1:], True)
        return next(level for level, holds in zip(LEVELS, tests, strict=True) if holds)

    @property
    def model(self) -> str:
        """With its backbone, on which a score depends more than on its method."""
        model = self.entry["config"]["model"]
        name = model["name"]
        if backbone := self.report_data.results["data"]["origin"].get("backbone"):
            return f"{name} on frozen {backbone}"
        if not ModelSettings(name=name).is_backbone:
            return str(name)
        part = [f"{key}={model[key]}" for key in ("train_layers", "lora") if model.get(key)]
        return f"{name}, fine-tuned" + (f" with {' and '.join(part)}" if part else "")

    @property
    def score(self) -> float:
        """On validation, by the run's rule."""
        return float(self.entry["validation"][self.entry["selection"]])

    @cached_property
    def is_older(self) -> bool:
        """Whether its logits come without their rows' entities, environments and identities."""
        return "entity" not in self.rows_folder.read_parquet(
            LOGITS, lambda file: file.schema_arrow.names
        )

    @property
    def cell(self) -> str:
        """What the headline is the worst of."""
        if "identity_groups" in self.entry["test"] and not self.is_older:
            return "identity group"
        by_environment = self.entry["selection"] == "worst_environment"
        if by_environment and "all_environments" in self.entry and not self.is_older:
            return "environment"
        return "group" if self._has_groups else "class"

    @cached_property
    def _has_groups(self) -> bool:
        """Whether enough test rows have an attribute for their worst group to stand for all."""
        if self.entry["test"]["worst_group"] is None:
            return False
        return attribute_support(self.rows_folder).is_enough

    @cached_property
    def whole_entry(self) -> dict[str, Any]:
        """With every group, where `results.json` lists only the worst."""
        if not any(OMITTED in part for part in self.entry.values() if isinstance(part, dict)):
            return self.entry
        return self.entry | (read_winner(self.report_data.run.winner(self.name)) or {})

    @cached_property
    def cells(self) -> list[dict[str, Any]]:
        """The name, size and mean accuracy of each, in the order of `hits.groups`."""
        if self.cell == "environment":
            listed = self.whole_entry["all_environments"]["environments"]
        elif self.cell == "class" and self.entry["test"]["worst_group"] is not None:
            scored, hits = self.scored(), self.hits
            listed = [
                {"label": scored.classes[scored.label[rows[0]]], "n": len(rows), "accuracy": mean}
                for rows, mean in zip(hits.groups, hits.accuracies.mean(0).tolist(), strict=True)
            ]
        else:
            key = "identity_groups" if "identity" in self.cell else "groups"
            listed = self.whole_entry["test"][key]
        keys = ("split", "label", "attribute", "identity", "environment")
        return [cell | {"name": ", ".join(filter(None, map(cell.get, keys)))} for cell in listed]

    @property
    def saved_worst(self) -> float:
        """The headline of the one model that `predict` uses."""
        metrics = self.entry["saved"]["all_environments" if self.cell == "environment" else "test"]
        return float(metrics[worst_key(self.cell)])

    def scored(self) -> Scored:
        return Scored(
            self.report_data.run.winner(self.name), self.rows_folder, self.whole_entry, self.cell
        )

    @cached_property
    def _hits(self) -> tuple[Hits, str]:
        return self.scored().hits()

    @property
    def hits(self) -> Hits:
        return self._hits[0]

    @property
    def rows_key(self) -> str:
        """Winners that agree in this were scored on the same rows, in the same cells."""
        return self._hits[1]

    @property
    def judged_on(self) -> Hashable:
        """Winners that agree in this have the same test rows, and validation groups of one size."""
        groups = self.whole_entry["validation"]["groups"]
        return self.rows_key, tuple((group["label"], group["n"]) for group in groups)

    @property
    def is_erm(self) -> bool:
        return bool(self.entry["method"] == "erm" and self.entry["config"]["sampler"] == "uniform")

    @cached_property
    def interval(self) -> Interval:
        return worst_interval(self.hits)


def best_erm(winners: Iterable[Winner], chosen: Winner, rule: str) -> Winner | None:
    """Plain ERM at its best on validation, and where there is one, on the chosen model."""

    def rank(winner: Winner) -> tuple[bool, bool, float]:
        models = (w.entry["config"]["model"] for w in (winner, chosen))
        score = winner.entry["validation"].get(rule) or 0
        return winner.model == chosen.model, next(models) == next(models), score

    return max((winner for winner in winners if winner.is_erm), key=rank, default=None)


@dataclass(frozen=True)
class Place:
    winner: Winner
    # The study's name, after its run's if there are several.
    title: str
    # Its score minus that of the best in its level. None for the best.
    gap: Interval | None

    @property
    def standing(self) -> str:
        """The column `verdict` of the table of methods."""
        if self.gap is None:
            return "first"
        return "cannot be told from the first" if self.gap.holds_zero else "behind the first"


@dataclass(frozen=True)
class Standings:
    """Of winners that were scored on the same rows."""

    data: str
    cell: str
    levels: dict[str, list[Place]]

    @property
    def places(self) -> list[Place]:
        return [place for places in self.levels.values() for place in places]


def run_names(reports: Sequence[ReportData]) -> list[str]:
    """The folders' names, numbered where they are alike. A single run needs none to be told by."""
    if len(reports) == 1:
        return ["run"]
    short = [report_data.run.folder.uri.rpartition("/")[2] for report_data in reports]
    return [f"{name} ({n})" if short.count(name) > 1 else name for n, name in enumerate(short, 1)]


def standings(reports: Sequence[ReportData]) -> list[Standings]:
    by_rows: dict[str, dict[Winner, list[str]]] = defaultdict(dict)
    for report_data, run in zip(reports, run_names(reports), strict=True):
        for winner in report_data.winners.values():
            rows = by_rows[winner.rows_key]
            shared = next((other for other in rows if _is_same_erm(winner, other)), winner)
            rows.setdefault(shared, []).append(run)
    return [
        _ranked({w: f"{', '.join(runs)}: " * (len(reports) > 1) + w.name for w, runs in of.items()})
        for of in by_rows.values()
    ]


def _is_same_erm(winner: Winner, other: Winner) -> bool:
    """Whether two runs have each trained the same baseline, to the same predictions."""
    return (
        winner.report_data is not other.report_data
        and winner.is_erm
        and (winner.name, winner.model, winner.level) == (other.name, other.model, other.level)
        and winner.entry["config"] == other.entry["config"]
        and np.array_equal(winner.hits.correct, other.hits.correct)
    )


def _ranked(titles: dict[Winner, str]) -> Standings:
    ranked, levels = sorted(titles, key=lambda winner: -winner.hits.worst), {}
    for level in LEVELS:
        if own := [winner for winner in ranked if winner.level == level]:
            gaps = [None, *(paired_interval(winner.hits, own[0].hits) for winner in own[1:])]
            levels[level] = [Place(w, titles[w], gap) for w, gap in zip(own, gaps, strict=True)]
    return Standings(ranked[0].report_data.results["data"]["name"], ranked[0].cell, levels)
