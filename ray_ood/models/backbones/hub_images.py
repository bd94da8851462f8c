"""Image backbones from transformers."""

import math
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from ray_ood.data.pins import Pin
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import ImageBackbone, token_views
from ray_ood.models.backbones.hub import HubBackbone, load, quiet
from ray_ood.models.hardware import send


def _size(processor: Any) -> list[int]:
    if patches := getattr(processor, "max_num_patches", None):
        return [math.isqrt(patches) * processor.patch_size] * 2
    cropped = getattr(processor, "do_center_crop", False)
    size = dict(processor.crop_size if cropped else processor.size)
    edge = size.get("shortest_edge") or 224
    return [size.get("height") or edge, size.get("width") or edge]


def _scaling(processor: Any, version: int) -> dict[str, Any]:
    """The mean and deviation that the processor applies, which its settings do not always state."""
    given = {key: getattr(processor, f"image_{key}", None) for key in ("mean", "std")}
    stated = {key: np.broadcast_to(value or 0.0, 3).tolist() for key, value in given.items()}
    if version == 1 or hasattr(processor, "max_num_patches"):
        return stated
    plain = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(plain, return_tensors="pt")["pixel_values"].double().numpy()
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    found = {"mean": black / (black - white), "std": 1 / (white - black)}
    if not all(np.allclose(found[key], stated[key], atol=1e-5) for key in found):
        stated = {key: value.tolist() for key, value in found.items()}
    return stated | ({"blue_first": True} if np.isclose(red[0], black[0]) else {})


class VisionTransformer(HubBackbone, ImageBackbone):
    TOWER, PROJECTION = "vision_model", "visual_projection"

    @classmethod
    @quiet()
    def named(cls, name: str, pretrained: bool, pin: Pin) -> Self:
        model, processor = load(name, pretrained, pin, transformers.AutoImageProcessor)
        if processor is None or getattr(cls.tower(model), "main_input_name", "") == "input_ids":
            raise UserError(
                f"'{name}' has no image processor, and the data is images. "
                "Name an image backbone, such as facebook/dinov2-small."
            )
        architecture = {"size": _size(processor), **_scaling(processor, pin.version)}
        if pin.version > 1:
            if model.config.model_type == "vit_mae":
                model.config.mask_ratio = 0.0  # It hides patches only to be pretrained.
            # BEiT's pooler gives the normalised mean patch, which its own classifier reads.
            if cls.projects(model) or getattr(model.config, "use_mean_pooling", False):
                architecture["pooled"] = True
        return cls({"config": cls.config_of(model), **architecture}, model)

    def _arguments(self, pixels: Tensor) -> dict[str, Tensor]:
        config, (rows, _, height, width) = self.network.config, pixels.shape
        if config.model_type == "vit_mae" and not config.mask_ratio:
            # The patches are sorted by this noise, which would otherwise be drawn at random.
            count = self.network.embeddings.patch_embeddings.num_patches
            order = torch.arange(count, device=pixels.device)
            return {"pixel_values": pixels, "noise": order.expand(rows, -1)}
        if config.model_type == "siglip2_vision_model":
            # NaFlex takes a row of flattened patches, and the shape of their grid.
            side = config.patch_size
            patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
            patches = patches.flatten(3).flatten(1, 2)
            grid = send(torch.tensor([height // side, width // side]), pixels.device)
            return {
                "pixel_values": patches,
                "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.int32),
                "spatial_shapes": grid.expand(rows, -1),
            }
        return {"pixel_values": pixels}

    def views(self, pixels: Tensor) -> dict[str, Tensor]:
        output = self.network(**self._arguments(pixels))
        hidden = output.last_hidden_state
        embeddings = getattr(self.network, "embeddings", None)
        if hidden.ndim == 3 and any(
            getattr(embeddings, token, None) is not None
            for token in ("cls_token", "class_embedding")
        ):
            registers = getattr(self.network.config, "num_register_tokens", 0)
            views = token_views(hidden, 1 + registers + hasattr(embeddings, "distillation_token"))
            own = {"pooled": self.pooled(output)} if self.architecture.get("pooled") else {}
            return own | views
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            pooled = hidden.mean(1) if hidden.ndim == 3 else hidden.mean((2, 3))
        return {"pooled": self.projection(pooled.flatten(1))}
