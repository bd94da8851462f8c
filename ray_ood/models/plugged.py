"""A user's own torch module as the encoder, under our linear head."""

import inspect
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.plugins import Plugin, explained, is_plugin
from ray_ood.config.sections import ModelSettings
from ray_ood.data.manifest import Inputs
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.models.backbones.base import BatchInputs, freeze_batch_norm

CODE = "own_model.py"


class Plugged(nn.Module):
    """Hands the module standardised features, pixels in [0, 1], or a list of texts or pairs."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self, plugin: Plugin, settings: ModelSettings, inputs: Inputs, classes: int
    ) -> None:
        super().__init__()
        self.plugin, self.title = plugin, f"{plugin.name} in {plugin.path}"
        shape = inputs.shape(settings.view)
        features = inputs.kind == "features"
        self.register_buffer("shift", torch.zeros(shape if features else ()))
        self.register_buffer("scale", torch.full_like(self.shift, 1 if features else 255))
        self.network = self._build(
            {"shape": shape, "classes": classes, "width": settings.width, "depth": settings.depth}
        )
        text = inputs.kind == "text"
        example = np.full((2, *shape), "a", object) if text else torch.zeros(2, *shape)
        with torch.no_grad():
            self.width: int = self.eval()(example).shape[1]

    def _build(self, offered: dict[str, Any]) -> nn.Module:
        make = self.plugin.load()
        if isinstance(make, nn.Module) or not callable(make):
            raise UserError(f"{self.title} is not a class. Name a subclass of torch.nn.Module.")
        asked = inspect.signature(make).parameters
        for name, parameter in asked.items():
            gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in offered and parameter.default is parameter.empty and not gathers:
                raise UserError(
                    f"{self.title} asks for '{name}', and can be given only "
                    f"{', '.join(offered)}. Rename it, or give it a default."
                )
        with explained():
            network = make(**{name: value for name, value in offered.items() if name in asked})
        if not isinstance(network, nn.Module):
            raise UserError(f"{self.title} is not a model. Subclass torch.nn.Module.")
        if type(network).forward is nn.Module.forward:
            raise UserError(f"{self.title} has no `forward`. Add one that encodes a batch.")
        return network

    def forward(self, inputs: BatchInputs) -> Tensor:
        batch: Any
        if isinstance(inputs, np.ndarray):
            batch = [tuple(row) if len(row) == 2 else row[0] for row in inputs]
        else:
            batch = (inputs.to(self.scale.dtype) - self.shift) / self.scale
        with explained():
            vectors = self.network(batch)
        # By shape, not `len`, which would fix the batch size in an exported graph.
        if not isinstance(vectors, Tensor) or vectors.shape[:-1] != inputs.shape[:1]:
            given = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise UserError(
                f"{self.title} gave {given} for {len(inputs)} rows. "
                "Its `forward` must return one vector for each row: [rows, width]."
            )
        return vectors

    def train(self, mode: bool = True) -> Self:
        freeze_batch_norm(super().train(mode))
        return self

    def save_code(self, folder: Folder) -> None:
        folder.write(CODE, self.plugin.source.encode())


def saved_plugin(folder: Folder, name: str, trust: bool | Plugin) -> Plugin | None:
    """The code for the saved model `name`, if it is a user's own.

    `trust` is True to run the copy in the folder, or a plugin that the user has run already, and
    which is then used in its place. The path in the name is never opened.
    """
    if not is_plugin(name):
        return None
    if isinstance(trust, Plugin):
        return trust
    if trust is not True:
        raise UserError(
            f"The model in {folder} is a user's own class, and loading it runs {folder / CODE}. "
            "If you wrote that file, or have read it and trust it, pass --trust-code "
            "(in Python, trust_code=True)."
        )
    if not folder.has(CODE):
        raise UserError(f"{folder / CODE} is missing. Copy the model's whole folder.")
    plugin = Plugin.of(name.rpartition("@")[0] or name, folder.read(CODE))
    if plugin.pinned != name:
        raise UserError(
            f"{folder / CODE} is not the file that the model was trained with. Restore it."
        )
    return plugin
