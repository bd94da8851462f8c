"""Slices: rules of up to three conditions under which a model fails.

Rules are sought by a beam search on one half of the entities, and tested on the other. A slice must
have more errors than rows of the same classes have elsewhere, so a hard class is not a slice.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ray_ood.data.samplers import generator
from ray_ood.evaluation.anonymity import FEWEST_NAMED
from ray_ood.evaluation.intervals import wilson
from ray_ood.groups.cues.base import Condition

_MOST_CONDITIONS, _MOST_SLICES, _BEAM = 3, 5, 16
_SCREENED, _MOST_CLASSES = 600, 8
_FEWEST_ROWS = 4
# The chance that errors without a pattern give any slice at all.
_FALSE_ALARM = 0.025

Rule = tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """`scored` marks the rows of the rule that played no part in finding it, one an entity."""

    conditions: Sequence[Condition]
    holds: np.ndarray
    scored: np.ndarray
    # How many rules were tested. The intervals hold for all of them together.
    tested: int

    def entry(self, correct: np.ndarray) -> dict[str, Any]:
        """As the JSON of `diagnose` and `audit` gives it."""
        rows, accuracy = int(self.scored.sum()), float(correct[self.scored].mean())
        z = NormalDist().inv_cdf(1 - 0.025 / self.tested)
        return {
            "name": " and ".join(condition.name for condition in self.conditions),
            "n": rows,
            "accuracy": accuracy,
            "interval": wilson(accuracy, rows, z),
            "rows": int(self.holds.sum()),
        }


def find_slices(
    conditions: Iterable[Condition],
    correct: np.ndarray,
    label: np.ndarray,
    classes: Sequence[str],
    entity: np.ndarray | None = None,
) -> list[Slice]:
    """The slices that the second half confirms, worst first. `classes` are named as conditions."""
    wrong = ~correct
    search, test = _halves(np.arange(len(label)) if entity is None else entity)
    if not wrong[search].any() or not wrong[test].any():
        return []
    hardest = np.argsort(-np.bincount(label[search], wrong[search]))[:_MOST_CLASSES].tolist()
    pool = [Condition(classes[k], label == k) for k in hardest]
    pool += _screened(conditions, wrong, label, search)
    matrix = np.stack([condition.holds[search] for condition in pool], 1).astype(np.float32)
    rules = list(_rules(matrix, wrong[search], label[search], len(hardest)))
    slices = []
    for rule in rules:
        parts = [pool[place] for place in sorted(rule, key=lambda place: place < len(hardest))]
        holds = np.all([part.holds for part in parts], 0)
        scored = holds & test
        if scored.sum() < FEWEST_NAMED or wrong[scored].mean() <= wrong[test].mean():
            continue
        if p_value(holds[test], wrong[test], label[test]) <= _FALSE_ALARM / len(rules):
            slices.append(Slice(parts, holds, scored, len(rules)))
    return sorted(slices, key=lambda found: correct[found.scored].mean())


def _halves(entity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An entity's rows fail together, so the second half has only one row of each."""
    order = generator(0).permutation(len(entity))
    _, first, codes = np.unique(entity[order], return_index=True, return_inverse=True)
    searched = generator(1).permutation(len(first)) % 2 == 0
    search, test = np.zeros((2, len(entity)), bool)
    search[order], test[order[first[~searched]]] = searched[codes], True
    return search, test


def _expected(wrong: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Each row's chance of an error, given only its class."""
    return np.asarray((np.bincount(label, wrong) / np.maximum(np.bincount(label), 1))[label])


def _screened(
    conditions: Iterable[Condition], wrong: np.ndarray, label: np.ndarray, search: np.ndarray
) -> list[Condition]:
    """Those that matter most within the classes. A shortcut helps in one as it harms in another."""
    label = label[search]
    expected = _expected(wrong[search], label)
    excess, variance = wrong[search] - expected, expected * (1 - expected)

    def chi_squared(condition: Condition) -> float:
        rows = np.flatnonzero(condition.holds[search])
        sums, spread = (np.bincount(label[rows], each[rows]) for each in (excess, variance))
        return float((sums**2 / (spread + 1)).sum())

    return heapq.nlargest(_SCREENED, conditions, chi_squared)


def _surprise(rows: np.ndarray, errors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The binomial log-likelihood ratio of so many errors, or 0 if they are not too many."""
    from scipy.special import rel_entr

    nats = rel_entr(errors, expected) + rel_entr(rows - errors, np.maximum(rows - expected, 0))
    return np.where((errors > expected + 0.01) & (rows >= _FEWEST_ROWS), nats, 0)


def _rules(
    matrix: np.ndarray, wrong: np.ndarray, label: np.ndarray, classes: int
) -> Iterator[Rule]:
    """Each rule explains errors that the earlier ones left. The first conditions are `classes`."""
    expected = _expected(wrong, label)
    sums = np.stack([np.ones(len(wrong)), wrong, expected]).astype(np.float32)
    left, cost = np.ones(len(wrong), bool), math.log(matrix.shape[1])

    def score(rule: Rule, nats: float) -> float:
        """A condition must pay for having been chosen among so many. The test judges the first."""
        return (
            nats
            + cost / 2 * (max(rule) >= classes)
            - sum(cost if place >= classes else 1 for place in rule)
        )

    for _ in range(_MOST_SLICES):
        beam: list[Rule] = [()]
        scores: dict[Rule, float] = {}
        for size in range(1, _MOST_CONDITIONS + 1):
            grown = {}
            for rule in beam:
                rows = left & matrix[:, rule].all(1)
                nats = _surprise(*((sums * rows) @ matrix).astype(np.float64))
                for place in np.argsort(-nats, kind="stable")[:_BEAM].tolist():
                    if nats[place] > 0 and place not in rule:
                        longer = tuple(sorted((*rule, place)))
                        grown[longer] = score(longer, nats[place])
            scores |= grown
            beam = heapq.nlargest(_BEAM, grown, grown.__getitem__)
            beam += [(k,) for k in range(classes) if size == 1]
        best = max(scores, key=scores.__getitem__, default=())
        if scores.get(best, 0) <= 0:
            return
        yield best
        left &= ~matrix[:, best].all(1)


def p_value(holds: np.ndarray, wrong: np.ndarray, label: np.ndarray) -> float:
    """The chance of at least so many errors among `holds`, if each class's fell at random.

    This is the exact Cochran-Mantel-Haenszel test: a sum of hypergeometric counts.
    """
    from scipy.signal import convolve
    from scipy.stats import hypergeom

    chances = np.ones(1)
    for k in np.unique(label[holds]):
        own = label == k
        errors, drawn = int(wrong[own].sum()), int(holds[own].sum())
        counts = np.arange(min(errors, drawn) + 1)
        chances = convolve(chances, np.exp(hypergeom.logpmf(counts, own.sum(), errors, drawn)))
    return float(chances[int(wrong[holds].sum()) :].sum())
