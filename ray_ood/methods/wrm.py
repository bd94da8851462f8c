"""WRM: Sinha et al. 2018, "Certifying Some Distributional Robustness with Principled
Adversarial Training". The AIL paper calls it DRO."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ray_ood.config.sections import ModelSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.data.manifest import Inputs
from ray_ood.methods.base import Method, Stage
from ray_ood.methods.step import Share, Step, cross_entropy
from ray_ood.models.classifier import Classifier, Flat

Function = Callable[[Tensor], Tensor]


class WRM(Method):
    """Trains on each row's worst neighbour, which pays gamma for its squared distance."""

    class Config(Settings):
        gamma: float = setting(30.0, {"loguniform": [0.1, 100]}, gt=0)
        ascent_steps: int = setting(15, ge=1)
        sampler: SamplerName = "uniform"

    PACKED = ("gamma",)

    gamma: Tensor

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        if inputs.kind == "text":
            return (
                "it moves each input a little, which tokens do not allow. "
                "Add `embed: {backbone: NAME}` to train it on frozen features"
            )
        return None

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def loss(self, step: Step) -> Tensor:
        """Algorithm 1: the mean loss at x' = argmax loss(x') - gamma |x' - x|^2."""

        def logits(share: Share) -> Tensor:
            move = self._on_dense if isinstance(step.model.encoder, Flat) else self._on_inputs
            return move(step.model, share.inputs, step.label[share.slots])

        return cross_entropy(step.map(logits), step.label).mean(-1)

    def ascend(self, start: Tensor, offset: Function, logits: Function, label: Tensor) -> Tensor:
        """The shift d after steps d <- d + (slope / (2 gamma) - d) / sqrt(t), from d = 0.

        The slope is that of each row's loss in the point `start + offset(d)`.
        """
        start, shift = start.detach(), torch.zeros_like(start, dtype=self.gamma.dtype)
        reach = 0.5 / self.gamma.view(*self.gamma.shape, *[1] * (start.ndim - self.gamma.ndim))
        for t in range(1, self.config.ascent_steps + 1):
            with torch.enable_grad():
                point = (start + offset(shift)).requires_grad_()
                (slope,) = torch.autograd.grad(cross_entropy(logits(point), label).sum(), point)
            shift.lerp_(reach * slope, 1 / math.sqrt(t))
        return shift

    def _on_inputs(self, model: Classifier, inputs: Tensor, label: Tensor) -> Tensor:
        def logits(point: Tensor) -> Tensor:
            values: Tensor = model(point * model.input_unit)
            return values

        start = inputs.to(self.gamma.dtype) / model.input_unit
        return logits(start + self.ascend(start, lambda shift: shift, logits, label))

    def _on_dense(self, model: Classifier, inputs: Tensor, label: Tensor) -> Tensor:
        """The same steps, at the cost of the first layer's width rather than the input's.

        Every slope in x is W^T times a slope in Wx, so x' - x = W^T c, and Wx' = Wx + W W^T c.
        """
        head, start = model.head, model.head.layer(0, model.encoder(inputs))
        gram = head.weights[0] @ head.weights[0].detach().mT
        fixed = gram.detach()
        c = self.ascend(start, lambda c: (fixed @ c.mT).mT, lambda h: head.after(0, h), label)
        return head.after(0, start + (gram @ c.mT).mT)
