"""The shortcut test. Its answers are yes, no, and too few rows to tell.

A shortcut gives the label away on most rows, and is separate from the rest of the input: where it
points the wrong way, the rest shows the label as plainly as ever. Where an honest feature points
the wrong way, the row is hard or mislabelled, and the rest misleads too. A model can be right on
such rows only by being wrong elsewhere. docs/inferred-groups.md defines each measure.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.samplers import generator

SPLITS = ("train", "validation")
# The driver fits every head, and more rows would move them little.
_MOST_ROWS = {"train": 8000, "validation": 2000}
_FOLDS = 3
_DECAY = 0.3

# The least share of the way from chance to always right. With two classes, it is 80% of rows.
STRONG = 0.6
FEWEST_AGAINST = 20
# The limits of a separate cue's two measures, which are ideally 0 and 0.5.
MOST_COSINE, _MOST_COSINE_IF_IT_FADES = 0.3, 0.6
_RANK_TOLERANCE = 0.1


def spread_over_classes(label: np.ndarray, most: int, seed: int) -> np.ndarray:
    """The ids of at most `most` rows. A rare class keeps its rows, since every fit is balanced."""
    order, classes = generator(seed).permutation(len(label)), np.unique(label)
    each = max(1, most // len(classes))
    return np.sort(np.concatenate([order[label[order] == k][:each] for k in classes]))


def balanced(strata: np.ndarray) -> np.ndarray:
    """Weights that add up to 1, by which each stratum counts the same."""
    weights = 1 / np.bincount(strata)[strata]
    return np.asarray(weights / weights.sum())


def fit_head(vectors: Any, label: np.ndarray, strata: np.ndarray, decay: float) -> Any:
    """A logistic head to which each stratum counts the same."""
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore"):
        head = LogisticRegression(C=1 / decay, max_iter=200)
        return head.fit(vectors, label, sample_weight=balanced(strata))


def strength(guess: np.ndarray, label: np.ndarray, classes: int) -> float:
    """Class-balanced agreement with the label, on a scale where chance is 0 and always is 1."""
    return (_agreement(guess, label) * classes - 1) / max(classes - 1, 1)


def marked_class(guess: np.ndarray, label: np.ndarray, classes: int) -> tuple[int, float]:
    """The class that a cue best tells from all the others, and its strength in that."""
    sizes, hits = (
        np.bincount(codes, minlength=classes) for codes in (label, label[guess == label])
    )
    false = np.bincount(guess, minlength=classes) - hits
    own = hits / np.maximum(sizes, 1) - false / np.maximum(len(label) - sizes, 1)
    return int(own.argmax()), float(own.max())


def _agreement(guess: np.ndarray, label: np.ndarray) -> float:
    return float((guess == label) @ balanced(label))


@dataclass(frozen=True)
class Sample:
    """Training rows and then validation rows, dealt into folds class by class."""

    ids: dict[str, np.ndarray]
    label: np.ndarray
    fold: np.ndarray
    classes: int

    @classmethod
    def of(cls, dataset: Dataset, seed: int) -> "Sample":
        labels = {split: dataset.labels(split).label for split in SPLITS}
        ids = {s: spread_over_classes(labels[s], _MOST_ROWS[s], seed) for s in SPLITS}
        label = np.concatenate([labels[split][ids[split]] for split in SPLITS])
        in_validation = np.arange(len(label)) >= len(ids["train"])
        order = np.lexsort([generator(seed).random(len(label)), in_validation, label])
        return cls(ids, label, np.argsort(order) % _FOLDS, len(dataset.manifest.classes))

    @property
    def in_train(self) -> np.ndarray:
        return np.arange(len(self.label)) < len(self.ids["train"])

    def take(self, by_split: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([by_split[split][self.ids[split]] for split in SPLITS])

    def held_out(
        self, fit: Callable[[np.ndarray], Any], vectors: Any, among: np.ndarray | None = None
    ) -> np.ndarray:
        """Each row's class probabilities, from a fit to the other folds' rows `among` these."""
        shares = np.full((len(self.label), self.classes), 1e-12)
        for fold in np.unique(self.fold):
            own = self.fold == fold
            others = np.flatnonzero(~own if among is None else ~own & among)
            if len(np.unique(self.label[others])) > 1:
                model, rows = fit(others), np.flatnonzero(own)
                shares[np.ix_(rows, model.classes_)] += model.predict_proba(vectors[rows])
        return shares

    def held_out_head(
        self, vectors: Any, strata: np.ndarray, decay: float, among: np.ndarray | None = None
    ) -> np.ndarray:
        def fit(rows: np.ndarray) -> Any:
            return fit_head(vectors[rows], self.label[rows], strata[rows], decay)

        return self.held_out(fit, vectors, among)


def _ranks(shares: np.ndarray, label: np.ndarray, guess: np.ndarray, among: np.ndarray) -> Any:
    """Where each row against the cue ranks among the rows of the class `among` that go with it.

    Rows are ranked by the odds of the row's label against the class that its cue points to.
    """
    against, logs, ranks = guess != label, np.log(shares), []
    for k, z in np.unique(np.stack([label, guess])[:, against], axis=1).T:
        odds, own = logs[:, k] - logs[:, z], (label == k) & (guess == z)
        others = np.sort(odds[~against & (label == among[own][0])])
        if len(others):
            places = others.searchsorted(odds[own]) + others.searchsorted(odds[own], "right")
            ranks.append(places / (2 * len(others)))
    return np.concatenate(ranks) if ranks else np.array([0.5])


def _noise(ranks: np.ndarray) -> float:
    """Two standard errors of the mean of ranks that are uniform."""
    return 2 / math.sqrt(12 * len(ranks))


def cosine(vectors: np.ndarray, label: np.ndarray, guess: np.ndarray, classes: int) -> float:
    """Between what the cue adds to a row and what its class adds, in x = a[label] + b[guess].

    Each product is of fits to different halves of the rows, so that their noise cancels.
    """
    half = np.argsort(np.argsort(label * classes + guess, kind="stable")) % 2 == 0
    design = np.hstack([np.eye(classes)[label], np.eye(classes)[guess]])
    effects = []
    for rows in (half, ~half):
        both = np.linalg.pinv(design[rows], rcond=1e-6) @ vectors[rows]
        effects.append([part - part.mean(0) for part in np.split(both, 2)])
    (a1, b1), (a2, b2) = effects
    lengths = np.vdot(a1, a2), np.vdot(b1, b2)
    if min(lengths) <= 0:
        return 1.0
    shared = (np.vdot(a1, b2) + np.vdot(a2, b1)) / 2
    return float(np.clip(shared / math.sqrt(math.prod(lengths)), -1, 1))


def _fades(sample: Sample, guess: np.ndarray) -> bool:
    """Whether validation contradicts the cue far more often than training does."""
    parts = [sample.in_train, ~sample.in_train]
    train, validation = (strength(guess[p], sample.label[p], sample.classes) for p in parts)
    against = guess != sample.label
    spread = sum(np.square(balanced(sample.label[part])).sum() for part in parts)
    noise = math.sqrt(against.var() * spread)
    enough = against[parts[1]].sum() >= FEWEST_AGAINST
    return bool(enough and validation < 0.6 * train and train - validation > 6 * noise)


def probe(
    sample: Sample,
    vectors: np.ndarray,
    guess: np.ndarray,
    rest: Any = None,
    named: bool = False,
    most_cosine: float = MOST_COSINE,
) -> dict[str, Any]:
    """Test the cue that points to the class `guess` in each row, without having seen its label.

    `vectors` are the model's inputs, and `rest` the cue's own view without it, if it can be cut
    out. A cue is `named` if it is one word, column or colour, which is seldom so strong by nature.
    """
    trained = guess[sample.in_train], sample.label[sample.in_train], sample.classes
    if named and sample.classes > 2 and strength(*trained) < STRONG:
        # A cue may mark one class, and say nothing of the others.
        marked = marked_class(*trained)[0]
        sample = replace(sample, label=(sample.label == marked).astype(int), classes=2)
        guess = (guess == marked).astype(int)
    label, train, against = sample.label, sample.in_train, guess != sample.label
    found: dict[str, Any] = {
        "agreement": _agreement(guess[train], label[train]),
        "validation_agreement": _agreement(guess[~train], label[~train]),
        "rows_against": int(against.sum()),
    }

    def answer(text: str, reason: str, likely: bool = False) -> dict[str, Any]:
        verdict = {"answer": text, "reason": reason, "likely": likely or text == "yes"}
        return verdict | {"marks_a_shortcut": text == "yes"} | found

    if strength(guess[train], label[train], sample.classes) < STRONG:
        return answer("no", "weak")
    if not against.any():
        return answer("too_few_rows", "few")
    shares = sample.held_out_head(vectors, label * sample.classes + guess, _DECAY)
    told = _ranks(shares, label, guess, among=guess)
    found["auroc"] = float(told.mean())
    is_told = is_known = told.mean() - _noise(told) > 0.5
    if rest is None:
        found["cosine"] = cosine(vectors, label, guess, sample.classes)
        separate = found["cosine"] <= most_cosine
    else:
        shares = sample.held_out_head(rest, label, _DECAY / 10)
        ranks = _ranks(shares, label, guess, among=label)
        found["rank"], off = float(ranks.mean()), abs(ranks.mean() - 0.5)
        separate = off <= max(_RANK_TOLERANCE, _noise(ranks))
        # If the rest is as plain on these rows as on any, all rows can show how plain that is.
        is_known = is_told or strength(shares.argmax(1), label, sample.classes) > 0.2
    if is_told and _fades(sample, guess) and found.get("cosine", 0) <= _MOST_COSINE_IF_IT_FADES:
        return answer("yes", "fades")
    refuted = not separate and against.sum() >= FEWEST_AGAINST
    if refuted or (told.mean() + _noise(told) < 0.6 and not is_known):
        return answer("no", "hard_rows")
    if separate and is_told and against.sum() >= FEWEST_AGAINST:
        return answer("yes", "separate")
    return answer("too_few_rows", "few", likely=bool(named and separate and is_known))
