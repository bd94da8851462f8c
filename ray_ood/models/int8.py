"""Linear layers in 8-bit integers, which many CPUs multiply three times as fast as float32."""

import copy
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
_SMALLEST = 1e-30


@cache
def has_int8() -> bool:
    """Whether this CPU sums products of bytes in one instruction (VNNI)."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_vnni") and torch.backends.mkldnn.is_available())


class Int8Linear(nn.Module):
    """Each row of the weights and of the inputs is rounded on a scale of its own.

    An input's result therefore does not depend on the other inputs in its batch.
    """

    codes: Tensor
    steps: Tensor
    sums_and_bias: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        steps = weight.abs().amax(1).clamp_min(_SMALLEST) / 127
        codes = (weight / steps[:, None]).round_().to(torch.int8)
        bias = torch.zeros_like(steps) if linear.bias is None else linear.bias.detach()
        self.register_buffer("codes", codes)
        self.register_buffer("steps", steps)
        self.register_buffer("sums_and_bias", torch.stack([codes.sum(1) * steps, bias]))

    @property
    def weight(self) -> Tensor:
        """For the networks that read a layer's weights instead of calling it."""
        return self.codes * self.steps[:, None]

    @property
    def bias(self) -> Tensor:
        return self.sums_and_bias[1]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        # A row is middle + step * codes, with codes from -127 to 127.
        middle, step = (high + low) / 2, (high - low).clamp_min_(_SMALLEST) / 254
        codes = (rows - middle).mul_(1 / step).round_()
        if rows.is_cpu and has_int8():
            whole = torch._int_mm(codes.to(torch.int8), self.codes.T)
            sums = whole.view(torch.float32).copy_(whole)  # In place, to stay in the CPU's cache.
        else:  # The same numbers, though no sooner than in float32.
            sums = codes @ self.codes.float().T
        offsets = torch.cat([middle, torch.ones_like(middle)], 1)
        outputs = sums.mul_(step).mul_(self.steps).addmm_(offsets, self.sums_and_bias)
        return outputs.view(*inputs.shape[:-1], -1)


def in_int8(network: Network) -> Network:
    """A copy with its linear layers in int8. It shares all other weights with `network`."""
    replaced: dict[int, object] = {id(weights): weights for weights in network.parameters()}
    replaced |= {id(m): Int8Linear(m) for m in network.modules() if type(m) is nn.Linear}
    return copy.deepcopy(network, replaced)
