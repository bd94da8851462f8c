"""DGBR: Kuang et al. 2018, "Stable Prediction across Unknown Environments"."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ray_ood.config.sections import ModelSettings, OptimizerSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.manifest import Inputs
from ray_ood.methods.base import NO_HIDDEN_LAYER, Method, Move, Stage, Task
from ray_ood.methods.refitting import FixedView
from ray_ood.methods.step import Share, Step, cross_entropy
from ray_ood.models.classifier import Perceptron

# They keep a constant dimension from being blown up, and from being split by its rounding.
_LEAST_VARIANCE, _MARGIN = 1e-5, 1e-3


def imbalance(codes: Tensor, weights: Tensor) -> Tensor:
    """The global balancing term, for codes [..., rows, width] and weights [..., rows].

    Dimension j splits the rows at its mean. This is the mean, over j and every other dimension,
    of the squared gap between the two sides' weighted means. A j with an empty side adds 0.
    """
    centred = codes - codes.mean(-2, keepdim=True)
    # Standardised, or the encoder would balance its codes by shrinking them.
    codes = centred * (centred.square().mean(-2, keepdim=True) + _LEAST_VARIANCE).rsqrt()
    treated = (codes > _MARGIN).to(codes.dtype) * weights.unsqueeze(-1)
    control = weights.unsqueeze(-1) - treated
    masses = torch.stack([treated.sum(-2, keepdim=True), control.sum(-2, keepdim=True)])
    splits = (masses > 0).all(0)
    scales = splits / torch.where(splits, masses, 1)
    gaps = (treated * scales[0] - control * scales[1]).mT @ codes
    width = codes.shape[-1]
    others = 1 - torch.eye(width, dtype=codes.dtype, device=codes.device)
    return (gaps.square() * others).sum((-2, -1)) / max(1, width * (width - 1))


class DGBR(Method):
    """Classifies an autoencoder's code, on rows weighted to make its dimensions independent."""

    class Config(Settings):
        reconstruction: float = setting(0.3, {"loguniform": [0.1, 100]}, ge=0)
        balance: float = setting(0.1, {"loguniform": [0.01, 10]}, ge=0)
        evenness: float = setting(10.0, {"loguniform": [0.1, 10]}, ge=0)
        weight_lr: float = setting(0.01, {"loguniform": [1e-3, 0.1]}, ge=0)

    PACKED = ("reconstruction", "balance", "evenness", "weight_lr")

    reconstruction: Tensor
    balance: Tensor
    evenness: Tensor
    weight_lr: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        self.target = FixedView(task, None)
        self.decoder = Perceptron([task.hidden, self.target.width], task.pack)
        # The rows' log-weights in units of `weight_lr`, so that one Adam at rate 1 serves a pack.
        self.scores = nn.ParameterList([torch.zeros(*task.pack, len(task.labels))])

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        return NO_HIDDEN_LAYER if model.name == "linear" else None

    def stages(self) -> list[Stage]:
        moves = [Move(), Move(self.decoder), Move(self.scores, OptimizerSettings(lr=1))]
        return [Stage(self.loss, {"risk": "uniform"}, moves=moves, begin=self.target.keep)]

    def loss(self, step: Step) -> Tensor:
        """sum_i w_i (loss_i + reconstruction error_i) + imbalance + |w|^2, each with its factor."""

        def outputs(share: Share) -> Tensor:
            codes = step.model.hidden(share.inputs)
            decoded = self.decoder.layer(0, codes)
            error = (decoded.mT - self.target(share, step.model).T).square().mean(-2, keepdim=True)
            return torch.cat([step.model.head.layer(-1, codes).mT, error, codes.mT], -2).mT

        widths = [len(self.task.labels.classes), 1, self.task.hidden]
        logits, error, codes = step.map(outputs).split(widths, -1)
        weights = (self.weight_lr.unsqueeze(-1) * self.scores[0][..., step.rows]).softmax(-1)
        risk = (weights * cross_entropy(logits, step.label)).sum(-1)
        unevenness = len(step.rows) * weights.square().sum(-1) - 1
        loss: Tensor = (
            risk
            + self.reconstruction * (weights * error.squeeze(-1)).sum(-1)
            + self.balance * imbalance(codes, weights)
            + self.evenness * unevenness
        )
        return loss
