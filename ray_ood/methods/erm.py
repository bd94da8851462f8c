"""Empirical risk minimisation, on uniform, class-balanced or group-balanced batches."""

from ray_ood.config.settings import Settings
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Method, Stage
from ray_ood.methods.step import mean_loss


class ERM(Method):
    """The mean loss over the training rows: the baseline that learns the shortcut."""

    class Config(Settings):
        sampler: SamplerName = "uniform"

    PACKED = ()

    loss = mean_loss

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]


class ClassBalancedERM(ERM):
    """ERM on batches in which every class is equally likely."""

    class Config(Settings):
        sampler: SamplerName = "class_balanced"


class GroupBalancedERM(ERM):
    """ERM on batches in which every group is equally likely."""

    class Config(Settings):
        sampler: SamplerName = "group_balanced"
