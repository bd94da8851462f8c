"""The report's tables, as plain cells and as Markdown, LaTeX or CSV. A user's text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ray_ood.evaluation.intervals import Interval
from ray_ood.reporting.folds import FoldTable, Score, fold_tables
from ray_ood.reporting.report_data import ReportData, Standings, run_names
from ray_ood.reporting.terminal.tables import MOST_GROUPS, searched_settings

_SYMBOLS = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, the last row's end would take these for its own options.
    "[": "{[}",
    "*": "{*}",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{MINUS SIGN}": "$-$",
}
# Beyond ASCII, pdfLaTeX's default fonts have these, and letters with one of the accents below.
_PRINTABLE = "ßæÆøØœŒłŁıµ°±×÷£€¥§©®¡¿·²³¼½¾–—‘’“”…\N{NO-BREAK SPACE}"  # noqa: RUF001
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)

Cell = str | int | float | Score | None
_SPLIT_COLUMNS = ["data", "split", "study", "worst", "accuracy"]


def _portable(char: str) -> str | None:
    if char in _SYMBOLS:
        return _SYMBOLS[char]
    if char.isascii() or char in _PRINTABLE:
        return char
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return None


def _word(match: re.Match[str]) -> str:
    """pdfLaTeX stops at a letter that it has no font for, so it gets the letter's code point."""
    spelt = [_portable(char) for char in match[0]]
    if None not in spelt:
        return "".join(filter(None, spelt))
    pairs = list(zip(match[0], spelt, strict=True))
    letters = "".join(text or (char if char.isprintable() else "") for char, text in pairs)
    points = "".join(text or f"{{[}}U+{ord(char):04X}]" for char, text in pairs)
    return rf"\ifdefined\Umathchar{{}}{letters}\else{{}}{points}\fi{{}}"


def tex_text(text: str) -> str:
    """`text` is one line."""
    spelt = re.sub(r"[^ ]+", _word, unicodedata.normalize("NFC", text))
    return re.sub(r"(?<=-)-", "{}-", spelt)


@dataclass(frozen=True)
class Sheet:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # Data for plots, which only CSV holds. Its numbers are not rounded.
    is_long: bool = False

    def is_numeric(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)

    def with_text(self, change: Callable[[str], str]) -> "Sheet":
        rows = [[change(c) if isinstance(c, str) else c for c in row] for row in self.rows]
        return replace(self, rows=rows)

    def spelt(self, escape: Callable[[str], str], plus_minus: str | None) -> list[list[str]]:
        """The header, and then the rows. Without `plus_minus`, a score has no spread."""

        def spell(cell: Cell) -> str:
            if isinstance(cell, Score):
                return cell.spelt(plus_minus)
            if isinstance(cell, float) and not self.is_long:
                return f"{cell:.1f}"
            return escape(cell) if isinstance(cell, str) else "" if cell is None else str(cell)

        return [list(map(spell, row)) for row in [self.columns, *self.rows]]


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]+", " ", text)


def markdown(sheet: Sheet) -> str:
    marks = r"[\\`*_\[\]<>|$&~@]|:(?=\S)|(?<=www)\."
    header, *rows = sheet.spelt(lambda text: re.sub(marks, r"\\\g<0>", _one_line(text)), "±")
    rule = ["--:" if sheet.is_numeric(column) else "---" for column in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def latex(sheet: Sheet) -> str:
    """It needs the package booktabs."""
    cells = sheet.spelt(lambda text: tex_text(_one_line(text)), r"$\pm$")
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    sides = "".join("r" if sheet.is_numeric(c) else "l" for c in range(len(sheet.columns)))
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def comma_separated(sheet: Sheet) -> str:
    file = io.StringIO()
    rows = sheet.spelt(lambda text: f"'{text}" if re.match(r"\s*[=+@-]", text) else text, None)
    csv.writer(file).writerows(rows)
    return file.getvalue()


FORMATS: dict[str, Callable[[Sheet], str]] = {"md": markdown, "tex": latex, "csv": comma_separated}


def sheets(reports: Sequence[ReportData], ranked: Sequence[Standings]) -> dict[str, Sheet]:
    splits = [further_splits(table) for table in ranked]
    folds = dict(zip(run_names(reports), map(fold_tables, reports), strict=True))
    return {
        "folds": by_fold(folds),
        "methods": _methods(ranked),
        "groups": _groups(ranked),
        "splits": Sheet(_SPLIT_COLUMNS, [row for sheet in splits for row in sheet.rows]),
        "settings": _settings(ranked),
        "effects": _effects(reports),
        "curves": _curves(reports),
    }


def _ends(interval: Interval | None) -> list[Cell]:
    ends = (interval.value, interval.low, interval.high) if interval else ()
    return [100 * float(value) for value in ends] or [None] * 3


def _methods(ranked: Sequence[Standings]) -> Sheet:
    columns = ["data", "labels", "study", "model", "worst of", "worst", "low", "high", "accuracy"]
    columns += ["gap", "gap low", "gap high", "verdict", "seeds", "trials", "selection"]
    rows = [
        [
            *(table.data, place.winner.level, place.title, place.winner.model, table.cell),
            *_ends(place.winner.interval),
            100 * entry["test"]["accuracy"],
            *_ends(place.gap),
            *(place.standing, len(entry["seeds"]), entry["trials"], entry["selection"]),
        ]
        for table in ranked
        for place in table.places
        for entry in [place.winner.entry]
    ]
    return Sheet(columns, rows)


def _groups(ranked: Sequence[Standings]) -> Sheet:
    rows = [
        [
            table.data,
            place.title,
            place.winner.model,
            cell["name"],
            cell["n"],
            100 * cell["accuracy"],
        ]
        for table in ranked
        for place in table.places
        for cell in place.winner.cells
    ]
    return Sheet(["data", "study", "model", "group", "rows", "accuracy"], rows)


def further_splits(table: Standings) -> Sheet:
    """The worst group, or else class, of each test split beside `test`."""
    rows: list[list[Cell]] = [
        [table.data, split, place.title, 100 * worst, 100 * metrics["accuracy"]]
        for split in table.places[0].winner.entry["saved"]
        if split not in ("train", "validation", "test", "all_environments")
        for place in table.places
        if (metrics := place.winner.entry.get(split))
        for worst in [metrics["worst_class" if metrics["worst_group"] is None else "worst_group"]]
    ]
    return Sheet(_SPLIT_COLUMNS, rows)


def by_environment(table: Standings) -> Sheet:
    """Each study's test accuracy in each environment, such as a period, if there are a few."""
    tested = [place.winner.entry["test"].get("environments") or [] for place in table.places]
    if table.cell == "environment" or not 1 < len(tested[0]) <= MOST_GROUPS:
        return Sheet([], [])
    rows: list[list[Cell]] = [
        [place.title, *(100 * cell["accuracy"] for cell in cells)]
        for place, cells in zip(table.places, tested, strict=True)
    ]
    return Sheet(["study", *(cell["environment"] for cell in tested[0])], rows)


def by_fold(runs: Mapping[str, Sequence[FoldTable]]) -> Sheet:
    """Studies by held-out fold, from the tables of each run."""
    tables = [(run, table) for run, own in runs.items() for table in own]
    names = list(dict.fromkeys(name for _, table in tables for name in table.names))
    rows: list[list[Cell]] = [
        [
            *(f"{run}: " * (len(runs) > 1) + row.name, row.model, table.metric),
            *map(dict(zip(table.names, row.scores, strict=True)).get, names),
            *(row.mean, 100 * row.worst.value, row.selection),
        ]
        for run, table in tables
        for row in table.rows
    ]
    return Sheet(["study", "model", "metric", *names, "mean", "worst", "chosen by"], rows)


def _settings(ranked: Sequence[Standings]) -> Sheet:
    rows = [
        [
            table.data,
            place.title,
            ", ".join(map("=".join, searched_settings(place.winner.entry).items())),
        ]
        for table in ranked
        for place in table.places
    ]
    return Sheet(["data", "study", "settings"], rows)


def _effects(reports: Sequence[ReportData]) -> Sheet:
    rows: list[list[Cell]] = [
        [run, name, effect.key, size.value, size.low, size.high, verdict, effect.seeds]
        for report_data, run in zip(reports, run_names(reports), strict=True)
        for name, effects in report_data.effects.items()
        for effect in effects
        for size in [effect.size]
        for verdict in [effect.verdict.partition(" (")[0]]
    ]
    return Sheet(["run", "study", "setting", "effect", "low", "high", "verdict", "seeds"], rows)


def _curves(reports: Sequence[ReportData]) -> Sheet:
    """Every evaluation of each study's winner, as it was logged."""
    logged = [
        (run, name, best.number, best.outcome.evaluations)
        for report_data, run in zip(reports, run_names(reports), strict=True)
        for name, best in report_data.chosen.items()
    ]
    metrics = list(dict.fromkeys(metric for *_, evaluations in logged for metric in evaluations))
    rows: list[list[Cell]] = [
        [run, name, trial, *(evaluations[f][place] if f in evaluations else None for f in metrics)]
        for run, name, trial, evaluations in logged
        for place in range(len(evaluations["step"]))
    ]
    return Sheet(["run", "study", "trial", *metrics], rows, is_long=True)
