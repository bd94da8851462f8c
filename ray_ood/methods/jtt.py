"""JTT: Liu et al. 2021, "Just Train Twice"."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Reweighting, SplitRunner, Stage, Task
from ray_ood.methods.step import Step, mean_loss


class JTT(Reweighting):
    """Trains briefly, and then anew with the rows that it got wrong weighted up."""

    class Config(Settings):
        weight: float = setting(10.0, {"loguniform": [1, 300]}, ge=1)
        # The first stage's steps, as a share of the second's.
        first: float = setting(0.1, {"choice": [0.02, 0.1, 0.3]}, gt=0)
        sampler: SamplerName = "uniform"

    PACKED = ("weight",)

    weight: Tensor
    wrong: Tensor
    error_rate: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        self.register_member_buffer("wrong", torch.zeros(*task.pack, len(task.labels)).bool())
        self.register_member_buffer("error_rate", torch.zeros(task.pack))

    def stages(self) -> list[Stage]:
        sample, steps = {"risk": self.config.sampler}, round(self.config.first * self.task.steps)
        return [
            Stage(
                mean_loss,
                sample,
                name="identify",
                steps=max(1, steps),
                selects=False,
                shared_by=self.config.model_dump(include={"first", "sampler"}),
            ),
            Stage(self.loss, sample, begin=self.find_errors, anew=True),
        ]

    def find_errors(self, runner: SplitRunner) -> None:
        prediction = runner.map(lambda share: runner.model(share.inputs).argmax(-1, True))[..., 0]
        self.wrong.copy_(prediction != torch.from_numpy(self.task.labels.label).to(prediction))
        rate = self.wrong.sum(-1).cpu().double() / self.wrong.shape[-1]
        self.error_rate.copy_(rate.to(self.error_rate.dtype))

    def row_weights(self, losses: Tensor, step: Step) -> Tensor:
        """On average, the loss is then that of the paper's upsampled training set."""
        extra = self.weight - 1
        weights = 1 + extra.unsqueeze(-1) * self.wrong[..., step.rows]
        return weights / (losses.shape[-1] * (1 + extra * self.error_rate)).unsqueeze(-1)

    def remark(self, member: int) -> str | None:
        if self.error_rate.flatten()[member] > 0:
            return None
        return "its first stage made no mistake, so JTT has become ERM. Lower `first`"
