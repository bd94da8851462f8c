"""Which model to take, of one run or of several that were judged on the same rows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ray_ood.evaluation.intervals import Interval, paired_interval
from ray_ood.evaluation.recommendation import recommend
from ray_ood.evaluation.selection import RULES
from ray_ood.reporting.report_data import ReportData, Winner, best_erm, run_names, worst_in_words
from ray_ood.reporting.verdict import Verdict

# Runs that chose by different rules are compared by the first of these that they all have.
_COMMON_RULES = ("worst_identity_group", "worst_group", "worst_environment", "worst_class")


@dataclass(frozen=True)
class Answer:
    """`runs` has the runs that it is for, by name. Either each has a winner, or there is one."""

    runs: dict[str, ReportData]
    # Whether the report has other runs too, so that a study is known only with its run's name.
    names_runs: bool

    @cached_property
    def candidates(self) -> dict[str, Winner]:
        return {name: run.recommended for name, run in self.runs.items() if run.recommended}

    @cached_property
    def rule(self) -> str:
        """The validation metric by which the runs are compared."""
        entries = [winner.entry for winner in self.candidates.values()]
        rule, *others = {entry["selection"] for entry in entries}
        # Each run infers groups of its own, so those scores say nothing across runs.
        if not entries[1:] or not (others or RULES[rule].inferred):
            return str(rule)
        return next(
            name
            for name in _COMMON_RULES
            if all(entry["validation"].get(name) is not None for entry in entries)
        )

    @cached_property
    def run_name(self) -> str:
        if len(self.runs) == 1:
            return next(iter(self.runs))
        entries = {name: w.entry | {"selection": self.rule} for name, w in self.candidates.items()}
        return recommend(entries) or next(iter(self.runs))

    @property
    def best(self) -> Winner | None:
        return self.candidates.get(self.run_name)

    @cached_property
    def erm(self) -> Winner | None:
        """From any of the runs, so that a run with no ERM of its own is compared too."""
        own = self.runs[self.run_name]
        runs = [own, *(run for run in self.runs.values() if run is not own)]
        winners = [winner for run in runs for winner in run.winners.values()]
        return self.best and best_erm(winners, self.best, self.rule)

    @cached_property
    def gain(self) -> Interval | None:
        """The best model's test score minus ERM's."""
        best, erm = self.best, self.erm
        if not best or not erm or erm is best or erm.rows_key != best.rows_key:
            return None
        return paired_interval(best.hits, erm.hits)

    @cached_property
    def verdict(self) -> Verdict | None:
        """Every other method against ERM. A run with folds has one of its own, on those."""
        erm, runs = self.erm, self.runs.values()
        if not erm or any("folds" in run.results for run in runs):
            return None
        gains = {
            self.title(winner): paired_interval(winner.hits, erm.hits)
            for run in runs
            for winner in run.winners.values()
            if not winner.is_erm and winner.rows_key == erm.rows_key
        }
        return Verdict(worst_in_words(erm.cell), self.title(erm), gains) if gains else None

    def title(self, winner: Winner) -> str:
        run = next(name for name, run in self.runs.items() if run is winner.report_data)
        return f"{winner.name} from {run}" if self.names_runs else winner.name


def answers(reports: Sequence[ReportData]) -> list[Answer]:
    """One for each set of runs with the same rows, and then one for each run with no winner."""
    alike: dict[Hashable, dict[str, ReportData]] = defaultdict(dict)
    for name, run in zip(run_names(reports), reports, strict=True):
        alike[run.recommended.judged_on if run.recommended and reports[1:] else name][name] = run
    found = [Answer(runs, names_runs=len(reports) > 1) for runs in alike.values()]
    return sorted(found, key=lambda answer: answer.best is None)
