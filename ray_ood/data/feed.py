"""Feeds one rank its share of a plan, in blocks that any reader can fetch."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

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


# Yields the inputs of all the blocks, in order and in pieces of any size.
Reader = Callable[[Dataset, Blocks], Iterator[np.ndarray]]


def read_here(dataset: Dataset, blocks: Blocks) -> Iterator[np.ndarray]:
    for index in range(len(blocks)):
        yield dataset.inputs(*blocks[index])


def read_ahead(threads: int) -> Reader:
    """A reader that decodes the next blocks of images in threads, while the model trains."""

    def read(dataset: Dataset, blocks: Blocks) -> Iterator[np.ndarray]:
        if dataset.manifest.inputs.kind != "images":
            yield from read_here(dataset, blocks)
            return
        with ThreadPoolExecutor(threads) as pool:
            ahead: deque[Future[np.ndarray]] = deque()
            for index in range(len(blocks)):
                ahead.append(pool.submit(dataset.inputs, *blocks[index]))
                if len(ahead) > threads:
                    yield ahead.popleft().result()
            yield from (block.result() for block in ahead)

    return read


def share(slots: int, rank: int, world: int) -> np.ndarray:
    """A rank's slots of a global batch. All ranks get as many: the last slot pads the rest."""
    each = -(-slots // world)
    return np.minimum(np.arange(rank * each, (rank + 1) * each), slots - 1)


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
        rows = np.concatenate([self.plan.rows(step)[self.slots] for step in steps])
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

    def steps(self, plan: Plan, split: str, steps: range, augment: bool) -> Iterator[np.ndarray]:
        """This rank's share of each step's global batch."""
        slots = share(plan.slots, self.rank, self.world)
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
