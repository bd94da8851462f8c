"""Charts, as the numbers that the page's SVG needs.

A plotting library would cost every command seconds, and draw users' text out of the page's reach.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH, HEIGHT = 340, 220
LEFT, RIGHT, TOP, BOTTOM = 46, 326, 10, 180
_LONGEST_TICK = 12


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    kind: Literal["dots", "crosses", "line", "steps", "mark", "limit"]
    # The study's place in the legend, or the name of a colour in the style sheet.
    colour: int | str
    name: str = ""

    @property
    def style(self) -> str:
        """Its classes in the style sheet. After twelve studies, the colours return in dashes."""
        is_line = self.kind in ("line", "steps")
        kind = "point" if is_line and len(self.points) == 1 else self.kind
        if isinstance(self.colour, str):
            return f"{kind} {self.colour}"
        return f"{kind} c{self.colour % 12}" + " dashed" * (is_line and self.colour >= 12)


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
        if series.kind == "limit":
            return f"M{places[0][0]:g} {TOP}V{BOTTOM}"
        if series.kind in ("dots", "crosses", "mark") or not places[1:]:
            # A dot is a line of no length. Those that coincide are drawn once.
            dots = dict.fromkeys((round(x), round(y)) for x, y in places)
            shape = "m-2-2l4 4m0-4l-4 4" if series.kind == "crosses" else "h0"
            return "".join(f"M{x} {y}{shape}" for x, y in dots)
        turn = "H{:g}V{:g}" if series.kind == "steps" else "L{:g} {:g}"
        return "M{:g} {:g}".format(*places[0]) + "".join(turn.format(*p) for p in places[1:])


def chart(x: Axis, y: Axis, series: Sequence[Series]) -> Chart | None:
    """None where there is nothing to draw."""
    return Chart(x, y, series) if any(own.points for own in series) else None


def words(name: str) -> str:
    return name.replace("_", " ")
