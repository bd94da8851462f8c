"""CORAL: Sun and Saenko 2016, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation"."""

from torch import Tensor

from ray_ood.config.sections import ModelSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.data.manifest import Inputs
from ray_ood.methods.base import NO_HIDDEN_LAYER, Stage
from ray_ood.methods.domains import AcrossEnvironments, squared_distances
from ray_ood.methods.invariance import mean_risk
from ray_ood.methods.step import Step, cross_entropy


def moment_gaps(hidden: Tensor, member: Tensor) -> Tensor:
    """The mean over pairs of environments of mean((m1 - m2)^2) + mean((C1 - C2)^2).

    m and C are the mean and the covariance of `hidden`. An environment with one row sits out.
    """
    sizes = member.sum(0)
    means = member.T @ hidden / sizes.clamp_min(1).unsqueeze(-1)
    centred = hidden - member @ means
    own = centred.unsqueeze(-3) * member.T.unsqueeze(-1)
    covariances = (own.mT @ centred.unsqueeze(-3)).flatten(-2) / (sizes - 1).clamp_min(1)[:, None]
    present = sizes > 1
    spread = squared_distances(means, present) + squared_distances(covariances, present)
    # Over the n (n - 1) / 2 pairs, the squared differences add up to n times that.
    return 2 * spread / (present.sum() - 1).clamp_min(1)


class CORAL(AcrossEnvironments):
    """Aligns the mean and the covariance of the hidden features between environments."""

    class Config(Settings):
        gamma: float = setting(1.0, {"loguniform": [0.1, 10]}, ge=0)
        sampler: SamplerName = "environment_balanced"

    PACKED = ("gamma",)

    gamma: Tensor

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        return NO_HIDDEN_LAYER if model.name == "linear" else None

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def loss(self, step: Step) -> Tensor:
        logits, hidden = self.logits_and_hidden(step)
        member = self.membership(step, hidden.dtype)
        risk = mean_risk(cross_entropy(logits, step.label), member)
        return risk + self.gamma * moment_gaps(hidden, member)
