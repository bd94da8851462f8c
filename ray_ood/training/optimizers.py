"""The optimiser of one trial, and that of a pack, whose members each have their own settings."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ray_ood.config.sections import OptimizerSettings

_SECOND_MOMENTUM, _EPSILON = 0.999, 1e-8
# From this many numbers in a member, one fused call for each beats several calls for all of them.
_FEWEST_FUSED = 4096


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
            fused = not parameters[0].is_cpu
            self.optimizer = torch.optim.SGD(
                parameters, lr, settings.momentum, weight_decay=decay, fused=fused
            )
        else:
            kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
            betas = (settings.momentum, _SECOND_MOMENTUM)
            self.optimizer = kind(parameters, lr, betas, weight_decay=decay, fused=True)

    def step(self, step: int, steps: int, scaler: torch.GradScaler | None = None) -> None:
        """With `scaler`, gradients are scaled, and a step in which one overflowed is skipped."""
        factor = rate_factor(self.settings.schedule, step, steps)
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * factor
        if scaler is None:
            self.optimizer.step()
            return
        if step == 0 and self.settings.name == "sgd" and self.settings.momentum:
            # Fused SGD would leave its momentum uninitialised if its first step were skipped.
            for parameter in self.parameters:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if any(parameter.grad is not None for parameter in self.parameters):
            scaler.step(self.optimizer)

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
        self.parameters, self.members, self.settings = parameters, members, members[0]
        values = parameters[0].new_tensor([[m.lr, m.weight_decay, m.momentum] for m in members])
        self.values = [values.T.reshape(3, -1, *[1] * (p.ndim - 1)).unbind() for p in parameters]
        self.first = [torch.zeros_like(parameter) for parameter in parameters]
        self.second = [torch.zeros_like(p) for p in parameters if self.settings.name != "sgd"]
        # The choice must not depend on the size of the pack, since the two ways round differently.
        is_large = sum(parameter[0].numel() for parameter in parameters) >= _FEWEST_FUSED
        is_dense = all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters)
        self.fuses = bool(self.second) and is_large and is_dense
        kept = (parameters, self.first, self.second)
        self.slices = [_by_member(tensors) for tensors in kept] if self.fuses else []

    @torch.inference_mode()
    def step(self, step: int, steps: int) -> None:
        factor = rate_factor(self.settings.schedule, step, steps)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self.fuses:
            self._fused_adam(gradients, step, factor)
            return
        for index, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
            (lr, decay, momentum), first = self.values[index], self.first[index]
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

    def _fused_adam(self, gradients: list[Tensor], step: int, factor: float) -> None:
        """The kernel behind `torch.optim.Adam(fused=True)`, without the Python around it."""
        kernel = torch._fused_adamw_ if self.settings.name == "adamw" else torch._fused_adam_
        counts = [torch.scalar_tensor(step + 1, dtype=torch.float32)] * len(gradients)
        own = _by_member([gradient.contiguous() for gradient in gradients])
        for member, slopes, weights, first, second in zip(
            self.members, own, *self.slices, strict=True
        ):
            kernel(
                *(weights, slopes, first, second, [], counts),
                lr=member.lr * factor,
                beta1=member.momentum,
                beta2=_SECOND_MOMENTUM,
                weight_decay=member.weight_decay,
                eps=_EPSILON,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> dict[str, Tensor]:
        return {str(index): moment for index, moment in enumerate(self.first + self.second)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, moment in self.state().items():
            moment.copy_(state[key])


def _by_member(tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """For each member, a view of its part of every tensor."""
    return list(zip(*(tensor.detach().unbind() for tensor in tensors), strict=True))
