"""Linear layers in 8-bit integers, which many CPUs multiply three times as fast as float32."""

import copy
from functools import cache, cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
_SMALLEST = 1e-30
# As in torch's kernel for rounding rows.
_LEAST_RANGE, _TRAILING_BYTES = 1e-8, 8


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
        product = self._fused if rows.is_cpu and has_int8() else self._emulated
        sums, step, low = product(rows)
        offsets = torch.cat([low, torch.ones_like(low)], 1)
        outputs = sums.mul_(step).addmm_(offsets, self.sums_and_bias)
        return outputs.view(*inputs.shape[:-1], -1)

    def _emulated(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A row is low + step * codes, with codes from 0 to 255. Return the codes' products too."""
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        codes = (rows - low).mul_(255 / (high - low + _LEAST_RANGE)).round_()
        return (codes @ self.codes.float().T).mul_(self.steps), (high - low) / 255, low

    def _fused(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`_emulated` in two kernels. The first follows each row's codes with its step and low."""
        coded = torch.ops.quantized.embedding_bag_byte_prepack(rows.contiguous())
        step, low = (
            coded[:, -_TRAILING_BYTES:]
            .flatten()
            .clone()
            .view(torch.float32)
            .view(-1, 2)
            .split(1, 1)
        )
        no_offsets = self.steps.new_zeros(1, dtype=torch.int64)
        sums = torch.ops.onednn.qlinear_pointwise(
            *(coded, 1.0, 0, self._prepacked, self.steps, no_offsets),
            *(None, 1.0, 0, torch.float32, "none", [], ""),
        )
        return sums, step, low

    @cached_property
    def _prepacked(self) -> Tensor:
        padded = nn.functional.pad(self.codes, (0, _TRAILING_BYTES))
        weights: Tensor = torch.ops.onednn.qlinear_prepack(padded, None)
        return weights


def in_int8(network: Network) -> Network:
    """A copy with its linear layers in int8. It shares all other weights with `network`."""
    replaced: dict[int, object] = {id(weights): weights for weights in network.parameters()}
    replaced |= {id(m): Int8Linear(m) for m in network.modules() if type(m) is nn.Linear}
    return copy.deepcopy(network, replaced)
