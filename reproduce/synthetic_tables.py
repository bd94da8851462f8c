"""The RCSV paper's Tables 4 and 5, on the toy problem, and Table 6, on ten-colour MNIST."""

from collections.abc import Sequence
from statistics import mean, stdev

import numpy as np

from ray_ood.datasets import read_benchmark
from ray_ood.datasets.toy import TESTS
from ray_ood.runs.records import LOGITS
from ray_ood.runs.run import Run as StoredRun
from reproduce.figures import (
    Row,
    beats,
    budget,
    markdown,
    published,
    reaches,
    seeds,
    spread,
    values,
)
from reproduce.table import Command, Entry, Findings, Run, Table

# Accuracy at each test correlation, then Table 5's cosine.
PAPER_TOY = {
    "erm": (88.5, 83.0, 68.0, 53.5, 33.5, 27.2, 0.95),
    "irm": (96.0, 90.5, 91.0, 90.5, 91.0, 90.5, 0.13),
    "group_dro": (96.5, 94.5, 93.0, 91.0, 90.5, 88.0, 0.18),
    "correlation": (92.5, 87.5, 79.0, 69.0, 43.0, 39.5, 0.89),
    "rcsv": (99.5, 99.0, 98.5, 97.5, 98.0, 97.0, 0.03),
    "rcsv_u": (98.5, 97.0, 96.0, 95.0, 94.5, 89.5, 0.05),
}
ALPHAS = (0.8, 0.85, 0.9, 0.95, 0.99)
# For each alpha: on random colours (R), and on the other fixed pairing (F2).
PAPER_COLOURS = {
    "erm": ((96.1, 95.4, 93.3, 87.5, 63.8), (95.6, 95.2, 92.8, 82.6, 52.8)),
    "irm": ((91.2, 90.5, 90.4, 87.9, 76.6), (94.3, 93.5, 91.1, 87.2, 63.1)),
    "group_dro": ((96.6, 95.9, 93.7, 92.1, 76.8), (95.5, 95.3, 94.3, 91.5, 70.2)),
    "correlation": ((82.6, 79.6, 79.5, 72.6, 38.5), (82.6, 78.4, 68.2, 35.6, 25.2)),
    "rcsv": ((98.0, 97.6, 96.7, 94.3, 81.3), (96.9, 96.3, 95.1, 90.2, 81.3)),
    "rcsv_u": ((97.9, 97.5, 96.5, 94.1, 77.9), (96.8, 95.6, 93.6, 86.9, 62.3)),
}
_COLOUR_TESTS = {"R": "test_random", "F2": "test"}


def weights(run: Run, study: str) -> np.ndarray:
    """[seeds, features]. A run keeps each seed's logits, which determine a linear model."""
    source = read_benchmark("toy", None, run.results["data"]["origin"])
    (inputs,) = (rows.inputs["features"] for rows in source.rows if rows.split == "validation")
    table = StoredRun(run.folder).stored_rows(study).read_table(LOGITS).to_pandas()
    table = table[table["split"] == "validation"].sort_values(["seed", "row_id"])
    gaps = np.diff(np.stack(table["logits"])).reshape(-1, len(inputs))
    fitted = np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))], gaps.T)[0]
    return fitted[:-1].T[-len(seeds(run.entries[study])) :]


def _leaning(theta: np.ndarray) -> Row:
    """Table 5's cosine of theta2 with mu2, which is ones; and how much theta2 moves the output."""
    core, shortcut = np.split(theta, 2, axis=1)
    cosine = shortcut.sum(1) / np.linalg.norm(shortcut, axis=1) / np.sqrt(shortcut.shape[1])
    figures = {"cosine": cosine.tolist(), "θ₂·μ₂ / θ₁·μ₁": (shortcut.sum(1) / core.sum(1)).tolist()}
    return {
        title: f"{mean(each):.2f}" + (f" ± {stdev(each):.2f}" if each[1:] else "")
        for title, each in figures.items()
    }


def _toy_rows(run: Run) -> list[Row]:
    rows = []
    for name, entry in run.entries.items():
        ours = {f"{c:g}": spread(values(entry, "accuracy", split)) for split, c in TESTS.items()}
        rows.append({"method": f"`{name}`", **budget(entry), **ours})
        rows[-1] |= _leaning(weights(run, name))
        if name in PAPER_TOY and entry["searched"]:
            *accuracies, cosine = PAPER_TOY[name]
            theirs = dict(zip(ours, map(published, accuracies), strict=True))
            rows.append({"method": "*the paper's*", **theirs, "cosine": f"{cosine:.2f}"})
    return rows


def _test_rows(entry: Entry) -> int:
    return sum(group["n"] for group in entry["test"]["groups"])


def toy_table(runs: Sequence[Run]) -> Findings:
    searched, as_published = runs
    last, fixed = ({n: values(e, "accuracy") for n, e in run.entries.items()} for run in runs)
    size, claims = _test_rows(searched.entries["rcsv"]), []
    for name in ("rcsv", "rcsv_u"):
        paper = PAPER_TOY[name][-2]
        claims += [
            reaches(f"{name.upper()} reaches its figure at -0.99", last[name], paper),
            reaches("it does so with the paper's numbers as our settings", fixed[name], paper),
        ]
    claims.append(
        beats("RCSV is ahead of IRM and GroupDRO", last, "rcsv", ["irm", "group_dro"], size)
    )
    parts = [
        markdown(_toy_rows(searched)),
        "With the paper's numbers as our settings, nothing searched, and the last step's model:",
        markdown(_toy_rows(as_published)),
    ]
    return Findings(parts, claims)


def _colour_rows(run: Run) -> list[Row]:
    alpha, rows = run.results["data"]["origin"]["alpha"], []
    for name, entry in run.entries.items():
        row = {"alpha": f"{alpha:g}", "method": f"`{name}`", **budget(entry)}
        for place, (title, split) in enumerate(_COLOUR_TESTS.items()):
            known = name in PAPER_COLOURS and alpha in ALPHAS
            paper = PAPER_COLOURS[name][place][ALPHAS.index(alpha)] if known else None
            row[title] = spread(values(entry, "accuracy", split))
            row[f"the paper's {title}"] = published(paper)
        rows.append(row)
    return rows


def colours_table(runs: Sequence[Run]) -> Findings:
    hardest, claims = runs[-1].entries, []
    size, rivals = _test_rows(hardest["rcsv"]), [n for n in ("irm", "group_dro") if n in hardest]
    for place, (title, split) in enumerate(_COLOUR_TESTS.items()):
        ours = {name: values(entry, "accuracy", split) for name, entry in hardest.items()}
        paper = PAPER_COLOURS["rcsv"][place][-1]
        claims += [
            reaches(f"RCSV reaches its figure on {title} at alpha 0.99", ours["rcsv"], paper),
            beats("there RCSV_U is above ERM", ours, "rcsv_u", ["erm"], size),
        ]
        if rivals:
            claims.append(beats("there RCSV leads its rivals", ours, "rcsv", rivals, size))
    return Findings([markdown([row for run in runs for row in _colour_rows(run)])], claims)


def centroids_table(runs: Sequence[Run]) -> Findings:
    return Findings([markdown(_colour_rows(runs[0]))])


_CENTROIDS = Command(
    "colored_mnist10-centroids",
    "colored_mnist10_small",
    ["rcsv_u_centroids"],
    [
        "methods.rcsv_u_centroids={method: rcsv_u, tails: centroids, quantile: 0.01}",
        "methods.rcsv_u_centroids.risk_sampler=class_balanced",
        *(f"methods.rcsv_u_centroids.{value}" for value in ("lambda=1", "rho=0.3", "gamma=1")),
        "optimizer.lr=4e-3",
        "training={steps: 2000, batch_size: 32, evaluations: 4}",
        "search.seeds=2",
    ],
)
_AS_PUBLISHED = Command(
    "toy-as-published",
    "toy",
    ["erm", "rcsv", "rcsv_u"],
    [
        "optimizer={name: sgd, lr: 0.01}",
        "methods.rcsv={lambda: 1, rho: 0.01, gamma: 0.9}",
        "methods.rcsv_u={lambda: 5, rho: 0.01, gamma: 0.9}",
        "training.epochs=100",
        "training.evaluations=1",
        "search.seeds=2",
    ],
)

TABLES = [
    Table("toy", ["rcsv-4", "rcsv-5"], None, [Command("toy", "toy"), _AS_PUBLISHED], toy_table),
    Table(
        "colored_mnist10",
        ["rcsv-6"],
        "mnist",
        [Command("colored_mnist10", "colored_mnist10_small")],
        colours_table,
        "one alpha of five, images of 14 by 14, a CNN of width 12 in place of 200, 3,000 steps in "
        "place of 40 epochs, and 4 trials for each method. The ranges of RCSV and RCSV_U lie "
        "around values from a dozen and from six earlier validation runs; the others had none.",
    ),
    Table(
        "colored_mnist10-centroids",
        [],
        "mnist",
        [_CENTROIDS],
        centroids_table,
        "as for the table above, but 2,000 steps and no search. The settings are the better of two "
        "earlier validation runs, and the quantile is the known share of rows in random colours.",
    ),
    Table(
        "colored_mnist10-full",
        ["rcsv-6"],
        "mnist",
        [
            Command(f"colored_mnist10-full-{a}", "colored_mnist10", (), [f"prepare.alpha={a}"])
            for a in ALPHAS
        ],
        colours_table,
        needs="GPUs",
        full_size_of="colored_mnist10",
    ),
]
