"""What a table of the reports declares: the commands behind it, and how to read their results."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ray_ood.io.storage import Folder

RUNS = "runs/reports"
Entry = dict[str, Any]


@dataclass(frozen=True)
class OwnTable:
    """A public table that is no benchmark, and so goes through `ray-ood prepare table`."""

    name: str
    # Takes the folder of its source.
    read: Callable[[Path], pd.DataFrame]
    options: Mapping[str, Any]

    def dataset(self, out: str = RUNS) -> str:
        return f"{out}/data/{self.name}"

    def file(self, out: str = RUNS) -> str:
        return f"{self.dataset(out)}.parquet"

    def line(self) -> str:
        words = ["ray-ood", "prepare", "table", "--source", self.file()]
        for key, given in self.options.items():
            for value in given if isinstance(given, list) else [given]:
                words += [f"--{key.replace('_', '-')}", *[value] * (value is not True)]
        return shlex.join([*words, "--out", self.dataset()])


@dataclass(frozen=True)
class Command:
    """One `ray-ood tune`. Tables that name the same `folder` share its run."""

    folder: str
    experiment: str
    methods: Sequence[str] = ()
    overrides: Sequence[str] = ()
    # In a table of several benchmarks, its own source under `--data`.
    source: str | None = None
    # Where `experiment` is a dataset: what that is prepared from.
    table: OwnTable | None = None

    def changed(self, *overrides: str) -> "Command":
        return replace(self, overrides=[*self.overrides, *overrides])

    def line(self) -> str:
        methods = [word for method in self.methods for word in ("--method", method)]
        words = ["ray-ood", "tune", self.experiment, *methods, *self.overrides]
        return shlex.join([*words, "--out", f"{RUNS}/{self.folder}"])


@dataclass(frozen=True)
class Run:
    """A command that has ended, with its folder and its `results.json`."""

    command: Command
    folder: Folder
    results: dict[str, Any]
    # The rows of the command's `table`, by split, each with its column `label`.
    rows: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def entries(self) -> dict[str, Entry]:
        """The studies that the command named, in its order. Its folder may hold others."""
        entries: dict[str, Entry] = self.results["methods"]
        return {name: entries[name] for name in self.command.methods or entries}


@dataclass(frozen=True)
class Findings:
    """Markdown for the table's page, and a line for each of the paper's claims that it tests."""

    parts: Sequence[str]
    claims: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    name: str
    # The papers' tables that it stands for, such as `rcsv-1`.
    papers: Sequence[str]
    # The folder of its source under `--data`. None where the rows are made from scratch.
    source: str | None
    commands: Sequence[Command]
    read: Callable[[Sequence[Run]], Findings]
    # How it falls short of the paper's experiment.
    reduced: str = ""
    # What running it takes, which is said for as long as it has not run.
    needs: str = ""
    # The paper's figures, to show meanwhile.
    published: str = ""
    # The laptop's table, of which this one is the full size.
    full_size_of: str | None = field(default=None, kw_only=True)
