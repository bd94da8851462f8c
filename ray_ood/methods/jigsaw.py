"""JiGen: Carlucci et al. 2019, "Domain Generalization by Solving Jigsaw Puzzles"."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.sections import ModelSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.data.manifest import Inputs
from ray_ood.methods.base import NO_HIDDEN_LAYER, Method, Move, Stage, Task
from ray_ood.methods.step import Share, Step, cross_entropy
from ray_ood.models.classifier import Perceptron

GRID, PUZZLES = 3, 30
_CANDIDATES = 2000


def distant_orders() -> Tensor:
    """The tiles' own order, then `PUZZLES` more, each far in Hamming distance from all before."""
    chosen = [np.arange(GRID**2)]
    candidates = np.random.default_rng(0).permuted(np.tile(chosen[0], (_CANDIDATES, 1)), axis=1)
    nearest = np.full(_CANDIDATES, GRID**2)
    for _ in range(PUZZLES):
        nearest = np.minimum(nearest, (candidates != chosen[-1]).sum(1))
        chosen.append(candidates[nearest.argmax()])
    return torch.from_numpy(np.stack(chosen))


def shuffle_tiles(images: Tensor, orders: Tensor) -> Tensor:
    """Put each image's tile orders[i] in place i. A rim that the grid does not fill stays."""
    rows, channels, height, width = images.shape
    high, wide, top, left = height // GRID, width // GRID, height % GRID // 2, width % GRID // 2
    inner = (..., slice(top, top + GRID * high), slice(left, left + GRID * wide))
    tiles = images[inner].reshape(rows, channels, GRID, high, GRID, wide)
    own = torch.arange(rows, device=images.device).unsqueeze(-1)
    moved = tiles[own, :, orders // GRID, :, orders % GRID].unflatten(1, (GRID, GRID))
    shuffled = images.clone()
    shuffled[inner] = moved.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return shuffled


class Jigsaw(Method):
    """Also learns to name the order in which an image's tiles were shuffled."""

    class Config(Settings):
        alpha: float = setting(0.7, {"loguniform": [0.1, 3]}, ge=0)
        # The paper's beta. A choice, since trials pack only where they shuffle the same rows.
        whole_share: float = setting(0.9, {"choice": [0.6, 0.9]}, gt=0, le=1)
        sampler: SamplerName = "uniform"

    PACKED = ("alpha",)

    alpha: Tensor
    orders: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        self.register_buffer("orders", distant_orders())
        self.solver = Perceptron([task.hidden, len(self.orders)], task.pack)

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        if inputs.kind in ("text", "features"):
            fix = "Use it on images, without `embed`, or choose another method"
            return f"it shuffles an image's tiles, and the model is given {inputs.kind}. {fix}"
        if min(inputs.views[inputs.default_view][1:]) < GRID:
            return f"it cuts an image into {GRID} by {GRID} tiles. Use larger images"
        return NO_HIDDEN_LAYER if model.name == "linear" else None

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler}, moves=[Move(), Move(self.solver)])]

    def loss(self, step: Step) -> Tensor:
        """The class loss of the whole images + alpha * the puzzle loss of all."""
        chance, pick = torch.special.ndtr(step.noise(2)).unbind(-1)
        whole = chance <= self.config.whole_share
        puzzle = torch.where(whole, 0, (pick * PUZZLES).long().clamp_max(PUZZLES - 1) + 1)

        def outputs(share: Share) -> Tensor:
            images, own = share.inputs.clone(), puzzle[share.slots]
            # Order 0 leaves an image whole. A GPU would have to be waited for to skip those.
            chosen = own > 0 if own.is_cpu else slice(None)
            images[chosen] = shuffle_tiles(images[chosen], self.orders[own[chosen]])
            hidden = step.model.hidden(images)
            heads = [step.model.head.layer(-1, hidden).mT, self.solver.layer(0, hidden).mT]
            return torch.cat(heads, -2).mT

        logits, guesses = step.map(outputs).tensor_split([-len(self.orders)], -1)
        risk: Tensor = (cross_entropy(logits, step.label) * whole).sum(-1) / whole.sum().clamp_min(
            1
        )
        return risk + self.alpha * cross_entropy(guesses, puzzle).mean(-1)
