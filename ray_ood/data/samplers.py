"""Endless sequences of row ids. Any stretch of one follows from a key and its position alone."""

from functools import lru_cache
from typing import Protocol

import numpy as np

Key = tuple[int, ...]
# Balanced draws are made this many at a time, since making a generator costs more than a batch.
_DRAWS = 4096


class Sampler(Protocol):
    def draw(self, key: Key, start: int, size: int) -> np.ndarray: ...


def generator(*key: int) -> np.random.Generator:
    # Seed sequences ignore trailing zeros, so the key ends with its length.
    return np.random.default_rng([*key, len(key)])


@lru_cache(maxsize=8)
def shuffle(key: Key, count: int) -> np.ndarray:
    return generator(*key).permutation(count)


@lru_cache(maxsize=8)
def _uniforms(key: Key) -> np.ndarray:
    return generator(*key).random((_DRAWS, 2))


def _spans(start: int, size: int, period: int) -> list[tuple[int, slice]]:
    """Cut positions [start, start + size) of an endless sequence into parts of its periods."""
    return [
        (turn, slice(max(0, start - turn * period), start + size - turn * period))
        for turn in range(start // period, (start + size - 1) // period + 1)
    ]


class Shuffled:
    """Shuffled epochs, one after another: a batch may span two."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def draw(self, key: Key, start: int, size: int) -> np.ndarray:
        spans = _spans(start, size, self.rows)
        return np.concatenate([shuffle((*key, turn), self.rows)[part] for turn, part in spans])


class Balanced:
    """With replacement: any non-empty stratum equally likely, then one of its rows by weight."""

    def __init__(self, strata: np.ndarray, weight: np.ndarray | None = None) -> None:
        known = np.flatnonzero(strata >= 0)
        self.members = known[np.argsort(strata[known], kind="stable")]
        self.codes, self.counts = np.unique(strata[known], return_counts=True)
        self.starts = np.cumsum(self.counts) - self.counts
        # Laid end to end, the members' weights begin and end at these.
        self.edges = None if weight is None else np.append(0, np.cumsum(weight[self.members]))

    def draw(self, key: Key, start: int, size: int) -> np.ndarray:
        spans = _spans(start, size, _DRAWS)
        draws = np.concatenate([_uniforms((*key, turn))[part] for turn, part in spans])
        return self.pick((draws[:, 0] * len(self.counts)).astype(np.int64), draws[:, 1])

    def pick(self, stratum: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        first, counts = self.starts[stratum], self.counts[stratum]
        if self.edges is None:
            places = first + (uniform * counts).astype(np.int64)
        else:
            low, high = self.edges[first], self.edges[first + counts]
            places = self.edges.searchsorted(low + uniform * (high - low), "right") - 1
            places = places.clip(first, first + counts - 1)
        rows: np.ndarray = self.members[places]
        return rows
