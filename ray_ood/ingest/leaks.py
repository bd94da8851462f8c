"""Finds the input columns that are the label in disguise, or that identify who a row is about.

Only the training rows have a say. Only the suspects of a screening are looked at one by one.
"""

import re
import shlex
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.features import split_words
from ray_ood.errors import UserError
from ray_ood.ingest.copies import text_codes
from ray_ood.ingest.options import TableOptions
from ray_ood.ingest.screening import (
    MANY_VALUES,
    STRONG,
    Sample,
    crosstab,
    identifies_rows,
    sample_values,
    suspects,
)
from ray_ood.tables import Cells

# A column is the label if it gives every class with this precision and recall.
_EXACT = 0.98
# A category that misses more of all rows than this is a strong shortcut, and not the label.
_MOST_SLIPS = 0.01
_FEWEST_IN_CLASS = 5
# Such as `(17, 30]`, `18-30`, `<30` and `50+`.
_BAND = re.compile(r"[\[(<>≤≥].*\d.*|.*\d\s*(-|\N{EN DASH}|to)\s*\W?\d.*|.*\d\+")
_BY_GAPS = "whether it is empty reveals the class"
_BY_TWO_VALUES = "each class goes with one of its two values"
_BY_ONE_VALUE = "whether it holds its commonest value reveals the class"
_BY_CODES = "each of its values goes with one class"
_BY_RANGES = "each class has a range of its own, far from the others"


def check_inputs(
    cells: Cells,
    values: Mapping[str, np.ndarray | None],
    ordered: set[str],
    sample: Sample,
    options: TableOptions,
) -> list[str]:
    """Refuse a leak or an entity among the inputs, unless it is kept. Returns warnings.

    `values` has each column's numbers or codes, or None for a text. `ordered` are the numbers.
    """
    warnings, keep = [], options.keep
    arrays = {column: own for column, own in values.items() if own is not None}
    apart = sample.one_row_an_entity()
    for column in suspects(arrays, apart, shared_only=True):
        own = sample_values(cells, column, arrays[column], column in ordered, apart)
        if identifies_rows(own, apart.label, column in ordered):
            if column not in keep:
                raise UserError(
                    f"Rows that share a value of {column} nearly always share their label, as the "
                    "rows of one patient do. A model could then score well by recognising them. "
                    f"Pass --entity '{column}' to keep such rows in one split, --drop '{column}' "
                    f"if it restates the label, or --keep '{column}' if it is an ordinary input."
                )
            warnings.append(
                f"{column} was kept as an input, and its values recur across the splits with the "
                "same label. The scores may not hold for new values of it."
            )
    counts = np.bincount(sample.label)
    sample = sample.take(np.flatnonzero(counts[sample.label] >= _FEWEST_IN_CLASS))
    if not _can_tell(sample, len(values)):
        return warnings
    texts = [column for column in values if column not in arrays]
    found = {}
    for column in [*suspects(arrays, sample, shared_only=False), *texts]:
        if column in arrays:
            own = sample_values(cells, column, arrays[column], column in ordered, sample)
            how, strong = (
                _in_numbers(own, sample)
                if column in ordered
                else _in_categories(cells, column, own, sample, column in options.category)
            )
        else:
            how, strong = (
                _in_words(column, cells.text(column).take(sample.rows), sample.label),
                False,
            )
        if how or strong:
            found[column] = how
    # Classes that lie apart in several measurements are clusters, and no copy of the label.
    clustered = sum(how in (None, _BY_RANGES) for c, how in found.items() if c in ordered) > 1
    for column, how in found.items():
        if how and column not in keep and not (how == _BY_RANGES and clustered):
            raise UserError(
                f"{column} is the label in disguise: {how}. If it is not known when a prediction "
                f"is made, pass --drop '{column}'. If it is, pass --keep '{column}'."
            )
        warnings.append(
            f"{column} gives the label away: it predicts it almost perfectly. If it is not "
            f"known when a prediction is made, the scores are too high: pass --drop '{column}'."
        )
    return warnings


def _can_tell(sample: Sample, columns: int) -> bool:
    """Whether the rows are too many for any of the columns to match the label by chance."""
    shares = np.unique(sample.label, return_counts=True)[1] / max(1, len(sample.label))
    entropy = -(shares * np.log(shares)).sum()
    return bool(len(np.unique(sample.entity)) * entropy > np.log(columns) + 12)


def _filled(values: np.ndarray, sample: Sample) -> tuple[np.ndarray, Sample]:
    """The rows without the gaps, if that leaves most rows of every class."""
    known = np.flatnonzero(~np.isnan(values))
    sizes = np.bincount(sample.label)
    left = np.bincount(sample.label[known], minlength=len(sizes))
    enough = (left >= np.maximum(sizes / 2, np.minimum(sizes, _FEWEST_IN_CLASS))).all()
    return (values[known], sample.take(known)) if enough else (values, sample)


def _as_codes(values: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
    """Each row's code, and how well the codes give the label if they are few enough to tell."""
    levels, codes = np.unique(values, return_inverse=True)
    few = len(levels) <= len(np.unique(sample.entity)) / 4
    return codes, _worst_class(codes, sample.label) if few else 0.0


def _in_categories(
    cells: Cells, column: str, values: np.ndarray, sample: Sample, declared: bool
) -> tuple[str | None, bool]:
    """How a category restates the label, if it does; and whether it is at least very strong."""
    if _marks_classes(np.isnan(values), sample.label):
        return _BY_GAPS, True
    values, sample = _filled(values, sample)
    codes, score = _as_codes(values, sample)
    if _has_placeholder(codes, sample.label):
        return _BY_ONE_VALUE, True
    if _is_shortcut(codes, sample.label):
        return None, score >= STRONG
    if codes.max() == 1 and _marks_classes(codes == 1, sample.label):
        return _BY_TWO_VALUES, True
    if score < _EXACT:
        return None, score >= STRONG
    # Bands of a measurement are judged as the measurement is. The same goes for a finer category
    # that the user has asked for by name.
    names = cells.text(column).take(sample.rows).drop_null().unique().to_pylist()
    finer = codes.max() >= len(np.unique(sample.label))
    return None if finer and (declared or all(map(_BAND.fullmatch, names))) else _BY_CODES, True


def _in_numbers(values: np.ndarray, sample: Sample) -> tuple[str | None, bool]:
    """How a number restates the label, if it does; and whether it is at least very strong."""
    if _marks_classes(np.isnan(values), sample.label):
        return _BY_GAPS, True
    values, sample = _filled(values, sample)
    label, gaps = sample.label, np.isnan(values)
    (codes, score), classes = _as_codes(values, sample), len(np.unique(label))
    if codes.max() < classes and _is_shortcut(codes, label):
        return None, score >= STRONG
    if _marks_classes(values == 0, label):
        return "whether it is 0 reveals the class", True
    if _has_placeholder(codes, label):
        return _BY_ONE_VALUE, True
    if score >= _EXACT and (codes.max() < classes or _alternates(codes, label)):
        return _BY_CODES, True
    if codes.max() == 1 and _marks_classes(codes == 1, label):
        return _BY_TWO_VALUES, True
    known = np.flatnonzero(~gaps)
    ranges = np.array(
        sorted(
            np.quantile(
                values[known][label[known] == code], [0.01, 0.99], method="nearest"
            ).tolist()
            for code in np.unique(label[known])
        )
    ).reshape(-1, 2)
    between, widths = ranges[1:, 0] - ranges[:-1, 1], ranges[:, 1] - ranges[:, 0]
    # Classes that meet at a threshold are an honest, easy task. Classes far apart are not.
    separate = len(ranges) == classes and not gaps.any() and (between > 0).all()
    if separate and (between > 2 * np.minimum(widths[1:], widths[:-1])).all():
        return _BY_RANGES, True
    return None, score >= STRONG or _neighbours_agree(values, label)


def _has_placeholder(codes: np.ndarray, label: np.ndarray) -> bool:
    """Whether one of many values, such as -1 or `not cancelled`, stands for some of the classes."""
    commonest = codes == np.bincount(codes).argmax()
    return bool(codes.max() >= MANY_VALUES) and _marks_classes(commonest, label)


def _is_shortcut(codes: np.ndarray, label: np.ndarray) -> bool:
    """Whether the codes have more exceptions than slips of the hand would explain."""
    counts = crosstab(codes, label)
    # With fewer codes than classes, it is each class that should keep to one code.
    regular = max(counts.max(0).sum(), counts.max(1).sum())
    return bool(len(label) - regular > max(1, _MOST_SLIPS * len(label)))


def _alternates(codes: np.ndarray, label: np.ndarray) -> bool:
    """Whether a number's values are codes for the classes, which no thresholds would separate."""
    guesses = crosstab(codes, label).argmax(1)
    return bool(np.count_nonzero(np.diff(guesses)) > len(np.unique(label)))


def _worst_class(codes: np.ndarray, label: np.ndarray) -> float:
    """The lowest precision or recall of any class, where each code predicts its commonest one."""
    guess = crosstab(codes, label).argmax(1)[codes]
    size = label.max() + 1
    actual, guessed = np.bincount(label), np.bincount(guess, minlength=size)
    right = np.bincount(label[guess == label], minlength=size)
    return float((right[actual > 0] / np.maximum(actual, guessed)[actual > 0]).min())


def _marks_classes(marked: np.ndarray, label: np.ndarray) -> bool:
    """Whether the marked rows are those of some classes, and the others those of the rest."""
    shares = np.bincount(label, marked) / np.maximum(1, np.bincount(label))
    side = (shares > 0.5)[label]
    return 0 < side.sum() < len(side) and _worst_class(marked * 1, side * 1) >= _EXACT


def _neighbours_agree(values: np.ndarray, label: np.ndarray) -> bool:
    """Whether in every class, a row's neighbour in order of `values` nearly always shares it."""
    ordered = label[np.argsort(values, kind="stable")]
    sizes = np.bincount(ordered)
    agreeing = np.bincount(ordered[1:][ordered[1:] == ordered[:-1]], minlength=len(sizes))
    return bool((agreeing[sizes > 0] / (sizes[sizes > 0] - 1)).min() >= STRONG)


def _in_words(column: str, text: pa.Array, label: np.ndarray) -> str | None:
    """How a text restates the label: by being empty, or by words that belong to one class."""
    if _marks_classes(text.is_null().to_numpy(False), label):
        return _BY_GAPS
    words, rows = split_words(text)
    filled = pc.not_equal(words, "").to_numpy(False)
    each = text_codes(words)
    codes, rows = np.divmod(np.unique((each * len(text) + rows)[filled]), len(text))
    # Only a word that a large part of the smallest class uses can stand for a class.
    smallest = np.unique(label, return_counts=True)[1].min()
    common = np.bincount(codes)[codes] >= max(2 * _FEWEST_IN_CLASS, _EXACT * smallest)
    if not common.any():
        return None
    (used, codes), rows = np.unique(codes[common], return_inverse=True), rows[common]
    sizes = np.bincount(label)
    counts = np.zeros((codes.max() + 1, len(sizes)))
    np.add.at(counts, (codes, label[rows]), 1)
    telling = counts >= _EXACT * np.maximum(sizes, counts.sum(1, keepdims=True))
    if telling.any(0).sum() >= np.count_nonzero(sizes) - 1:
        word = words[int((each == used[telling.any(1).argmax()]).argmax())].as_py()
        flag = shlex.quote(f"{column}~{word}")
        return f"the word '{word}' reveals the class, and --drop {flag} would cut it out"
    return None
