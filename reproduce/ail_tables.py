"""The AIL paper's Tables 1 to 4, and the comparison on Colored MNIST of its Figures 5 and 7."""

from collections.abc import Sequence
from functools import partial
from statistics import mean
from typing import Any

from reproduce.figures import (
    Row,
    ahead,
    beats,
    budget,
    cell_means,
    markdown,
    published,
    reaches,
    spread,
    values,
    verdict,
)
from reproduce.table import Command, Entry, Findings, Run, Table

# Table 1 is by environment, Table 2's pairs are (training, test), Table 3's (no adversary, AIL).
PAPER_SST2 = {
    "erm": [82.16, 90.57, 32.77, 28.52, 15.72],
    "ail": [60.45, 63.99, 49.32, 50.90, 43.48],
}
PAPER_POISON = {
    "erm": (72.01, 75.94),
    "wrm": (52.41, 53.12),
    "dgbr": (89.72, 50.58),
    "ail": (89.16, 97.05),
}
PAPER_BY_NOISE = {0.1: (65.04, 65.58), 0.2: (61.05, 68.49), 0.3: (55.47, 60.53)}
PAPER_BY_BETA = {0.001: (60.77, 62.41), 0.002: (59.64, 62.05), 0.003: (58.48, 66.91)}
PAPER_BY_CLUSTERS = dict(enumerate([66.76, 69.23, 66.79, 66.34, 62.79, 66.28, 67.75, 63.48], 2))

# The rivals that, like AIL, are given no environments.
_BLIND = ["erm", "wrm", "dgbr", "jigsaw"]
USUAL_NOISE = 0.25
# The defaults of the colored_mnist experiment.
FIXED = {"method": "ail", "lambda": 1, "clusters": 2, "beta": 0, "adversary_steps": 150}
UNSEARCHED = ["optimizer.lr=5e-3", "optimizer.weight_decay=1e-3", "search.seeds=2"]

# A row of an ablation: its label noise, the settings that differ from FIXED, the paper's figure.
Cell = tuple[float, dict[str, Any], float | None]
_BY_CLUSTERS: list[Cell] = [(USUAL_NOISE, {"clusters": t}, p) for t, p in PAPER_BY_CLUSTERS.items()]
_BY_ADVERSARY: list[Cell] = [
    (noise, {**settings, "adversarial": adversarial}, papers[adversarial])
    for noise, settings, papers in [
        *((noise, {}, papers) for noise, papers in PAPER_BY_NOISE.items()),
        *((USUAL_NOISE, {"beta": beta}, papers) for beta, papers in PAPER_BY_BETA.items()),
    ]
    for adversarial in (False, True)
]


def lowest_of(entry: Entry) -> list[float]:
    return values(entry, "worst_environment", "all_environments")


def test_size(entry: Entry) -> int:
    rows: int = entry["test"]["environments"][0]["n"]
    return rows


def environments(entry: Entry) -> Row:
    """The mean over seeds in each environment, and the mean of each seed's lowest."""
    return {
        f"{cell['split'].partition('_')[0]} {cell['environment']}": figure
        for cell, figure in cell_means(entry, "all_environments", "environments")
    } | {"lowest": spread(lowest_of(entry))}


def _found(entry: Entry, minority: str) -> str:
    found = max(entry["findings"]["environments"], key=lambda e: e["minority_share"] or 0)
    return (
        f"AIL's saved model found an environment of {found['n']:,} rows, "
        f"{100 * found['minority_share']:.0f}% of them {minority}.\n"
        f"It holds {100 * found['minority_recall']:.0f}% of all such rows."
    )


def sst2_table(runs: Sequence[Run]) -> Findings:
    entries, rows = runs[0].entries, []
    for name, entry in entries.items():
        ours = environments(entry)
        rows.append({"method": f"`{name}`", **budget(entry), **ours})
        if paper := PAPER_SST2.get(name):
            theirs = zip(ours, map(published, [*paper, min(paper)]), strict=True)
            rows.append({"method": "*the paper's*", **dict(theirs)})
    lowest = {name: lowest_of(entry) for name, entry in entries.items()}
    claims = [
        beats("AIL is steadier than ERM", lowest, "ail", ["erm"], test_size(entries["ail"])),
        reaches("AIL reaches its figure", lowest["ail"], PAPER_SST2["ail"][-1]),
    ]
    return Findings([markdown(rows), _found(entries["ail"], "with a misleading mark")], claims)


def rivals_table(runs: Sequence[Run]) -> Findings:
    rows, claims = [], []
    for run in runs:
        entries, noise = run.entries, f"{run.results['data']['origin']['label_noise']:g}"
        rows += [
            {"label noise": noise, "method": f"`{name}`", **budget(entry), **environments(entry)}
            for name, entry in entries.items()
        ]
        lowest, size = {n: lowest_of(e) for n, e in entries.items()}, test_size(entries["ail"])
        claim = f"at noise {noise}, AIL leads those without environments"
        claims.append(beats(claim, lowest, "ail", _BLIND, size))
        if "irm" in entries:
            claims.append(beats("it leads IRM, which is given them", lowest, "ail", ["irm"], size))
    found = _found(runs[-1].entries["ail"], "in a misleading colour")
    return Findings([markdown(rows), found], claims)


def poison_table(runs: Sequence[Run]) -> Findings:
    poisoned, clean = runs
    entries = {"erm, no poison": clean.entries["erm"], **poisoned.entries}
    rows = []
    for name, entry in entries.items():
        train, test = PAPER_POISON.get(name, (None, None))
        cells = cell_means(entry, "train", "environments")
        rows.append(
            {
                "method": f"`{name}`",
                "trials": budget(entry)["trials"],
                "training": spread(values(entry, "accuracy", "train")),
                **dict.fromkeys(("clean rows", "poisoned rows"), ""),
                **{f"{cell['environment']} rows": figure for cell, figure in cells},
                "test": spread(values(entry, "accuracy")),
                "the paper's training": published(train),
                "the paper's test": published(test),
            }
        )
    tests = {name: values(entry, "accuracy") for name, entry in entries.items()}
    size = test_size(entries["erm"])
    claims = [
        beats("the poison hurts ERM", tests, "erm, no poison", ["erm"], size),
        beats("AIL resists it best", tests, "ail", ["erm", "wrm", "dgbr"], size),
    ]
    return Findings([markdown(rows), _found(entries["ail"], "poisoned")], claims)


def _title(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} {str(value).lower()}" for key, value in settings.items())


def _study(settings: dict[str, Any]) -> str:
    """A name that can stand in a dotted key."""
    return _title(settings).replace(", ", "_").replace(" ", "_").replace(".", "_")


def _ablation_commands(cells: Sequence[Cell]) -> list[Command]:
    """One run for each noise level, so that its studies share their pre-trained VAEs."""
    commands = []
    for noise in sorted({cell[0] for cell in cells}):
        studies = {_study(cell[1]): FIXED | cell[1] for cell in cells if cell[0] == noise}
        overrides = [f"prepare.label_noise={noise}", *UNSEARCHED]
        for name, settings in studies.items():
            pairs = ", ".join(f"{key}: {str(value).lower()}" for key, value in settings.items())
            overrides.append(f"methods.{name}={{{pairs}}}")
        commands.append(Command(f"ail-noise-{noise}", "colored_mnist", [*studies], overrides))
    return commands


def ablation_table(cells: Sequence[Cell], runs: Sequence[Run]) -> Findings:
    by_noise = dict(zip(sorted({cell[0] for cell in cells}), runs, strict=True))
    entries = [by_noise[noise].entries[_study(settings)] for noise, settings, _ in cells]
    rows = [
        {
            "label noise": str(noise),
            "settings": _title(settings),
            **environments(entry),
            **({"the paper's test": published(paper)} if paper else {}),
            "colour explained": f"{100 * entry['findings']['attribute_explained']:.0f}",
        }
        for (noise, settings, paper), entry in zip(cells, entries, strict=True)
    ]
    lowest, size = [lowest_of(entry) for entry in entries], test_size(entries[0])
    if "clusters" in cells[0][1]:
        ours, theirs = [100 * mean(each) for each in lowest], [*PAPER_BY_CLUSTERS.values()]
        spans = [max(figures) - min(figures) for figures in (ours, theirs)]
        evidence = f"our figures span {spans[0]:.1f} points, the paper's {spans[1]:.1f}"
        claim = verdict(spans[0] <= spans[1], "the number of clusters matters little", evidence)
    else:
        gains = [ahead(*pair, size) for pair in zip(lowest[1::2], lowest[::2], strict=True)]
        evidence = f"ahead in {gains.count(True)} of {len(gains)}, behind in {gains.count(False)}"
        held = False if False in gains else all(gains) or None
        claim = verdict(held, "the adversary helps in every comparison", evidence)
    return Findings([markdown(rows)], [claim])


def ablation(name: str, papers: Sequence[str], cells: Sequence[Cell]) -> Table:
    return Table(name, papers, "mnist", _ablation_commands(cells), partial(ablation_table, cells))


_SST2 = Command("punctuated_sst2", "punctuated_sst2")
_FIGURES = ["ail-figure-5", "ail-figure-7"]

TABLES = [
    Table(
        "colored_mnist",
        _FIGURES[:1],
        "mnist",
        [
            Command(
                "colored_mnist",
                "colored_mnist",
                [*_BLIND, "ail", "irm", "vrex"],
                ["search.trials=8", "search.prune=false"],
            )
        ],
        rivals_table,
        "one level of label noise, and 8 trials in place of the experiment's 16.",
    ),
    Table(
        "colored_mnist-full",
        _FIGURES,
        "mnist",
        [
            Command(f"colored_mnist-full-{p}", "colored_mnist", (), [f"prepare.label_noise={p}"])
            for p in (0.1, 0.15, 0.2, 0.25, 0.3)
        ],
        rivals_table,
        needs="hours of CPU",
        full_size_of="colored_mnist",
    ),
    Table(
        "punctuated_sst2",
        ["ail-1"],
        "sst2",
        [_SST2],
        sst2_table,
        "20,000 of the 62,349 training rows, to shorten the embedding.",
    ),
    Table(
        "punctuated_sst2-full",
        ["ail-1"],
        "sst2",
        [Command("punctuated_sst2-full", "punctuated_sst2", (), ["prepare.train_rows=null"])],
        sst2_table,
        needs="a longer embedding",
        full_size_of="punctuated_sst2",
    ),
    Table(
        "poisoned_mnist",
        ["ail-2"],
        "mnist",
        [
            Command("poisoned_mnist", "poisoned_mnist", ["erm", "wrm", "ail", "erm_mlp", "dgbr"]),
            Command("unpoisoned_mnist", "poisoned_mnist", ["erm"], ["prepare.poison_share=0"]),
        ],
        poison_table,
    ),
    ablation("adversary", ["ail-3"], _BY_ADVERSARY),
    ablation("clusters", ["ail-4"], _BY_CLUSTERS),
]
