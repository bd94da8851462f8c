"""Infers groups from each view that the data has, tests them, and keeps the likeliest shortcut."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.groups import simple_views
from ray_ood.groups.finders import FINDERS, Finding, View, guessed_classes
from ray_ood.groups.shortcuts import (
    MOST_COSINE,
    SPLITS,
    STRONG,
    Sample,
    marked_class,
    probe,
    spread_over_classes,
)
from ray_ood.training.study import InferenceSettings

# What a focus left out, or else a vision transformer's mean patch, shows little of the object.
_WEAK_VIEWS = ("background", "mean_patch")
# Reading every image or text costs, so a simple view must first show promise on a few.
_SCREENED_ROWS, _PROMISING = 400, STRONG - 0.2


@dataclass(frozen=True)
class Candidate:
    """One view's groups. `find` reads every row, which is left until the view is chosen."""

    view: str
    probe: dict[str, Any]
    find: Callable[[], Finding]
    # The column of a table that the groups are made from.
    column: str | None = None
    is_simple: bool = False

    @property
    def rank(self) -> tuple[bool, bool, bool, float]:
        """A simple view has the exact cue, where a linear head has a blur of it."""
        likely, is_open = self.probe["likely"], self.probe["answer"] != "no"
        return likely, is_open, self.is_simple == likely, self.probe["agreement"]


@dataclass(frozen=True)
class Inference:
    """`dataset` holds vectors, and `source` the same rows as they were before any embedding."""

    dataset: Dataset
    source: Dataset
    settings: InferenceSettings
    # The view that the model reads.
    own: str | None
    seed: int

    @cached_property
    def _sample(self) -> Sample:
        return Sample.of(self.dataset, self.seed)

    @cached_property
    def _vectors(self) -> np.ndarray:
        return View(self.dataset, self.own, self.seed).read(self._sample.ids)

    @property
    def linear_view(self) -> str | None:
        """The vectors that a linear head, XRM's twins or AIL read."""
        views = self.dataset.manifest.inputs.views
        preferred = (self.settings.view, *_WEAK_VIEWS)
        return next((name for name in preferred if name in views), self.own)

    def choose(self, kind: str) -> tuple[Candidate, list[Candidate]]:
        """The best candidate, and all that were tested."""
        asked, simple = self.settings.view, simple_views.view_names(self.source)
        if kind == "weak_view" and asked in simple and (only := self._simple(asked, forced=True)):
            return only, [only]
        tested = [self._linear(kind)]
        if kind == "weak_view" and not asked:
            tested += filter(None, map(self._simple, simple))
        return max(tested, key=lambda candidate: candidate.rank), tested

    def _linear(self, kind: str) -> Candidate:
        view, sample = View(self.dataset, self.linear_view, self.seed), self._sample
        finding = FINDERS[kind](view, self.settings, self.seed)
        vectors, decay = view.read(sample.ids), self.settings.decay
        shares = sample.held_out_head(vectors, sample.label, decay, among=sample.in_train)
        if kind != "weak_view":
            shares = self._pointed_to(sample.take(finding.attribute), shares)
        # A table's columns overlap less than a backbone's features do, honest ones too.
        is_table = self.source.manifest.inputs.kind == "features" and not view.is_embedded
        most = MOST_COSINE / 2 if is_table else MOST_COSINE
        tested = probe(sample, self._vectors, shares.argmax(1), most_cosine=most)
        return Candidate(view.name, tested, lambda: finding)

    def _pointed_to(self, attribute: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """For groups that are numbered within each class. The largest goes with the cue.

        In the others, the cue points to whichever other class the weak head finds likeliest.
        """
        label, train = self._sample.label, self._sample.in_train
        counts = np.zeros((self._sample.classes, attribute.max() + 1))
        np.add.at(counts, (label[train], attribute[train]), 1)
        shares[np.arange(len(label)), label] = np.where(attribute == counts.argmax(1)[label], 2, 0)
        return shares

    def _simple(self, name: str, forced: bool = False) -> Candidate | None:
        view, sample = simple_views.simple_view(self.source, name, self.seed), self._sample
        if view is None or not (forced or self._is_promising(view)):
            return None
        vectors, train = view.read(sample.ids), np.flatnonzero(sample.in_train)

        def fit(rows: np.ndarray) -> simple_views.Tree:
            return view.fit(vectors[rows], sample.label[rows])

        tree, guess = fit(train), sample.held_out(fit, vectors, sample.in_train).argmax(1)
        tested = probe(sample, self._vectors, guess, view.without(vectors, tree, guess), named=True)

        def find() -> Finding:
            blocks = {s: view.blocks(s, np.arange(self.source.rows(s))) for s in SPLITS}
            shares = {s: np.vstack([tree.predict_proba(b) for b in blocks[s]]) for s in SPLITS}
            return guessed_classes(self.dataset, tree.classes_, shares)

        return Candidate(name, tested, find, tree.part.column, is_simple=True)

    def _is_promising(self, view: simple_views.SimpleView) -> bool:
        label = self.source.labels("train").label
        most = max(_SCREENED_ROWS, 20 * self._sample.classes)
        ids = spread_over_classes(label, most, self.seed)
        vectors = view.read({"train": ids})
        tree = view.fit(vectors, label[ids])
        guess = tree.classes_[tree.predict_proba(vectors).argmax(1)]
        return marked_class(guess, label[ids], self._sample.classes)[1] >= _PROMISING
