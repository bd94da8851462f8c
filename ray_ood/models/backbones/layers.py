"""Finds the layers of any backbone, and what comes before each, by running it on one row."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ray_ood.models.backbones.base import Backbone

_LISTS = (nn.ModuleList, nn.Sequential)


def _is_block(module: nn.Module) -> bool:
    """Whether it is a unit with several weight matrices, unlike a convolution with its norm."""
    return not isinstance(module, _LISTS) and sum(p.ndim > 1 for p in module.parameters()) > 1


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of blocks of one class. The parts of one block differ in class."""
    members = list(module.children()) if isinstance(module, _LISTS) else []
    return len(set(map(type, members))) == 1 and all(map(_is_block, members))


def listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The transformer or residual blocks. A stage that holds several is not itself one."""
    for child in module.children():
        is_listed = isinstance(module, _LISTS) and _is_block(child)
        if is_listed and not any(map(_is_stack, child.modules())):
            yield child
        else:
            yield from listed_layers(child)


def parameters_behind(values: Iterable[Any]) -> set[Tensor]:
    """The parameters from which the tensors among `values` were computed."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    found = {tensor for tensor in tensors if isinstance(tensor, nn.Parameter)}
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found | {node.variable for node in seen if hasattr(node, "variable")}


@dataclass
class Layer:
    """One call of a layer."""

    module: nn.Module
    # The parameters that its inputs depend on, and the modules that had run before it began.
    earlier_parameters: set[Tensor]
    earlier_modules: list[nn.Module]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...] = ()
    # The length of the tuple that it returns. None if it returns a bare tensor.
    outputs: int | None = None


@dataclass
class Trace:
    layers: list[Layer] = field(default_factory=list)
    # Every module that ran, and the parameters that the view depends on.
    modules: list[nn.Module] = field(default_factory=list)
    parameters: set[Tensor] = field(default_factory=set)


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A layer's hidden states."""
    return args[0] if args else kwargs.get("hidden_states")


def trace(backbone: Backbone, view: str) -> Trace:
    """The layers are in the order of their calls. One that runs twice is listed twice."""
    found, layers = Trace(), set(listed_layers(backbone.network))

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        behind = parameters_behind([*args, *kwargs.values()])
        shape = getattr(first_argument(args, kwargs), "shape", ())
        found.layers.append(Layer(module, behind, list(found.modules), tuple(shape)))

    def after(module: nn.Module, args: object, output: Any) -> None:
        found.modules.append(module)
        if module in layers:
            layer, is_tuple = found.layers[-1], isinstance(output, tuple)
            layer.outputs = len(output) if is_tuple else None
            layer.output_shape = tuple(getattr(output[0] if is_tuple else output, "shape", ()))

    was_training = backbone.training
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for module in backbone.modules():
            hooks.enter_context(module.register_forward_hook(after))
        for module in layers:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        found.parameters = parameters_behind([backbone.eval()(backbone.example())[view]])
    backbone.train(was_training)
    return found
