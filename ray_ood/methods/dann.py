"""DANN: Ganin et al. 2016, "Domain-Adversarial Training of Neural Networks"."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_ood.config.sections import ModelSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.data.manifest import Inputs
from ray_ood.methods.base import NO_HIDDEN_LAYER, Move, Stage, Task
from ray_ood.methods.domains import AcrossEnvironments
from ray_ood.methods.invariance import mean_risk
from ray_ood.methods.step import Share, Step, cross_entropy
from ray_ood.models.classifier import Perceptron


class DANN(AcrossEnvironments):
    """Learns hidden features from which a second head cannot tell the environment."""

    class Config(Settings):
        lambda_: float = setting(1.0, {"loguniform": [0.01, 10]}, ge=0)
        # Whether the discriminator is told the class, as in Li et al. 2018.
        conditional: bool = False
        discriminator_width: int = setting(64, ge=1)
        sampler: SamplerName = "environment_balanced"

    PACKED = ("lambda_",)

    lambda_: Tensor
    class_codes: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        classes, environments = len(task.labels.classes), len(task.labels.environments)
        told = classes if self.config.conditional else 0
        self.register_buffer("class_codes", torch.arange(told), persistent=False)
        widths = [task.hidden + told, self.config.discriminator_width, environments]
        self.discriminator = Perceptron(widths, task.pack)

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        return NO_HIDDEN_LAYER if model.name == "linear" else None

    def stages(self) -> list[Stage]:
        moves = [Move(), Move(self.discriminator)]
        return [Stage(self.loss, {"risk": self.config.sampler}, moves=moves)]

    def loss(self, step: Step) -> Tensor:
        """Eq. 18: the risk + the discriminator's, whose gradient comes back times -lambda."""

        def outputs(share: Share) -> Tensor:
            hidden = step.model.hidden(share.inputs)
            fixed = hidden.detach()
            reversed_ = fixed - self.lambda_[..., None, None] * (hidden - fixed)
            told = step.label[share.slots].unsqueeze(-1) == self.class_codes
            read = torch.cat(
                [reversed_, told.to(reversed_.dtype).expand(*hidden.shape[:-1], -1)], -1
            )
            guesses = self.discriminator.after(0, self.discriminator.layer(0, read))
            return torch.cat([step.model.head.layer(-1, hidden), guesses], -1)

        logits, guesses = step.map(outputs).tensor_split([len(self.task.labels.classes)], -1)
        losses = cross_entropy(logits, step.label)
        losses = losses + cross_entropy(guesses, step.environment.clamp_min(0))
        return mean_risk(losses, self.membership(step, losses.dtype))
