"""AIL: Ye et al. 2021, "Adversarial Invariant Learning". docs/ail.md names the departures."""

from typing import Literal

import torch
from torch import Tensor

from ray_ood.config.sections import OptimizerSettings
from ray_ood.config.settings import setting
from ray_ood.methods.ail_environments import EnvironmentSettings, FindsEnvironments
from ray_ood.methods.base import Method, Move, SplitRunner, Stage
from ray_ood.methods.invariance import (
    mean_risk,
    risk_variance,
    slopes,
    squared_gradient,
    weighted_sums,
)
from ray_ood.methods.step import Step, cross_entropy, mean_loss


def disagreement(scores: Tensor, alpha: Tensor) -> Tensor:
    """What the adversary ascends: sum_t (mean_i alpha_it score_i)^2.

    The mean is over the whole batch. Dividing by an environment's own size would reward
    emptying it.
    """
    return (weighted_sums(scores, alpha) / alpha.shape[-2]).square().sum(-1)


class AIL(FindsEnvironments):
    """Finds the environments on which the model differs most, and trains it to be invariant."""

    class Config(EnvironmentSettings):
        clusters: int = setting(2, {"int": [2, 9]}, ge=2)
        beta: float = setting(0.0, {"choice": [0, 0.001, 0.002, 0.003]})
        penalty: Literal["irm", "vrex"] = "irm"
        # The warm-up's steps, as a share of the learner's.
        warmup: float = setting(0.15, ge=0)
        # The adversary's rate once the learner has begun.
        adversary_slow_lr: float = setting(1e-5, gt=0)
        sampler: Literal["uniform", "class_balanced"] = "uniform"

    @classmethod
    def for_packs(cls) -> type[Method]:
        from ray_ood.methods.ail_pack import PackedAIL

        return PackedAIL if cls is AIL else cls

    @property
    def penalty_weight(self) -> float | Tensor:
        return float(self.config.lambda_)

    def stages(self) -> list[Stage]:
        config, sample = self.config, {"risk": self.config.sampler}
        slow = Move(self.adversary, OptimizerSettings(lr=config.adversary_slow_lr))
        return [
            self.vae_stage(),
            Stage(
                mean_loss,
                sample,
                name="warmup",
                steps=round(config.warmup * self.task.steps),
                selects=False,
                shared_by=config.model_dump(include={"warmup", "sampler"}),
            ),
            self.adversary_stage(config.sampler),
            Stage(self.game_loss, sample, moves=[Move(), slow] if config.adversarial else [Move()]),
        ]

    def score_rows(self, runner: SplitRunner, label: Tensor) -> Tensor:
        return self.scores(runner.map(lambda share: runner.model(share.inputs)), label)

    def scores(self, logits: Tensor, label: Tensor) -> Tensor:
        """The values of rows whose means the penalty wants to be 0 in every environment."""
        if self.config.penalty == "irm":
            return slopes(logits, label)
        losses = cross_entropy(logits, label)
        return losses - losses.mean(-1, keepdim=True)

    def alpha(self, step: Step) -> Tensor:
        alpha: Tensor = self.clusters(self.codes(step), step.label)
        return alpha

    def adversary_loss(self, step: Step) -> Tensor:
        return -disagreement(self.warm_scores[..., step.rows], self.alpha(step))

    def game_loss(self, step: Step) -> Tensor:
        """Eq. 9. Its value is the learner's loss; each player's gradient is that of its own."""
        with torch.set_grad_enabled(self.config.adversarial):
            alpha = self.alpha(step)
        logits, member = step.logits(), alpha.detach()
        losses, scores = cross_entropy(logits, step.label), self.scores(logits, step.label)
        if self.config.penalty == "irm":
            is_large = len(step.label) >= len(self.task.labels)
            whole_split = self.config.sampler == "uniform" and is_large
            penalty = squared_gradient(scores, member, whole_split)
        else:
            penalty = risk_variance(losses, member)
        loss: Tensor = mean_risk(losses, member) + self.penalty_weight * penalty
        if self.config.adversarial:
            gain = disagreement(scores.detach(), alpha)
            loss = loss - (gain - gain.detach())
        return loss
