"""Optimisers: torch's for one model, and the same rules with a value for each member of a pack."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ray_ood.config.sections import OptimizerSettings

_SECOND_MOMENTUM, _EPSILON = 0.999, 1e-8


def rate_factor(schedule: str, step: int, steps: int) -> float:
    if schedule == "linear":
        return 1 - step / steps
    return (1 + math.cos(math.pi * step / steps)) / 2 if schedule == "cosine" else 1.0


class SingleOptimizer:
    def __init__(self, parameters: Sequence[Tensor], settings: OptimizerSettings) -> None:
        self.parameters, self.settings = parameters, settings
        lr, decay = settings.lr, settings.weight_decay
        self.optimizer: torch.optim.Optimizer
        if settings.name == "sgd":
            fused = parameters[0].is_cuda
            self.optimizer = torch.optim.SGD(
                parameters, lr, settings.momentum, weight_decay=decay, fused=fused
            )
        else:
            kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
            betas = (settings.momentum, _SECOND_MOMENTUM)
            self.optimizer = kind(parameters, lr, betas, weight_decay=decay, fused=True)

    def step(self, step: int, steps: int) -> None:
        factor = rate_factor(self.settings.schedule, step, steps)
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * factor
        self.optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": value
            for index, values in self.optimizer.state_dict()["state"].items()
            for name, value in values.items()
            if value is not None
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        nested: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            index, name = key.split(".")
            parameter = self.parameters[int(index)]
            if name != "step":  # Fused kernels need each moment laid out like its parameter.
                value = torch.empty_like(parameter).copy_(value)
            nested.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": nested})


class PackOptimizer:
    """SGD, Adam and AdamW as in torch, but with a rate, decay and momentum for each member."""

    def __init__(self, parameters: Sequence[Tensor], members: Sequence[OptimizerSettings]) -> None:
        self.parameters, self.settings = parameters, members[0]
        values = parameters[0].new_tensor([[m.lr, m.weight_decay, m.momentum] for m in members])
        self.values = [values.T.reshape(3, -1, *[1] * (p.ndim - 1)).unbind() for p in parameters]
        self.first = [torch.zeros_like(parameter) for parameter in parameters]
        self.second = [torch.zeros_like(p) for p in parameters if self.settings.name != "sgd"]

    @torch.no_grad()
    def step(self, step: int, steps: int) -> None:
        factor = rate_factor(self.settings.schedule, step, steps)
        for index, parameter in enumerate(self.parameters):
            lr, decay, momentum = self.values[index]
            gradient, first = parameter.grad, self.first[index]
            assert gradient is not None
            if self.settings.name == "adamw":
                parameter.mul_(1 - factor * lr * decay)
            else:
                gradient.addcmul_(parameter, decay)
            if self.settings.name == "sgd":
                torch.addcmul(gradient, first, momentum, out=first)
                parameter.addcmul_(first, lr, value=-factor)
                continue
            second = self.second[index]
            first.lerp_(gradient, 1 - momentum)
            second.mul_(_SECOND_MOMENTUM).addcmul_(gradient, gradient, value=1 - _SECOND_MOMENTUM)
            scale = second.sqrt().div_(math.sqrt(1 - _SECOND_MOMENTUM ** (step + 1))).add_(_EPSILON)
            rate = lr / (1 - momentum ** (step + 1))
            parameter.addcmul_(torch.div(first, scale, out=scale), rate, value=-factor)

    def state(self) -> dict[str, Tensor]:
        return {str(index): moment for index, moment in enumerate(self.first + self.second)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, moment in self.state().items():
            moment.copy_(state[key])
