"""The sampling plan: which rows a step takes, as a pure function of seed, stage and step."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ray_ood.labels import Labels, SamplerName

# Independent streams of randomness under one (seed, stage).
_ROWS, _AUGMENTATION, _NOISE = range(3)
# Balanced draws are made this many at a time, since making a generator costs more than a batch.
_DRAWS = 4096


def _generator(*key: int) -> np.random.Generator:
    # Seed sequences ignore trailing zeros, so the key ends with its length.
    return np.random.default_rng([*key, len(key)])


@lru_cache(maxsize=8)
def _epoch(key: tuple[int, ...], rows: int) -> np.ndarray:
    return _generator(*key).permutation(rows)


@lru_cache(maxsize=8)
def _uniforms(key: tuple[int, ...]) -> np.ndarray:
    return _generator(*key).random((_DRAWS, 2))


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

    def draw(self, key: tuple[int, ...], step: int, size: int) -> np.ndarray:
        spans = _spans(step * size, size, self.rows)
        return np.concatenate([_epoch((*key, turn), self.rows)[part] for turn, part in spans])


class Balanced:
    """With replacement: any non-empty stratum equally likely, then any of its rows."""

    def __init__(self, strata: np.ndarray) -> None:
        known = np.flatnonzero(strata >= 0)
        self.members = known[np.argsort(strata[known], kind="stable")]
        self.counts = np.unique(strata[known], return_counts=True)[1]
        self.starts = np.cumsum(self.counts) - self.counts

    def draw(self, key: tuple[int, ...], step: int, size: int) -> np.ndarray:
        spans = _spans(step * size, size, _DRAWS)
        draws = np.concatenate([_uniforms((*key, turn))[part] for turn, part in spans])
        stratum = (draws[:, 0] * len(self.counts)).astype(np.int64)
        within = (draws[:, 1] * self.counts[stratum]).astype(np.int64)
        rows: np.ndarray = self.members[self.starts[stratum] + within]
        return rows


def make_sampler(name: SamplerName, labels: Labels) -> Shuffled | Balanced:
    if name == "uniform":
        return Shuffled(len(labels))
    return Balanced(labels.label if name == "class_balanced" else labels.group)


class Plan:
    """The global batch of every step of a stage: one sample from each sampler, end to end."""

    def __init__(
        self, samplers: Sequence[SamplerName], labels: Labels, size: int, seed: int, stage: int
    ) -> None:
        self.samplers = [make_sampler(name, labels) for name in samplers]
        self.size = size
        self.key = (seed, stage)
        self.slots = size * len(samplers)

    def rows(self, step: int) -> np.ndarray:
        return np.concatenate(
            [
                sampler.draw((*self.key, _ROWS, index), step, self.size)
                for index, sampler in enumerate(self.samplers)
            ]
        )

    def augmentation(self, step: int) -> np.ndarray:
        """Three uniform draws for each slot of the global batch."""
        return _generator(*self.key, _AUGMENTATION, step).random((self.slots, 3))

    def noise(self, step: int, width: int) -> np.ndarray:
        """Standard normal draws for each slot of the global batch."""
        return _generator(*self.key, _NOISE, step).standard_normal((self.slots, width))
