"""Views in which a shortcut is one thing: a word, a column, the gaps, or a colour.

A linear head blends such a cue with every honest feature. A small decision tree takes it alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ray_ood.data.dataset import Dataset
from ray_ood.data.preprocessing import Category, Date, Feature, Number, Words
from ray_ood.groups.shortcuts import STRONG, balanced, marked_class, spread_over_classes, strength

# A Chinese character, a word, or a run of marks.
_TOKEN = r"[\u4e00-\u9fff]|\w+|[^\w\s]+"
_VOCABULARY_ROWS, _MOST_TERMS = 2000, 5000
_THUMBNAIL_SIDE = 16
_BLOCK_ROWS = 512
_PARTS_TRIED, _CODES_TRIED, _MOST_CODES = 5, 50, 16
# How much Gini impurity a split must remove, with two classes. One value of a category counts
# for little alone, and a tree on them can only find that category.
_LEAST_GAIN, _LEAST_GAIN_OF_A_VALUE = 0.03, 0.001
# A thumbnail shows the object too, which a second split must not add to the cue.
_LEAST_GAIN_OF_A_COLOUR = 0.08


@dataclass(frozen=True)
class Part:
    """Features that one tree may read together, and the table's column that they encode."""

    places: np.ndarray
    column: str | None = None
    least_gain: float = _LEAST_GAIN


@dataclass(frozen=True)
class Tree:
    part: Part
    tree: Any

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self.tree.classes_)

    def predict_proba(self, vectors: Any) -> np.ndarray:
        return np.asarray(self.tree.predict_proba(vectors[:, self.part.places]))


def correlations(vectors: Any, codes: np.ndarray) -> np.ndarray:
    """Each feature's largest correlation with one of the codes. `vectors` may be sparse."""
    marks = (codes[:, None] == np.unique(codes)).astype(np.float32)
    marks = (marks - marks.mean(0)) / marks.std(0).clip(1e-6)
    mean = np.ravel(vectors.mean(0))
    deviation = np.sqrt((np.ravel((vectors**2).mean(0)) - mean**2).clip(0))
    covariance = np.abs(vectors.T @ marks).max(1) / len(codes)
    return np.asarray(covariance / np.where(deviation > 1e-3, deviation, np.inf))


@dataclass(frozen=True)
class SimpleView:
    name: str
    # From rows as `source` stores them to their features, which may be sparse.
    encode: Callable[[np.ndarray], Any]
    source: Dataset
    parts: Sequence[Part]
    # Cutting the cue out of the view takes each unit with a feature that correlates with it so
    # much. `units` gives each feature's unit. None: the cue cannot be cut out.
    units: np.ndarray | None = None
    likeness: float | np.ndarray = 0.25

    def blocks(self, split: str, rows: np.ndarray) -> Iterator[Any]:
        for start in range(0, len(rows), _BLOCK_ROWS):
            yield self.encode(self.source.stored(split, rows[start : start + _BLOCK_ROWS]))

    def read(self, ids: dict[str, np.ndarray]) -> Any:
        from scipy import sparse

        blocks = [block for split, rows in ids.items() for block in self.blocks(split, rows)]
        return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)

    def fit(self, vectors: Any, label: np.ndarray) -> Tree:
        """The class-balanced tree on the one part that predicts the label best."""
        from sklearn.tree import DecisionTreeClassifier

        signal, weights = np.square(correlations(vectors, label)), balanced(label)
        parts = sorted(self.parts, key=lambda part: -signal[part.places].max())[:_PARTS_TRIED]
        parts += sorted(self.parts, key=lambda part: -signal[part.places].sum())[:_PARTS_TRIED]
        # Codes may tell the label without correlating with it.
        parts += [part for part in self.parts if part.least_gain == _LEAST_GAIN_OF_A_VALUE][
            :_CODES_TRIED
        ]
        trees = []
        for part in {id(part): part for part in parts}.values():
            gain = part.least_gain * 2 / len(np.unique(label))
            tree = DecisionTreeClassifier(
                min_samples_leaf=5, min_impurity_decrease=gain, random_state=0
            )
            own = vectors[:, part.places]
            trees.append((_merit(tree.fit(own, label, weights).predict(own), label), part, tree))
        return Tree(*max(trees, key=lambda scored: scored[0])[1:])

    def without(self, vectors: Any, tree: Tree, guess: np.ndarray) -> Any:
        """The features that are left once the cue is cut out, or None."""
        if self.units is None:
            return None
        gone = correlations(vectors, guess) > self.likeness
        gone[tree.part.places[tree.tree.feature_importances_ > 0]] = True
        kept = np.flatnonzero(~np.isin(self.units, self.units[gone]))
        return vectors[:, kept] if len(kept) else np.zeros((len(guess), 1), np.float32)


def _merit(guess: np.ndarray, label: np.ndarray) -> tuple[bool, float]:
    """A tree that is strong on all classes comes first, then one that best marks a single class."""
    classes = int(label.max()) + 1
    overall = strength(guess, label, classes)
    is_strong = overall >= STRONG
    return is_strong, overall if is_strong else marked_class(guess, label, classes)[1]


def view_names(source: Dataset) -> list[str]:
    """The simple views of a dataset that is not yet embedded."""
    kind, steps = source.manifest.inputs.kind, source.manifest.preprocessing
    if kind != "features":
        return ["words" if kind == "text" else "colours"]
    if "backbone" in source.manifest.origin or not steps or not steps.features:
        return []
    worded = [isinstance(feature, Words) for feature in steps.features]
    has = {
        "columns": not all(worded),
        "gaps": sum(_gap_place(feature) is not None for feature in steps.features) > 1,
        "words": any(worded),
    }
    return [name for name, exists in has.items() if exists]


def simple_view(source: Dataset, name: str, seed: int) -> SimpleView | None:
    """One of `view_names`. None for texts that have no word in common."""
    kind = source.manifest.inputs.kind
    if kind == "text":
        return _words(source, seed)
    return _of_table(source, name) if kind == "features" else _colours(source)


def _gap_place(feature: Feature) -> int | None:
    """Which of a column's features marks a gap."""
    coded = feature.days if isinstance(feature, Date) else feature
    return None if isinstance(coded, Words) or not coded.gaps else coded.width - 1


def _holds_codes(feature: Feature) -> bool:
    """Whether it is a category, or a few whole numbers that may stand for one."""
    if isinstance(feature, Number):
        return len(feature.knots) <= _MOST_CODES and all(knot % 1 == 0 for knot in feature.knots)
    return isinstance(feature, Category)


def _of_table(source: Dataset, name: str) -> SimpleView:
    assert source.manifest.preprocessing
    features = source.manifest.preprocessing.features
    *starts, width = np.cumsum([0, *(feature.width for feature in features)]).tolist()
    units, parts, gaps = np.arange(width), [], []
    for feature, start in zip(features, starts, strict=True):
        places = start + np.arange(feature.width)
        if not isinstance(feature, Words):
            units[places] = start
        if (gap := _gap_place(feature)) is not None:
            gaps.append(start + gap)
        if len(places) and isinstance(feature, Words) == (name == "words"):
            gain = _LEAST_GAIN_OF_A_VALUE if _holds_codes(feature) else _LEAST_GAIN
            parts.append(Part(places, feature.column, gain))
    if name != "gaps":
        # Of other columns, only a copy of the cue goes with it.
        alike = [0.25 if name == "words" and isinstance(f, Words) else 0.9 for f in features]
        likeness = np.repeat(alike, [feature.width for feature in features])
        return SimpleView(name, np.asarray, source, parts, units, likeness)

    def with_count(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([rows, rows[:, gaps].sum(1)])

    # A gap shows in its column's other features too, so every column that has any is one unit.
    units[np.isin(units, units[gaps])] = width
    part = Part(np.array([*gaps, width]))
    return SimpleView(name, with_count, source, [part], np.append(units, width), 0.9)


def _words(source: Dataset, seed: int) -> SimpleView | None:
    """Whether a text holds each word, mark, or pair of them."""
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    def joined(rows: np.ndarray) -> list[str]:
        return [" ".join(filter(None, texts)) for texts in rows]

    counter = CountVectorizer(
        token_pattern=_TOKEN,
        ngram_range=(1, 2),
        min_df=3,
        max_features=_MOST_TERMS,
        binary=True,
        dtype=np.float32,
    )
    ids = spread_over_classes(source.labels("train").label, _VOCABULARY_ROWS, seed)
    try:
        terms = np.arange(len(counter.fit(joined(source.stored("train", ids))).vocabulary_))
    except ValueError:
        return None

    def encode(rows: np.ndarray) -> Any:
        return sparse.csr_array(counter.transform(joined(rows)))

    return SimpleView("words", encode, source, [Part(terms)], terms)


def _colours(source: Dataset) -> SimpleView:
    """The channels and their differences, in each cell of a thumbnail and in the whole image."""

    def encode(rows: np.ndarray) -> np.ndarray:
        if source.manifest.inputs.kind == "images":
            from ray_ood.data.images import decode

            size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
            rows = np.stack([decode(content, size, size, None) for content in rows])
        shape = min(rows.shape[2], _THUMBNAIL_SIDE), min(rows.shape[3], _THUMBNAIL_SIDE)
        cells = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(rows).float(), shape)
        cells = torch.cat([cells, cells - cells.mean(1, keepdim=True)], 1).flatten(2)
        whole = [cells.mean(2), cells.amin(2), cells.amax(2)]
        return np.asarray(torch.cat([*whole, cells.flatten(1)], 1) / 255)

    width = encode(source.stored("train", np.arange(1))).shape[1]
    return SimpleView(
        "colours", encode, source, [Part(np.arange(width), None, _LEAST_GAIN_OF_A_COLOUR)]
    )
