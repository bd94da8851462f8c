"""What each setting is worth near a study's winner, in points of its validation score.

An effect is the gap between a setting's best and worst value, with the others at the winner's.
It is measured where the study has an ablation, and else estimated from the search's own trials.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_ood.config.settings import Range
from ray_ood.evaluation.intervals import Interval
from ray_ood.evaluation.surface import Surface
from ray_ood.runs.leaderboard import spelt
from ray_ood.runs.records import Record, ranked
from ray_ood.search.ablation import SEED
from ray_ood.training.scoreboard import RUNGS
from ray_ood.training.study import Study

FEWEST_TRIALS = 12
# The time to fit grows with the cube of the trials. The first ones explore, so they are all kept.
_FIRST_TRIALS, _LATER_TRIALS = 48, 112
_GRID, _DRAWS = 9, 1000
# The widest gap is picked among all pairs of values, of which a smooth curve frees about so many.
_PAIRS = 4
# A trial within this share of a range speaks for a value.
_NEAR = 0.2
# In points. An effect that cannot be shown to one decimal is none.
_LEAST = 0.05


@dataclass(frozen=True)
class Effect:
    key: str
    # In points, with a 95% interval.
    size: Interval
    # Values of the setting, each with its score in percent.
    curve: list[tuple[Any, float]]
    # The seeds that it was measured on. An estimate has none.
    seeds: int = 0
    # Whether every trial near the worst value was stopped early, and so may only have been slow.
    is_early: bool = False
    # The values at which the ablation failed, or broke the limit.
    failed: Sequence[Any] = ()

    @property
    def is_detected(self) -> bool:
        return self.size.low > 0 and self.size.value >= _LEAST

    @property
    def best(self) -> Any:
        return max(self.curve, key=lambda pair: pair[1])[0]

    @property
    def worst(self) -> Any:
        return min(self.curve, key=lambda pair: pair[1])[0]

    @property
    def verdict(self) -> str:
        size = self.size
        if not self.is_detected:
            return "no detectable effect"
        when = " early in training" * self.is_early
        return f"{size.value:.1f} points{when} ({size.low:.1f} to {size.high:.1f})"

    @property
    def detail(self) -> str:
        parts = [f"It is worth at most {self.size.high:.1f} points."]
        if self.is_detected:
            parts = [f"It is best at {spelt(self.best)}, and worst at {spelt(self.worst)}."]
            parts += ["Every trial there was stopped, and might have caught up."] * self.is_early
        if self.failed:
            parts += [
                f"Training failed or broke the limit at {', '.join(map(spelt, self.failed))}."
            ]
        return " ".join(parts)


def effects(
    study: Study, records: list[Record], winner: Record, ablation: Sequence[Record]
) -> list[Effect]:
    """The largest that is detected first. A setting has none if too few trials speak of it."""
    keys = [key for key in study.ranges if key != SEED]
    found = [e for key in keys if (e := _measured(key, study.ranges[key], winner, ablation))]
    if rest := [key for key in keys if key not in {effect.key for effect in found}]:
        found += _estimated(study, records, winner, rest)
    return sorted(found, key=lambda effect: (not effect.is_detected, -effect.size.value))


def _score(record: Record) -> float:
    """In percent. NaN for a trial that failed, or whose score is its excess over a limit."""
    score = -1 if record.outcome.rank is None else record.outcome.at_best("score")
    return 100 * score if score >= 0 else math.nan


def _measured(key: str, span: Range, winner: Record, ablation: Sequence[Record]) -> Effect | None:
    """From a table of values by seeds, with the error of a two-way analysis of variance.

    The widest gap was picked among all pairs of values, so it has Bonferroni's correction.
    """
    from scipy.special import stdtrit

    held = {name: value for name, value in winner.params.items() if name not in (key, SEED)}
    scores: dict[Any, dict[int, float]] = {}
    for record in ablation:
        if held.items() <= record.params.items() and record.params.get(key) in span:
            scores.setdefault(record.params[key], {})[record.params[SEED]] = _score(record)
    if len(scores) < 2:
        return None
    seeds = sorted(set.intersection(*map(set, scores.values())))
    values = sorted(scores, key=span.values.index if span.kind == "choice" else float)
    failed = [value for value in values if any(map(math.isnan, scores[value].values()))]
    values = [value for value in values if value not in failed]
    if min(len(values), len(seeds)) < 2:
        return None
    table = np.array([[scores[value][seed] for seed in seeds] for value in values])
    means, freedom = table.mean(1), (len(values) - 1) * (len(seeds) - 1)
    variance = np.square(table - means[:, None] - table.mean(0) + table.mean()).sum() / freedom
    quantile = float(stdtrit(freedom, 1 - 0.025 / math.comb(len(values), 2)))
    gap, margin = float(np.ptp(means)), quantile * math.sqrt(2 * variance / len(seeds))
    size = Interval(gap, max(0.0, gap - margin), min(100.0, gap + margin))
    curve = list(zip(values, means.tolist(), strict=True))
    return Effect(key, size, curve, len(seeds), failed=failed)


def _is_unordered(span: Range) -> bool:
    return span.kind == "choice" and not all(type(v) in (int, float) for v in span.values)


def _place(span: Range, value: Any) -> float:
    if span.kind != "choice":
        return span.share(value)
    if _is_unordered(span):
        return span.values.index(value)
    return sorted(span.values).index(value) / max(1, len(span.values) - 1)


def _levels(record: Record) -> dict[int, float]:
    """A trial's scores at the rungs that it reached, and at the end if it got there."""
    levels = {rung: 100 * score for rung, score in enumerate(record.outcome.rungs)}
    if record.outcome.status == "complete":
        levels[RUNGS] = _score(record)
    return {level: score for level, score in levels.items() if score >= 0}


def _estimated(
    study: Study, records: list[Record], winner: Record, keys: Sequence[str]
) -> list[Effect]:
    scored = sorted((r for r in ranked(records) if _levels(r)), key=lambda r: r.number)
    later = scored[_FIRST_TRIALS:]
    used = scored[:_FIRST_TRIALS] + later[:: math.ceil(len(later) / _LATER_TRIALS) or 1]
    used += [winner] * (winner not in used and bool(_levels(winner)))
    finals = [levels[RUNGS] for levels in map(_levels, used) if RUNGS in levels]
    if len(used) < FEWEST_TRIALS or not finals:
        return []
    # A seed is noise, and not a direction in which the score rises.
    spans = {key: span for key, span in study.ranges.items() if key != SEED}

    def places(points: Sequence[dict[str, Any]]) -> np.ndarray:
        return np.array([[_place(span, p[key]) for key, span in spans.items()] for p in points])

    unordered = np.array([_is_unordered(span) for span in spans.values()])
    surface = Surface(places([r.params for r in used]), unordered, [_levels(r) for r in used])
    found = []
    for key in keys:
        span = spans[key]
        if len(values := _tried(span, [record.params[key] for record in used])) < 2:
            continue
        draws = surface.draws(places([winner.params | {key: v} for v in values]), _DRAWS)
        draws = np.clip(draws + max(finals), 0, None)
        middle = np.median(draws, 0)
        gaps, tail = draws[:, :, None] - draws[:, None], 0.025 / min(_PAIRS, len(values) - 1)
        low, high = np.quantile(gaps, [tail, 0.975], 0).max((1, 2))
        size = Interval(float(np.clip(np.ptp(middle), low, high)), float(low), float(high))
        worst, near = _place(span, values[middle.argmin()]), _NEAR * (span.kind != "choice")
        nearby = [r for r in scored if abs(_place(span, r.params[key]) - worst) <= near]
        is_early = {record.outcome.status for record in nearby} == {"pruned"}
        curve = list(zip(values, middle.tolist(), strict=True))
        found.append(Effect(key, size, curve, is_early=is_early))
    return found


def _tried(span: Range, tried: Sequence[Any]) -> list[Any]:
    """Values across the part of a range that the trials cover."""
    if span.kind == "choice":
        return [value for value in span.values if value in tried]
    if len(distinct := sorted(set(tried))) <= _GRID:
        return distinct
    shares = np.linspace(span.share(distinct[0]), span.share(distinct[-1]), _GRID)
    return list(dict.fromkeys(span.at(share) for share in shares.tolist()))
