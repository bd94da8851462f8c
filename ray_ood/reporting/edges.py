"""Notices a winner at the edge of a range, and writes the command that widens the range."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ray_ood.config.files import one_line
from ray_ood.config.settings import Range
from ray_ood.errors import UserError
from ray_ood.reporting.report_data import ReportData
from ray_ood.reporting.terminal.tables import spelt
from ray_ood.runs.experiment import EXPERIMENT, read_own
from ray_ood.runs.records import Record, ranked
from ray_ood.search.saturation import saturation
from ray_ood.training.idle import idle_settings
from ray_ood.training.study import Study

_EDGE = 0.05
_FEWEST_ADDED = 8


@dataclass(frozen=True)
class Edge:
    key: str
    value: Any
    side: str
    wider: Range


def edge_warnings(study: Study, records: list[Record], winner: int | None = None) -> Iterator[str]:
    """`winner` is the chosen trial's number. The default is the one with the highest score."""
    for edge in _edges(study, records, winner):
        ends = study.ranges[edge.key].values
        yield (
            f"{study.name}: the best {edge.key}, {spelt(edge.value)}, is at the {edge.side} edge "
            f"of its range, {spelt(min(ends))} to {spelt(max(ends))}. A wider range may do better."
        )


def edge_advice(report_data: ReportData, name: str) -> list[str]:
    """A study's warnings, and last the command that acts on them."""
    winner = report_data.results["methods"][name].get("trial")
    warnings = list(edge_warnings(*report_data.studies[name], winner))
    if command := widening_command(report_data, name):
        warnings.append(f"To widen it and add trials, keeping those that are done:  {command}")
    return warnings


def widening_command(report_data: ReportData, name: str) -> str | None:
    """Continues the study from the run's own experiment, which holds every earlier override."""
    study, records = report_data.studies[name]
    edges = list(_edges(study, records, report_data.results["methods"][name].get("trial")))
    folder = report_data.run.folder
    if not edges:
        return None
    if name in (read_own(folder) or {}).get("methods", {}):
        words = ["ray-ood", "tune", str(folder / EXPERIMENT), "--method", name]
    elif commands := report_data.about.commands:  # The file of that name is the user's.
        words = shlex.split(commands[-1])[:-2]
        words = words[: words.index("--restart")] if "--restart" in words else words
    else:
        return None
    changes: dict[str, object] = {edge.key: edge.wider.written() for edge in edges}
    changes["search.trials"] = len(records) + max(_FEWEST_ADDED, len(records) // 2)
    overrides = [f"methods.{name}.{key}={one_line(value)}" for key, value in changes.items()]
    return shlex.join([*words, *overrides, "--out", str(folder)])


def _edges(study: Study, records: list[Record], winner: int | None) -> Iterator[Edge]:
    # Where most trials tie, the winner's place in a range says nothing.
    if len(scored := ranked(records)) < 2 or saturation(records):
        return
    params = next((record for record in scored if record.number == winner), scored[0]).params
    unread = {"training.seed", *idle_settings(study.trial(params))}
    for key, span in study.ranges.items():
        if key in unread or (side := _side(span, params[key])) is None:
            continue
        # A range that ends at its setting's own limit cannot be widened.
        for end in _further(span, side):
            if _can_take(study, params | {key: end}):
                yield Edge(key, params[key], side, _extended(span, end))
                break


def _side(span: Range, value: Any) -> str | None:
    numbers = all(type(option) in (int, float) for option in span.values)
    if not numbers or (span.kind == "choice" and len(span.values) < 3):
        return None
    share, near = span.share(value), _EDGE if span.options() is None else 0
    return "lower" if share <= near else "upper" if share >= 1 - near else None


def _further(span: Range, side: str) -> Iterator[float]:
    """New ends for the range: about half as long again, and then ever shorter steps."""
    ordered = sorted(span.values, reverse=side == "upper")
    end, inner = ordered[0], ordered[1]
    whole = span.options() is not None and all(isinstance(option, int) for option in ordered)
    reach = 1 if span.kind == "choice" else 0.5
    for halvings in range(10):
        step = reach / 2**halvings
        if span.kind == "loguniform":
            decades = math.log10(end / inner) * reach
            new = end * 10 ** (math.copysign(math.ceil(abs(decades)), decades) / 2**halvings)
        elif span.kind == "choice" and min(ordered) > 0:
            new = end * (end / inner) ** step
        else:
            new = end + (end - inner) * step
        new = (math.ceil if side == "upper" else math.floor)(new) if whole else float(f"{new:.3g}")
        if (new - end) * (end - inner) > 0:
            yield new


def _extended(span: Range, end: float) -> Range:
    values = sorted([*span.values, end])
    return replace(span, values=tuple(values if span.kind == "choice" else values[::2]))


def _can_take(study: Study, params: dict[str, Any]) -> bool:
    try:
        study.trial(params)
    except UserError:
        return False
    return True
