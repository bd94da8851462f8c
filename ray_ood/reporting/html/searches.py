"""What the trials say: charts of the whole search, and the effect of each setting.

A plotting library would cost every command seconds, and draw users' text out of the page's reach.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ray_ood.reporting.html.paths import Shortener
from ray_ood.reporting.report_data import ReportData
from ray_ood.reporting.terminal.tables import spelt
from ray_ood.runs.records import Record, ranked
from ray_ood.search.optuna_study import importances

WIDTH, HEIGHT = 340, 220
LEFT, RIGHT, TOP, BOTTOM = 46, 326, 10, 180
_LONGEST_TICK = 12
_WORST = ("worst_identity_group", "worst_group", "inferred_groups", "worst_class")
_MOST_POINTS = 200


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    kind: Literal["dots", "line", "steps", "mark"]
    # The study's place in the legend.
    colour: int
    name: str = ""


@dataclass(frozen=True)
class Axis:
    """`names` makes it an axis of options, which stand at 0, 1, 2 and so on."""

    title: str
    log: bool = False
    span: tuple[float, float] | None = None
    names: Sequence[str] = ()
    whole: bool = False


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: int, stop: int) -> None:
        self.axis, self.start, self.stop = axis, start, stop
        span = (-0.4, len(axis.names) - 0.6) if axis.names else axis.span
        low, high = map(self._bent, span or (min(values), max(values)))
        margin = 0.04 * (high - low) or 0.05 * abs(low) or 1
        self.low, self.high = low - margin, high + margin

    def _bent(self, value: float) -> float:
        return math.log10(value) if self.axis.log else value

    def __call__(self, value: float) -> float:
        share = (self._bent(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.stop - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.axis.names:
            short = [
                n if len(n) <= _LONGEST_TICK else f"…{n[-_LONGEST_TICK:]}" for n in self.axis.names
            ]
            return [(self(i), name) for i, name in enumerate(short)][:: -(-len(short) // 5)]
        if self.axis.log:
            powers = range(math.floor(self.low), math.ceil(self.high) + 1)
            leads = (1,) if self.high - self.low > 1.9 else (1, 2, 5)
            values = [lead * 10.0**power for power in powers for lead in leads]
            values = [value for value in values if self.low <= self._bent(value) <= self.high]
            values = values[:: -(-len(values) // 6)] if values[1:] else list(self.axis.span or ())
        else:
            size = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
            step = next(size * n for n in (1, 2, 5, 10) if (self.high - self.low) / (size * n) <= 6)
            step = max(step, 1) if self.axis.whole else step
            first, last = math.ceil(self.low / step), math.floor(self.high / step)
            values = [step * index for index in range(first, last + 1)]
        return [(self(value), f"{value:.6g}") for value in values]


class Chart:
    def __init__(self, x: Axis, y: Axis, series: Sequence[Series]) -> None:
        self.x, self.y, self.series = x, y, [own for own in series if own.points]
        xs, ys = zip(*(point for own in self.series for point in own.points), strict=True)
        self.across, self.up = _Scale(x, xs, LEFT, RIGHT), _Scale(y, ys, BOTTOM, TOP)

    def path(self, series: Series) -> str:
        places = [(self.across(x), self.up(y)) for x, y in series.points]
        if series.kind in ("dots", "mark") or not places[1:]:
            # A dot is a line of no length. Those that coincide are drawn once.
            dots = dict.fromkeys((round(x), round(y)) for x, y in places)
            return "".join(f"M{x} {y}h0" for x, y in dots)
        turn = "H{:g}V{:g}" if series.kind == "steps" else "L{:g} {:g}"
        return "M{:g} {:g}".format(*places[0]) + "".join(turn.format(*p) for p in places[1:])


def chart(x: Axis, y: Axis, series: Sequence[Series]) -> Chart | None:
    """None where there is nothing to draw."""
    return Chart(x, y, series) if any(own.points for own in series) else None


def words(name: str) -> str:
    return name.replace("_", " ")


def _each(
    report_data: ReportData, make: Callable[[list[Record], int, str], Series]
) -> list[Series]:
    """`make` is given a study's trials, the best first."""
    return [
        make(scored, colour, name)
        for colour, (name, (_, records)) in enumerate(report_data.studies.items())
        if (scored := ranked(records))
    ]


def worst_against_average(report_data: ReportData) -> Chart | None:
    scored = [ranked(records) for _, records in report_data.studies.values()]
    if not (firsts := [records[0].outcome.evaluations for records in scored if records]):
        return None
    choices = (report_data.rule, *_WORST) if report_data.rule == "worst_environment" else _WORST
    worst = next(name for name in choices if all(name in logged for logged in firsts))

    def points(records: list[Record]) -> list[tuple[float, float]]:
        return [
            (100 * r.outcome.at_best("accuracy"), 100 * r.outcome.at_best(worst)) for r in records
        ]

    series = _each(report_data, lambda records, *own: Series(points(records), "dots", *own))
    series += _each(report_data, lambda records, *own: Series(points(records[:1]), "mark", *own))
    return chart(Axis("average accuracy (%)"), Axis(f"{words(worst)} (%)"), series)


def best_against_budget(report_data: ReportData, in_seconds: bool) -> Chart | None:
    series = []
    for colour, (name, (_, records)) in enumerate(report_data.studies.items()):
        costs = (record.seconds if in_seconds else 1 for record in records)
        points: list[tuple[float, float]] = []
        for spent, record in zip(itertools.accumulate(costs), records, strict=True):
            score = 100 * record.outcome.rank[0] if record.outcome.rank else -1
            if score > (points[-1][1] if points else -1):
                points.append((spent, score))
        if points and spent > points[-1][0]:
            points.append((spent, points[-1][1]))
        series.append(Series(points, "steps", colour, name))
    x = Axis("seconds of training") if in_seconds else Axis("trials", whole=True)
    return chart(x, Axis(f"best {words(report_data.rule)} (%)"), series)


def learning_curves(report_data: ReportData) -> list[Chart]:
    """Of each study's best trial."""

    def curve(metric: str, title: str, factor: int = 1) -> Chart | None:
        def line(records: list[Record], colour: int, name: str) -> Series:
            logged = records[0].outcome.evaluations
            values = [factor * value for value in logged.get(metric, ())]
            points = list(zip(logged["step"], values, strict=False))
            return Series(points[:: -(-len(points) // _MOST_POINTS) or 1], "line", colour, name)

        return chart(Axis("step", whole=True), Axis(title), _each(report_data, line))

    charts = [
        curve("score", f"{words(report_data.rule)} (%)", 100),
        curve("csv", "conditional spurious variation"),
        curve("train_loss", "training loss"),
    ]
    return list(filter(None, charts))


@dataclass(frozen=True)
class Effect:
    key: str
    best: str
    importance: float | None
    chart: Chart | None


def effects(report_data: ReportData, name: str) -> list[Effect]:
    """The most important setting first."""
    study, records = report_data.studies[name]
    if not study.ranges or not (scored := ranked(records)):
        return []
    shares, colour = importances(study, records), list(report_data.studies).index(name)
    found, shorten = [], Shortener([report_data])
    for key, span in study.ranges.items():
        if span.kind == "choice":
            x = Axis(key, names=[shorten(spelt(value)) for value in span.values])
            places = [span.values.index(record.params[key]) for record in scored]
        else:
            x = Axis(key, span.kind == "loguniform", span.values, whole=span.kind == "int")
            places = [record.params[key] for record in scored]
        points = [
            (p, 100 * r.outcome.at_best("score")) for p, r in zip(places, scored, strict=True)
        ]
        series = [Series(points, "dots", colour), Series(points[:1], "mark", colour)]
        drawn = chart(x, Axis(f"{words(report_data.rule)} (%)"), series)
        found.append(Effect(key, spelt(scored[0].params[key]), shares.get(key), drawn))
    return sorted(found, key=lambda effect: -(effect.importance or 0))
