"""A model's scores: the class that each column speaks for, and what they predict."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ray_ood.auditing.predictions import Classes
from ray_ood.data.labels import FEWEST_JUDGED
from ray_ood.errors import UserError
from ray_ood.evaluation.metrics import auroc, rows_by_code
from ray_ood.evaluation.positives import yes_class
from ray_ood.tables import affirms

# How `predict` names its columns.
_OWN_COLUMN = re.compile(r"probability[_ ](.+)", re.IGNORECASE | re.DOTALL)
# The point of `xgb_2.0` is part of a number, and separates nothing.
_SEPARATOR = re.compile(r"[\s_:=(\[]|(?<!\d)\.|\.(?!\d)")
# After one of these words, even `1` or `a` is a class, and not the number of a model or a fold.
_BEFORE_A_CLASS = re.compile(
    r"p|pr|prob|probs|proba|probability|logit|logits|class|label|y|is|pred|conf|confidence"
)
_NEGATIONS = {"no", "non", "not", "anti", "without", "never", "un"}
# Predictions that follow a score this closely show which class it speaks for.
_FOLLOWS = 0.9
_INFORMS = 0.75
# What rounding in a file may add to the probabilities of a row.
_SLACK = 0.02
# Rounding may put this share of the rows on the threshold itself, with either prediction.
_MOST_TIED = 0.25
_MOST_DECIMALS = 6
_LEAST_PROBABILITY = 1e-15


def own_columns(columns: Sequence[str]) -> list[str]:
    """The columns of probabilities that `predict` writes."""
    return [name for name in columns if _OWN_COLUMN.fullmatch(name)]


def _endings(column: str, classes: Classes) -> Iterator[tuple[list[str], str, int]]:
    """Each class with which the name ends, the longest first, after the words before it."""
    for start in [0, *(match.end() for match in _SEPARATOR.finditer(column))]:
        for ending in (column[start:], column[start:].rstrip(")]")):
            if ending and (code := classes.code(ending)) >= 0:
                yield re.findall(r"[^\W_]+", column[:start].casefold()), ending, code


def named_class(column: str, classes: Classes) -> tuple[int | None, bool]:
    """The class that a name suggests, if any, and whether it clearly means that class.

    `fraud`, `xgb_fraud` and `P(y=1)` are clear. `fold_0`, `model_b` and `p_not_fraud` are not.
    """
    for words, ending, code in _endings(column, classes):
        if _NEGATIONS.intersection(words[-2:]) or words[:2] == ["1", "p"]:
            return (1 - code if len(classes.names) == 2 else None), False
        is_word = len(ending) > 2 and ending[0].isalpha() and affirms(ending) is None
        return code, not words or is_word or bool(_BEFORE_A_CLASS.fullmatch(words[-1]))
    return None, False


def _common_start(columns: Sequence[str]) -> str:
    places = itertools.takewhile(
        lambda letters: len(set(letters)) == 1, zip(*columns, strict=False)
    )
    return "".join(letters[0] for letters in places)


def shared_prefix(columns: Sequence[str]) -> str:
    """What the names have in common up to a separator, such as `p_` of `p_moth` and `p_mite`."""
    common = _common_start(columns)
    return common[: max((match.end() for match in _SEPARATOR.finditer(common)), default=0)]


def by_class(columns: Sequence[str], classes: Classes) -> tuple[Classes, list[str]]:
    """The model's classes, some of which may have no row, and the column of each in their order."""
    prefixes = [shared_prefix(columns), _common_start(columns)]
    if len(own_columns(columns)) == len(columns):
        prefixes.insert(0, "probability_")
    stems = [[column[len(prefix) :] for column in columns] for prefix in prefixes]
    readings = [_codes(own, classes) for own in stems]
    readings.append([next((k for *_, k in _endings(c, classes)), -1) for c in columns])
    every = list(range(len(classes.names)))
    for own, codes in zip([*stems, stems[0]], readings, strict=True):
        if sorted(code for code in codes if code >= 0) == every:
            extra = [place for place, code in enumerate(codes) if code < 0]
            places = [*map(codes.index, every), *extra]
            others = [classes.by_number(own[place]) or columns[place] for place in extra]
            return classes.extended(others), [columns[place] for place in places]
    code = next(code for code in every if readings[-1].count(code) != 1)
    raise UserError(
        "With several --score columns, exactly one must end in each class's name, and "
        f"{readings[-1].count(code)} end in '{classes.names[code]}'. Name them as in "
        f"probability_{classes.names[code]}."
    )


def _codes(stems: Sequence[str], classes: Classes) -> list[int]:
    """An exact name wins: beside `p_a`, the column `p_A` scores another class."""
    exact = set(stems) & set(classes.names)
    codes = [classes.code(stem) if stem else -1 for stem in stems]
    return [
        -1 if code >= 0 and stem not in exact and classes.names[code] in exact else code
        for stem, code in zip(stems, codes, strict=True)
    ]


@dataclass(frozen=True)
class ClassScores:
    """`of(k)` gives every row's score for class k, so that no rows by classes array is needed.

    `owner` is the class of a single column, which the other classes mirror.
    """

    of: Callable[[int], np.ndarray]
    classes: int
    # Whether all scores lie between 0 and 1, and the sum of each row's.
    bounded: bool
    total: np.ndarray
    largest: np.ndarray
    owner: int | None = None

    @classmethod
    def single(cls, score: np.ndarray, classes: int, owner: int) -> "ClassScores":
        bounded = bool(score.min() >= 0 and score.max() <= 1)
        rest = 1 - score if bounded else -score
        largest = np.where(score >= rest, owner, int(owner == 0))
        return cls(
            lambda k: score if k == owner else rest, classes, bounded, score + rest, largest, owner
        )

    @classmethod
    def several(cls, of: Callable[[int], np.ndarray], classes: int) -> "ClassScores":
        top = of(0)
        total, largest, least = top.copy(), np.zeros(len(top), np.int64), top.min()
        for code in range(1, classes):
            score = of(code)
            largest[score > top] = code
            top, total, least = np.maximum(top, score), total + score, min(least, score.min())
        return cls(of, classes, bool(least >= 0 and top.max() <= 1), total, largest)

    @property
    def are_probabilities(self) -> bool:
        return self.bounded and bool(np.abs(self.total - 1).max() <= _SLACK)

    def chosen(self, codes: np.ndarray) -> np.ndarray:
        """Each row's score for the class that `codes` gives it."""
        scores = np.zeros(len(codes))
        for code in np.unique(codes[codes >= 0]).tolist():
            np.copyto(scores, self.of(code), where=codes == code)
        return scores

    def losses(self, label: np.ndarray) -> np.ndarray | None:
        """Each row's cross-entropy. None unless every class has its probability."""
        if not self.are_probabilities or (self.owner is not None and self.classes > 2):
            return None
        return np.asarray(np.log(self.total / np.maximum(self.chosen(label), _LEAST_PROBABILITY)))

    def predictions(self, threshold: float | None, positive: int | None) -> np.ndarray:
        if threshold is None and self.owner is None:
            return self.largest
        if self.classes > 2:
            raise UserError(
                "With more than two classes, a threshold or a single score cannot choose a "
                "class. Name the predicted classes with --prediction, or give a --score for each "
                "class."
            )
        if threshold is None and not self.are_probabilities:
            raise UserError(
                "The scores are not probabilities, so the default threshold of 0.5 does not "
                "apply. Pass --threshold, or name the predicted classes with --prediction."
            )
        owner = (positive or 0) if self.owner is None else self.owner
        above = self.of(owner) >= (0.5 if threshold is None else threshold)
        return np.where(above, owner, 1 - owner)

    def explain(self, prediction: np.ndarray, attribute: np.ndarray | None = None) -> bool:
        """Whether some threshold, or some bias for each class, turns the scores into `prediction`.

        That is how `predict` decides, whose prediction need not have the largest probability.
        Each attribute with many rows may have a threshold of its own.
        """
        known, parts = prediction >= 0, [prediction >= 0]
        if attribute is not None:
            large = np.bincount(attribute)[attribute] >= 2 * FEWEST_JUDGED
            parts = [*rows_by_code(np.where(known, large * (attribute + 1), -1)).values()]

        def is_cut(score: np.ndarray) -> bool:
            return all(_is_cut(score[rows], prediction[rows] == 1) for rows in parts)

        if self.owner is not None and self.classes > 2:
            # The other classes' scores are not known, so only a close agreement can be asked for.
            return self._agreement(prediction, self.owner) >= _FOLLOWS
        if self.owner is not None:
            return is_cut(self.of(1))
        if (prediction == self.largest)[known].all():
            return True
        if self.classes == 2:
            first, second = self.of(0), self.of(1)
            return is_cut(second) or is_cut(second - first)
        if not self._biases_explain(prediction):
            return False
        # Scores that are the same in every row would fit any predictions.
        areas = [self._agreement(prediction, k) for k in np.unique(prediction[known]).tolist()]
        return bool(np.mean(areas) >= _INFORMS)

    def _agreement(self, prediction: np.ndarray, code: int) -> float:
        """How well a class's score ranks the rows that are predicted as it, by AUROC."""
        says = prediction == code
        return 1.0 if says.all() or not says.any() else float(auroc(self.of(code), says))

    def _biases_explain(self, prediction: np.ndarray) -> bool:
        """No row may be predicted as k where j leads it by more than in a row predicted as j."""
        rows = np.flatnonzero(prediction >= 0)
        rows = rows[np.argsort(prediction[rows], kind="stable")]
        predicted, starts = np.unique(prediction[rows], return_index=True)
        own = self.chosen(prediction)[rows]
        rounding = _rounding(own)

        def logit(score: np.ndarray) -> np.ndarray:
            return np.log(np.maximum(score, 1e-300)) if self.bounded else score

        most = logit(own + rounding)
        leads = np.stack(
            [
                np.minimum.reduceat(most - logit(self.of(code)[rows] - rounding), starts)
                for code in predicted.tolist()
            ]
        )
        return bool((leads + leads.T >= 0).all())


def _is_cut(score: np.ndarray, is_above: np.ndarray) -> bool:
    if is_above.all() or not is_above.any():
        return True
    lowest, highest = score[is_above].min(), score[~is_above].max()
    few_tied = (score == lowest).sum() <= max(2, _MOST_TIED * len(score))
    return bool(lowest > highest or (lowest == highest and few_tied))


def _rounding(scores: np.ndarray) -> float:
    """How far the file's rounding may have moved a score."""
    for decimals in range(1, _MOST_DECIMALS + 1):
        if np.abs(scores.round(decimals) - scores).max() < 1e-7:
            return 0.51 * 10.0**-decimals
    return 10.0**-_MOST_DECIMALS


def owner_of(
    column: str,
    score: np.ndarray,
    classes: Classes,
    positive: int | None,
    prediction: np.ndarray | None,
) -> int:
    """The class of a single score. The true labels get no say: that would cheat."""
    names = classes.names
    named, is_clear = named_class(column, classes)
    if named is not None and is_clear:
        if len(names) > 2 and positive not in (None, named):
            raise UserError(
                f"{column} scores '{names[named]}', which is not the positive class. "
                "Give that class's --score."
            )
        return named
    if len(names) == 2 and prediction is not None and 0 < (prediction == 1).sum() < len(score):
        rises = float(auroc(score, prediction == 1))
        if max(rises, 1 - rises) >= _FOLLOWS:
            return int(rises > 0.5)
    if positive is not None:
        return positive
    owner = yes_class(names)
    if owner is None or named not in (None, owner):
        raise UserError(
            f"Cannot tell which class {column} scores. Name that class, as in --positive "
            f"'{names[-1]}'."
        )
    return owner
