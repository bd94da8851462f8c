"""Batch norm over the rows of all ranks, for a backbone that learns its statistics.

torch's SyncBatchNorm needs a GPU, and would count the rows that pad a rank's share.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ray_ood.data.feed import MicroBatch


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)


class SharedBatchNorm(TorchFunctionMode):
    """While it is active, a batch norm that trains takes its statistics from all the ranks' rows.

    It replaces the function and not the module, since timm's modules also hold an activation.
    """

    def __init__(self, batch: MicroBatch, world: int) -> None:
        super().__init__()
        self.batch, self.world = batch, world

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        trains = function is nn.functional.batch_norm and kwargs["training"]
        # In one process torch's own serves, unless a channel has a single value.
        if trains and (self.world > 1 or args[0].numel() == args[0].shape[1]):
            return self._normalise(*args, **kwargs)
        return function(*args, **kwargs)

    def _normalise(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        batch, channels = self.batch, inputs.shape[1]
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        # Some networks have folded each row's tokens into the first dimension.
        real = batch.real * len(values) // batch.size
        count = batch.total * values.numel() // (channels * batch.size)
        axes = [0, *range(2, values.ndim)]
        variance, mean = torch.var_mean(values[: max(real, 1)], axes, correction=0)
        if self.world > 1:
            # In float64, so that little is lost when the squared mean is taken off again.
            moments = torch.stack([mean.double(), variance + mean.double().square()])
            first, second = _SumOverRanks.apply(moments * (batch.real / batch.total))
            mean, variance = first.to(mean), (second - first.square()).clamp_min(0).to(mean)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * (count / max(1, count - 1)), momentum)
        shape = (channels, *[1] * (values.ndim - 2))
        mean, scale = mean.view(shape), (variance + eps).rsqrt().view(shape)
        scale = scale if weight is None else scale * weight.view(shape)
        outputs = (values[:real] - mean) * scale
        if real < len(values):  # No gradient may pass from the padding to the real rows.
            outputs = torch.cat([outputs, (values[real:] - mean.detach()) * scale.detach()])
        return (outputs if bias is None else outputs + bias.view(shape)).to(inputs.dtype)
