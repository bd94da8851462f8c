"""A run's diagnosis: its cues and slices, with each model's part in them. No test row is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.samplers import generator
from ray_ood.evaluation.anonymity import shareable_labels
from ray_ood.evaluation.intervals import wilson
from ray_ood.groups.cues.base import SPLITS, Condition, Cue, Sample, entropy
from ray_ood.groups.cues.search import draw_sample, find_cues, is_embedded
from ray_ood.groups.slices import Slice, find_slices
from ray_ood.io.storage import Location
from ray_ood.runs.run import Run
from ray_ood.serving.reliance import Models

_EXAMPLES = {"images": 8, "pixels": 8, "text": 2, "features": 4}
# A cue stands in for a value of the attribute if the two have this correlation. Half of it will do
# where nearly all the cue's rows have that value, as a cluster of forests is one part of the land.
_CORRELATED, _PURE = 0.5, 0.95


def diagnose_models(
    run: Run,
    dataset: Dataset,
    model: str,
    erm: str | None,
    backbone: Location | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """What `diagnose --json` prints, for the studies `model` and `erm`."""
    sample = draw_sample(dataset.only(*SPLITS))
    groups = {field: _Groups.of(sample, field) for field in ("attribute", "environment")}
    attribute = groups["attribute"]
    codes = attribute.codes if attribute else None
    studies = list(dict.fromkeys(filter(None, [model, erm])))
    models = Models(run, studies, sample, codes, backbone, trust_code)
    features = _own_features(sample) if is_embedded(dataset) else models.features()
    correct = {name: own == sample.label[sample.validation] for name, own in models.stored.items()}
    found = find_cues(sample, features, codes)

    cues = []
    for cue in found.cues:
        changed, against = models.changed(cue, features), _contradicting(sample, cue)
        own, plain = (
            _scores(correct[name][against[sample.validation]], changed.get(name)) if name else None
            for name in (model, erm)
        )
        cues.append(_described(sample, cue, against, attribute) | (own or {}) | {"erm": plain})

    named = [each for field, own in groups.items() if own for each in own.conditions(field)]
    named += [_against_first(sample, cue) for cue in found.cues[:1]]
    slices = find_slices(
        (
            replace(each, holds=each.holds[sample.validation])
            for some in (named, found.conditions)
            for each in some
        ),
        correct[model],
        sample.label[sample.validation],
        [f"label = {name}" for name in dataset.manifest.classes],
        sample.entity[sample.validation],
    )
    return {
        "model": model,
        "erm": erm,
        "rows": {split: len(rows) for split, rows in sample.ids.items()},
        "accuracy": {name: float(own.mean()) for name, own in correct.items()},
        "cues": cues,
        "slices": [_slice(each, correct[model], correct.get(erm or "")) for each in slices],
    }


@dataclass(frozen=True)
class _Groups:
    """The attribute or the environment of each place, under names that may be shared."""

    codes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, sample: Sample, field: str) -> "_Groups | None":
        labels = shareable_labels(sample.dataset)

        def read(split: str, rows: np.ndarray) -> np.ndarray:
            codes = getattr(labels[split], field)
            return np.full(len(rows), -1) if codes is None else np.asarray(codes[rows])

        codes = sample.gather(read)
        return cls(codes, getattr(labels["train"], f"{field}s")) if codes.max() >= 0 else None

    def conditions(self, field: str) -> Iterator[Condition]:
        for code, name in enumerate(self.names):
            yield Condition(f"{field} = {name}", self.codes == code)

    def stood_for(self, holds: np.ndarray) -> str | None:
        """The value that goes with `holds`, if one clearly does."""
        known = self.codes >= 0
        codes, holds = self.codes[known], holds[known]
        shares, share = np.bincount(codes) / len(codes), holds.mean()
        covariances = np.bincount(codes, holds) / len(codes) - shares * share
        spreads = np.sqrt(shares * (1 - shares) * share * (1 - share))
        correlations = covariances / np.maximum(spreads, 1e-12)
        best = int(correlations.argmax())
        is_pure = correlations[best] >= _CORRELATED / 2 and (codes[holds] == best).mean() >= _PURE
        return self.names[best] if correlations[best] >= _CORRELATED or is_pure else None


def _own_features(sample: Sample) -> Mapping[str, np.ndarray]:
    views = sample.dataset.manifest.inputs.views
    return {view: sample.gather(sample.dataset.viewed(view).inputs) for view in views}


def _contradicting(sample: Sample, cue: Cue) -> np.ndarray:
    """The rows with the cue and another class; and of its class without it, if most have it."""
    label = sample.class_of(cue.holds)
    lacking, having = sample.counts(cue.holds)[:, label]
    if having > lacking:
        return np.asarray(cue.holds != (sample.label == label))
    return np.asarray(cue.holds & (sample.label != label))


def _against_first(sample: Sample, cue: Cue) -> Condition:
    """Both ways to contradict a cue as one rule, since each alone may have too few rows."""
    own, name = cue.condition, "the label contradicts the cue ({})"
    masked = own.masked and name.format(own.masked)
    return Condition(name.format(own.name), _contradicting(sample, cue), masked)


def _scores(correct: np.ndarray, changed: np.ndarray | None) -> dict[str, Any]:
    accuracy = float(correct.mean()) if len(correct) else None
    return {
        "reliance": None if changed is None else float(changed.mean()),
        "tried": 0 if changed is None else len(changed),
        "n": len(correct),
        "accuracy": accuracy,
        "interval": None if accuracy is None else wilson(accuracy, len(correct)),
    }


def _described(
    sample: Sample, cue: Cue, against: np.ndarray, attribute: _Groups | None
) -> dict[str, Any]:
    label, counts = sample.class_of(cue.holds), sample.counts(cue.holds)
    shares = counts[:, label] / counts.sum(1)
    return {
        "name": cue.name,
        "kind": cue.kind,
        "column": cue.column,
        "rule": cue.condition.name,
        "masked_rule": cue.condition.masked or cue.condition.name,
        "label": sample.dataset.manifest.classes[label],
        "strength": cue.gain / float(entropy(counts.sum(0))),
        "rows": int(counts[1].sum()),
        "label_share": {"with": float(shares[1]), "without": float(shares[0])},
        "stands_in_for": attribute.stood_for(cue.holds) if attribute else None,
        "removal": cue.removal if cue.without else None,
        "flag": next(iter(cue.flags.values()), None),
        "flags": dict(cue.flags),
        "examples": {
            "agreeing": _examples(sample, cue, cue.holds & ~against),
            "contradicting": _examples(sample, cue, cue.holds & against),
            "without": _examples(sample, cue, ~cue.holds & (sample.label == label), plain=False),
        },
    }


def _examples(
    sample: Sample, cue: Cue, rows: np.ndarray, plain: bool = True
) -> list[dict[str, Any]]:
    """By split and row id alone. With `plain`, those that show the cue best come first."""
    places = generator(0).permutation(np.flatnonzero(rows))
    if plain and cue.plainness is not None:
        places = places[np.argsort(-cue.plainness[places], kind="stable")]
    chosen = places[: _EXAMPLES[sample.dataset.manifest.inputs.kind]].tolist()
    return [dict(zip(("split", "row_id"), sample.locate(place), strict=True)) for place in chosen]


def _slice(found: Slice, correct: np.ndarray, erm: np.ndarray | None) -> dict[str, Any]:
    masked = " and ".join(each.masked or each.name for each in found.conditions)
    plain = (
        None if erm is None else {key: found.entry(erm)[key] for key in ("accuracy", "interval")}
    )
    return found.entry(correct) | {"masked_name": masked, "erm": plain}
