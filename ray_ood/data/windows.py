"""The parts in which a split is read and cached, and sampling from one that exceeds the cache.

Each epoch deals the split's pieces out at random into windows of half the cache. All the samplers
of a step draw from the same window, and which one that is follows from the step alone.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ray_ood.data.samplers import Balanced, Key, Sampler, Shuffled, generator, shuffle

_READERS = 8
# Of the cache: a window's own pieces, and those that it borrows. Validation rows get the rest.
_WINDOW_SHARE, _BORROWED_SHARE = 0.5, 0.25
_BORROWING_ROUNDS = 8


@dataclass(frozen=True)
class Piece:
    """A whole shard, or one of its row groups."""

    file: str
    group: int | None
    rows: int
    nbytes: int


@dataclass(frozen=True)
class Pieces:
    """A split's pieces, in order. `source` tells them from those of other data or another view."""

    source: str
    items: Sequence[Piece]
    cache_bytes: int

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row id of each piece, and then the number of rows."""
        return np.cumsum([0, *(piece.rows for piece in self.items)])

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([piece.nbytes for piece in self.items])

    @property
    def fit(self) -> bool:
        return bool(self.sizes.sum() <= self.cache_bytes)

    def homes(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def rows(self, places: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(*self.starts[place : place + 2]) for place in places])

    def gather(self, rows: np.ndarray, load: Callable[[Piece], np.ndarray]) -> np.ndarray:
        """The inputs of `rows`, in that order."""
        if len(self.items) == 1 or len(rows) == 0:
            return _cache.get(self, [0], load)[0].take(rows, axis=0)
        homes = self.homes(rows)
        order = np.argsort(homes, kind="stable")
        places, firsts = np.unique(homes[order], return_index=True)
        slots, within = np.split(order, firsts[1:]), rows - self.starts[homes]
        gathered = None
        for start in range(0, len(places), _READERS):
            part = slice(start, start + _READERS)
            for own, inputs in zip(slots[part], _cache.get(self, places[part], load), strict=True):
                if gathered is None:
                    gathered = np.empty((len(rows), *inputs.shape[1:]), inputs.dtype)
                gathered[own] = inputs[within[own]]
        assert gathered is not None
        return gathered


class _Cache:
    """Least recently used first. A process keeps it from one trial to the next."""

    def __init__(self) -> None:
        self.held: OrderedDict[tuple[str, Piece], np.ndarray] = OrderedDict()
        self.nbytes = 0
        self.lock = threading.Lock()
        self.readers = ThreadPoolExecutor(_READERS)

    def get(
        self,
        pieces: Pieces,
        places: Sequence[int] | np.ndarray,
        load: Callable[[Piece], np.ndarray],
    ) -> list[np.ndarray]:
        keys = [(pieces.source, pieces.items[place]) for place in places]
        with self.lock:
            if missing := [piece for source, piece in keys if (source, piece) not in self.held]:
                for piece, inputs in zip(missing, self.readers.map(load, missing), strict=True):
                    # What a reader allocates stays with its thread once it is evicted. Kept as
                    # they come, the pieces would end up holding a cache's worth for each reader.
                    self.held[pieces.source, piece] = inputs if pieces.fit else inputs.copy()
                    self.nbytes += piece.nbytes
            for key in keys:
                self.held.move_to_end(key)
            found = [self.held[key] for key in keys]
            while self.nbytes > pieces.cache_bytes and len(self.held) > 1:
                (_, oldest), _ = self.held.popitem(last=False)
                self.nbytes -= oldest.nbytes
            return found


_cache = _Cache()


@dataclass(frozen=True)
class Windows:
    """A window lasts for `passes` times as many draws as it has rows."""

    pieces: Pieces
    passes: int = 1

    def of_epoch(self, key: Key, epoch: int) -> list[np.ndarray]:
        pieces = self.pieces
        count = math.ceil(pieces.sizes.sum() / (pieces.cache_bytes * _WINDOW_SHARE))
        order = shuffle((*key, epoch), len(pieces.items))
        return np.array_split(order, min(count, len(order)))

    def find(self, key: Key, position: int) -> tuple[np.ndarray, range]:
        """The pieces of the window that holds a position, and all the positions that it holds."""
        length = int(self.pieces.starts[-1]) * self.passes
        start, rows = position - position % length, np.diff(self.pieces.starts)
        for places in self.of_epoch(key, position // length):
            stop = start + int(rows[places].sum()) * self.passes
            if position < stop:
                break
            start = stop
        return np.sort(places), range(start, stop)


class Windowed:
    """A uniform sampler, or given `strata` a balanced one. `key` is the same for a whole plan."""

    def __init__(
        self, windows: Windows, key: Key, strata: np.ndarray | None, weight: np.ndarray | None
    ) -> None:
        self.windows, self.key, self.strata, self.weight = windows, key, strata, weight
        self.whole = None if strata is None else Balanced(strata)
        self.open: list[tuple[range, np.ndarray, Sampler]] = []

    def draw(self, key: Key, start: int, size: int) -> np.ndarray:
        return np.concatenate(list(self._parts(key, start, start + size)))

    def _parts(self, key: Key, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop:
            span, rows, sampler = self._window(start)
            size = min(stop, span.stop) - start
            yield rows[sampler.draw((*key, span.start), start - span.start, size)]
            start += size

    def _window(self, position: int) -> tuple[range, np.ndarray, Sampler]:
        for window in self.open:
            if position in window[0]:
                return window
        places, span = self.windows.find(self.key, position)
        sampler: Sampler
        if self.strata is None:
            rows = self.windows.pieces.rows(places)
            sampler = Shuffled(len(rows))
        else:
            rows = self._with_rare_strata(places, generator(*self.key, span.start, 0))
            sampler = Balanced(
                self.strata[rows], None if self.weight is None else self.weight[rows]
            )
        # Readers run ahead of the loop, so two windows are in use at a boundary.
        self.open = [*self.open[-1:], (span, rows, sampler)]
        return span, rows, sampler

    def _with_rare_strata(self, places: np.ndarray, draws: np.random.Generator) -> np.ndarray:
        """Borrow the pieces of random rows of each stratum that has under half its due here."""
        assert self.whole is not None and self.strata is not None
        pieces, whole = self.windows.pieces, self.whole
        rows = pieces.rows(places)
        due = whole.counts * len(rows) / len(self.strata)
        room = max(pieces.cache_bytes * _BORROWED_SHARE, pieces.sizes.max())
        for _ in range(_BORROWING_ROUNDS):
            counts = np.bincount(self.strata[rows] + 1, minlength=whole.codes[-1] + 2)
            present = counts[whole.codes + 1]
            lacking = draws.permutation(np.flatnonzero(present < due / 2))
            lacking = lacking[np.argsort(present[lacking] > 0, kind="stable")]
            homes = pieces.homes(whole.pick(lacking, draws.random(len(lacking))))
            wanted = np.array([h for h in dict.fromkeys(homes) if h not in places], np.int64)
            borrowed = wanted[np.cumsum(pieces.sizes[wanted]) <= room]
            room -= pieces.sizes[borrowed].sum()
            if len(borrowed):
                places = np.union1d(places, borrowed)
                rows = pieces.rows(places)
            elif not len(lacking):
                break
        return rows
