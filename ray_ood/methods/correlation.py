"""Correlation: Arpit et al. 2019, "Predicting with High Correlation Features"."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Method, Stage
from ray_ood.methods.step import Share, Step, cell_means, cross_entropy


@contextlib.contextmanager
def first_convolution(encoder: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list that takes the output of the first trained convolution to run, if any."""
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, inputs: object, output: Tensor) -> None:
        if not outputs:
            # A copy, in full precision: the next layer may work in place.
            outputs.append(output.to(next(layer.parameters()).dtype, copy=True))

    with contextlib.ExitStack() as hooks:
        for layer in encoder.modules():
            if isinstance(layer, nn.Conv2d) and layer.weight.requires_grad:
                hooks.enter_context(layer.register_forward_hook(keep))
        yield outputs


class Correlation(Method):
    """Penalises the variance of the first layer's pre-activations within each class."""

    class Config(Settings):
        beta: float = setting(1.0, {"loguniform": [0.01, 1e4]}, ge=0)
        sampler: SamplerName = "class_balanced"

    PACKED = ("beta",)

    beta: Tensor

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def loss(self, step: Step) -> Tensor:
        """Risk + beta * the mean of (h - the mean of h in its class and unit)^2.

        A convolution's unit is a channel. Its variance is that of the rows' means over the image,
        plus the mean variance within an image, so the maps themselves need not be gathered.
        """
        classes = len(self.task.labels.classes)

        def outputs(share: Share) -> Tensor:
            head = step.model.head
            with first_convolution(step.model.encoder) as maps:
                means = head.layer(0, step.model.encoder(share.inputs))
            logits, within = head.after(0, means), torch.zeros_like(means[..., :1])
            if maps:
                means = maps[0].mean((2, 3))
                within = (maps[0] - means[..., None, None]).square().mean((1, 2, 3)).unsqueeze(-1)
            return torch.cat([logits.mT, within.mT, means.mT], -2).mT

        rows = step.map(outputs)
        logits, within, means = rows.split([classes, 1, rows.shape[-1] - classes - 1], -1)
        centres, _ = cell_means(means.mT, step.label, classes)
        between = means.mT - centres.gather(-1, step.label.expand_as(means.mT))
        variance: Tensor = between.square().mean((-2, -1)) + within.mean((-2, -1))
        return cross_entropy(logits, step.label).mean(-1) + self.beta * variance
