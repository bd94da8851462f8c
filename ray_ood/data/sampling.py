"""The sampling plan: which rows a step takes, as a pure function of seed, stage and step."""

from collections.abc import Iterator, Sequence

import numpy as np

from ray_ood.data.labels import Labels, SamplerName
from ray_ood.data.samplers import Balanced, Sampler, Shuffled, generator
from ray_ood.data.windows import Windowed, Windows

# Independent streams of randomness under one (seed, stage).
_ROWS, _AUGMENTATION, _NOISE, _WINDOWS = range(4)
# Rows are drawn about this many at a time, since a draw costs more than its rows do.
_ROWS_AT_ONCE = 8192


def _strata(name: SamplerName, labels: Labels, among: np.ndarray | None) -> np.ndarray | None:
    """The strata that a sampler balances, or None where it goes through shuffled epochs."""
    if name == "uniform" and among is None and labels.weight is None:
        return None
    if name == "environment_balanced" and labels.environment is None:
        raise LookupError(f"{name} reads the environment, which `needs` does not declare.")
    by_name = {"class_balanced": labels.label, "environment_balanced": labels.environment}
    strata = 0 * labels.label if name == "uniform" else by_name.get(name)
    strata = labels.group if strata is None else strata
    return strata if among is None else np.where(among, strata, -1)


def row_probabilities(
    name: SamplerName, labels: Labels, among: np.ndarray | None = None
) -> np.ndarray:
    """Each row's chance in one draw of a sampler. `among` masks the rows that may be drawn."""
    if (strata := _strata(name, labels, among)) is None:
        return np.full(len(labels), 1 / len(labels))
    weight = (strata >= 0) * (1.0 if labels.weight is None else labels.weight)
    totals = np.bincount(strata + 1, weight)
    shares = np.divide(weight, totals[strata + 1], out=np.zeros(len(labels)), where=strata >= 0)
    return np.asarray(shares / np.count_nonzero(totals))


class Plan:
    """The global batch of every step of a stage: one sample from each sampler, end to end."""

    def __init__(
        self,
        samplers: Sequence[SamplerName],
        labels: Labels,
        size: int,
        seed: int,
        stage: int,
        windows: Windows | None = None,
        among: np.ndarray | None = None,
    ) -> None:
        """`among` is a mask of the rows that may be drawn."""
        self.size, self.among = size, among
        self.key = (seed, stage)
        self.slots = size * len(samplers)
        self.samplers = [self._sampler(name, labels, windows) for name in samplers]

    def _sampler(self, name: SamplerName, labels: Labels, windows: Windows | None) -> Sampler:
        strata = _strata(name, labels, self.among)
        if windows is not None:
            return Windowed(windows, (*self.key, _WINDOWS), strata, labels.weight)
        return Shuffled(len(labels)) if strata is None else Balanced(strata, labels.weight)

    def rows(self, step: int) -> np.ndarray:
        return self.rows_of(range(step, step + 1)).ravel()

    def rows_of(self, steps: range) -> np.ndarray:
        """The batches of consecutive steps, as [steps, slots]."""
        start, size = steps.start * self.size, len(steps) * self.size
        return np.hstack(
            [
                sampler.draw((*self.key, _ROWS, index), start, size).reshape(len(steps), -1)
                for index, sampler in enumerate(self.samplers)
            ]
        )

    def batches(self, steps: range) -> Iterator[np.ndarray]:
        """The `rows` of each of these steps."""
        length = max(1, _ROWS_AT_ONCE // self.slots)
        for first in range(0, len(steps), length):
            yield from self.rows_of(steps[first : first + length])

    def augmentation(self, step: int) -> np.ndarray:
        """Three uniform draws for each slot of the global batch."""
        return generator(*self.key, _AUGMENTATION, step).random((self.slots, 3))

    def noise(self, step: int, width: int) -> np.ndarray:
        """Standard normal draws for each slot of the global batch."""
        return generator(*self.key, _NOISE, step).standard_normal((self.slots, width))
