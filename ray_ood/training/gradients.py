"""The last backward pass of a step, during which DDP averages the ranks' gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

# Runs a forward pass, and returns its output with the gradient to send back through it.
# None stands for ones.
ForwardPass = Callable[[], tuple[Tensor, Tensor | None]]


def run_backward(forward: ForwardPass) -> None:
    """Add to this rank's gradients, and send nothing."""
    output, gradient = forward()
    if output.requires_grad:
        _weighted(output, gradient).backward()


def _weighted(output: Tensor, gradient: Tensor | None) -> Tensor:
    """Its backward pass sends `gradient` through `output`.

    Given the gradient itself, torch would import SymPy to compare their shapes, which takes as long
    as a small trial.
    """
    return (output if gradient is None else output * gradient.detach()).sum()


class _WholePass(nn.Module):
    """What DDP wraps in place of the model, since a loss may call several modules many times."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.moving = nn.ParameterList(parameters)
        # DDP begins to reduce at its first gradient. A last micro-batch may have no other.
        self.always_used = nn.Parameter(parameters[0].new_zeros(()))

    def forward(self, forward: ForwardPass) -> tuple[Tensor, Tensor | None, Tensor]:
        return *forward(), self.always_used * 0


class GradientAverager:
    """Each bucket of gradients is sent as soon as it is complete, while the others are computed."""

    def __init__(self, world: int) -> None:
        self.world = world
        self.wrapped: DistributedDataParallel | None = None
        self.ids: list[int] = []

    def backward(self, forward: ForwardPass, parameters: Sequence[Tensor]) -> None:
        """As `run_backward`, and then every rank holds the mean gradient of `parameters`."""
        if self.world == 1 or not parameters:
            run_backward(forward)
            return
        # A new stage moves other parameters, and so does a pack that has lost members.
        if (ids := [id(parameter) for parameter in parameters]) != self.ids:
            self.ids = ids
            self.wrapped = DistributedDataParallel(
                _WholePass(parameters),
                init_sync=False,  # The ranks built the same weights from the same seed.
                # As in one process, a parameter that no rank used then keeps no gradient.
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
        assert self.wrapped is not None
        output, gradient, zero = self.wrapped(forward)
        if output.requires_grad:
            torch.autograd.backward([_weighted(output, gradient), zero])
        else:
            zero.backward()
