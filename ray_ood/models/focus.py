"""Embeds the part of an image that a vision transformer attends to, which is usually its object.

docs/backbones.md describes the views. No label is read.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ray_ood.config.sections import Focus
from ray_ood.data.manifest import FOCUS_MASK
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Backbone, ImageBackbone, token_views

# These have a class token, and add each token's position to it before the first layer.
_PLAIN_TRANSFORMERS = ("dinov2", "dinov2_with_registers", "vit", "deit", "clip_vision_model")
_KEPT_SHARE = 0.25
# A crop reaches this many standard deviations of the attention each way from its centre.
_CROP_DEVIATIONS = 1.8
# DINOv2 takes any size, so a crop is given fewer patches than a whole image: 11 by 11 of 16 by 16.
_CROP_SCALE = 11 / 16


def _model_type(backbone: Backbone) -> str | None:
    return getattr(getattr(backbone.network, "config", None), "model_type", None)


def _grid(backbone: Backbone) -> list[int]:
    """The rows and columns of its patches."""
    return [side // backbone.network.config.patch_size for side in backbone.architecture["size"]]


def _last_layer(network: nn.Module, *names: str) -> nn.Module:
    paths = [path for path, _ in network.named_modules() if path.endswith(names)]
    return network.get_submodule(paths[-1])


def shrink_for_crops(backbone: Backbone) -> None:
    if (_model_type(backbone) or "").startswith("dinov2"):
        patch = backbone.network.config.patch_size
        size = [patch * max(1, round(_CROP_SCALE * side)) for side in _grid(backbone)]
        backbone.architecture["size"] = size


def most_attended(attention: Tensor) -> Tensor:
    """The places [rows, kept] of the quarter of the patches that have the most attention."""
    flat = attention.flatten(1)
    return flat.topk(max(1, round(_KEPT_SHARE * flat.shape[1]))).indices


def square_about(attention: Tensor) -> tuple[Tensor, Tensor]:
    """The centre [rows, 2] and half side [rows, 1] of a crop, in an image from -1 to 1, y first."""
    weights = attention**4 / (attention**4).sum((1, 2), keepdim=True)
    means, variances = [], []
    for shares in (weights.sum(2), weights.sum(1)):
        places = _centres(shares.shape[1], attention)
        means.append((shares * places).sum(1))
        variances.append((shares * (places - means[-1][:, None]) ** 2).sum(1))
    deviation = torch.maximum(*variances).sqrt()[:, None]
    half = (_CROP_DEVIATIONS * deviation).clamp(2 / min(attention.shape[1:]), 1)
    return torch.stack(means, 1).clamp(half - 1, 1 - half), half


def _centres(count: int, like: Tensor) -> Tensor:
    """The centres of `count` equal steps from -1 to 1."""
    return (2 * torch.arange(count, device=like.device, dtype=like.dtype) + 1) / count - 1


class Focused(ImageBackbone):
    """`attending` reads the whole image, and `network` then reads what that attended to."""

    def __init__(self, backbone: Backbone, attending: Backbone, focus: Focus) -> None:
        super().__init__({"size": attending.architecture["size"]}, backbone)
        self.attending: Any = attending
        self.focus = focus
        kinds = "a DINOv2, ViT, DeiT or CLIP from transformers"
        if _model_type(attending) not in _PLAIN_TRANSFORMERS:
            raise UserError(f"The attention backbone must be {kinds}.")
        if focus == "tokens" and _model_type(backbone) not in _PLAIN_TRANSFORMERS:
            raise UserError(f"The focus `tokens` needs {kinds}. Use `crop` with this backbone.")

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        tokens, attention = self._attend(images)
        look = self._on_tokens if self.focus == "tokens" else self._on_crop
        foreground, kept = look(images, attention)
        prefix, mask = tokens.shape[1] - kept.shape[1], kept.to(tokens.dtype)
        # A crop may cover the whole image, whose background is then its mean patch.
        left_out = (1 - mask + 1e-6)[..., None]
        background = (tokens[:, prefix:] * left_out).sum(1) / left_out.sum(1)
        views = {"foreground": foreground, "background": background}
        return views | token_views(tokens, prefix) | {FOCUS_MASK: mask}

    def _attend(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The whole image's tokens, and the root of the class token's attention, smoothed."""
        network, grid = self.attending.network, _grid(self.attending)
        layers = [
            _last_layer(network, *names) for names in (("q_proj", "query"), ("k_proj", "key"))
        ]
        # Asking transformers for its attention would switch every layer to a slower kernel.
        seen: list[Tensor] = []
        with (
            layers[0].register_forward_hook(lambda _, __, output: seen.insert(0, output)),
            layers[1].register_forward_hook(lambda _, __, output: seen.append(output)),
        ):
            tokens = network(self.attending.normalised(images)).last_hidden_state
        heads = network.config.num_attention_heads
        queries, keys = (vectors.float().unflatten(2, (heads, -1)) for vectors in seen)
        scores = (queries[:, :1] * keys).sum(3) / keys.shape[3] ** 0.5
        shares = scores.softmax(1).mean(2)[:, -grid[0] * grid[1] :].unflatten(1, grid)
        smooth = nn.functional.avg_pool2d(shares.sqrt()[:, None], 3, 1, 1, count_include_pad=False)
        return tokens, smooth[:, 0]

    def _on_tokens(self, images: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        flat, grid = attention.flatten(1), _grid(self.network)
        places = most_attended(attention)
        kept = torch.zeros_like(flat).scatter(1, places, 1.0)
        if grid != _grid(self.attending):
            resized = nn.functional.interpolate(attention[:, None], grid, mode="bilinear")
            places = most_attended(resized)

        def drop_patches(_: nn.Module, __: object, tokens: Tensor) -> Tensor:
            prefix = tokens.shape[1] - grid[0] * grid[1]
            chosen = tokens.gather(1, prefix + places[..., None].expand(-1, -1, tokens.shape[2]))
            return torch.cat([tokens[:, :prefix], chosen], 1)

        with self.network.network.embeddings.register_forward_hook(drop_patches):
            return next(iter(self.network(images).values())), kept

    def _on_crop(self, images: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        centre, half = square_about(attention)
        ys, xs = (
            centre[:, axis, None] + half * _centres(side, attention)
            for axis, side in enumerate(images.shape[2:])
        )
        points = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), 3)
        crops = nn.functional.grid_sample(
            images.float(), points, padding_mode="border", align_corners=False
        )
        in_rows, in_columns = (
            (_centres(side, attention) - centre[:, axis, None]).abs() <= half
            for axis, side in enumerate(attention.shape[1:])
        )
        kept = in_rows[:, :, None] & in_columns[:, None, :]
        return next(iter(self.network(crops).values())), kept.flatten(1)
