"""`prepare.json`: the commands that made a dataset, which each run on it copies."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_ood.io.checksums import DamagedFile
from ray_ood.io.storage import Folder

PREPARATION, FORMAT = "prepare.json", 1
_SOURCES = ("source", "validation", "test", "table", "image_root")
_WITH_COMMAS = ("shares", "columns")


def preparation(dataset: Folder) -> list[str]:
    """Empty for a dataset that an older ray-ood made. Nothing depends on the file."""
    with contextlib.suppress(DamagedFile):
        if dataset.has(PREPARATION):
            return list(dataset.read_json(PREPARATION, FORMAT)["commands"])
    return []


def keep_preparation(
    dataset: Folder, words: Sequence[str], options: Mapping[str, Any], earlier: Sequence[str] = ()
) -> None:
    """Record `ray-ood WORDS --OPTION VALUE ...`, after the commands that made its input."""
    flags = [word for key, value in options.items() for word in _flag(key, value)]
    commands = [*earlier, shlex.join(["ray-ood", *words, *flags, "--out", "DATA"])]
    if preparation(dataset) != commands:
        dataset.write_json(PREPARATION, FORMAT, {"commands": commands})


def _flag(key: str, value: Any) -> Iterator[str]:
    flag = f"--{key.replace('_', '-')}"
    values = value if isinstance(value, list | tuple) else [value]
    for item in [",".join(map(str, values))] if key in _WITH_COMMAS else values:
        if key in _SOURCES and item is not None:
            # Only a file's own name says anything to another person. A DataFrame has none.
            is_path = isinstance(item, str | os.PathLike)
            yield from (flag, os.path.basename(os.path.normpath(item)) if is_path else "TABLE")
        elif item is True and key != "unknown":
            yield flag
        elif item is not None and (item is not False or key == "unknown"):
            yield from (flag, str(item))
