"""Boosted trees as a torch module, for the code that takes any model."""

import torch
from torch import Tensor, nn

from ray_ood.models.forest import Columns, Trees


class Forest(nn.Module):
    """Maps feature vectors to logits, as a `Classifier` does. It has no gradient."""

    def __init__(self, trees: Trees, columns: Columns) -> None:
        super().__init__()
        self.trees, self.columns, self.encoder = trees, columns, nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.trees.logits(inputs.cpu().numpy(), self.columns))
