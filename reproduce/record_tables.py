"""The later methods against the published records, and inferred groups on other benchmarks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_ood.reporting.report_data import LEVELS, ReportData, Winner
from ray_ood.reporting.terminal.tables import percent
from ray_ood.runs.run import Run as RunFolder
from reproduce.figures import Row, markdown, spread, values
from reproduce.table import Command, Entry, Findings, Run, Table

BACKBONES = {"dinov2": "facebook/dinov2-small", "resnet": "timm/resnet50.a1_in1k"}
# With a fine-tuned ResNet-50: GroupDRO, DPE, DDB and FG-CCDB.
PUBLISHED = dict(zip(LEVELS, (91.4, 94.1, 93.0, 90.6), strict=True))
# Land birds that the benchmark labels as waterbirds. Each is a folder of its images.
MISLABELLED = ("021.Eastern_Towhee", "088.Western_Meadowlark", "102.Western_Wood_Pewee")
_BLIND = ["erm", "xrm", "ermrs_yz_inferred", "logit_adjustment_inferred", "rcsv_inferred"]
_BLIND_FOREGROUND = ["erm", "ermrs_yz_inferred", "group_dro_inferred", "logit_adjustment_inferred"]
_OURS = ["erm", "rcsv_u", "rcsv_u_centroids", "ail", "ail_balanced"]
_CORRECTED = "without the three species"


def without_mislabelled(winner: Winner) -> list[float]:
    """Each seed's worst test group, over the rows of the other 197 species."""
    names = winner.scored().rows["name"].to_pylist()
    kept = np.array([not name.startswith(MISLABELLED) for name in names])
    groups = [rows[kept[rows]] for rows in winner.hits.groups]
    return [min(seed[rows].mean() for rows in groups) for seed in winner.hits.correct]


def _by_level(runs: Sequence[Run]) -> dict[str, list[Winner]]:
    winners = [
        ReportData(RunFolder(run.folder), run.results, {}, True).winners[name]
        for run in runs
        for name in run.entries
    ]
    return {level: own for level in LEVELS if (own := [w for w in winners if w.level == level])}


def _headline(winner: Winner) -> str:
    value, low, high = map(percent, vars(winner.interval).values())
    return f"**{value}** ({low} to {high}), `{winner.name}`"


def records_table(runs: Sequence[Run]) -> Findings:
    """The study that validation chose at each level, and then every study."""
    summary = [
        {
            "labels": level,
            "test": _headline(chosen),
            _CORRECTED: spread(without_mislabelled(chosen)),
            "published": f"{PUBLISHED[level]}",
        }
        for level, winners in _by_level(runs).items()
        for chosen in [max(winners, key=lambda winner: winner.score)]
    ]
    return Findings([markdown(summary), "Every study:", *studies_table(runs).parts])


def studies_table(runs: Sequence[Run]) -> Findings:
    rows = [
        {
            "labels": level,
            "study": f"`{winner.name}`",
            "validation score": percent(winner.score),
            "test": spread(values(winner.entry, "worst_group")),
            _CORRECTED: spread(without_mislabelled(winner)),
        }
        for level, winners in _by_level(runs).items()
        for winner in winners
    ]
    return Findings([markdown(rows)])


def backbones_table(runs: Sequence[Run]) -> Findings:
    """A row for each study at each level, and a column for each backbone."""
    rows: dict[tuple[str, str], Row] = {}
    best: dict[str, Row] = {level: {"labels": level} for level in LEVELS}
    for run in runs:
        backbone = f"`{run.results['data']['origin'].get('backbone')}`"
        for level, own in _by_level([run]).items():
            for winner in own:
                row = rows.setdefault((level, winner.name), {"labels": level})
                row["study"] = f"`{winner.name}`"
                row[f"{backbone}: validation score"] = percent(winner.score)
                row[f"{backbone}: test"] = spread(values(winner.entry, "worst_group"))
            best[level][backbone] = _headline(max(own, key=lambda winner: winner.score))
    ordered = [row for level in LEVELS for key, row in rows.items() if key[0] == level]
    summary = [row | {"published": f"{PUBLISHED[level]}"} for level, row in best.items()]
    return Findings([markdown(summary), "Every study:", markdown(ordered)])


def _lowest(entry: Entry) -> str:
    if "all_environments" in entry and "train" in entry:
        return spread(values(entry, "worst_environment", "all_environments"))
    return spread(values(entry, "worst_group"))


def elsewhere_table(runs: Sequence[Run]) -> Findings:
    rows = []
    for run in runs:
        probe: dict[str, Any] = run.results["inferred"]["weak_view"]["probe"]
        rows.append(
            {
                "data": run.results["data"]["name"],
                "the groups mark a shortcut": "yes" if probe["marks_a_shortcut"] else "no",
                "selected by": f"`{run.entries['erm']['selection']}`",
                **{f"`{name}`": _lowest(entry) for name, entry in run.entries.items()},
                "recommended": f"`{run.results['recommended']}`",
            }
        )
    return Findings([markdown(rows)])


def _waterbirds(
    folder: str, experiment: str, blind: Sequence[str], *overrides: str
) -> list[Command]:
    """A run that selects by the true groups, and one that reads no attribute."""
    seeing = Command(folder, experiment, (), overrides)
    select = "search.select=expected_inferred_groups"
    return [seeing, Command(f"{folder}-blind", experiment, blind, [*overrides, select])]


def _elsewhere(experiment: str, source: str | None) -> Command:
    overrides = [
        "methods.inferred={method: ermrs_yz, groups: weak_view}",
        "search.select=inferred_groups",
        "inference.fallback=worst_class",
        "search.trials=8",
    ]
    return Command(f"inferred-{experiment}", experiment, ["erm", "inferred"], overrides, source)


TABLES = [
    Table(
        "records",
        [],
        "waterbirds",
        _waterbirds("records", "waterbirds_records", _BLIND_FOREGROUND),
        records_table,
        "linear heads on a frozen backbone.",
    ),
    Table(
        "records-class-token",
        [],
        "waterbirds",
        [Command("records-class-token", "waterbirds_records", _OURS, ["model.view=class_token"])],
        studies_table,
        "linear heads on a frozen backbone.",
    ),
    Table(
        "records-whole-image",
        [],
        "waterbirds",
        [
            command
            for name, backbone in BACKBONES.items()
            for command in _waterbirds(
                f"records-{name}", "waterbirds_whole_image", _BLIND, f"embed.backbone={backbone}"
            )
        ],
        backbones_table,
        "linear heads on frozen backbones, with 32 trials for each study.",
    ),
    Table(
        "inferred-elsewhere",
        [],
        None,
        [
            _elsewhere("toy", None),
            _elsewhere("demo", None),
            _elsewhere("colored_mnist", "mnist"),
            _elsewhere("punctuated_sst2", "sst2"),
            _elsewhere("multinli_frozen", "multinli"),
        ],
        elsewhere_table,
        "8 trials for each study.",
    ),
]
