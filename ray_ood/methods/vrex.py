"""V-REx: Krueger et al. 2021, "Out-of-Distribution Generalization via Risk Extrapolation"."""

from torch import Tensor

from ray_ood.config.settings import setting
from ray_ood.methods.invariance import risk_variance
from ray_ood.methods.irm import GivenEnvironments
from ray_ood.methods.step import Step


class VREx(GivenEnvironments):
    """Penalises the variance of the given environments' risks."""

    class Config(GivenEnvironments.Config):
        lambda_: float = setting(10.0, {"loguniform": [0.1, 1e5]}, ge=0)

    def penalty(self, logits: Tensor, losses: Tensor, member: Tensor, step: Step) -> Tensor:
        return risk_variance(losses, member)
