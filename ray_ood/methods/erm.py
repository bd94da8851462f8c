"""Empirical risk minimisation, on uniform, class-balanced or group-balanced batches."""

from torch import Tensor

from ray_ood.config.settings import Settings
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Reweighting, Stage
from ray_ood.methods.step import Step, equal_weights


class ERM(Reweighting):
    """The mean loss over the training rows: the baseline that learns the shortcut."""

    class Config(Settings):
        sampler: SamplerName = "uniform"

    PACKED = ()

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def row_weights(self, losses: Tensor, step: Step) -> Tensor:
        return equal_weights(losses, step)


class ClassBalancedERM(ERM):
    """ERM on batches in which every class is equally likely."""

    class Config(Settings):
        sampler: SamplerName = "class_balanced"


class GroupBalancedERM(ERM):
    """ERM on batches in which every group is equally likely."""

    class Config(Settings):
        sampler: SamplerName = "group_balanced"
