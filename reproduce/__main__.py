"""`make reports`. The same command continues after an interruption."""

import argparse
from pathlib import Path

from ray_ood import UserError, as_command
from ray_ood.io.console import print_event
from ray_ood.io.events import listening, note
from ray_ood.io.storage import Folder
from reproduce import (
    ail_further_tables,
    ail_tables,
    domain_tables,
    group_tables,
    record_tables,
    synthetic_tables,
)
from reproduce.build import Builder, choose
from reproduce.pages import Pages
from reproduce.table import RUNS

TABLES = [
    *group_tables.TABLES,
    *synthetic_tables.TABLES,
    *ail_tables.TABLES,
    *ail_further_tables.TABLES,
    *record_tables.TABLES,
    *domain_tables.TABLES,
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m reproduce", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="TABLE | KEY=VALUE",
        help="tables, as reports/README.md lists them (default: all), and overrides for their runs",
    )
    parser.add_argument("--full", action="store_true", help="at the papers' size, which needs GPUs")
    parser.add_argument(
        "--data", type=Path, help="a folder that holds mnist/, sst2/ and so on; default: download"
    )
    parser.add_argument("--out", default=RUNS, help="where the runs are kept; may be on s3://")
    parser.add_argument("--pages", type=Path, default=Path(__file__).parent.parent / "reports")
    asked = parser.parse_intermixed_args(arguments)
    data = asked.data and asked.data.expanduser()
    if data and not data.is_dir():
        raise UserError(f"{data} is not a folder. Name the one that holds mnist/ and the others.")
    names = [word for word in asked.words if "=" not in word]
    overrides = [word for word in asked.words if "=" in word]
    chosen = choose(TABLES, names, asked.full)
    builder = Builder(Pages(asked.pages), Folder.at(asked.out), data, overrides)
    builder.list_all(TABLES)

    skipped, failed = {}, {}
    for table in chosen:
        if cause := builder.lacks(table):
            skipped[table.name] = cause
            continue
        note(f"\nThe table {table.name}.")
        try:
            builder.build(table)
        except UserError as error:
            failed[table.name] = str(error).rstrip(".")
            note(str(error))
        builder.list_all(TABLES)
    for name, cause in (skipped | failed).items():
        note(f"Left {name} as it was: {cause}.")
    written = len(chosen) - len(skipped) - len(failed)
    summary = f"Wrote {written} of {len(chosen)} tables into {asked.pages}."
    if failed or not written:
        raise UserError(f"{summary} Fix the causes above; the same command continues.")
    note(summary)


if __name__ == "__main__":
    with as_command(), listening(print_event):
        main()
