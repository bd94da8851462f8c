"""A saved model, behind the frozen backbone whose features it was trained on, if there was one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ray_ood.config.sections import FrozenPrecision
from ray_ood.data.manifest import JOIN, Embedded, Inputs
from ray_ood.datasets import BENCHMARKS, read_benchmark
from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, Location
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import Backbone, FrozenBackbone, to_device
from ray_ood.models.backbones.locating import locate_frozen
from ray_ood.models.classifier import Pretrained
from ray_ood.models.description import DESCRIPTION, FORMAT
from ray_ood.models.embedding import as_recorded
from ray_ood.models.hardware import autocast, device_for, pick_device, usable_gpus
from ray_ood.models.saving import SavedModel, load_model
from ray_ood.runs import WINNER, WINNER_FORMAT

# As in embedding and scoring: in bfloat16, a row's rounding depends on the rows beside it.
_EMBEDDING_ROWS = {"images": 64, "pixels": 256, "text": 1024}
_SCORING_ROWS = {"images": 8, "pixels": 64, "text": 64, "features": 4096}


@dataclass(frozen=True)
class Network:
    """`inputs` describes what `logits` takes: the dataset's rows from before any embedding."""

    saved: SavedModel
    inputs: Inputs
    frozen: Backbone | None
    precision: FrozenPrecision

    @classmethod
    def load(
        cls, folder: Folder, backbone: Location | None = None, trust_code: bool = False
    ) -> "Network":
        """`backbone` is a folder that holds the frozen backbone, in place of the recorded one."""
        saved = load_model(folder, trust_code, backbone)
        if embedded := saved.embedded or _of_a_benchmark(folder):
            frozen = _load_frozen(embedded, folder, backbone)
            return cls(saved, embedded.inputs, frozen, embedded.precision)
        if backbone is not None and not saved.settings.is_partly_tuned:
            raise UserError(f"{folder} uses no frozen backbone. Leave out --backbone.")
        winner = folder.read_json(WINNER, WINNER_FORMAT) if folder.has(WINNER) else {}
        precision = winner.get("config", {}).get("training", {}).get("precision", "auto")
        if precision == "auto" and not saved.settings.is_backbone:
            precision = "float32"
        return cls(saved, saved.inputs, None, precision)

    @property
    def backbone(self) -> Backbone | None:
        """The fine-tuned backbone, or else the frozen one."""
        encoder = self.saved.classifier.encoder
        return encoder.backbone if isinstance(encoder, Pretrained) else self.frozen

    @property
    def view(self) -> str:
        """The view that the head reads: of the backbone, or else of the inputs."""
        if isinstance(encoder := self.saved.classifier.encoder, Pretrained):
            return encoder.view
        return self.saved.settings.view or self.saved.inputs.default_view

    @property
    def block_rows(self) -> int:
        """How many rows to hand to `logits` at a time."""
        return _EMBEDDING_ROWS.get(self.inputs.kind, 4096)

    def viewed(self, views: Mapping[str, np.ndarray]) -> np.ndarray:
        """What the head reads, of all the views of some rows."""
        return np.hstack([views[name] for name in self.view.split(JOIN)])

    @cached_property
    def _device(self) -> torch.device:
        gpus = 0 if self.inputs.kind == "features" else usable_gpus()
        return device_for(pick_device(gpus), self.precision)

    @cached_property
    def embedder(self) -> FrozenBackbone:
        """The frozen backbone, running as it did when the model was trained."""
        assert self.frozen is not None
        return FrozenBackbone(self.frozen, self._device, self.precision)

    @torch.no_grad()
    def logits(self, inputs: np.ndarray) -> np.ndarray:
        device, precision = self._device, self.precision
        if self.frozen is not None or precision == "int8":
            inputs, precision = self.viewed(self.embedder(inputs)), "float32"
            if inputs.shape[1:] != self.saved.inputs.shape(self.view):
                raise UserError("The backbone is not the one that this model was trained on.")
        model, size = self.saved.classifier.to(device), _SCORING_ROWS[self.saved.inputs.kind]
        with autocast(device, precision):
            parts = [
                model(to_device(inputs[start : start + size], device))
                for start in range(0, len(inputs), size)
            ]
        return torch.cat(parts).cpu().double().numpy()


def _of_a_benchmark(folder: Folder) -> Embedded | None:
    """A model saved before `embedded` was recorded names only its benchmark and its backbone."""
    data = folder.read_json(DESCRIPTION, FORMAT).get("data", {})
    backbone = data.get("origin", {}).get("backbone")
    if not backbone or data.get("name") not in BENCHMARKS:
        return None
    inputs = read_benchmark(data["name"], None, {}).description.inputs
    if inputs.kind == "text":
        note(f"{folder} does not record where its texts were cut, so they are cut at 128 tokens.")
    return Embedded(backbone=backbone, inputs=inputs)


def _load_frozen(embedded: Embedded, model: Folder, moved: Location | None) -> Backbone:
    (name, other), kind = locate_frozen(embedded, model, moved), embedded.inputs.kind
    attending = None
    if other and embedded.attending:
        attending = load_backbone(other, kind, pin=embedded.attending.pin)
    return as_recorded(load_backbone(name, kind, pin=embedded.pin), embedded, attending)
