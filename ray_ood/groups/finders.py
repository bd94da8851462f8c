"""The three ways to infer an attribute from a view's vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ray_ood.config.sections import HEADS
from ray_ood.data.dataset import Dataset
from ray_ood.errors import UserError
from ray_ood.evaluation.selection import RULES
from ray_ood.groups.shortcuts import SPLITS, fit_head, spread_over_classes
from ray_ood.methods import xrm as twins
from ray_ood.methods.ail import AIL
from ray_ood.training.loop import Loop
from ray_ood.training.study import InferenceSettings
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import TrialConfig

# The driver fits these heads, and more rows would move them little.
_MOST_ROWS = 20_000
_BLOCK_ROWS = 4096


class View:
    """`sample` holds the ids of the training rows that are fitted on, and `vectors` those rows."""

    def __init__(self, dataset: Dataset, name: str | None, seed: int) -> None:
        self.dataset, self.name = dataset.viewed(name), dataset.viewed(name).view
        self.sample = spread_over_classes(dataset.labels("train").label, _MOST_ROWS, seed)
        rows = self._raw("train", self.sample)
        self.mean, deviation = rows.mean(0), rows.std(0)
        # A pixel or a table's category may be nearly constant, and must not be blown up.
        self.is_embedded = "backbone" in dataset.manifest.origin
        if not self.is_embedded:
            deviation[:] = np.sqrt(np.square(deviation).mean())
        self.scale = np.where(deviation > 1e-6 * np.abs(self.mean), deviation, 1)
        self.vectors = (rows - self.mean) / self.scale

    def _raw(self, split: str, rows: np.ndarray) -> np.ndarray:
        return self.dataset.inputs(split, rows).reshape(len(rows), -1).astype(np.float32)

    def _blocks(self, split: str) -> Iterator[np.ndarray]:
        total = self.dataset.rows(split)
        for rows in np.array_split(np.arange(total), -(-total // _BLOCK_ROWS)):
            yield (self._raw(split, rows) - self.mean) / self.scale

    def map(self, function: Callable[[np.ndarray], np.ndarray], split: str) -> np.ndarray:
        return np.concatenate([function(block) for block in self._blocks(split)])

    def read(self, ids: dict[str, np.ndarray]) -> np.ndarray:
        rows = np.vstack([self._raw(split, rows) for split, rows in ids.items()])
        return np.asarray((rows - self.mean) / self.scale)


@dataclass(frozen=True)
class Finding:
    """By split: each row's attribute, as a place in `names`, and how plainly the row has it."""

    names: Sequence[str]
    attribute: dict[str, np.ndarray]
    confidence: dict[str, np.ndarray]


def _likeliest(names: Sequence[str], shares: dict[str, np.ndarray]) -> Finding:
    attribute = {split: values.argmax(-1) for split, values in shares.items()}
    return Finding(names, attribute, {split: values.max(-1) for split, values in shares.items()})


def guessed_classes(dataset: Dataset, codes: np.ndarray, shares: dict[str, np.ndarray]) -> Finding:
    return _likeliest([f"looks like {dataset.manifest.classes[k]}" for k in codes], shares)


def weak_view(view: View, settings: InferenceSettings, seed: int) -> Finding:
    """A heavily regularised head sees little but the shortcut. Its guess is the attribute."""
    label = view.dataset.labels("train").label[view.sample]
    head = fit_head(view.vectors, label, label, settings.decay)
    shares = {split: view.map(head.predict_proba, split) for split in SPLITS}
    return guessed_classes(view.dataset, head.classes_, shares)


def xrm(view: View, settings: InferenceSettings, seed: int) -> Finding:
    label = {split: torch.from_numpy(view.dataset.labels(split).label) for split in SPLITS}
    pair = twins.train_twins(
        torch.from_numpy(view.vectors),
        label["train"][view.sample],
        len(view.dataset.manifest.classes),
        twins.TwinSettings.parse(settings.xrm, "inference.xrm"),
        seed,
    )
    attribute, confidence = {}, {}
    for split in SPLITS:
        logits = view.map(
            lambda x: pair.logits(torch.from_numpy(x)).permute(2, 0, 1).numpy(), split
        )
        p = torch.from_numpy(logits).softmax(-1)
        wrong = (p.argmax(-1) != label[split][:, None]).any(-1)
        p_true = p[torch.arange(len(p)), :, label[split]].amin(-1)
        attribute[split] = wrong.long().numpy()
        confidence[split] = torch.where(wrong, 1 - p_true, p_true).numpy()
    return Finding(twins.NAMES, attribute, confidence)


def ail_trial(dataset: Dataset, settings: InferenceSettings, seed: int) -> TrialConfig:
    """A short run of AIL, with a long warm-up, since only its environments are kept."""
    pixels = dataset.manifest.inputs.kind == "pixels"
    shared = {
        "model": {"name": "mlp" if pixels else "linear", "view": dataset.view},
        "optimizer": {"name": "adam", "lr": 3e-3, "weight_decay": 1e-3 if pixels else 0.1},
        "training": {"steps": 150, "batch_size": 512, "evaluations": 1, "seed": seed},
    }
    trial = parse_studies("ail", {"warmup": 1, "view": None, **settings.ail}, shared)[0].trial({})
    if trial.method_name != "ail" or trial.model.name not in HEADS:
        raise UserError("inference.ail must be the method ail, on the model linear or mlp.")
    return trial


def ail(view: View, settings: InferenceSettings, seed: int) -> Finding:
    trial = ail_trial(view.dataset, settings, seed)
    AIL.check(trial.config, trial.labels(view.dataset, "train"))
    loop = Loop([trial], view.dataset, RULES["accuracy"])
    if cause := loop.run().outcomes[0].cause:
        raise UserError(f"AIL found no groups: {cause}. Lower inference.ail.optimizer.lr.")
    method, shares = loop.learner.method, {}
    assert isinstance(method, AIL)
    for split in SPLITS:
        label = torch.from_numpy(view.dataset.labels(split).label)
        shares[split] = method.memberships(loop.whole, split, label).numpy()
    return _likeliest([f"cluster {t}" for t in range(method.config.clusters)], shares)


FINDERS: dict[str, Callable[[View, InferenceSettings, int], Finding]] = {
    "weak_view": weak_view,
    "xrm": xrm,
    "ail": ail,
}


def probe(view: View, finding: Finding) -> None:
    """The dry run still calls this."""
