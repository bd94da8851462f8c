"""Fine-tuning a part of a backbone: its last layers, LoRA adapters, or adapters in those layers."""

import hashlib
import json
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ray_ood.config.sections import ModelSettings
from ray_ood.data.pins import Pin
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Backbone, batch_norms
from ray_ood.models.backbones.frozen_layers import CachedLayers, Store, can_skip
from ray_ood.models.backbones.layers import Layer, Trace, trace

# An adapter's product is scaled by alpha / rank. One scale for all ranks lets them share a rate.
_LORA_SCALE = 2


class PartialTuning:
    """Freezes the rest of `backbone`, in place. That rest also runs without dropout."""

    def __init__(self, backbone: Backbone, view: str, settings: ModelSettings, pin: Pin) -> None:
        self.backbone, self.pin = backbone, pin
        traced = trace(backbone, view)
        first = _first_trained(traced.layers, settings)
        self.frozen, self.first_trained = traced.layers[:first], traced.layers[first].module
        earlier = traced.layers[first].earlier_parameters
        moving = set() if settings.lora else traced.parameters - earlier
        for parameter in backbone.parameters():
            parameter.requires_grad_(parameter in moving)
        fixed = [p for p in backbone.parameters() if p in traced.parameters and p not in moving]
        statistics = [buffer for norm in batch_norms(backbone) for buffer in norm.buffers()]
        # Of the weights that a saved model leaves out.
        self.sha256 = _sha256([*fixed, *statistics])
        backbone.always_eval = traced.layers[first].earlier_modules
        if settings.lora:
            _add_adapters(backbone.network, traced, first, settings)
        # The names in the backbone's state dict of all that training changes.
        self.trained = {name for name, p in backbone.named_parameters() if p.requires_grad}

    def cache(self, store: Store, in_training: bool = True) -> bool:
        """Keep the frozen layers' outputs in `store` from now on, if the backbone allows that."""
        if not (self.frozen and can_skip(self.backbone, self.frozen, self.first_trained)):
            return False
        # Tokens are looked up by their ids, wherever texts are cut.
        architecture = self.backbone.architecture | {"max_tokens": None}
        depends = json.dumps([self.sha256, len(self.frozen), architecture], sort_keys=True)
        identity = hashlib.sha256(depends.encode()).hexdigest()
        self.backbone.shortcut = CachedLayers(
            self.frozen, self.first_trained, identity, store, in_training
        )
        return True

    def merge(self) -> None:
        """Add each adapter to the weights beside it, which leaves the backbone's own modules."""
        for name, module in list(self.backbone.named_modules()):
            if hasattr(module, "lora_A"):
                module.merge()
                self.backbone.set_submodule(name, module.get_submodule("base_layer"))
        vars(self.backbone.network).pop("peft_config", None)


def _first_trained(layers: list[Layer], settings: ModelSettings) -> int:
    key = "model.train_layers" if settings.train_layers else "model.lora"
    if not layers or len({layer.module for layer in layers}) < len(layers):
        cause = "share their weights" if layers else "are not a list of repeated blocks"
        raise UserError(
            f"{key} cannot be used with '{settings.name}', whose layers {cause}. Leave it out to "
            "fine-tune the whole backbone, or choose another, such as a ResNet, a ViT or a BERT."
        )
    if (settings.train_layers or 0) > len(layers):
        raise UserError(
            f"model.train_layers is {settings.train_layers}, and '{settings.name}' has "
            f"{len(layers)}. Ask for at most that many."
        )
    return len(layers) - (settings.train_layers or len(layers))


def _sha256(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _add_adapters(network: nn.Module, traced: Trace, first: int, settings: ModelSettings) -> None:
    """To the dense layers and ungrouped convolutions of the layers from `first` on.

    Some attention modules read their dense layers' weights and never call them. An adapter there
    would do nothing, so only modules that ran get one.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

    assert settings.lora is not None
    inside = {module for layer in traced.layers[first:] for module in layer.module.modules()}
    chosen = inside.intersection(traced.modules)
    targets = [
        name
        for name, module in network.named_modules()
        if module in chosen
        and (type(module) in (nn.Linear, Conv1D, nn.Conv2d) and getattr(module, "groups", 1) == 1)
    ]
    if not targets:
        raise UserError(
            f"The layers of '{settings.name}' have no plain dense layer or convolution for LoRA to "
            "adapt. Use model.train_layers in place of model.lora."
        )
    # A list of names would also match every longer name that ends in one of them.
    pattern = "|".join(name.replace(".", r"\.") for name in targets)
    config = peft.LoraConfig(
        r=settings.lora, lora_alpha=_LORA_SCALE * settings.lora, target_modules=pattern
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for GPT-2.
        peft.inject_adapter_in_model(config, network)
