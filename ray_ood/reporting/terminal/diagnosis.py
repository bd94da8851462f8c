"""Prints cues and slices."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ray_ood.io.storage import Folder
from ray_ood.reporting.terminal.tables import new_table, percent, say, show

_NO_SLICE = (
    "No slice was found: under no short rule does the model fail more often than chance explains."
)


def _printable(text: str) -> str:
    """The data's text must not move the cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _pasteable(flags: str) -> str:
    """The shell's $'...' spells a character that cannot be seen."""
    if flags.isprintable():
        return flags
    escaped = (word.replace("\\", "\\\\").replace("'", "\\'") for word in shlex.split(flags))
    return " ".join(word if word.startswith("--") else f"$'{_printable(word)}'" for word in escaped)


def _interval(ends: Sequence[float]) -> str:
    return " to ".join(map(percent, ends))


def how_to_act(cues: Sequence[Mapping[str, Any]]) -> str | None:
    keys = {key for cue in cues for key in cue["flags"]}
    advice = []
    if keys - {"inference"}:
        advice.append(
            "To act on one, add its flag to `ray-ood prepare`, with a new --out, and tune again."
        )
    if "inference" in keys:
        advice.append("To train against one, add its setting to `ray-ood tune`, with a new --out.")
    return " ".join(advice) or None


def print_diagnosis(found: Mapping[str, Any], page: Folder | None, examples: bool) -> None:
    model, erm = found["model"], found["erm"] if found["erm"] != found["model"] else None
    accuracies = " and ".join(f"{percent(v)}% for {k}" for k, v in found["accuracy"].items())
    say(f"What {model} leans on" + (f", beside {erm}" if erm else ""))
    say(f"Accuracy on {found['rows']['validation']:,} validation rows: {accuracies}.")
    for number, cue in enumerate(found["cues"], 1):
        say()
        first, *rest = _cue_lines(cue, {model: cue} | ({erm: cue["erm"]} if erm else {}))
        say(_printable(f"{number}. {first}"))
        for line in rest:
            say(_printable(f"   {line}"))
    if found["cues"]:
        say("\nA cue is a shortcut only if it will not hold where the model is used.")
    else:
        say("\nNo cue was found: no single property of a row predicts the label beyond chance.")
    if advice := how_to_act(found["cues"]):
        say(advice)
    print_slices(found["slices"], erm)
    if page:
        hidden = not examples and any(
            cue["kind"] not in ("column", "gaps") for cue in found["cues"]
        )
        say(f"\nThe page: {page}" + " (--examples adds the phrases and images to it)" * hidden)


def _cue_lines(cue: Mapping[str, Any], models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    def each(key: str) -> str:
        return ", ".join(f"{name} {percent(own[key])}%" for name, own in models.items())

    shares, whose = cue["label_share"], "the whole column has " * (cue["kind"] == "column")
    lines = [
        cue["rule"],
        f"In training, {percent(shares['with'])}% of the {cue['rows']:,} rows with it have the "
        f"label {cue['label']}, against {percent(shares['without'])}% of the others "
        f"({whose}strength {cue['strength']:.2f}).",
    ]
    if cue["stands_in_for"]:
        lines.append(f"It stands in for the attribute {cue['stands_in_for']}.")
    lines.append(
        f"Accuracy on the {cue['n']:,} validation row(s) that contradict it: {each('accuracy')}."
        if cue["n"]
        else "No validation row contradicts it, so validation cannot show what it costs."
    )
    if cue["removal"]:
        lines.append(
            f"Predictions that change when {cue['removal']}, of {cue['tried']:,}: "
            f"{each('reliance')}."
        )
    return lines + ["  or  ".join(map(_pasteable, cue["flags"].values()))] * bool(cue["flags"])


def print_slices(slices: Sequence[Mapping[str, Any]], erm: str | None = None) -> None:
    """With `erm`, that study's accuracy stands beside the model's."""
    if not slices:
        say(f"\n{_NO_SLICE}")
        return
    table = new_table(["slice"], ["rows", "n", "accuracy", "95% interval", *filter(None, [erm])])
    for own in slices:
        cells = [f"{own['rows']:,}", f"{own['n']:,}", percent(own["accuracy"])]
        cells += [_interval(own["interval"]), *([percent(own["erm"]["accuracy"])] if erm else [])]
        table.add_row(_printable(own["name"]), *cells)
    show("Slices in which the model fails (%)", table)
    say("Each is scored on the n of its rows that played no part in finding it.")
