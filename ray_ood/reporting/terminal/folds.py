"""Prints the tables of a run with folds."""

from collections.abc import Sequence

from ray_ood.errors import some_of
from ray_ood.reporting.folds import FoldTable, Score
from ray_ood.reporting.terminal.tables import MOST_STUDIES, new_table, percent, say, show

_MOST_FOLDS = 6


def print_folds(tables: Sequence[FoldTable]) -> None:
    if verdict := tables[0].verdict:
        say(f"\n{verdict.sentence}")
    for table in tables:
        _print_table(table)
    rows = tables[0].studies
    models = dict.fromkeys(row.model for row in rows)
    for model in models:
        names = some_of(row.name for row in rows if row.model == model)
        say(f"The model{f' of {names}' * (len(models) > 1)} is {model}.")
    rules = " or ".join(dict.fromkeys(row.selection for row in rows))
    say(f"Each fold's settings were chosen by {rules}.")


def _print_table(table: FoldTable) -> None:
    """Of many folds it shows the hardest, and of many studies the best on validation."""
    hardest = sorted(range(len(table.names)), key=lambda f: table.rows[-1].scores[f].value)
    folds = sorted(hardest[:_MOST_FOLDS])
    leading = sorted(table.studies, key=lambda row: -row.validation)[:MOST_STUDIES]
    rows = [row for row in table.rows if row in (*leading, table.erm, table.best)]
    printed = new_table(["study"], [*(table.names[fold] for fold in folds), "mean", "worst"])
    for row in rows:
        cells = [*(row.scores[fold] for fold in folds), row.mean]
        printed.add_row(row.name, *map(Score.spelt, cells), percent(row.worst.value))
    if len(rows) < len(table.rows) or len(folds) < len(table.names):
        printed.caption = "The report has the whole table."
    show(table.title, printed)
