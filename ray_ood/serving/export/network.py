"""A winner as one network, with the frozen backbone that it was trained behind."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_ood.data.manifest import JOIN
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import to_device
from ray_ood.models.classifier import Classifier, Pretrained
from ray_ood.serving.export.made_up_rows import MadeUpRows
from ray_ood.serving.network import Network

FORMAT = 1
# Of the largest logit. Another order of float32 sums stays well within it; another model does not.
_TOLERANCE = 2e-3
_TEXTS = ("a good film .", "the film is long , and the end of it is bad !", "no")


def cannot_drop_phrases(steps: Preprocessing, fix: str) -> UserError:
    column, (phrase, *_) = next(iter(steps.dropped_phrases.items()))
    return UserError(
        f"This model reads {column} without the phrase '{phrase}', and an export cannot cut that "
        f"out. {fix}, or remove the phrase from your own texts and prepare them without --drop."
    )


@dataclass(frozen=True)
class ExportedNetwork(Network):
    """A network in float32 and without gradients, with what every format needs to know of it."""

    @classmethod
    def of(cls, network: Network) -> "ExportedNetwork":
        steps = network.saved.preprocessing
        if steps and steps.dropped_phrases and not steps.features:
            raise cannot_drop_phrases(steps, "Use `ray-ood predict` or ray_ood.load")
        network.saved.classifier.float().requires_grad_(False)
        frozen = network.frozen and network.frozen.eval().requires_grad_(False)
        return cls(network.saved, network.inputs, frozen, "float32")

    @property
    def library(self) -> str | None:
        """The library that could load it as a classifier of its own."""
        return self.backbone.LIBRARY if self.backbone and JOIN not in self.view else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape(None if self.backbone else self.view)

    def joined(self, views: dict[str, Tensor]) -> Tensor:
        """As `viewed`, for a graph."""
        return torch.cat([views[name] for name in self.view.split(JOIN)], 1)

    def on_features(self, features: Tensor) -> Tensor:
        """The logits, from the backbone's view; with no backbone, from the inputs."""
        model = self.saved.classifier
        assert isinstance(model, Classifier)
        logits: Tensor = (model.head if isinstance(model.encoder, Pretrained) else model)(features)
        return logits

    def linear_head(self) -> tuple[Tensor, Tensor]:
        """The weight and bias on the backbone's view whose largest logit is the prediction."""
        model = self.saved.classifier
        if self.frozen and self.saved.settings.name != "linear":
            raise UserError(
                f"The head is {self.saved.settings.name}, and that library's heads are linear. "
                "Export it with --format onnx."
            )
        assert isinstance(model, Classifier)
        weight, bias = model.head.weights[0].double(), model.head.biases[0].double()
        if self.frozen:
            weight = weight / model.encoder.get_buffer("scale")
            bias = bias - weight @ model.encoder.get_buffer("shift").double()
        return weight.float(), (bias + torch.from_numpy(self.offset)).float()

    @cached_property
    def offset(self) -> np.ndarray:
        return self.saved.decision.offset(len(self.saved.classes))

    @cached_property
    def table(self) -> MadeUpRows | None:
        """Some rows of its table, if it reads one."""
        steps = self.saved.preprocessing
        return MadeUpRows.of(steps) if steps and steps.features else None

    @cached_property
    def probe(self) -> np.ndarray:
        """Some rows on which to compare an export with the winner."""
        if self.table:
            return self.table.vectors
        generator = np.random.default_rng(0)
        if self.inputs.kind == "text":
            return np.array([_TEXTS, _TEXTS[::-1]], dtype=object).T[:, : self.shape[0]]
        if self.inputs.kind == "features":
            return generator.standard_normal((3, *self.shape), np.float32)
        return generator.integers(256, size=(3, *self.shape), dtype=np.uint8)

    @cached_property
    def probe_logits(self) -> np.ndarray:
        batch = to_device(self.probe, torch.device("cpu"))
        with torch.no_grad():
            features = self.joined(self.frozen(batch)) if self.frozen else batch
            return np.asarray(self.saved.classifier(features).numpy())

    def agrees(self, logits: np.ndarray) -> bool:
        expected = self.probe_logits
        return logits.shape == expected.shape and bool(
            np.abs(logits - expected).max() <= _TOLERANCE * np.abs(expected).max()
        )

    def calibration(self) -> dict[str, Any]:
        """The probabilities are softmax(scale * logits + bias), of logits that hold the offset."""
        decision = self.saved.decision
        bias = np.asarray(decision.bias or 0.0) - decision.scale * self.offset
        return {"format": FORMAT, "scale": decision.scale, "bias": bias.tolist()}

    def tokenizer(self) -> Any:
        """A copy of the backbone's, which pads a batch and cuts each text to one window."""
        backbone: Any = self.backbone
        tokenizer, architecture = copy.deepcopy(backbone.tokenizer), backbone.architecture
        length = architecture["token_limit"] if architecture.get("pad_to_limit") else None
        tokenizer.enable_padding(pad_id=architecture["pad_id"], length=length)
        tokenizer.enable_truncation(backbone.window)
        return tokenizer

    @property
    def crops_to_a_square(self) -> bool:
        """Whether an image loses its longer sides, as it does when its shorter one is resized."""
        steps, (height, width) = self.saved.preprocessing, self.framing()[0]
        return bool(steps and steps.fit == "crop" and height == width)

    def framing(self) -> tuple[list[int], list[int]]:
        """The size to which an image is resized, and the crop of it, at the backbone's scale."""
        assert self.backbone is not None
        size, crop = self.backbone.architecture["size"], self.shape[1:]
        resize = self.inputs.resize or crop
        return [round(r * s / c) for r, s, c in zip(resize, size, crop, strict=True)], list(size)
