"""Finds the cues of any kind of input, and the conditions from which its slices are made."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.groups.cues import images
from ray_ood.groups.cues.base import Condition, Cue, Sample, entropy
from ray_ood.groups.cues.table import Table
from ray_ood.groups.cues.text import text_cues, word_conditions

MOST_CUES = 8
# Of each split. Images are slow to decode, and wide vectors are limited by their cells.
_MOST_ROWS = {"images": 2000, "pixels": 5000, "text": 20_000, "features": 20_000}
_MOST_CELLS, _FEWEST_ROWS = 40_000_000, 2000
# A column stands in for the attribute if it explains this share of the attribute's entropy.
_STANDS_IN = 0.25
# In nats a row. A cue that agrees with one of two equal classes in 72% of rows gains this much.
_CLEAR = 0.1


@dataclass(frozen=True)
class Findings:
    """`cues` are in the order in which to show them. `conditions` can be read once."""

    cues: list[Cue]
    conditions: Iterable[Condition]


def draw_sample(dataset: Dataset) -> Sample:
    kind = dataset.manifest.inputs.kind
    fitting = _MOST_CELLS // math.prod(dataset.shape)
    return Sample.draw(dataset, min(_MOST_ROWS[kind], max(_FEWEST_ROWS, fitting)))


def is_embedded(dataset: Dataset) -> bool:
    return bool(dataset.manifest.embedded) or "backbone" in dataset.manifest.origin


def find_cues(
    sample: Sample, features: Mapping[str, np.ndarray], attribute: np.ndarray | None
) -> Findings:
    """`features` are a frozen backbone's, by view, and `attribute` has a code for each place."""
    manifest = sample.dataset.manifest
    if manifest.inputs.kind == "text":
        found = _in_text(sample)
    elif manifest.inputs.kind == "features" and not is_embedded(sample.dataset):
        found = _in_table(sample, attribute)
    else:
        found = _in_images(sample, features)
    # A benchmark is not prepared from columns, and groups are inferred only without an attribute.
    usable = {"drop", "attribute"} if manifest.preprocessing else set()
    usable |= {"inference"} if attribute is None else set()
    flags = ({key: text for key, text in cue.flags.items() if key in usable} for cue in found.cues)
    return replace(found, cues=[replace(cue, flags=next(flags)) for cue in found.cues])


def _strongest(sample: Sample, cues: Iterable[Cue]) -> list[Cue]:
    ranked = sorted(cues, key=lambda cue: -cue.gain)
    return list(itertools.islice((c for c in ranked if sample.is_common(c.holds)), MOST_CUES))


def _both_sides(cues: Iterable[Cue]) -> Iterator[Condition]:
    for own in (cue.condition for cue in cues):
        yield own
        yield Condition(f"not ({own.name})", ~own.holds, own.masked and f"not ({own.masked})")


def _in_text(sample: Sample) -> Findings:
    manifest, inputs = sample.dataset.manifest, sample.inputs()
    steps = manifest.preprocessing
    columns = steps.columns if steps else manifest.inputs.columns(sample.dataset.view)
    cues = _strongest(sample, text_cues(sample, inputs, columns, MOST_CUES))
    words = (
        word_conditions(name, own.tolist()) for name, own in zip(columns, inputs.T, strict=True)
    )
    return Findings(cues, itertools.chain(_both_sides(cues), *words))


def _in_table(sample: Sample, attribute: np.ndarray | None) -> Findings:
    steps = sample.dataset.manifest.preprocessing
    table = Table(sample, sample.inputs(), steps.features if steps else [])
    cues = _strongest(sample, table.cues(MOST_CUES))
    if attribute is not None:
        other = replace(sample, label=attribute - attribute.min())
        enough = _STANDS_IN * entropy(np.bincount(other.label[other.train]))
        for proxy in _strongest(other, replace(table, sample=other).cues(1))[:1]:
            if proxy.gain >= enough and all(cue.column != proxy.column for cue in cues):
                proxy = replace(proxy, gain=sample.gain(proxy.holds))
                cues = _strongest(sample, [*cues[: MOST_CUES - 1], proxy])
    return Findings(cues, itertools.chain(table.conditions(), _both_sides(cues)))


def _in_images(sample: Sample, features: Mapping[str, np.ndarray]) -> Findings:
    """A clear look comes before any cluster, which may show nothing but the class itself."""
    kind, named, views = sample.dataset.manifest.inputs.kind, [], dict(features)
    if kind != "features":
        small = images.thumbnails(sample)
        files = images.file_cues(sample) if kind == "images" else ()
        named = _strongest(sample, [*images.pixel_cues(sample, small), *files])
        views = views or {images.COLOURS: small.reshape(len(small), -1)}
    clusters = [
        cue
        for view, vectors in views.items()
        for cue in images.cluster_cues(sample, view, vectors, features)
    ]
    cues = _strongest(sample, [*named, *images.leading_clusters(sample, clusters)])
    cues.sort(key=lambda cue: cue.kind == "cluster" or cue.gain < _CLEAR * sample.train.stop)
    return Findings(cues, [*_both_sides(named), *(cue.condition for cue in clusters)])
