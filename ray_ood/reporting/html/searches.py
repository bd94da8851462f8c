"""Charts of a whole search: all its trials, its best score so far, and its learning curves."""

import itertools
from collections.abc import Callable, Iterator

from ray_ood.evaluation.fairness import GAP_NAMES
from ray_ood.reporting.html.charts import Axis, Chart, Series, chart, words
from ray_ood.reporting.report_data import ReportData
from ray_ood.runs.records import Record, ranked

_WORST = ("worst_identity_group", "worst_group", "inferred_groups", "worst_class")
_MOST_POINTS = 200

Point = tuple[float, float]


def trial_series(
    records: list[Record], place: Callable[[Record], Point], colour: int, name: str = ""
) -> Iterator[Series]:
    """A cross for each trial that was stopped early, and a dot for each that was not."""
    stopped = [place(record) for record in records if record.outcome.status == "pruned"]
    yield Series(stopped, "crosses", colour, name)
    yield Series([place(r) for r in records if r.outcome.status != "pruned"], "dots", colour, name)


def _all_trials(report_data: ReportData, x: str, y: str) -> list[Series]:
    """Each trial's two metrics at its best step, with a ring on each study's winner."""

    def place(record: Record) -> Point:
        return 100 * record.outcome.at_best(x), 100 * record.outcome.at_best(y)

    series: list[Series] = []
    marks = []
    for colour, (name, (_, records)) in enumerate(report_data.studies.items()):
        logged = [r for r in ranked(records) if {x, y} <= r.outcome.evaluations.keys()]
        series += trial_series(logged, place, colour, name)
        chosen = [place(record) for record in logged if record is report_data.chosen.get(name)]
        marks.append(Series(chosen, "mark", colour, name))
    return series + marks


def worst_against_average(report_data: ReportData) -> Chart | None:
    if not (firsts := [record.outcome.evaluations for record in report_data.chosen.values()]):
        return None
    choices = (report_data.rule, *_WORST) if report_data.rule == "worst_environment" else _WORST
    worst = next(name for name in choices if all(name in logged for logged in firsts))
    series = _all_trials(report_data, "accuracy", worst)
    return chart(Axis("average accuracy (%)"), Axis(f"{words(worst)} (%)"), series)


def front(points: list[Point]) -> list[Point]:
    """The points that no other beats in both: a smaller first value, and a larger second."""
    found: list[Point] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not found or point[1] > found[-1][1]:
            found.append(point)
    return found


def accuracy_against_gaps(report_data: ReportData) -> list[Chart]:
    """One for each fairness gap that the trials logged, those with a limit first."""
    charts, limit = [], report_data.limit
    for gap in sorted(GAP_NAMES, key=lambda gap: gap not in limit):
        series = _all_trials(report_data, gap, "accuracy")
        if not (best := front([point for own in series for point in own.points])):
            continue
        lines = [Series(best, "steps", "front", "the front")]
        if gap in limit:
            lines.append(Series([(100 * limit[gap], best[0][1])], "limit", "bound", "the limit"))
        x = Axis(f"{GAP_NAMES[gap]} gap (points)")
        charts.append(Chart(x, Axis("accuracy (%)"), lines + series))
    return charts


def best_against_budget(report_data: ReportData, in_seconds: bool) -> Chart | None:
    series = []
    for colour, (name, (_, records)) in enumerate(report_data.studies.items()):
        costs = (record.seconds if in_seconds else 1 for record in records)
        points: list[Point] = []
        for spent, record in zip(itertools.accumulate(costs), records, strict=True):
            score = 100 * record.outcome.rank[0] if record.outcome.rank and record.eligible else -1
            # A score below zero is that of a trial over the limit.
            if score > points[-1][1] if points else score >= 0:
                points.append((spent, score))
        if points and spent > points[-1][0]:
            points.append((spent, points[-1][1]))
        series.append(Series(points, "steps", colour, name))
    x = Axis("seconds of training") if in_seconds else Axis("trials", whole=True)
    return chart(x, Axis(f"best {words(report_data.rule)} (%)"), series)


def learning_curves(report_data: ReportData) -> list[Chart]:
    """Of each study's winner."""

    def curve(metric: str, title: str, factor: int = 1) -> Chart | None:
        series = []
        for colour, name in enumerate(report_data.studies):
            if record := report_data.chosen.get(name):
                logged = record.outcome.evaluations
                values = [factor * value for value in logged.get(metric, ())]
                points = list(zip(logged["step"], values, strict=False))
                points = points[:: -(-len(points) // _MOST_POINTS) or 1]
                series.append(Series(points, "line", colour, name))
        return chart(Axis("step", whole=True), Axis(title), series)

    charts = [
        curve(report_data.rule, f"{words(report_data.rule)} (%)", 100),
        curve("csv", "conditional spurious variation"),
        curve("train_loss", "training loss"),
    ]
    return list(filter(None, charts))
