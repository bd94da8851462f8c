"""What a benchmark declares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_ood.config.settings import Settings
from ray_ood.data.writer import Source

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Benchmark:
    """`read` takes the recipe's settings and the user's `--source`, if there is one."""

    summary: str
    recipe: type[Settings]
    read: Callable[[Any, Path | None], Source]
    takes_source: bool = True
