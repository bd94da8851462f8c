"""What the image and text backbones from transformers share: loading, and the encoding part."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from ray_ood.data.pins import Pin
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Backbone, unavailable

# AutoModel would load these without their projection.
_WITH_PROJECTION = ("CLIPVisionModelWithProjection", "CLIPTextModelWithProjection")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """transformers reports on every weight that it loads. The caller's settings are restored."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


def load(name: str, pretrained: bool, pin: Pin, companion: Any) -> tuple[Any, Any]:
    """The whole model, and its tokenizer or image processor (None where it has none)."""
    options: dict[str, Any] = {"trust_remote_code": False, "revision": pin.revision}
    try:
        config = transformers.PreTrainedConfig.get_config_dict(name, revision=pin.revision)[0]
        _refuse_kernels(config)
        if pretrained:
            kind = _projecting_class(config) or transformers.AutoModel
            # On a GPU, transformers would otherwise download kernels from the hub and run them.
            model = kind.from_pretrained(name, dtype=torch.float32, use_kernels=False, **options)
        else:
            model = _from_config(transformers.AutoConfig.from_pretrained(name, **options).to_dict())
    except Exception as error:  # The hub's client and transformers share no base class of errors.
        raise unavailable(name, pin, error) from error
    try:
        return model, companion.from_pretrained(name, **options)
    except (OSError, ValueError, KeyError, TypeError):
        return model, None


def _refuse_kernels(config: dict[str, Any]) -> None:
    """transformers would download and run a kernel that a configuration names."""
    for key, value in config.items():
        if str(key).endswith("_implementation") and "/" in str(value):
            raise UserError(
                f"The model's {key} is {value}, which would download and run code. Remove it."
            )
        if isinstance(value, dict):
            _refuse_kernels(value)


def _projecting_class(config: dict[str, Any]) -> Any:
    names = [name for name in config.get("architectures") or () if name in _WITH_PROJECTION]
    return getattr(transformers, names[0]) if names else None


@quiet()
def _from_config(config: dict[str, Any]) -> Any:
    _refuse_kernels(config)
    made = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    if kind := _projecting_class(config):
        return kind(made)
    return transformers.AutoModel.from_config(made, dtype=torch.float32, trust_remote_code=False)


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """A configuration records the folder that it was loaded from, and so do those inside it."""
    return {
        key: without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith("name_or_path")
    }


class HubBackbone(Backbone):
    """`network` is the part that encodes: one tower of a CLIP, the encoder of a T5, or the whole.

    The view `pooled` is the embedding that the model's own documentation prescribes, where
    `architecture["pooled"]` says that it has one beside its tokens.
    """

    LIBRARY = "transformers"
    # The names of the tower and of its projection, in a model of images and text.
    TOWER: ClassVar[str]
    PROJECTION: ClassVar[str]

    def __init__(self, architecture: dict[str, Any], model: Any = None) -> None:
        model = _from_config(architecture["config"]) if model is None else model
        super().__init__(architecture, self.tower(model))
        projection = getattr(model, self.PROJECTION, None)
        projects = architecture.get("pooled") and isinstance(projection, nn.Linear)
        self.projection: Any = projection if projects else nn.Identity()

    @classmethod
    def hub_repository(cls, name: str) -> str | None:
        return name

    @classmethod
    def tower(cls, model: Any) -> Any:
        if hasattr(model, cls.TOWER):
            return getattr(model, cls.TOWER)
        return model.get_encoder() if model.config.is_encoder_decoder else model

    @classmethod
    def projects(cls, model: Any) -> bool:
        return isinstance(getattr(model, cls.PROJECTION, None), nn.Linear)

    @staticmethod
    def config_of(model: Any) -> dict[str, Any]:
        return without_paths(json.loads(model.config.to_json_string(use_diff=False)))

    def pooled(self, output: Any) -> Tensor:
        pooled = getattr(output, "pooler_output", None)
        first = output.last_hidden_state[:, 0] if pooled is None else pooled
        projected: Tensor = self.projection(first)
        return projected
