"""The parts that printed tables share, and the tables of a dataset and of a search's progress."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.measure import Measurement
from rich.table import Table

from ray_ood.data.dataset import Dataset
from ray_ood.io.console import out
from ray_ood.runs.leaderboard import percent as percent
from ray_ood.runs.leaderboard import shown_score
from ray_ood.runs.leaderboard import spelt as spelt
from ray_ood.runs.status import Status, StudyRow

MOST_GROUPS = MOST_STUDIES = 24

_MOST_COLUMNS = 60


def searched_settings(entry: Mapping[str, Any]) -> dict[str, str]:
    """A winner's value of each setting that was searched, by dotted key."""
    config, values = entry["config"], {}
    for key in entry["searched"]:
        section, dot, name = key.rpartition(".")
        values[key] = spelt((config[section] if dot else config).get(name))
    return values


def new_table(words: Sequence[str], numbers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption_justify="left")
    for header in words:
        table.add_column(header, overflow="fold")
    for header in numbers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def say(text: str = "") -> None:
    out.print(text, soft_wrap=True)


def show(title: str, table: Table) -> None:
    say(f"\n{title}")
    # A file has no width to fit, so its table is not squeezed into 80 columns.
    natural = Measurement.get(out, out.options.update(max_width=10_000), table).maximum
    if not out.is_terminal:
        table.width = natural
    out.print(table, crop=out.is_terminal)


def print_groups(dataset: Dataset) -> None:
    manifest = dataset.manifest
    labels = [dataset.labels(split) for split in manifest.splits]
    if 0 < len(manifest.classes) * len(manifest.attributes) <= MOST_GROUPS:
        table = new_table(["label", "attribute"], list(manifest.splits))
        counts = [split.group_counts() for split in labels]
        for k, label in enumerate(manifest.classes):
            for z, attribute in enumerate(manifest.attributes):
                table.add_row(label, attribute, *(f"{count[k, z]:,}" for count in counts))
        table.add_row("all", "", *(f"{len(split):,}" for split in labels))
    else:
        table = new_table(["label"], list(manifest.splits))
        for k, label in enumerate(manifest.classes):
            table.add_row(label, *(f"{split.class_counts()[k]:,}" for split in labels))
        table.add_row("all", *(f"{len(split):,}" for split in labels))
    show(f"Rows of {manifest.name} in {dataset.folder}", table)
    for text in manifest.notes:
        say(text)


def with_spread(metrics: Mapping[str, Any], name: str) -> str:
    """A percentage, with its spread over seeds where there are several."""
    spread = metrics.get("std", {}).get(name)
    return percent(metrics.get(name)) + ("" if spread is None else f" ± {percent(spread)}")


def print_prepared(
    dataset: Dataset, columns: Mapping[str, str], remarks: Sequence[str], warnings: Sequence[str]
) -> None:
    if columns:
        table = new_table(["column", "how it is used"], [])
        listed = list(columns)
        if len(listed) > _MOST_COLUMNS:
            listed = [c for c in listed if not columns[c].startswith("number")]
            table.caption = f"The other {len(columns) - len(listed):,} columns are numbers."
        for column in listed:
            table.add_row(column, columns[column])
        show("Columns", table)
    print_groups(dataset)
    say()
    for line in [*remarks, *(f"Warning: {warning}" for warning in warnings)]:
        say(line)
    say(f"Next: ray-ood tune {dataset.folder}")


def headline(status: Status) -> str:
    left = status.seconds_left
    rest = "time left unknown" if left is None else f"about {duration(left)} left"
    return f"{status.count} in {duration(status.seconds)}, {rest}"


def leading_studies(status: Status, most: int) -> list[StudyRow]:
    """All of them in their own order, or if they are too many, the best."""
    if len(status.studies) <= most:
        return status.studies
    return sorted(status.studies, key=lambda row: -(row.best or 0))[:most]


def status_table(status: Status) -> Table:
    headers = ["trials", "pruned", "failed", f"best validation {status.rule}"]
    table = new_table(["study", "phase"], headers)
    for row in leading_studies(status, MOST_STUDIES):
        counts = [f"{row.ended}/{row.trials}", str(row.pruned), str(row.failed)]
        table.add_row(row.name, row.phase, *counts, shown_score(row.best))
    if more := len(status.studies[MOST_STUDIES:]):
        table.add_row(f"and {more:,} more")
    return table


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86400:,.0f} days"
