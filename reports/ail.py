"""Runs Tables 1, 3 and 4 of the AIL paper, and prints them beside the paper's figures.

    python reports/ail.py [--mnist DIR] [--sst2 DIR] [--table N] [--out DIR] [key=value ...]

A benchmark with no folder is downloaded. The same command continues after an interruption.
"""

import argparse
from collections.abc import Sequence
from statistics import mean, stdev
from typing import Any

import ray_ood
from ray_ood.errors import as_command

# The paper's accuracies. Table 1 is by environment; Table 3's pairs are (no adversary, AIL).
PAPER_SST2 = {
    "erm": [82.16, 90.57, 32.77, 28.52, 15.72],
    "ail": [60.45, 63.99, 49.32, 50.90, 43.48],
}
PAPER_BY_NOISE = {0.1: (65.04, 65.58), 0.2: (61.05, 68.49), 0.3: (55.47, 60.53)}
PAPER_BY_BETA = {0.001: (60.77, 62.41), 0.002: (59.64, 62.05), 0.003: (58.48, 66.91)}
PAPER_BY_CLUSTERS = dict(enumerate([66.76, 69.23, 66.79, 66.34, 62.79, 66.28, 67.75, 63.48], 2))

USUAL_NOISE = 0.25
# The defaults of the colored_mnist experiment. With nothing searched, the first seed is as fresh
# as the two that follow it.
FIXED = {"lambda": 1, "clusters": 2, "beta": 0, "adversary_steps": 150}
UNSEARCHED = ["optimizer.lr=5e-3", "optimizer.weight_decay=1e-3", "search.seeds=2"]

# A row of an ablation: its label noise, the settings that differ from FIXED, the paper's figure.
Cell = tuple[float, dict[str, Any], float]


def ablations(table: int) -> list[Cell]:
    if table == 4:
        return [(USUAL_NOISE, {"clusters": t}, paper) for t, paper in PAPER_BY_CLUSTERS.items()]
    rows: list[tuple[float, dict[str, Any], tuple[float, float]]]
    rows = [(noise, {}, papers) for noise, papers in PAPER_BY_NOISE.items()]
    rows += [(USUAL_NOISE, {"beta": beta}, papers) for beta, papers in PAPER_BY_BETA.items()]
    return [
        (noise, settings | {"adversarial": adversarial}, papers[adversarial])
        for noise, settings, papers in rows
        for adversarial in (False, True)
    ]


def name_of(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} {str(value).lower()}" for key, value in settings.items())


def spread(values: Sequence[float]) -> str:
    return f"{100 * mean(values):.1f}" + (f" ± {100 * stdev(values):.1f}" if values[1:] else "")


def accuracies(runs: Sequence[dict[str, Any]]) -> dict[str, str]:
    """The mean over seeds in each environment, and the mean of each seed's lowest."""
    across = [run["all_environments"] for run in runs]
    row = {}
    for cells in zip(*(metrics["environments"] for metrics in across), strict=True):
        title = f"{cells[0]['split'].partition('_')[0]} {cells[0]['environment']}"
        row[title] = f"{100 * mean(cell['accuracy'] for cell in cells):.1f}"
    return row | {"lowest": spread([metrics["worst_environment"] for metrics in across])}


def markdown(title: str, rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def search(
    experiment: str, out: str, source: str | None, overrides: list[str], studies: list[str]
) -> dict[str, Any]:
    overrides = [f"source={source}", *overrides] if source else overrides
    results = ray_ood.tune(experiment, out=out, methods=studies, overrides=overrides)
    if lost := [name for name in studies if not results["methods"][name]["saved"]]:
        raise ray_ood.UserError(f"Every trial of '{lost[0]}' failed, for the causes above.")
    entries: dict[str, Any] = results["methods"]
    return entries


def sst2_table(source: str | None, out: str, overrides: list[str]) -> str:
    entries = search("punctuated_sst2", f"{out}/sst2", source, overrides, list(PAPER_SST2))
    rows = []
    for name, paper in PAPER_SST2.items():
        ours = accuracies(entries[name]["seeds"] or [entries[name]["saved"]])
        theirs = {key: f"{v:.1f}" for key, v in zip(ours, [*paper, min(paper)], strict=True)}
        rows += [{"method": name, **ours}, {"method": f"{name}, the paper's", **theirs}]
    return markdown("Table 1: Punctuated SST-2", rows)


def mnist_tables(
    tables: Sequence[int], source: str | None, out: str, overrides: list[str]
) -> list[str]:
    cells = [cell for table in tables for cell in ablations(table)]
    entries = {}
    # One run for each noise level, so that its studies share their pre-trained VAEs.
    for noise in sorted({cell[0] for cell in cells}):
        studies = {name_of(cell[1]): cell[1] for cell in cells if cell[0] == noise}
        written = [
            f"methods.{slug(name)}.{key}={value}"
            for name, settings in studies.items()
            for key, value in ({"method": "ail"} | FIXED | settings).items()
        ]
        written += [f"prepare.label_noise={noise}", *UNSEARCHED, *overrides]
        folder = f"{out}/mnist-{noise}"
        entries[noise] = search("colored_mnist", folder, source, written, [*map(slug, studies)])

    def row(noise: float, settings: dict[str, Any], paper: float) -> dict[str, str]:
        entry = entries[noise][slug(name_of(settings))]
        return {
            "label noise": str(noise),
            "settings": name_of(settings),
            **accuracies([entry["saved"], *entry["seeds"]]),
            "the paper's test": f"{paper:.1f}",
            "colour explained": f"{100 * entry['findings']['attribute_explained']:.0f}",
        }

    return [
        markdown(f"Table {table}: Colored MNIST", [row(*cell) for cell in ablations(table)])
        for table in tables
    ]


def slug(name: str) -> str:
    """A study's name that can stand in a dotted key."""
    return name.replace(", ", "_").replace(" ", "_").replace(".", "_")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", help="the folder of MNIST's four files")
    parser.add_argument("--sst2", help="the folder of GLUE's train.tsv and dev.tsv")
    parser.add_argument("--table", type=int, choices=(1, 3, 4), action="append")
    parser.add_argument("--out", default="runs/ail")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    asked = parser.parse_intermixed_args()
    tables = sorted(set(asked.table or (1, 3, 4)))
    printed = [sst2_table(asked.sst2, asked.out, asked.overrides)] if 1 in tables else []
    printed += mnist_tables([t for t in tables if t > 1], asked.mnist, asked.out, asked.overrides)
    print("", *printed, sep="\n\n")


if __name__ == "__main__":
    with as_command():
        main()
