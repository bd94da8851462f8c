"""Runs a table's commands, and writes what came of them."""

import platform
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import ray_ood
from ray_ood.backend.cluster import address_to_join
from ray_ood.data.dataset import Dataset
from ray_ood.errors import UserError, unknown
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import local_cpus
from reproduce.figures import markdown, seeds, winners
from reproduce.pages import NOT_RUN, Pages
from reproduce.table import Command, OwnTable, Run, Table

_WIDTH = 100
# The sources that `prepare` has no address for.
_BY_HAND = {"celeba", "pacs", "amazon_reviews", "diabetes", "bank_marketing"}


def choose(tables: Sequence[Table], names: Sequence[str], full: bool) -> list[Table]:
    """The tables of these names, or that stand for these tables of the papers; by default all."""
    replaced = {table.full_size_of for table in tables}
    sized = [t for t in tables if (t.name not in replaced if full else not t.full_size_of)]
    chosen = [] if names else sized
    for name in names:
        found = [
            table for table in sized if name in (table.name, table.full_size_of, *table.papers)
        ]
        found = found or [table for table in tables if table.name == name]
        if not found:
            known = dict.fromkeys(key for table in tables for key in (*table.papers, table.name))
            raise unknown("table", name, known)
        chosen += [table for table in found if table not in chosen]
    return chosen


def hardware() -> str:
    gpus = ray_ood.count_gpus()
    accelerators = f"{gpus or 'no'} GPU{'s' * (gpus > 1)}"
    if address_to_join():
        return f"a Ray cluster with {accelerators}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.*)", info.read_text() if info.exists() else "", re.M)
    return f"{local_cpus()} cores of {named[1] if named else platform.machine()}, {accelerators}"


def _fenced(commands: Sequence[Command]) -> str:
    # A quoted value holds spaces, at which a line must not be broken.
    def wrapped(line: str) -> str:
        words = re.findall(r"--\S+ \S+|'[^']*'|\S+", line)
        text = " ".join(word.replace(" ", "\0") for word in words)
        lines = textwrap.wrap(text, _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
        return " \\\n  ".join(lines).replace("\0", " ")

    steps = (step for command in commands for step in (command.table, command) if step)
    return "\n".join(["```", *(wrapped(step.line()) for step in steps), "```"])


def _method(table: Table, runs: Sequence[Run]) -> list[str]:
    """All that a reader needs beside the figures to judge them, and to make them again."""
    entries = [entry for run in runs for entry in run.entries.values()]
    rules = " and ".join(dict.fromkeys(f"`{entry['selection']}`" for entry in entries))
    counts = " or ".join(map(str, sorted({len(seeds(entry)) for entry in entries})))
    constant = [
        name for run in runs for name, entry in run.entries.items() if entry["test"]["one_class"]
    ]
    sentences = [
        f"Chosen by {rules} on validation. Seeds: {counts}. Run on {hardware()}.",
        *dict.fromkeys(note for run in runs for note in run.results["data"]["notes"]),
        *(f"`{name}` gave every test row one class, on at least one seed." for name in constant),
        *([f"**Reduced:** {table.reduced}"] if table.reduced else []),
    ]
    chosen = [
        ({"run": run.command.folder} if runs[1:] else {}) | row
        for run in runs
        for row in winners(run.entries)
    ]
    return [
        textwrap.fill(" ".join(sentences), _WIDTH, break_on_hyphens=False),
        "<details><summary>The commands, and the settings that won</summary>",
        _fenced([run.command for run in runs]),
        *([markdown(chosen)] if chosen else []),
        "</details>",
    ]


@dataclass(frozen=True)
class Builder:
    pages: Pages
    out: Folder
    # The folder of the benchmarks' sources. None: they are downloaded.
    data: Path | None = None
    overrides: Sequence[str] = ()

    def lacks(self, table: Table) -> str | None:
        """Why the table cannot run here, if it cannot."""
        for source in (command.source or table.source for command in table.commands):
            if source and self.data and not (self.data / source).exists():
                return f"there is no {self.data / source}"
        if table.source in _BY_HAND and not self.data:
            return f"its data cannot be downloaded. Pass DATA, a folder that holds {table.source}/"
        return None

    def build(self, table: Table) -> None:
        runs = [self._run(table, command.changed(*self.overrides)) for command in table.commands]
        findings = table.read(runs)
        self.pages.write(table.name, "\n\n".join([*findings.parts, *_method(table, runs)]))
        if findings.claims:
            link = f"[`{table.name}`]({self.pages.page(table.name)})"
            self.pages.write(f"{table.name} claims", "\n".join([f"{link}:", "", *findings.claims]))

    def _run(self, table: Table, command: Command) -> Run:
        name = command.source or table.source
        source = [f"source={self.data / name}"] if self.data and name else []
        folder, experiment, rows = self.out / command.folder, command.experiment, {}
        if command.table:
            assert self.data and name
            rows = self._prepare(command.table, self.data / name)
            experiment, source = command.table.dataset(self.out.uri), []
        overrides = [*source, *command.overrides]
        results = ray_ood.tune(
            experiment, out=folder.uri, methods=command.methods or None, overrides=overrides
        )
        run = Run(command, folder, results, rows)
        if lost := [name for name, entry in run.entries.items() if not entry["saved"]]:
            raise UserError(f"Every trial of '{lost[0]}' failed, for the causes above.")
        return run

    def _prepare(self, table: OwnTable, source: Path) -> dict[str, pd.DataFrame]:
        """Write the table and its dataset, and return the rows of each split."""
        rows, file = table.read(source), table.file(self.out.uri)
        Folder.at(file).write("", rows.to_parquet())
        made = ray_ood.prepare(
            "table", source=file, out=table.dataset(self.out.uri), **table.options
        )
        dataset = Dataset.open(Folder.at(made))
        names = {
            s: dataset.columns(s, ["name"])["name"].to_pylist() for s in dataset.manifest.splits
        }
        # A row's name ends with its number, from 1.
        return {
            split: rows.iloc[[int(name.rpartition(":")[2]) - 1 for name in own]]
            for split, own in names.items()
        }

    def list_all(self, tables: Sequence[Table]) -> None:
        """Write the index, and the command of each table that has no figures yet."""
        rows = []
        for table in sorted(tables, key=lambda table: table.full_size_of is not None):
            command, done = f"`make reports ONLY={table.name}`", self.pages.has_figures(table.name)
            if not done:
                needs = f" It needs {table.needs}." if table.needs else ""
                text = textwrap.fill(f"{NOT_RUN}{needs} {table.published}".strip(), _WIDTH)
                parts = [text, f"{command} runs:", _fenced(table.commands)]
                self.pages.write(table.name, "\n\n".join(parts))
            rows.append(
                {
                    "the papers' table": ", ".join(table.papers),
                    "ours": f"[`{table.name}`]({self.pages.page(table.name)})",
                    "size": "reduced"
                    if table.reduced
                    else "full"
                    if table.full_size_of
                    else "one size",
                    "state": "run" if done else f"not run{table.needs and ': needs '}{table.needs}",
                }
            )
        self.pages.write("index", markdown(rows))
