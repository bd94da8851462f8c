"""Charts of a study's scores against each of its settings, and against pairs of them."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray_ood.config.settings import Range
from ray_ood.reporting.effects import Effect
from ray_ood.reporting.html.charts import Axis, Chart, Series, chart, words
from ray_ood.reporting.html.searches import Point, trial_series
from ray_ood.reporting.report_data import ReportData
from ray_ood.runs.leaderboard import spelt
from ray_ood.runs.records import Record, ranked

# A dot of a pair's chart has the shade of how many points it lies below the best trial.
SHADES = ("within 1 point", "within 3", "within 10", "further below")
_SHADE_ENDS = (1, 3, 10)
_PAIRED = 3
# A penalty's weight scales the gradient, so its best value moves with the learning rate.
_KNOWN_PAIR = ("lambda", "optimizer.lr")


@dataclass(frozen=True)
class StudySettings:
    winner: Record
    effects: list[Effect]
    singles: list[Chart]
    pairs: list[Chart]


def study_settings(
    report_data: ReportData, name: str, shorten: Callable[[str], str]
) -> StudySettings:
    """The settings with the largest effects come first."""
    (study, records), winner = report_data.studies[name], report_data.chosen[name]
    effects = {effect.key: effect for effect in report_data.effects[name]}
    keys = list(dict.fromkeys([*effects, *study.ranges]))
    axes = {key: _axis(key, study.ranges[key], shorten) for key in keys}
    # A score below zero is that of a trial over the limit.
    scored = [record for record in ranked(records) if _score(record) >= 0]
    shown = [winner] * (_score(winner) >= 0)
    colour, y = list(report_data.studies).index(name), Axis(f"{words(report_data.rule)} (%)")

    def along(key: str, value: Any) -> float:
        span = study.ranges[key]
        return float(span.values.index(value) if span.kind == "choice" else value)

    def single(key: str) -> Chart | None:
        def place(record: Record) -> Point:
            return along(key, record.params[key]), _score(record)

        curve = [(along(key, v), s) for v, s in effects[key].curve] if key in effects else []
        series = [*trial_series(scored, place, colour), Series(curve, "line", "front")]
        return chart(axes[key], y, [*series, Series([*map(place, shown)], "mark", colour)])

    def pair(first: str, second: str) -> Chart | None:
        def place(record: Record) -> Point:
            return along(first, record.params[first]), along(second, record.params[second])

        stopped = [place(record) for record in scored if record.outcome.status == "pruned"]
        shades: list[list[Point]] = [[] for _ in SHADES]
        for record in scored:
            if record.outcome.status != "pruned":
                below = _score(scored[0]) - _score(record)
                shades[bisect.bisect_left(_SHADE_ENDS, below)].append(place(record))
        series = [Series(own, "dots", f"shade s{n}") for n, own in enumerate(shades)][::-1]
        mark = Series([*map(place, shown)], "mark", "s0")
        return chart(axes[first], axes[second], [Series(stopped, "crosses", 9), *series, mark])

    pairs = [_KNOWN_PAIR] * (set(_KNOWN_PAIR) <= set(keys))
    pairs += [p for p in itertools.combinations(keys[:_PAIRED], 2) if set(p) != set(_KNOWN_PAIR)]
    return StudySettings(
        winner,
        list(effects.values()),
        list(filter(None, map(single, keys))),
        list(filter(None, itertools.starmap(pair, pairs[:_PAIRED]))),
    )


def _score(record: Record) -> float:
    return 100 * record.outcome.at_best("score")


def _axis(key: str, span: Range, shorten: Callable[[str], str]) -> Axis:
    if span.kind == "choice":
        return Axis(key, names=[shorten(spelt(value)) for value in span.values])
    return Axis(key, span.kind == "loguniform", span.values, whole=span.kind == "int")
