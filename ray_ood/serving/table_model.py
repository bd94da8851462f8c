"""Scores a table's trees, linear model or mlp in NumPy. Importing torch would take far longer."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import safetensors.numpy

from ray_ood.config.sections import HEADS, TREES
from ray_ood.data.manifest import Inputs
from ray_ood.io import checksums
from ray_ood.io.storage import Folder, Location
from ray_ood.models.description import WEIGHTS, ModelDescription
from ray_ood.models.forest import Columns, Trees
from ray_ood.runs import WINNER, WINNER_FORMAT

if TYPE_CHECKING:
    from ray_ood.serving.network import Network

Arrays = dict[str, np.ndarray]
Logits = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TableModel:
    """Stands in for a `Network` wherever rows are only scored."""

    saved: ModelDescription
    inputs: Inputs
    forward: Logits
    backbone = None
    block_rows = 4096

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        return self.forward(inputs).astype(np.float64)


Scorer: TypeAlias = "TableModel | Network"


def load_scorer(folder: Folder, backbone: Location | None, trust_code: bool) -> Scorer:
    """Any other model is a `Network`. So is a damaged one, whose loader says what is wrong."""
    saved = ModelDescription.read(folder)
    if backbone is None and _needs_no_torch(saved, folder):
        try:
            checksums.verify_safetensors(content := folder.read(WEIGHTS))
            build = _trees if saved.settings.name == TREES else _head
            forward = build(saved, safetensors.numpy.load(content))
        except (checksums.Mismatch, safetensors.SafetensorError, KeyError):
            forward = None
        if forward:
            return TableModel(saved, saved.data.inputs, forward)
    from ray_ood.serving.network import Network

    return Network.load(folder, backbone, trust_code)


def _needs_no_torch(saved: ModelDescription, folder: Folder) -> bool:
    steps, name = saved.preprocessing, saved.settings.name
    if saved.data.embedded or not (steps and steps.features) or name not in (*HEADS, TREES):
        return False
    winner = folder.read_json(WINNER, WINNER_FORMAT) if folder.has(WINNER) else {}
    return bool(winner.get("config", {}).get("training", {}).get("precision") != "bfloat16")


def _trees(saved: ModelDescription, arrays: Arrays) -> Logits | None:
    trees, columns = Trees.from_tensors(arrays), Columns.of(saved.data, saved.settings.view)
    fits = trees.fit(columns, len(saved.classes))
    return partial(trees.logits, columns=columns) if fits else None


def _head(saved: ModelDescription, arrays: Arrays) -> Logits | None:
    settings, inputs = saved.settings, saved.data.inputs
    (width,) = inputs.shape(settings.view)
    hidden = [settings.width] * settings.depth if settings.name == "mlp" else []
    shapes: dict[str, tuple[int, ...]] = {"encoder.shift": (width,), "encoder.scale": (width,)}
    for layer, (reads, gives) in enumerate(
        itertools.pairwise([width, *hidden, len(saved.classes)])
    ):
        shapes |= {f"head.weights.{layer}": (gives, reads), f"head.biases.{layer}": (gives,)}
    fits = shapes == {name: array.shape for name, array in arrays.items()}
    return partial(_perceptron, arrays, len(hidden) + 1) if fits else None


def _perceptron(arrays: Arrays, layers: int, rows: np.ndarray) -> np.ndarray:
    """`Flat` and then `Perceptron`. In float64, a row's logits do not depend on its neighbours."""
    values = ((rows - arrays["encoder.shift"]) / arrays["encoder.scale"]).astype(np.float64)
    for layer in range(layers):
        values = np.maximum(values, 0) if layer else values
        values = values @ arrays[f"head.weights.{layer}"].T + arrays[f"head.biases.{layer}"]
    return np.asarray(values, arrays["head.biases.0"].dtype)
