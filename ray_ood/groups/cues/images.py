"""The tints, patches, files and clusters of images that predict the label."""

import shlex
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from ray_ood.data.images import identify
from ray_ood.data.samplers import generator
from ray_ood.groups.cues.base import Condition, Cue, Sample, split_gain
from ray_ood.groups.cues.columns import Column, best_range, best_values

# The view of `inference.view` that reads thumbnails.
COLOURS = "colours"

_SIDE, _BLOCK_ROWS, _LEVELS = 24, 128, 16
_HUES = {
    "red": (2, -1, -1),
    "yellow": (1, 1, -2),
    "green": (-1, 2, -1),
    "cyan": (-2, 1, 1),
    "blue": (-1, -1, 2),
    "magenta": (1, -2, 1),
}
# Brightness and three pairs of opposite hues, as weights of red, green and blue.
_AXES = np.array([(2, 2, 2), _HUES["red"], _HUES["green"], _HUES["blue"]], np.float32) / 6
# Of 255 levels. A smaller difference between channels is no colour.
_VISIBLE = 6
_MOST_LOOKS, _CLUSTERS, _COMPONENTS, _SHOWN_CLUSTERS = 2, 8, 32, 2
_PLACES = [
    ["in the top left corner", "at the top", "in the top right corner"],
    ["on the left", "in the middle", "on the right"],
    ["in the bottom left corner", "at the bottom", "in the bottom right corner"],
]


def _inferring_from(view: str) -> dict[str, str]:
    """No flag of `prepare` can name a look, but `tune` can infer its groups from that view."""
    return {"inference": shlex.quote(f"inference.view={view}")}


def _resized(pixels: np.ndarray, shape: tuple[int, ...], how: Image.Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((shape[1], shape[0]), how))


def thumbnails(sample: Sample) -> np.ndarray:
    """[places, height, width, 3], of at most `_SIDE` pixels a side."""
    shape, small = tuple(min(side, _SIDE) for side in sample.dataset.shape[1:]), []
    for start in range(0, len(sample), _BLOCK_ROWS):
        block = sample.inputs(np.arange(start, min(start + _BLOCK_ROWS, len(sample))))
        if block.shape[1] == 1:
            block = block.repeat(3, 1)
        block = np.pad(block, [(0, 0), (0, 1), (0, 0), (0, 0)])[:, :3].transpose(0, 2, 3, 1)
        small += [_resized(image, shape, Image.Resampling.BOX) for image in block]
    return np.stack(small).astype(np.float32)


def _regions(height: int, width: int) -> np.ndarray:
    """[regions, height, width]: the whole image, its border, and the cells of finer grids."""
    down, across = np.indices((height, width))
    inset = np.minimum(np.minimum(down, height - 1 - down), np.minimum(across, width - 1 - across))
    regions = [inset >= 0, inset < max(1, min(height, width) // 8)]
    for cells in (3, 6, 12):
        cell = down * cells // height * cells + across * cells // width
        regions += [cell == number for number in np.unique(cell)]
    return np.stack(regions)


def _gains(sample: Sample, measures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of each measure at its best threshold, among these training rows."""
    trained, label = measures[sample.train][rows], sample.label[sample.train][rows]
    classes = np.eye(sample.label.max() + 1, dtype=np.float32)[label]
    levels = np.quantile(trained, np.arange(1, _LEVELS) / _LEVELS, axis=0)
    inside = np.stack([(trained > level).T @ classes for level in levels]).astype(np.float64)
    return np.asarray(split_gain(inside, classes.sum(0, np.float64)).max(0))


@dataclass(frozen=True)
class _Look:
    """What sets the images that hold a cue apart from the others."""

    holds: np.ndarray
    region: np.ndarray
    # The mean difference there, in red, green and blue.
    shift: np.ndarray

    @classmethod
    def of(cls, sample: Sample, small: np.ndarray, holds: np.ndarray) -> "_Look":
        """The cue is the more colourful side of `holds`, or else the more unusual."""
        trained, own = small[sample.train], holds[sample.train]
        means = np.stack([trained[own].mean(0), trained[~own].mean(0)])
        distance = np.linalg.norm(means[0] - means[1], axis=-1)
        region = distance >= distance.max() / 2
        colours = means[:, region].mean(1)
        marked = np.ptp(colours, axis=1)
        if abs(marked[0] - marked[1]) < _VISIBLE:
            marked = np.abs(colours - trained.mean((0, 1, 2))).sum(1)
        shift = colours[0] - colours[1]
        return cls(holds, region, shift) if marked[0] >= marked[1] else cls(~holds, region, -shift)

    @property
    def is_tint(self) -> bool:
        return bool(self.region.mean() > 0.5)

    @property
    def name(self) -> str:
        colour = "bright" if self.shift.mean() > 0 else "dark"
        if np.ptp(self.shift) >= max(_VISIBLE, np.abs(self.shift).max() / 3):
            colour = max(_HUES, key=lambda hue: float(self.shift @ _HUES[hue]))
        if self.is_tint:
            return f"a {colour} tint"
        cells = (np.argwhere(self.region) + 0.5) / self.region.shape
        if np.abs(cells.mean(0) - 0.5).max() < 0.15 and np.abs(cells - 0.5).max(1).mean() > 0.35:
            return f"a {colour} border"
        down, across = (3 * cells.mean(0)).astype(int)
        return (
            f"a {colour} {'patch' if self.region.mean() < 0.1 else 'area'} {_PLACES[down][across]}"
        )

    def without(self, sample: Sample, places: np.ndarray) -> np.ndarray:
        """A patch is covered with the same part of other images. A tint gets their colours."""
        from scipy.ndimage import binary_dilation

        images = sample.inputs(places).copy()
        others = sample.inputs(generator(0).choice(np.flatnonzero(~self.holds), len(places)))
        if not self.is_tint:
            # A thumbnail's cell at the patch's edge holds only a little of it.
            shrunk = self.region.shape != images.shape[2:]
            region = binary_dilation(self.region, np.ones((3, 3))) if shrunk else self.region
            mask = _resized(region, images.shape[2:], Image.Resampling.NEAREST)
            return np.where(mask, others, images)
        for channel in range(images.shape[1]):
            own, theirs = (np.bincount(x[:, channel].ravel(), None, 256) for x in (images, others))
            matched = np.searchsorted(theirs.cumsum(), own.cumsum() - own / 2)
            images[:, channel] = matched[images[:, channel]]
        return images


def pixel_cues(sample: Sample, small: np.ndarray) -> Iterator[Cue]:
    """The colours of some part of the image. The second must add to what the first tells."""
    regions = _regions(*small.shape[1:3]).reshape(-1, small.shape[1] * small.shape[2])
    weights = (regions / regions.sum(1, keepdims=True)).astype(np.float32)
    flat = small.reshape(len(small), -1, 3)
    measures = np.hstack([(flat @ axis) @ weights.T for axis in _AXES]).round(2)
    # The best of many small regions is luckier than the whole image, by the log of their count.
    luck = np.tile(-np.log(regions.mean(1)), len(_AXES))
    strata, names = np.zeros(sample.train.stop, int), set()
    for _ in range(_MOST_LOOKS):
        gains = np.sum([_gains(sample, measures, strata == s) for s in np.unique(strata)], 0)
        best = (gains - luck).argmax()
        measure = measures[:, best].astype(np.float64)
        found = best_range(sample, Column("", measure))
        if not found or not sample.beats_chance(gains[best], _LEVELS * len(gains)):
            return
        look = _Look.of(sample, small, found.condition.holds)
        strata = 2 * strata + look.holds[sample.train]
        if look.name not in names:
            names.add(look.name)
            yield Cue(
                "tint" if look.is_tint else "patch",
                look.name,
                Condition(f"the image has {look.name}", look.holds),
                sample.gain(look.holds),
                flags=_inferring_from(COLOURS),
                without=partial(look.without, sample),
                removal="the tint is taken out" if look.is_tint else "that part is covered",
                plainness=np.abs(measure - np.median(measure[~look.holds])),
            )


def file_cues(sample: Sample) -> Iterator[Cue]:
    """The stored files' type and size, which a model sees through blur and compression."""

    def headers(split: str, rows: np.ndarray) -> np.ndarray:
        blocks = np.array_split(rows, -(-len(rows) // _BLOCK_ROWS))
        files = (identify(file) for own in blocks for file in sample.dataset.stored(split, own))
        return np.array([(file.format, *file.size) for file in files], object)

    forms, *sides = sample.gather(headers).T
    names, codes = np.unique(forms, return_inverse=True)
    sizes = zip(("width in pixels", "height in pixels"), sides, strict=True)
    columns = [Column("file type", codes.astype(float), names.tolist())]
    for column in columns + [Column(name, values.astype(float)) for name, values in sizes]:
        found = (best_values if column.categories else best_range)(sample, column)
        if found and sample.beats_chance(found.gain, 3 * found.tried):
            yield Cue("file", column.name, found.condition, found.gain)


def clusters(sample: Sample, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place's cluster, fitted on the training rows, and its distance from that centre."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    trained = vectors[sample.train]
    with warnings.catch_warnings(action="ignore"):  # Of rows that are all alike.
        reduced = PCA(min(_COMPONENTS, *trained.shape), random_state=0).fit(trained)
        points = reduced.transform(vectors)
        count = int(np.clip(len(trained) // 20, 1, _CLUSTERS))
        distances = (
            KMeans(count, n_init=3, random_state=0).fit(points[sample.train]).transform(points)
        )
    return distances.argmin(1), distances.min(1)


def cluster_cues(
    sample: Sample, view: str, vectors: np.ndarray, features: Mapping[str, np.ndarray]
) -> Iterator[Cue]:
    """Every cluster of a view. `features` are those that the model reads, if it reads any."""
    cluster, distance = clusters(sample, vectors)
    for number in np.unique(cluster[sample.train]).tolist():
        holds, name = cluster == number, f"cluster {number + 1} of {view}"
        yield Cue(
            "cluster",
            name,
            Condition(f"the row is in {name}", holds),
            sample.gain(holds),
            view,
            flags=_inferring_from(view),
            without=partial(_moved, sample, features, holds) if features else None,
            removal="its features are moved to those of the same class outside it",
            plainness=-distance,
        )


def leading_clusters(sample: Sample, cues: list[Cue]) -> Iterator[Cue]:
    """Of each view, the strongest clusters that stand for different classes."""
    taken: dict[str | None, set[int]] = {}
    for cue in sorted(cues, key=lambda cue: -cue.gain):
        label, classes = sample.class_of(cue.holds), taken.setdefault(cue.column, set())
        is_new = label not in classes and len(classes) < _SHOWN_CLUSTERS
        if is_new and sample.beats_chance(cue.gain, len(cues)):
            classes.add(label)
            yield cue


def _moved(
    sample: Sample, features: Mapping[str, np.ndarray], holds: np.ndarray, places: np.ndarray
) -> dict[str, np.ndarray]:
    """The difference is taken within each class, so that it is not the class's own look."""
    own, label = holds[sample.train], sample.label[sample.train]
    counts = sample.counts(holds)
    sizes = counts.prod(0) / np.maximum(counts.sum(0), 1)
    moved = {}
    for view, vectors in features.items():
        trained, shift = vectors[sample.train], np.zeros(vectors.shape[1], np.float32)
        for k in np.flatnonzero(sizes):
            apart = trained[own & (label == k)].mean(0) - trained[~own & (label == k)].mean(0)
            shift += sizes[k] / sizes.sum() * apart
        moved[view] = vectors[places] - shift
    return moved
