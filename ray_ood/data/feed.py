"""Feeds one rank its share of a plan, in blocks that any reader can fetch."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.sampling import Plan

BLOCK_BYTES = 16 << 20
_TEXT_ROW_BYTES = 1024

# A split, row ids in it, and their augmentation's draws: the arguments of `Dataset.inputs`.
Block = tuple[str, np.ndarray, np.ndarray | None]


class Blocks(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Block: ...


# Yields the inputs of all the blocks, in order: arrays of any size, or a tensor for each block.
Reader = Callable[[Dataset, Blocks], Iterator[Any]]
Read = TypeVar("Read")


def read_here(dataset: Dataset, blocks: Blocks) -> Iterator[np.ndarray]:
    for index in range(len(blocks)):
        yield dataset.inputs(*blocks[index])


def in_threads(read: Callable[[Block], Read], blocks: Blocks, threads: int) -> Iterator[Read]:
    """Read each block, while the threads are at the next ones."""
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Read]] = deque()
        for index in range(len(blocks)):
            ahead.append(pool.submit(read, blocks[index]))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (block.result() for block in ahead)


def read_ahead(threads: int) -> Reader:
    """A reader that decodes the next blocks of images in threads, while the model trains."""

    def read(dataset: Dataset, blocks: Blocks) -> Iterator[np.ndarray]:
        if dataset.manifest.inputs.kind != "images":
            return read_here(dataset, blocks)
        return in_threads(lambda block: dataset.inputs(*block), blocks, threads)

    return read


def share(slots: int, rank: int, world: int) -> np.ndarray:
    """A rank's slots of a global batch. All ranks get as many: the last slot pads the rest."""
    each = -(-slots // world)
    return np.minimum(np.arange(rank * each, (rank + 1) * each), slots - 1)


@dataclass(frozen=True)
class MicroBatch:
    """Rows that pass through the model together: `size` of a rank's share, from `start`."""

    start: int
    size: int
    # Those of them that are no padding, which come first; and the sum of that over the ranks.
    real: int
    total: int


@dataclass(frozen=True)
class Deal:
    """How a global batch is shared among ranks, and cut into micro-batches."""

    # This rank's slots of the global batch.
    slots: np.ndarray
    micro_batches: list[MicroBatch]
    # Where each slot lies in the ranks' joined shares. None if they are in order.
    places: np.ndarray | None = None

    @classmethod
    def by_rank(cls, total: int, rank: int, world: int, micro_batch: int | None) -> "Deal":
        """Each rank cuts its own share into micro-batches."""
        slots = share(total, rank, world)
        size = micro_batch or len(slots)
        sizes = {start: min(size, len(slots) - start) for start in range(0, len(slots), size)}
        return cls(slots, [MicroBatch(start, rows, rows, rows) for start, rows in sizes.items()])

    @classmethod
    def by_micro_batch(cls, total: int, rank: int, world: int, micro_batch: int | None) -> "Deal":
        """The ranks share each micro-batch, so that it has the same rows for any number of them."""
        parts = np.array_split(np.arange(total), -(-total // (micro_batch or total)))
        shares = [
            np.concatenate([part[share(len(part), other, world)] for part in parts])
            for other in range(world)
        ]
        batches, start = [], 0
        for part in parts:
            size = -(-len(part) // world)
            real = min(size, max(0, len(part) - rank * size))
            batches.append(MicroBatch(start, size, real, len(part)))
            start += size
        # Padding repeats a slot that comes before it.
        return cls(shares[rank], batches, np.unique(np.concatenate(shares), return_index=True)[1])


@dataclass(frozen=True)
class _StepBlocks:
    """Blocks of several steps each, worked out when they are asked for."""

    plan: Plan
    split: str
    steps: range
    slots: np.ndarray
    augment: bool
    length: int

    def __len__(self) -> int:
        return -(-len(self.steps) // self.length)

    def __getitem__(self, index: int) -> Block:
        steps = self.steps[index * self.length : (index + 1) * self.length]
        rows = self.plan.rows_of(steps)[:, self.slots].ravel()
        if not self.augment:
            return self.split, rows, None
        draws = np.concatenate([self.plan.augmentation(step)[self.slots] for step in steps])
        return self.split, rows, draws


def rebatch(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Cut a stream of rows into batches of `size`; the last may be smaller."""
    rest = None
    for piece in pieces:
        rows = piece if rest is None else np.concatenate([rest, piece])
        whole = len(rows) - len(rows) % size
        for start in range(0, whole, size):
            yield rows[start : start + size]
        rest = rows[whole:] if whole < len(rows) else None
    if rest is not None:
        yield rest


@dataclass(frozen=True)
class Feed:
    """One rank's inputs. The rows are the same whichever reader fetches them."""

    dataset: Dataset
    read: Reader = read_here
    rank: int = 0
    world: int = 1
    threads: int = 1

    @property
    def block_rows(self) -> int:
        kind = self.dataset.manifest.inputs.kind
        numbers = math.prod(self.dataset.shape)
        row_bytes = numbers * {"text": _TEXT_ROW_BYTES, "features": 4}.get(kind, 1)
        return max(1, BLOCK_BYTES // row_bytes)

    def steps(
        self, plan: Plan, split: str, steps: range, augment: bool, slots: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """These slots of each step's global batch, or else this rank's `share` of it."""
        slots = share(plan.slots, self.rank, self.world) if slots is None else slots
        length = min(100, max(1, self.block_rows // len(slots)))
        blocks = _StepBlocks(plan, split, steps, slots, augment, length)
        return rebatch(self.read(self.dataset, blocks), len(slots))

    def whole(self, split: str, size: int) -> Iterator[np.ndarray]:
        """This rank's share of a whole split, in order, `size` rows at a time."""
        rows = share(self.dataset.rows(split), self.rank, self.world)
        starts = range(0, len(rows), self.block_rows)
        blocks: list[Block] = [(split, rows[i : i + self.block_rows], None) for i in starts]
        # A Ray Data stream would start new processes at every evaluation, so threads read these.
        read = read_ahead(self.threads)
        return rebatch(read(self.dataset, blocks), size)
