"""The values, ranges, gaps and words of a table's columns that predict the label.

A prepared dataset holds only feature vectors, so each column is read back from its features.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ray_ood.data.preprocessing import Category, Date, Feature, Number, Words
from ray_ood.data.samplers import generator
from ray_ood.evaluation.anonymity import FEWEST_NAMED
from ray_ood.groups.cues.base import Condition, Cue, Sample, flag, split_gain
from ray_ood.groups.cues.columns import Column, best_range, best_values
from ray_ood.groups.cues.text import phrase_condition, phrase_flags
from ray_ood.tables.derived import Derived

# With more values, a column makes too many groups to be the attribute.
_MOST_GROUPS = 12
# A list of codes, or of columns with gaps, must gain so much more than the best simpler rule.
_WORTH_LISTING = 1.25
# A word is part of another's phrase if it is in this share of that word's rows.
_NEARLY_ALWAYS = 0.95


def _numbers(number: Number, block: np.ndarray) -> np.ndarray:
    """The values, clipped to the outer knots, and rid of the rounding of float32."""
    lengths = np.diff(number.knots)
    values = number.knots[0] + block[:, : len(lengths)] @ lengths
    if len(lengths):
        own = lengths[np.clip(np.searchsorted(number.knots, values) - 1, 0, len(lengths) - 1)]
        scale = 10.0 ** (6 - np.ceil(np.log10(own)))
        values = np.rint(values * scale) / scale
    return np.where(block[:, number.width - 1] > 0, np.nan, values) if number.gaps else values


def _column(feature: Number | Date | Category, block: np.ndarray, entity: np.ndarray) -> Column:
    if isinstance(feature, Number):
        return Column(feature.column, _numbers(feature, block))
    if isinstance(feature, Date):
        return Column(feature.column, _numbers(feature.days, block), is_date=True)
    rare = len(feature.values)
    codes = np.column_stack([block[:, :rare], np.full(len(block), 0.5)]).argmax(1)
    # A dataset of format 1 lists even the values that one person has.
    holders = np.bincount(np.unique(entity * (rare + 1) + codes) % (rare + 1))
    codes[holders[codes] < FEWEST_NAMED] = rare
    gaps = block[:, -1] > 0 if feature.gaps else np.zeros(len(block), bool)
    return Column(feature.column, np.where(gaps, np.nan, codes), [*feature.values, "a rare value"])


@dataclass(frozen=True)
class Table:
    """The sample's feature vectors. A benchmark's own have no `features`, and go by number."""

    sample: Sample
    vectors: np.ndarray
    features: list[Feature]

    def _blocks(self) -> Iterator[tuple[Column | Words, slice]]:
        start = 0
        for feature in self.features:
            own, start = slice(start, start + feature.width), start + feature.width
            if isinstance(feature, Words):
                yield feature, own
            else:
                yield _column(feature, self.vectors[:, own], self.sample.entity), own
        for place in range(0 if self.features else self.vectors.shape[1]):
            values = self.vectors[:, place].astype(np.float64)
            yield Column(f"feature {place}", values), slice(place, place + 1)

    def conditions(self) -> Iterator[Condition]:
        for column, own in self._blocks():
            if isinstance(column, Column):
                yield from column.conditions()
            else:
                for word, rows in zip(column.words, self.vectors[:, own].T > 0, strict=True):
                    yield phrase_condition(column.column, word, rows)

    def cues(self, most: int) -> Iterator[Cue]:
        """Each column gives its best values and its gaps, or up to `most` words."""
        sample, columns = self.sample, len(self.features) or self.vectors.shape[1]
        gapped: dict[int, list[tuple[Cue, slice]]] = defaultdict(list)
        for column, own in self._blocks():
            if isinstance(column, Words):
                yield from self._words(column, own, most)
                continue
            for cue in self._values(column, own, columns):
                if cue.kind == "gaps":
                    gapped[sample.class_of(cue.holds)].append((cue, own))
                yield cue
        for marked in gapped.values():
            yield from self._joint_gaps(marked, columns)

    def _joint_gaps(self, marked: list[tuple[Cue, slice]], columns: int) -> Iterator[Cue]:
        """Gaps that point to one class, whichever of several columns they are in."""
        cues, blocks = zip(*marked, strict=True)
        names, rows = [cue.name for cue in cues], np.any([cue.holds for cue in cues], 0)
        if (gain := self.sample.gain(rows)) > _WORTH_LISTING * max(cue.gain for cue in cues):
            yield Cue(
                "gaps",
                ", ".join(names),
                Condition(f"one of {', '.join(names)} is missing", rows),
                gain,
                flags={"drop": flag("drop", *names)} if len(names) < columns else {},
                without=partial(self._shuffled, np.r_[blocks], rows),
                removal="the gaps are shuffled",
                shuffles=True,
            )

    def _values(self, column: Column, own: slice, columns: int) -> Iterator[Cue]:
        sample, name, gaps = self.sample, column.name, column.gaps
        drop = {"drop": flag("drop", name)} if columns > 1 else {}
        found = (best_range if column.categories is None else best_values)(sample, column)
        if found and (codes := column.as_codes()) and (coded := best_values(sample, codes)):
            own_gains = [sample.gain(each.condition.holds) for each in (coded, found)]
            if own_gains[0] > _WORTH_LISTING * own_gains[1]:
                column, found = codes, coded
        if found and sample.beats_chance(found.gain, found.tried * columns):
            flags = dict(drop)
            if found.edges and not column.is_date:
                flags["attribute"] = flag("attribute", Derived(name, edges=found.edges).name)
            elif 0 < len(column.categories or ()) <= _MOST_GROUPS and columns > 1:
                flags["attribute"] = flag("attribute", name)
            shuffled = partial(self._shuffled, own, np.ones(len(sample), bool))
            removal = "the column is shuffled"
            yield Cue(
                "column", name, found.condition, found.gain, name, flags, shuffled, removal, True
            )
        if gaps.holds.any() and sample.beats_chance(gain := sample.gain(gaps.holds), columns):
            flags = {"attribute": flag("attribute", Derived(name).name), **drop}
            shuffled = partial(self._shuffled, own, gaps.holds)
            yield Cue(
                "gaps", name, gaps, gain, name, flags, shuffled, "the gaps are shuffled", True
            )

    def _shuffled(
        self, own: slice | np.ndarray, moving: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Each row takes the column of a random other, if either of the two is `moving`."""
        donors = generator(0).permutation(places)
        donors = np.where(moving[places] | moving[donors], donors, places)
        altered: np.ndarray = self.vectors[places]
        altered[:, own] = self.vectors[:, own][donors]
        return altered

    def _words(self, words: Words, own: slice, most: int) -> Iterator[Cue]:
        """The words' order is lost, so those that come together are listed, the strongest first."""
        sample, present = self.sample, self.vectors[:, own] > 0
        trained, label = present[sample.train], sample.label[sample.train]
        inside = np.stack([trained[label == k].sum(0) for k in range(label.max() + 1)], 1)
        gains = split_gain(inside, np.bincount(label))
        for _ in range(min(most, len(gains))):
            best = int(gains.argmax())
            if not sample.beats_chance(gain := float(gains[best]), len(gains)):
                return
            rows = trained[:, best]
            together = (trained[rows].mean(0) >= _NEARLY_ALWAYS) & (trained[~rows].mean(0) < 0.5)
            places = np.flatnonzero(together).tolist()
            places.sort(key=lambda place: (-gains[place], -len(words.words[place])))
            gains[places], names = 0, [words.words[place] for place in places]
            condition = phrase_condition(words.column, names[0], present[:, best])
            if names[1:]:
                beside = ", ".join(f'"{name}"' for name in names[1:])
                condition = replace(condition, name=f"{condition.name}, with {beside}")
            yield Cue(
                "phrase",
                " ".join(names),
                condition,
                gain,
                words.column,
                phrase_flags(words.column, names),
                partial(self._cleared, own.start + np.array(places)),
                "it is cut out",
            )

    def _cleared(self, features: np.ndarray, places: np.ndarray) -> np.ndarray:
        altered: np.ndarray = self.vectors[places]
        altered[:, features] = 0
        return altered
