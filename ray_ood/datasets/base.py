"""What a benchmark declares, and the parts of their recipes that several benchmarks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ray_ood.config.sections import Seed
from ray_ood.config.settings import Settings, setting
from ray_ood.data.writer import Source

SPLITS = ("train", "validation", "test")

# DomainBed's share of each training domain.
_VALIDATION_SHARE = 0.2

SELECTION_NOTE = (
    "Validation holds rows of the test environment, as is the custom on this benchmark, so the "
    "settings and the step were chosen with its help."
)


@dataclass(frozen=True)
class Benchmark:
    """`read` takes the recipe's settings and the user's `--source`, if there is one."""

    summary: str
    recipe: type[Settings]
    read: Callable[[Any, Path | None], Source]
    takes_source: bool = True


class Subset(Settings):
    # The most rows to keep, of all splits together. None: every row.
    rows: int | None = setting(None, ge=len(SPLITS))
    seed: Seed = 0

    def notes(self) -> list[str]:
        cut = (
            f"This is a seeded sample of at most {self.rows or 0:,} rows, not the whole benchmark."
        )
        return [cut] if self.rows else []

    def splits(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        """The places of each split's rows, given every row's split code. All keep their shares."""
        share = min(1, (self.rows or len(codes)) / len(codes))
        generator = np.random.default_rng([self.seed, 1])
        members = {split: np.flatnonzero(codes == code) for code, split in enumerate(SPLITS)}
        return {
            split: np.sort(generator.permutation(rows)[: max(1, int(share * len(rows)))])
            for split, rows in members.items()
        }


def domain_splits(
    domain: np.ndarray, holdout: int, seed: int, copies: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The places of each split's rows: one domain is test, and a fifth of each other validation.

    Rows of one domain that share a code in `copies` stay together.
    """
    copies = np.arange(len(domain)) if copies is None else copies
    held = np.zeros(len(domain), bool)
    for code in np.unique(domain):
        members = domain == code
        distinct = np.random.default_rng([seed, code]).permutation(np.unique(copies[members]))
        drawn = distinct[: round(_VALIDATION_SHARE * len(distinct))]
        held |= members & np.isin(copies, drawn)
    codes = np.where(domain == holdout, 2, held)
    return {split: np.flatnonzero(codes == code) for code, split in enumerate(SPLITS)}


def environment_name(flip: float) -> str:
    return f"e={flip:g}"


def mark_rows(
    truth: np.ndarray,
    label_noise: float,
    flips: Sequence[float],
    environments: Sequence[float],
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's label, mark and environment, the last as a place in `environments`.

    The rows are cut into one equal run for each e in `flips`. The label is `truth`, flipped with
    probability `label_noise`; the mark is that label, flipped with probability e.
    """
    run = np.arange(len(truth)) * len(flips) // len(truth)
    label = truth ^ (generator.random(len(truth)) < label_noise)
    mark = label ^ (generator.random(len(truth)) < np.array(flips)[run])
    return label, mark, np.array([environments.index(flip) for flip in flips])[run]
