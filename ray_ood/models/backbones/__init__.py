"""Pretrained networks by name: `torchvision/NAME`, `timm/NAME`, or any that transformers loads."""

import difflib
import os
from typing import Any

from ray_ood.config.sections import OWN_MODELS
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Backbone


def _library(name: str, text: bool) -> type[Backbone]:
    # Each library takes seconds to import, so only the one that is needed is.
    if name.startswith(("timm/", "torchvision/")):
        if text:
            raise UserError(
                f"'{name}' reads images, and the data is text. Name a text encoder, "
                "such as google-bert/bert-base-uncased."
            )
        from ray_ood.models.backbones.vision import TimmBackbone, TorchvisionBackbone

        return TimmBackbone if name.startswith("timm/") else TorchvisionBackbone
    from ray_ood.models.backbones.hub import TextTransformer, VisionTransformer

    return TextTransformer if text else VisionTransformer


def _refuse_near_miss(name: str) -> None:
    """A bare word may be a model on the hub, but is more often a slip."""
    if near := difflib.get_close_matches(name.lower(), OWN_MODELS, n=1):
        if near[0] == name:
            raise UserError(f"{name} has no pretrained weights. Name a backbone to embed with.")
        raise UserError(f"Unknown model '{name}'. Did you mean '{near[0]}'?")
    import timm

    if timm.is_model(name):
        raise UserError(f"The backbone '{name}' needs its library. Did you mean 'timm/{name}'?")


def load_backbone(name: str, kind: str, pretrained: bool = True) -> Backbone:
    """Build a backbone by name, downloading it when it is not in its library's cache."""
    if "/" not in name and not os.path.isdir(name):
        _refuse_near_miss(name)
    if kind == "features":
        raise UserError(
            f"The backbone '{name}' reads images or text, and the data holds feature vectors. "
            "Use the model linear or mlp, or the data from before embedding."
        )
    return _library(name, kind == "text").named(name, pretrained)


def rebuild_backbone(name: str, kind: str, architecture: dict[str, Any]) -> Backbone:
    """Build a backbone from its `architecture` alone, with no download and no weights."""
    return _library(name, kind == "text")(architecture)
