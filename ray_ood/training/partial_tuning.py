"""What comes before the first step of a partly tuned backbone: its cache, and a fitted head.

A random head would first send noise into the pretrained layers (Kumar et al. 2022, "Fine-Tuning can
Distort Pretrained Features and Underperform Out-of-Distribution").
"""

import hashlib
import json
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import share
from ray_ood.data.labels import Labels
from ray_ood.data.layer_cache import LayerCache, limit_bytes
from ray_ood.methods.step import cross_entropy
from ray_ood.models.backbones.base import to_device
from ray_ood.models.classifier import Classifier, Pretrained, build_classifier
from ray_ood.models.hardware import autocast
from ray_ood.models.saving import load_weights, pack_tensors
from ray_ood.training.loop import Loop

# The head is fitted to about this many rows, or to more where there are many classes.
_ROWS, _ROWS_OF_A_CLASS = 2048, 16
# scikit-learn's C, for features whose mean variance is 1.
_PENALTIES = (1e-3, 1e-2, 1e-1, 1.0)
_BATCH_ROWS = 32
# The bias of a class that has no training row, beside the others' mean of 0.
_ABSENT = -20.0


def cache_frozen_layers(model: Classifier, dataset: Dataset, augments: bool = False) -> None:
    encoder = model.encoder
    if isinstance(encoder, Pretrained) and encoder.partial and limit_bytes():
        encoder.partial.cache(LayerCache(dataset.folder), in_training=not augments)


def prepare(loop: Loop, has_weights: bool) -> None:
    """With `has_weights`, the loop began from another study's model, and keeps that one's head."""
    manifest, learner = loop.dataset.manifest, loop.learner
    augments = loop.training.augment or manifest.asks_for_augmentation
    cache_frozen_layers(learner.model, loop.dataset, augments and manifest.inputs.kind == "images")
    is_new = loop.start == (0, 0) and not has_weights
    if is_new or any(stage.anew for stage in loop.stages):
        learner.first_head = _shared_head(loop)
    if is_new:
        learner.set_weights(learner.model.state_dict() | learner.first_head)


def _shared_head(loop: Loop) -> dict[str, Tensor]:
    """The first trial of a run fits it, and the others read it."""
    labels, folder = loop.learner.labels("train"), loop.context.shared_stages
    rows, weights = sample_by_class(labels, loop.dataset.resident_rows("train"))
    depends = [loop.dataset.manifest.fingerprint, dict(loop.trial.model), loop.precision]
    digest = hashlib.sha256(json.dumps(depends, sort_keys=True).encode())
    digest.update(np.stack([rows, labels.label[rows], weights]).tobytes())
    file, distributed = f"head-{digest.hexdigest()[:16]}.safetensors", loop.distributed
    if folder and distributed.agree(folder.has(file)):
        return load_weights(folder, file)
    fitted = fit_head(_features(loop, rows), labels.label[rows], weights, len(labels.classes))
    layer = torch.from_numpy(fitted).to(distributed.device, loop.learner.dtype)
    if distributed.world > 1:  # Different processors may end at different points.
        dist.broadcast(layer, 0)
    head = {"head.weights.0": layer[:, :-1], "head.biases.0": layer[:, -1]}
    if folder and distributed.rank == 0:
        folder.write(file, pack_tensors(head))
    return head


def sample_by_class(labels: Labels, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows in which no rare class is missed, and weights that give each class its share back."""
    most = max(_ROWS_OF_A_CLASS, _ROWS // len(labels.classes))
    shuffled = np.random.default_rng(0).permutation(among)
    by_class = [shuffled[labels.label[shuffled] == code] for code in range(len(labels.classes))]
    rows = np.sort(np.concatenate([own[:most] for own in by_class]))
    thinning = np.array([max(1, len(own) / most) for own in by_class])
    weights = labels.weights()[rows] * thinning[labels.label[rows]]
    return rows, weights / weights.mean()


@torch.no_grad()
def _features(loop: Loop, rows: np.ndarray) -> np.ndarray:
    """From a new model, since that of a loop which continues has been trained."""
    distributed, model = loop.distributed, build_classifier(loop.trial.model, loop.dataset, 0)
    cache_frozen_layers(model, loop.dataset)
    encoder = model.encoder.to(distributed.device, loop.learner.dtype).eval()
    own, vectors = rows[share(len(rows), distributed.rank, distributed.world)], []
    for start in range(0, len(own), _BATCH_ROWS):
        inputs = loop.dataset.inputs("train", own[start : start + _BATCH_ROWS])
        with autocast(distributed.device, loop.precision):
            vectors.append(encoder(to_device(inputs, distributed.device)).to(loop.learner.dtype))
    return distributed.gather(torch.cat(vectors), len(rows)).cpu().double().numpy()


def fit_head(
    features: np.ndarray, label: np.ndarray, weights: np.ndarray, classes: int
) -> np.ndarray:
    """A logistic regression's [classes, width + 1]: its weights, and then its bias.

    Its penalty is the one with the lowest loss on every fourth row of each class, when fitted to
    the others. All features share one scale: a large weight on one that hardly varies would swamp
    the logits as soon as training moved that feature.
    """
    from sklearn.linear_model import LogisticRegression

    mean = features.mean(0)
    scale = float(np.sqrt(features.var(0).mean())) or 1.0
    scaled = np.column_stack([(features - mean) / scale, np.ones(len(features))])

    def fitted(c: float, rows: np.ndarray) -> np.ndarray:
        layer = np.zeros((classes, scaled.shape[1]))
        layer[np.bincount(label, minlength=classes) == 0, -1] = _ABSENT
        if len(np.unique(label)) > 1 and np.isfinite(scaled).all():
            with warnings.catch_warnings(action="ignore"):  # It need not converge to be a start.
                fit = LogisticRegression(C=c).fit(scaled[rows, :-1], label[rows], weights[rows])
            # With two classes, the first one's logit stays 0.
            layer[fit.classes_[-len(fit.coef_) :]] = np.column_stack([fit.coef_, fit.intercept_])
        return layer

    held = np.zeros(len(label), bool)
    for code in range(classes):
        held[np.flatnonzero(label == code)[3::4]] = True

    def held_out_loss(c: float) -> float:
        logits = torch.from_numpy(scaled[held] @ fitted(c, ~held).T)
        losses = cross_entropy(logits, torch.from_numpy(label[held]))
        return float(weights[held] @ losses.numpy())

    layer = fitted(min(_PENALTIES, key=held_out_loss), np.ones_like(held))
    layer[:, :-1] /= scale
    layer[:, -1] -= layer[:, :-1] @ mean
    return layer
