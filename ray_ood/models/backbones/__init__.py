"""Pretrained networks by name: `torchvision/NAME`, `timm/NAME`, or any that transformers loads."""

import contextlib
import difflib
import os
from pathlib import Path
from typing import Any

from ray_ood.config.sections import OWN_MODELS
from ray_ood.data.pins import VERSION, Pin, folder_sha256
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Backbone, batch_norms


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
    if text:
        from ray_ood.models.backbones.hub_text import TextTransformer

        return TextTransformer
    from ray_ood.models.backbones.hub_images import VisionTransformer

    return VisionTransformer


def _refuse_near_miss(name: str) -> None:
    """A bare word may be a model on the hub, but is more often a slip."""
    if near := difflib.get_close_matches(name.lower(), OWN_MODELS, n=1):
        if near[0] == name:
            raise UserError(f"{name} has no pretrained weights. Name a backbone to embed with.")
        raise UserError(f"Unknown model '{name}'. Did you mean '{near[0]}'?")
    import timm

    if timm.is_model(name):
        raise UserError(f"The backbone '{name}' needs its library. Did you mean 'timm/{name}'?")


def _checked_library(name: str, kind: str) -> type[Backbone]:
    if "/" not in name and not os.path.isdir(name):
        _refuse_near_miss(name)
    if kind == "features":
        raise UserError(
            f"The backbone '{name}' reads images or text, and the data holds feature vectors. "
            "Use the model linear or mlp, or the data from before embedding."
        )
    return _library(name, kind == "text")


def pin_backbone(name: str, kind: str, pretrained: bool = True) -> Pin:
    """The backbone as it is today: the hash of a folder, or the hub's latest revision."""
    if os.path.isdir(name):
        return Pin(version=VERSION, sha256=folder_sha256(name, VERSION))
    library = _checked_library(name, kind)
    # Without its weights, a timm model needs nothing from the hub.
    fetched = pretrained or library.LIBRARY == "transformers"
    repository = library.hub_repository(name) if fetched else None
    if repository is None:
        return Pin(version=VERSION)
    # Without a network this is the revision in the hub's cache. If there is none, loading says why.
    file = _fetched(repository, "config.json") or _fetched(repository, "model.safetensors")
    revision = file.parent.name if file else None
    modules = kind == "text" and _fetched(repository, "modules.json", revision) is not None
    return Pin(version=VERSION, revision=revision, sentence_modules=modules)


def _fetched(repository: str, file: str, revision: str | None = None) -> Path | None:
    """A file in the hub's cache, where its folder is named after the revision."""
    from huggingface_hub import hf_hub_download

    # The hub's client has no base class of errors.
    with contextlib.suppress(Exception):
        return Path(hf_hub_download(repository, file, revision=revision))
    return None


def load_backbone(
    name: str, kind: str, pretrained: bool = True, pin: Pin | None = None
) -> Backbone:
    """Build a backbone by name, downloading it when it is not in its library's cache."""
    pin = pin or pin_backbone(name, kind, pretrained)
    if pin.version > VERSION:
        raise UserError(
            f"The features of {name} were computed by a later version of ray-ood. Upgrade ray-ood."
        )
    backbone = _checked_library(name, kind).named(name, pretrained, pin)
    # A run of version 1 froze even random statistics, and continues as it began.
    if not pretrained and pin.version > 1 and kind != "text":
        backbone.learns_statistics = bool(batch_norms(backbone))
    return backbone


def rebuild_backbone(name: str, kind: str, architecture: dict[str, Any]) -> Backbone:
    """Build a backbone from its `architecture` alone, with no download and no weights."""
    return _library(name, kind == "text")(architecture)
