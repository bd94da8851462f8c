"""Runs a backbone from its first trained layer on, with that layer's inputs taken from a cache.

The network's own `forward` still runs, so that masks and positions reach the trained layers in its
own way. The frozen layers are only skipped.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ray_ood.io import checksums
from ray_ood.models.backbones.base import Backbone, Batch, Pass
from ray_ood.models.backbones.layers import Layer, first_argument

_KEY = "hidden"
_TEXTS = np.array([["a"], ["a b c d"]], dtype=object)


class Store(Protocol):
    def get(self, key: str, /) -> bytes | None: ...
    def __setitem__(self, key: str, content: bytes, /) -> None: ...


class _Reached(Exception):
    """Ends a pass at the first trained layer, and carries that layer's input."""


def _skip(layer: Layer, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a frozen layer. Only the shape of what it returns matters."""
    hidden = first_argument(args, kwargs)
    if layer.input_shape != layer.output_shape:
        hidden = hidden.new_zeros(len(hidden), *layer.output_shape[1:])
    return hidden if layer.outputs is None else (hidden, *[None] * (layer.outputs - 1))


def _unpack(content: bytes | None) -> Tensor | None:
    """None if it is absent or damaged."""
    with contextlib.suppress(checksums.Mismatch, safetensors.SafetensorError, KeyError):
        if content is not None:
            checksums.verify_safetensors(content)
            return safetensors.torch.load(content)[_KEY]
    return None


@dataclass
class CachedLayers:
    """A row is known by its pixels or tokens, so any trial, fold or run can use it again."""

    frozen: Sequence[Layer]
    first_trained: nn.Module
    # Stands for the frozen weights, and for all else that decides what they compute.
    identity: str
    store: Store
    # False where no training row comes twice.
    in_training: bool = True

    def __call__(self, run: Pass, batch: Batch) -> Any:
        inputs = next(iter(batch.values()))
        # Pixels that are not bytes were perturbed. On CUDA, a look-up would stall every step.
        is_new = inputs.is_floating_point() or (
            self.first_trained.training and not self.in_training
        )
        if is_new or inputs.is_cuda:
            return run(batch)
        rows = [self._hidden(run, row) for row in _single_rows(batch)]
        with self._starting_from(rows):
            return run(batch)

    def _hidden(self, run: Pass, row: Batch) -> Tensor:
        """A row is computed alone, so that its rounding does not depend on who came first."""
        weights = next(self.first_trained.parameters())
        device = weights.device.type
        low = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        shapes = [tuple(values.shape) for values in row.values()]
        digest = hashlib.sha256(f"{self.identity} {device} {weights.dtype} {low} {shapes}".encode())
        for values in row.values():
            digest.update(values.cpu().contiguous().numpy().data)
        if (hidden := _unpack(self.store.get(digest.hexdigest()))) is None:
            hidden = self._computed(run, row).cpu().contiguous()
            content = safetensors.torch.save(
                {_KEY: hidden}, {checksums.BINARY_KEY: checksums.BLANK}
            )
            self.store[digest.hexdigest()] = checksums.sign_safetensors(content)
        return hidden

    @torch.no_grad()
    def _computed(self, run: Pass, row: Batch) -> Tensor:
        def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Reached(first_argument(args, kwargs))

        try:
            with self.first_trained.register_forward_pre_hook(stop, with_kwargs=True):
                run(row)
        except _Reached as reached:
            hidden: Tensor = reached.args[0][0]
            return hidden
        raise RuntimeError("The first trained layer did not run.")

    @contextlib.contextmanager
    def _starting_from(self, rows: list[Tensor]) -> Iterator[None]:
        def replace(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = first_argument(args, kwargs)
            hidden = torch.zeros_like(given, dtype=rows[0].dtype, device="cpu")
            for place, row in enumerate(rows):
                hidden[place, : len(row)] = row
            hidden = hidden.to(given.device)
            if args:
                return (hidden, *args[1:]), kwargs
            return args, kwargs | {"hidden_states": hidden}

        for layer in self.frozen:
            layer.module.forward = partial(_skip, layer)
        try:
            with self.first_trained.register_forward_pre_hook(replace, with_kwargs=True):
                yield
        finally:
            for layer in self.frozen:
                del layer.module.forward


def _single_rows(batch: Batch) -> Iterator[Batch]:
    """Each row as a batch of one. A text loses its padding."""
    mask = batch.get("attention_mask")
    rows = len(next(iter(batch.values())))
    lengths = [None] * rows if mask is None else mask.sum(1).clamp_min(1).tolist()
    for row, length in enumerate(lengths):
        yield {name: values[row : row + 1, :length] for name, values in batch.items()}


@torch.no_grad()
def can_skip(backbone: Backbone, frozen: Sequence[Layer], first_trained: nn.Module) -> bool:
    """Whether the views stay the same. T5's first layer, for one, also hands on position biases."""
    inputs = backbone.example()
    if isinstance(inputs, Tensor):
        generator = torch.Generator().manual_seed(0)
        noise = torch.randint(256, inputs.shape, generator=generator, dtype=torch.uint8)
        inputs = noise.to(inputs.device)
    else:
        inputs = _TEXTS
    was_training = backbone.training
    expected = backbone.eval()(inputs)
    backbone.shortcut = CachedLayers(frozen, first_trained, "", {})
    try:
        return all(
            (view - expected[name]).abs().max() <= 1e-4 * expected[name].abs().max()
            for name, view in backbone(inputs).items()
        )
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError):
        return False
    finally:
        backbone.shortcut = None
        backbone.train(was_training)
