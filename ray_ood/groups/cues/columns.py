"""A column of numbers or categories: its conditions, and the one that best predicts the label."""

import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ray_ood.evaluation.anonymity import FEWEST_NAMED
from ray_ood.groups.cues.base import Condition, Sample, gain, split_gain

_CUE_BINS, _SLICE_BINS = 48, 16
# A range with two ends is harder to read than one with one, so it must gain this much more.
_WORTH_TWO_ENDS = 1.25
# With more classes, only those with the most rows are given their own set of values.
_MOST_CLASSES = 20
_MOST_LISTED = 6
# Whole numbers with up to this many values may be codes, so a slice may name one.
_MOST_CODES = 32
# A category with a longer value is taken for text, which a page must not quote.
_MOST_WORDS = 4


@dataclass(frozen=True)
class Column:
    """`values` are numbers, days since 1970, or places in `categories`. NaN is a gap."""

    name: str
    values: np.ndarray
    categories: Sequence[str] | None = None
    is_date: bool = False

    def spelt(self, value: float) -> str:
        if self.categories is not None:
            return self.categories[int(value)]
        if self.is_date:
            return str(datetime.date(1970, 1, 1) + datetime.timedelta(math.ceil(value)))
        return f"{value:.15g}"

    def edges(self, bins: int, rows: slice = slice(None)) -> np.ndarray:
        """Round numbers that cut these rows into bins of about equal size."""
        known = np.sort(self.values[rows][np.isfinite(self.values[rows])])
        if len(known) < 2 * FEWEST_NAMED:
            return np.empty(0)
        # No edge lies among the outermost values, which may be one person's.
        places = np.linspace(FEWEST_NAMED - 1, len(known) - FEWEST_NAMED, bins + 1).astype(int)
        marks = np.unique(known[places])
        if len(levels := np.unique(known[places[0] : places[-1] + 1])) <= bins:
            marks = levels
        below = known[np.searchsorted(known, marks[1:]) - 1]
        # A value that many rows share is an edge itself. Elsewhere any number near it will do.
        shared = np.searchsorted(known, below, "right") - np.searchsorted(known, below)
        lows = np.where(shared >= len(known) / bins / 2, below, marks[:-1])
        edges = np.array([*map(_roundest, lows.tolist(), marks[1:].tolist())])
        return np.unique(np.ceil(edges) if self.is_date else edges)

    def between(self, low: float, high: float) -> Condition:
        """From `low` to under `high`, either of which may be infinite."""
        rows = (self.values >= low) & (self.values < high)
        inside = self.values[rows]
        if len(inside) >= FEWEST_NAMED and inside.min() == inside.max() and not self.is_date:
            return Condition(f"{self.name} = {self.spelt(inside[0])}", rows)
        if math.isinf(high):
            return Condition(f"{self.name} >= {self.spelt(low)}", rows)
        lower = "" if math.isinf(low) else f"{self.spelt(low)} <= "
        return Condition(f"{lower}{self.name} < {self.spelt(high)}", rows)

    def among(self, values: Sequence[float]) -> Condition:
        names = [self.spelt(value) for value in values]
        more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
        which = (
            f"is one of {', '.join(names[:_MOST_LISTED])}{more}" if names[1:] else f"= {names[0]}"
        )
        masked = f"{self.name} has a certain value" if self._is_text else None
        return Condition(f"{self.name} {which}", np.isin(self.values, values), masked)

    @cached_property
    def _is_text(self) -> bool:
        """A column of a few distinct sentences is read as a category."""
        return any(len(name.split()) > _MOST_WORDS for name in self.categories or ())

    def as_codes(self) -> "Column | None":
        """A column of a few whole numbers as a category. A rare one counts as a gap."""
        levels, counts = np.unique(self.values[~np.isnan(self.values)], return_counts=True)
        if self.categories is not None or self.is_date or (levels % 1).any():
            return None
        if not 2 < len(levels) <= _MOST_CODES:
            return None
        levels = levels[counts >= FEWEST_NAMED]
        codes = np.where(np.isin(self.values, levels), levels.searchsorted(self.values), np.nan)
        return Column(self.name, codes, [*map(self.spelt, levels.tolist())])

    @property
    def gaps(self) -> Condition:
        return Condition(f"{self.name} is missing", np.isnan(self.values))

    def conditions(self) -> Iterator[Condition]:
        """What a slice may say of this column."""
        if (gaps := self.gaps).holds.any():
            yield from (gaps, Condition(f"{self.name} is given", ~gaps.holds))
        levels, counts = np.unique(self.values[~gaps.holds], return_counts=True)
        codes = len(levels) <= _MOST_CODES and not self.is_date and (levels % 1 == 0).all()
        if self.categories is not None or codes:
            for level, count in zip(levels.tolist(), counts.tolist(), strict=True):
                if count >= 2 * FEWEST_NAMED:
                    yield self.among([level])
                if len(levels) > 2 and count > len(self.values) / 4:
                    others = ~gaps.holds & (self.values != level)
                    masked = f"{self.name} lacks a certain value" if self._is_text else None
                    yield Condition(f"{self.name} != {self.spelt(level)}", others, masked)
        if self.categories is None:
            for edge in self.edges(_SLICE_BINS).tolist():
                yield from (self.between(edge, math.inf), self.between(-math.inf, edge))


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits above `low`, and at most `high`."""
    top = math.ceil(math.log10(max(abs(low), abs(high))))
    for exponent in range(top, top - 16, -1):
        steps = math.floor(high / 10.0**exponent + 1e-9)
        if low < (edge := float(f"{steps}e{exponent}")) <= high:
            return edge
    return high


@dataclass(frozen=True)
class Found:
    """The best of `tried` conditions on a column. `edges` are those of a range."""

    condition: Condition
    gain: float
    tried: float
    edges: tuple[float, ...] = ()


def _whole_gain(counts: np.ndarray) -> float:
    """Of all of a column's bins, less Akaike's penalty. With many classes, no one rule shows it."""
    used = [np.count_nonzero(counts.sum(axis)) - 1 for axis in (0, 1)]
    return float(gain(counts)) - used[0] * used[1]


def best_range(sample: Sample, column: Column) -> Found | None:
    """Among the rows that have a value. The cue is the smaller side of a single edge."""
    edges = column.edges(_CUE_BINS, sample.train)
    if not len(edges):
        return None
    bins = np.where(np.isnan(column.values), len(edges) + 1, np.digitize(column.values, edges))
    counts = sample.counts(bins, len(edges) + 2)[:-1]
    below, total = counts.cumsum(0)[:-1], counts.sum(0)
    gains = split_gain(below, total)
    at = int(gains.argmax())
    best, tried = float(gains[at]), float(len(edges))
    ends = (-math.inf, edges[at]) if 2 * below[at].sum() < total.sum() else (edges[at], math.inf)
    if len(edges) > 1 and len(total) <= _MOST_CLASSES:
        lows, highs = np.triu_indices(len(edges), 1)
        gains = split_gain(below[highs] - below[lows], total)
        at = int(gains.argmax())
        if gains[at] > _WORTH_TWO_ENDS * best + math.log(len(edges)):
            best, tried, ends = float(gains[at]), len(gains), (edges[lows[at]], edges[highs[at]])
    finite = tuple(float(end) for end in ends if math.isfinite(end))
    return Found(column.between(*ends), max(best, _whole_gain(counts)), tried, finite)


def best_values(sample: Sample, column: Column) -> Found | None:
    """The values that go most with one class, or least. Each must pay for being chosen."""
    size = len(column.categories or ())
    counts = sample.counts(np.nan_to_num(column.values, nan=size), size + 1)[:-1]
    present, total = np.flatnonzero(counts.any(1)), counts.sum(0)
    if len(present) < 2:
        return None
    counts, rows = counts[present], counts[present].sum(1)
    best, chosen = -math.inf, present[:0]
    costs = np.arange(len(present) - 1) * math.log(len(present))
    for k in np.argsort(-total)[: _MOST_CLASSES if len(total) > 2 else 1]:
        scores = (counts[:, k] - rows * total[k] / total.sum()) / np.sqrt(rows)
        for order in (np.argsort(scores), np.argsort(-scores)):
            inside = counts[order].cumsum(0)[:-1]
            # Of two descriptions of one split, the one of fewer rows wins.
            gains = split_gain(inside, total) - costs - 1e-6 * inside.sum(1) / total.sum()
            if gains.max() > best:
                best, chosen = float(gains.max()), present[order[: gains.argmax() + 1]]
    return Found(column.among(chosen.tolist()), max(best, _whole_gain(counts)), len(present))
