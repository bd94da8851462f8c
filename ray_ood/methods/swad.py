"""SWAD: Cha et al. 2021, "SWAD: Domain Generalization by Seeking Flat Minima"."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Method, Stage, Task
from ray_ood.methods.step import Step


def _trained(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class SWAD(Method):
    """ERM whose weights are averaged over all the steps at which the validation loss is low."""

    class Config(Settings):
        # The paper's N_s and N_e, which count evaluations, and its r.
        optimum_patience: int = setting(3, ge=1)
        overfit_patience: int = setting(6, ge=1)
        tolerance: float = setting(1.3, ge=1)
        sampler: SamplerName = "uniform"

    PACKED = ("tolerance",)

    tolerance: Tensor
    # The latest validation losses, and the one at which the average starts.
    recent: Tensor
    lowest: Tensor
    # The evaluations since that start, and the loss above which the model overfits.
    age: Tensor
    threshold: Tensor
    # The mean of `count` weights. Once the average has ended, `count` is infinite.
    mean: Tensor
    count: Tensor
    # The mean at each evaluation at which the average may turn out to have ended: the first
    # N_s - 1 of them, and the latest other one whose loss was low.
    ends: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        first, last = self.config.optimum_patience, self.config.overfit_patience
        for name in ("lowest", "threshold"):
            self.register_member_buffer(name, torch.full(task.pack, torch.inf))
        shapes = {"age": (), "count": (), "recent": (max(first, last),)}
        shapes |= {"mean": (task.parameters,), "ends": (first, task.parameters)}
        for name, shape in shapes.items():
            self.register_member_buffer(name, torch.zeros((*task.pack, *shape)))

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler}, averaged=self.averaged)]

    def loss(self, step: Step) -> Tensor:
        self.accumulate(self._weights(step.model))
        return step.losses().mean(-1)

    def accumulate(self, weights: Tensor) -> None:
        self.mean = self._with(weights)
        self.count += 1

    def _weights(self, model: nn.Module) -> Tensor:
        return torch.cat([p.detach().flatten(self.count.ndim) for p in _trained(model)], -1)

    def _with(self, weights: Tensor) -> Tensor:
        return self.mean.lerp(weights, 1 / (self.count.unsqueeze(-1) + 1))

    def observe(self, weights: Tensor, loss: Tensor) -> Tensor:
        """Take the validation loss of the current weights, and return the average so far.

        The average starts at the first evaluation whose loss none of the next N_s - 1 is below.
        It ends before the first N_e in a row whose losses are above r times the mean of those N_s.
        """
        first, last = self.config.optimum_patience, self.config.overfit_patience
        self.recent = torch.cat([self.recent[..., 1:], loss.unsqueeze(-1)], -1)
        started = self.threshold.isfinite()
        anew = ~started & (loss < self.lowest)
        self.lowest = torch.where(anew, loss, self.lowest)
        self.age, self.count = (self.age + 1).masked_fill(anew, 0), self.count.masked_fill(anew, 0)
        level = self.tolerance * self.recent[..., -first:].mean(-1)
        self.threshold = torch.where(~started & (self.age == first - 1), level, self.threshold)

        average = self._with(weights)
        may_end_here = (self.age < first) | (loss <= self.threshold)
        written = self._place(self.age) & may_end_here[..., None, None]
        self.ends = torch.where(written, average.unsqueeze(-2), self.ends)

        overfits = self.recent[..., -last:].amin(-1) > self.threshold
        ends_now = started & overfits & self.count.isfinite()
        ended = (self.ends * self._place(self.age - last)).sum(-2)
        self.mean = torch.where(ends_now.unsqueeze(-1), ended, self.mean)
        self.count = self.count.masked_fill(ends_now, torch.inf)
        return self._with(weights)

    def _place(self, age: Tensor) -> Tensor:
        """A mask over `ends` for the evaluation of that age."""
        places = torch.arange(self.config.optimum_patience, device=age.device)
        return (places == age.clamp_max(len(places) - 1).unsqueeze(-1)).unsqueeze(-1)

    @contextlib.contextmanager
    def averaged(self, model: nn.Module, loss: Tensor) -> Iterator[None]:
        weights = self._weights(model)
        self._assign(model, self.observe(weights, loss))
        yield
        self._assign(model, weights)

    @torch.no_grad()
    def _assign(self, model: nn.Module, weights: Tensor) -> None:
        parameters = _trained(model)
        sizes = [parameter.numel() // self.count.numel() for parameter in parameters]
        for parameter, values in zip(parameters, weights.split(sizes, -1), strict=True):
            parameter.copy_(values.reshape(parameter.shape))
