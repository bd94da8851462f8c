"""What every kind of cue shares: the rows that it is sought in, and the measure of its strength."""

import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.samplers import generator
from ray_ood.evaluation.anonymity import FEWEST_NAMED

SPLITS = ("train", "validation")
# A cue must gain this many nats more than the best of as many chance candidates would.
_MARGIN = 3.0

# Model inputs for some rows; or a frozen backbone's features of them, by view.
Altered = np.ndarray | Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """Some training rows, then some validation rows. A place is a position in this sequence."""

    dataset: Dataset
    ids: Mapping[str, np.ndarray]
    label: np.ndarray
    entity: np.ndarray

    @classmethod
    def draw(cls, dataset: Dataset, most: int) -> "Sample":
        """Up to `most` rows of each split."""
        ids, labels, entities = {}, [], []
        for number, split in enumerate(SPLITS):
            rows = np.sort(generator(number).permutation(dataset.rows(split))[:most])
            ids[split] = rows
            labels.append(dataset.labels(split).label[rows])
            entities.append(dataset.entities(split)[rows] * len(SPLITS) + number)
        return cls(dataset, ids, np.concatenate(labels), np.concatenate(entities))

    def __len__(self) -> int:
        return len(self.label)

    @property
    def train(self) -> slice:
        return slice(len(self.ids["train"]))

    @property
    def validation(self) -> slice:
        return slice(len(self.ids["train"]), None)

    def gather(
        self, read: Callable[[str, np.ndarray], np.ndarray], places: np.ndarray | None = None
    ) -> np.ndarray:
        """What `read(split, row ids)` gives for these places, in their order. Default: all."""
        places = np.arange(len(self)) if places is None else places
        ids, later = np.concatenate(list(self.ids.values())), places >= self.train.stop
        parts = zip(SPLITS, (ids[places[~later]], ids[places[later]]), strict=True)
        values = np.concatenate([read(split, rows) for split, rows in parts if len(rows)])
        return values[np.argsort(np.argsort(later, kind="stable"))]

    def inputs(self, places: np.ndarray | None = None) -> np.ndarray:
        return self.gather(self.dataset.inputs, places)

    def locate(self, place: int) -> tuple[str, int]:
        """The split and the row id."""
        if place < self.train.stop:
            return "train", int(self.ids["train"][place])
        return "validation", int(self.ids["validation"][place - self.train.stop])

    def counts(self, codes: np.ndarray, size: int = 2) -> np.ndarray:
        """[codes, classes]: the training rows, given a code for each place."""
        classes = int(self.label.max()) + 1
        cells = codes[self.train].astype(np.int64) * classes + self.label[self.train]
        return np.bincount(cells, minlength=size * classes).reshape(size, classes)

    def gain(self, holds: np.ndarray) -> float:
        return float(gain(self.counts(holds)))

    def class_of(self, holds: np.ndarray) -> int:
        """The class that the training rows with a cue have most in excess."""
        counts = self.counts(holds)
        return int((counts[1] * counts.sum() - counts[1].sum() * counts.sum(0)).argmax())

    def is_common(self, holds: np.ndarray) -> bool:
        """Whether so many entities have it, and lack it, that naming it gives nobody away."""
        entity, own = self.entity[self.train], holds[self.train]
        return min(len(np.unique(entity[own])), len(np.unique(entity[~own]))) >= FEWEST_NAMED

    def beats_chance(self, nats: float, tried: float) -> bool:
        """A likelihood-ratio test, with Bonferroni's correction for the candidates `tried`."""
        from scipy.stats import chi2

        freedom = max(1, len(np.unique(self.label[self.train])) - 1)
        return bool(chi2.logsf(2 * nats, freedom) + math.log(max(1, tried)) < -_MARGIN)


def entropy(counts: np.ndarray) -> np.ndarray:
    """Of the counts along the last axis, in nats, times their sum."""
    from scipy.special import xlogy

    total = counts.sum(-1)
    return np.asarray(xlogy(total, total) - xlogy(counts, counts).sum(-1))


def gain(counts: np.ndarray) -> np.ndarray:
    """What the code adds to the log-likelihood of the labels: [..., codes, classes]."""
    return np.asarray(entropy(counts.sum(-2)) - entropy(counts).sum(-1))


def split_gain(inside: np.ndarray, total: np.ndarray) -> np.ndarray:
    """`gain` for many candidates, from the rows of each class that they hold: [..., classes]."""
    return np.asarray(entropy(total) - entropy(inside) - entropy(total - inside))


@dataclass(frozen=True)
class Condition:
    """Something that is true of some rows. `masked` replaces a `name` that quotes the data."""

    name: str
    holds: np.ndarray
    masked: str | None = None


@dataclass(frozen=True)
class Cue:
    """`name` is the phrase or the column, and `condition` says which rows have the cue."""

    kind: str
    name: str
    condition: Condition
    # In nats, over the sample's training rows.
    gain: float
    column: str | None = None
    # What acts on it, the most fitting first: `drop` and `attribute` are flags of `prepare`, and
    # `inference` is a setting of `tune`.
    flags: Mapping[str, str] = field(default_factory=dict)
    # The inputs at some places once the cue is taken away, and how that is done.
    without: Callable[[np.ndarray], Altered] | None = None
    removal: str | None = None
    # Whether `without` alters every row, and not only those that have the cue.
    shuffles: bool = False
    # For each place, how plainly it shows the cue.
    plainness: np.ndarray | None = None

    @property
    def holds(self) -> np.ndarray:
        return self.condition.holds


def flag(name: str, *values: str) -> str:
    return shlex.join(word for value in values for word in (f"--{name}", value))
