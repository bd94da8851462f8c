"""The ranks that train one trial: each runs a method on its rows, and their outputs are joined."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_ood.config.sections import ModelSettings, Precision
from ray_ood.data.feed import Deal, Feed, share
from ray_ood.methods.step import RowFunction, Share
from ray_ood.models.backbones.base import to_device
from ray_ood.models.classifier import Classifier, Pretrained
from ray_ood.models.hardware import (
    Arithmetic,
    autocast,
    device_for,
    fastest_precision,
    seed_torch,
    send,
)
from ray_ood.training.batch_norm import SharedBatchNorm
from ray_ood.training.gradients import ForwardPass

_EXACT = ("float32", "float64")


def lost_a_peer(error: BaseException) -> bool:
    """Whether a rank failed only because another did."""
    # gloo raises a plain RuntimeError, which names the source file of its transport.
    of_gloo = isinstance(error, RuntimeError) and "gloo/transport/" in str(error)
    return isinstance(error, dist.DistError) or of_gloo


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor, rank: int, world: int) -> Tensor:
        context.rank, context.world = rank, world
        share = share.contiguous()
        shares = [torch.empty_like(share) for _ in range(world)]
        dist.all_gather(shares, share)
        return torch.cat(shares, -2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The sum over ranks, with nothing sent: every rank computes the same loss.
        return gradient.chunk(context.world, -2)[context.rank] * context.world, None, None


@dataclass(frozen=True)
class DistContext:
    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def gather(self, share: Tensor, rows: int) -> Tensor:
        """Join the ranks' outputs [..., share, width] into `rows` rows, dropping the padding."""
        if self.world == 1:
            return share
        whole: Tensor = _Gather.apply(share, self.rank, self.world)
        return whole[..., :rows, :]

    def for_precision(self, precision: Precision) -> "DistContext":
        return replace(self, device=device_for(self.device, precision))

    def fastest(self, precision: Precision, probe: Callable[[], Tensor]) -> Arithmetic:
        """`fastest_precision`. Gradients in float16 are scaled, so all ranks use it or none."""
        own = fastest_precision(precision, self.device, probe)
        if self.world == 1 or precision != "auto" or self.device.type != "cuda":
            return own
        votes = torch.tensor(int(own == "float16"), device=self.device)
        dist.all_reduce(votes)
        return "float32" if int(votes) < self.world and own == "float16" else own

    def agree(self, flag: bool) -> bool:
        """The first rank's `flag`, for a decision that rests on a clock or a file."""
        if self.world == 1:
            return flag
        shared = torch.tensor(int(flag), device=self.device)
        dist.broadcast(shared, 0)
        return bool(shared)


def resolve_precision(precision: Precision, model: ModelSettings) -> Precision:
    """Only backbones gain enough from bfloat16 to be given it unasked."""
    return "float32" if precision == "auto" and not model.is_backbone else precision


def _call(
    function: RowFunction, rows: Share, device: torch.device, precision: Arithmetic
) -> Tensor:
    if precision in _EXACT:
        return function(rows)
    with autocast(device, precision):
        return function(rows).float()


class BatchForward:
    """`Step.map` for one step.

    With several micro-batches, outputs are first found without a graph. Once the loss of the whole
    batch has given their gradients, `replays` send those through the model, a few rows at a time.
    """

    def __init__(
        self,
        own: Share,
        slots: int,
        deal: Deal,
        distributed: DistContext,
        precision: Arithmetic,
        shares_statistics: bool,
    ) -> None:
        self.own, self.slots, self.deal, self.distributed = own, slots, deal, distributed
        self.precision, self.shares_statistics = precision, shares_statistics
        self.is_cut = len(deal.micro_batches) > 1
        # Whether the batch passes through the model in one piece, here, and without autocast.
        self.is_plain = not self.is_cut and distributed.world == 1 and precision in _EXACT
        self.deferred: list[tuple[RowFunction, Tensor, int]] = []

    def __call__(self, function: RowFunction) -> Tensor:
        if self.is_cut:
            seed = int(torch.randint(2**62, ()))
            with torch.no_grad():
                indices = range(len(self.deal.micro_batches))
                output = torch.cat([self._run(function, index, seed) for index in indices], -2)
            self.deferred.append((function, output.requires_grad_(), seed))
        else:
            output = self._run(function, 0)
        distributed, places = self.distributed, self.deal.places
        if places is None or distributed.world == 1:
            return distributed.gather(output, self.slots)
        joined = distributed.gather(output, distributed.world * len(self.deal.slots))
        return joined.index_select(-2, send(torch.from_numpy(places), distributed.device))

    def _run(self, function: RowFunction, index: int, seed: int | None = None) -> Tensor:
        """The outputs of one micro-batch. Call it for each in turn."""
        batch, rows, world = self.deal.micro_batches[index], self.own, self.distributed.world
        if index == 0 and seed is not None:
            seed_torch(seed, self.distributed.device)  # Both passes must drop the same units.
        if self.is_cut:
            part = slice(batch.start, batch.start + batch.size)
            rows = Share(rows.inputs[part], rows.rows[part], rows.slots[part])
        needs_help = self.shares_statistics and (world > 1 or batch.size == 1)
        with SharedBatchNorm(batch, world) if needs_help else contextlib.nullcontext():
            return _call(function, rows, self.distributed.device, self.precision)

    def replays(self) -> list[ForwardPass]:
        """A pass for each micro-batch whose outputs the loss has read. Run them in order."""

        def replay(
            function: RowFunction, index: int, seed: int, gradient: Tensor
        ) -> tuple[Tensor, Tensor]:
            return self._run(function, index, seed), gradient

        sizes = [batch.size for batch in self.deal.micro_batches]
        return [
            partial(replay, function, index, seed, gradient)
            for function, output, seed in self.deferred
            if output.grad is not None
            for index, gradient in enumerate(output.grad.split(sizes, -2))
        ]


@dataclass(frozen=True)
class SplitForward:
    """Runs a function over a whole split; every rank ends with the outputs of all rows."""

    model: Classifier
    feed: Feed
    distributed: DistContext
    precision: Arithmetic
    others: tuple[nn.Module, ...] = ()

    def _batch_rows(self) -> int:
        kind = self.feed.dataset.manifest.inputs.kind
        if not any(True for _ in self.model.encoder.parameters()):
            return min(self.feed.block_rows, 4096)
        if self.distributed.device.type != "cpu":
            return 128
        return 8 if kind == "images" else 64

    @torch.no_grad()
    def map(self, function: RowFunction, split: str = "train") -> Tensor:
        total, size = self.feed.dataset.rows(split), self._batch_rows()
        distributed, device = self.distributed, self.distributed.device
        rows = send(torch.from_numpy(share(total, distributed.rank, distributed.world)), device)
        modes = [(module, module.training) for module in (self.model, *self.others)]
        for module, _ in modes:
            module.eval()
        outputs = [
            _call(function, Share(to_device(inputs, device), ids, ids), device, self.precision)
            for inputs, ids in zip(self.feed.whole(split, size), rows.split(size), strict=True)
        ]
        for module, mode in modes:
            module.train(mode)
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)
        return distributed.gather(joined, total)

    def features(self, view: str | None, split: str = "train") -> Tensor:
        encoder = self.model.encoder
        if view is None:
            return self.map(lambda rows: encoder(rows.inputs), split)
        if isinstance(encoder, Pretrained):
            return self.map(lambda rows: encoder.backbone(rows.inputs)[view], split)
        feed = replace(self.feed, dataset=self.feed.dataset.viewed(view))
        return replace(self, feed=feed).map(lambda rows: rows.inputs, split)

    def logits(self, split: str) -> np.ndarray:
        return self.map(lambda rows: self.model(rows.inputs), split).cpu().numpy()
