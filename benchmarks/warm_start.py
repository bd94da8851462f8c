"""How many steps `--from` needs, from a linear model to an MLP, to match a search without it."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.harness import Bench, Result
from benchmarks.search_cases import CASES, Case
from ray_ood.api.tune import execute
from ray_ood.io.storage import Folder
from ray_ood.runs.records import Record
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records
from ray_ood.search.steps import Request

SEEDS = range(5)
# The best of 32 scores is partly luck, so a score this close to it is reported too.
NEAR = 0.01
_SEARCH_ALONE = {"search.seeds": 0, "search.finalists": 1, "resources.ray": False}


@dataclass(frozen=True)
class Pair:
    """The trials of two searches of an MLP, with the same seeds and budget."""

    cold: list[Record]
    warm: list[Record]

    def steps(self, records: list[Record], short: float = 0.0) -> float:
        """Up to the end of the first trial that comes within `short` of the cold search's best."""
        goal, steps = max(map(_score, self.cold)) - short, 0
        for record in records:
            steps += record.outcome.steps
            if _score(record) >= goal:
                return steps
        return math.inf

    @property
    def whole(self) -> int:
        return sum(record.outcome.steps for record in self.cold)


def _score(record: Record) -> float:
    return record.outcome.at_best("score") if record.outcome.rank else -math.inf


def search_pair(bench: Bench, case: Case, seed: int) -> Pair:
    def search(model: str, source: Folder | None = None) -> Folder:
        experiment = case.experiment(bench, seed, overrides={"model.name": model} | _SEARCH_ALONE)
        out = Folder.at(bench.folder())
        execute(Request(experiment, out, from_run=source), quiet=True)
        return out

    runs = search("mlp"), search("mlp", search("linear"))
    return Pair(*(stored_records(Run(run).jobs("rcsv")) for run in runs))


def summarize(name: str, pairs: Sequence[Pair]) -> Iterator[Result]:
    """Medians, in which a search that never gets there counts as infinitely slow."""
    for goal, short in (("the cold search's best", 0.0), ("within a point of it", NEAR)):
        warm = [pair.steps(pair.warm, short) for pair in pairs]
        of_cold = [w / pair.steps(pair.cold, short) for w, pair in zip(warm, pairs, strict=True)]
        of_whole = [w / pair.whole for w, pair in zip(warm, pairs, strict=True)]
        yield Result(
            f"{name}: steps of --from to reach {goal}, over the cold search's to reach the same",
            statistics.median(of_cold),
            f"Over all its steps: {statistics.median(of_whole):.2f}. "
            f"Reached in {sum(map(math.isfinite, warm))} of {len(pairs)} searches.",
            at_most=None if short else 0.5,
        )
    for count in (1, 8, 32):
        gains = [max(map(_score, p.warm[:count])) - max(map(_score, p.cold[:count])) for p in pairs]
        error = statistics.stdev(gains) / math.sqrt(len(gains))
        yield Result(
            f"{name}: points that --from is ahead on validation after {count} trial(s)",
            100 * statistics.mean(gains),
            f"Its standard error is {100 * error:.1f}.",
        )


def measure(bench: Bench) -> Iterator[Result]:
    every = []
    for name, case in CASES.items():
        every += (pairs := [search_pair(bench, case, seed) for seed in SEEDS])
        yield from summarize(name, pairs)
    yield from summarize("all", every)
