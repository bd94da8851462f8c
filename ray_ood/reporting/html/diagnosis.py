"""The page's section on cues and slices. It quotes the data only where it is given the data."""

from collections.abc import Callable, Mapping
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.reporting.report_data import ReportData
from ray_ood.reporting.terminal.diagnosis import how_to_act
from ray_ood.runs.diagnosis import read_diagnosis

# Makes an example of a dataset's split and row, with a name and a caption.
Show = Callable[[Dataset, str, int, str, str], object]

_TITLES = {
    "agreeing": "With it, and the label {}",
    "contradicting": "With it, and another label",
    "without": "Without it, and the label {}",
}


def section(report_data: ReportData, data: Dataset | None, show: Show) -> dict[str, Any] | None:
    """None until `diagnose` has been run on the models that the run holds today."""
    if (found := read_diagnosis(report_data.run)) is None:
        return None
    cues = []
    for cue in found["cues"]:
        masked = not data and cue["rule"] != cue["masked_rule"]
        sheets = _sheets(cue, data, show) if data and cue["kind"] not in ("column", "gaps") else {}
        rule, flags = (cue["masked_rule"], {}) if masked else (cue["rule"], cue["flags"])
        cues.append(cue | {"name": "", "rule": rule, "flags": flags, "sheets": sheets})
    slices = [own | {"name": own["name" if data else "masked_name"]} for own in found["slices"]]
    hides = not data and any(cue["kind"] not in ("column", "gaps") for cue in cues)
    erm = found["erm"] if found["erm"] != found["model"] else None
    shown = {"cues": cues, "slices": slices, "erm": erm}
    return found | shown | {"hides": hides, "advice": how_to_act(cues)}


def _sheets(cue: Mapping[str, Any], data: Dataset, show: Show) -> dict[str, list[object]]:
    sheets = {}
    for key, rows in cue["examples"].items():
        splits = {row["split"] for row in rows}
        names = {split: data.columns(split, ["name"])["name"] for split in splits}
        sheets[_TITLES[key].format(cue["label"])] = [
            show(data, split, row, names[split][row].as_py(), "")
            for split, row in ((row["split"], row["row_id"]) for row in rows)
        ]
    return {title: shown for title, shown in sheets.items() if shown}
