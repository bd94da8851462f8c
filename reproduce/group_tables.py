"""The RCSV paper's Tables 1 to 3, and Tables 7 to 9, which repeat them on uniform batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from reproduce.figures import (
    Row,
    beats,
    budget,
    cell_means,
    markdown,
    published,
    spread,
    values,
    verdict,
)
from reproduce.table import Command, Entry, Findings, Run, Table

WITH_ATTRIBUTES = ("rcsv", "irm", "group_dro", "ermrs_yz")
WITHOUT = ("rcsv_u", "correlation", "ermrs_y")
# The methods that have a loss of their own, each with the plain loss on the same batches.
LOSSES = dict.fromkeys(WITH_ATTRIBUTES[:-1], "ermrs_yz") | dict.fromkeys(WITHOUT[:-1], "ermrs_y")
_PAPERS_METHODS = ("erm", *reversed(WITHOUT), *reversed(WITH_ATTRIBUTES))
_SUMMARIES = {
    "accuracy": "accuracy",
    "train_weighted": "train-weighted",
    "worst_identity_group": "worst of WILDS' 16",
    "worst_group": "worst group",
}


@dataclass(frozen=True)
class Paper:
    """A benchmark's two tables in the paper, and their worst-group accuracies."""

    tables: tuple[int, int]
    # In the order of WITH_ATTRIBUTES and WITHOUT; then of LOSSES, and ERM's.
    main: Sequence[float]
    ablation: Sequence[float]

    @property
    def uniform(self) -> dict[str, float]:
        return dict(zip([*LOSSES, "erm"], self.ablation, strict=True))

    @property
    def balanced(self) -> dict[str, float]:
        return dict(zip([*WITH_ATTRIBUTES, *WITHOUT], self.main, strict=True))


PAPER = {
    "waterbirds": Paper(
        (1, 7), (88.6, 87.4, 87.8, 87.9, 81.2, 70.9, 68.8), (86.0, 79.4, 71.5, 77.3, 59.0, 58.1)
    ),
    "celeba": Paper(
        (1, 7), (91.8, 88.9, 88.3, 85.6, 76.9, 69.4, 62.2), (91.0, 86.1, 87.2, 60.0, 35.7, 41.8)
    ),
    "multinli": Paper(
        (2, 8), (78.6, 71.7, 77.6, 71.8, 70.8, 67.9, 67.3), (70.6, 67.6, 70.3, 67.4, 62.4, 66.6)
    ),
    "civilcomments": Paper(
        (3, 9), (71.7, 67.5, 69.4, 70.0, 68.7, 65.5, 57.2), (70.6, 67.8, 65.1, 62.9, 61.7, 56.3)
    ),
}


def _worst(entries: Mapping[str, Entry]) -> dict[str, list[float]]:
    return {name: values(entry, "worst_group") for name, entry in entries.items()}


def _smallest_group(entry: Entry) -> int:
    rows: int = min(group["n"] for group in entry["test"]["groups"])
    return rows


def _at_chance(entries: Mapping[str, Entry]) -> list[str]:
    """The one verdict of a table in which no method's worst group beats guessing."""
    best = max(entry["test"]["worst_group"] for entry in entries.values())
    classes = {group["label"] for group in entries["erm"]["test"]["groups"]}
    if best > 1 / len(classes):
        return []
    return [
        verdict(None, "every claim", f"the best worst group, {100 * best:.1f}, is below chance")
    ]


def _row(name: str, entry: Entry, paper: float | None) -> Row:
    groups = {
        f"{group['label']}, {group['attribute']} ({group['n']:,})": figure
        for group, figure in cell_means(entry, "test", "groups")
    }
    summaries = {
        title: spread(values(entry, figure))
        for figure, title in _SUMMARIES.items()
        if entry["test"].get(figure) is not None
    }
    return {"method": f"`{name}`", **budget(entry), **groups, **summaries} | {
        "the paper's": published(paper)
    }


def main_table(paper: Paper, runs: Sequence[Run]) -> Findings:
    entries = runs[0].entries
    theirs = paper.balanced | {"erm": paper.uniform["erm"]}
    rows = [_row(name, entry, theirs.get(name)) for name, entry in entries.items()]
    worst, size = _worst(entries), _smallest_group(entries["rcsv"])
    claims = [
        beats("RCSV's worst group is above ERM's", worst, "rcsv", ["erm"], size),
        beats(
            "RCSV is the best of those given attributes", worst, "rcsv", WITH_ATTRIBUTES[1:], size
        ),
        beats("RCSV_U is the best of those without", worst, "rcsv_u", WITHOUT[1:], size),
    ]
    return Findings([markdown(rows)], _at_chance(entries) or claims)


def sampler_table(paper: Paper, runs: Sequence[Run]) -> Findings:
    """Down a column the loss changes, and along a row the batches."""
    balanced, uniform = (dict(run.entries) for run in runs)
    uniform["erm"] = balanced["erm"]
    pairs = [("erm", "ermrs_yz"), *((name, name) for name in WITH_ATTRIBUTES[:-1])]
    pairs += [("erm", "ermrs_y"), *((name, name) for name in WITHOUT[:-1])]
    rows = [
        {
            "loss": f"`{plain}`",
            "trials": budget(uniform[plain])["trials"],
            "balanced by": "group" if weighted in WITH_ATTRIBUTES else "class",
            "uniform batches": spread(values(uniform[plain], "worst_group")),
            "balanced batches": spread(values(balanced[weighted], "worst_group")),
            "the paper's, uniform": published(paper.uniform[plain]),
            "the paper's, balanced": published(paper.balanced[weighted]),
        }
        for plain, weighted in pairs
    ]
    size, plain = _smallest_group(balanced["rcsv"]), _worst(uniform)
    both = _worst(balanced) | {"rcsv, uniform": plain["rcsv"]}
    claims = [
        beats("balanced batches alone help", both, "ermrs_yz", ["erm"], size),
        beats("they help RCSV too", both, "rcsv", ["rcsv, uniform"], size),
        beats("on uniform batches, RCSV's loss alone helps", plain, "rcsv", ["erm"], size),
        beats("there it is ahead of its rivals", plain, "rcsv", WITH_ATTRIBUTES[1:-1], size),
        beats("there RCSV_U's loss alone helps", plain, "rcsv_u", ["erm"], size),
    ]
    return Findings([markdown(rows)], _at_chance(balanced) or claims)


def fine_tuning_table(runs: Sequence[Run]) -> Findings:
    trials = runs[0].folder.read_table("trials.parquet", ["step", "train_loss"]).to_pydict()
    losses = zip(trials["step"], trials["train_loss"], strict=True)
    row = {"step": "training loss, mean since the last column"}
    return Findings([markdown([row | {f"{step:g}": f"{loss:.3f}" for step, loss in losses}])])


def tuned_table(runs: Sequence[Run]) -> Findings:
    """ERM and RCSV on MultiNLI, and the difference between them on each seed."""
    entries, paper = runs[0].entries, PAPER["multinli"]
    theirs = {"erm": paper.uniform["erm"], "rcsv": paper.balanced["rcsv"]}
    rows = [_row(name, entries[name], figure) for name, figure in theirs.items()]
    worst = _worst(entries)
    leads = [ours - plain for ours, plain in zip(worst["rcsv"], worst["erm"], strict=True)]
    size = _smallest_group(entries["rcsv"])
    return Findings(
        [
            markdown(rows),
            f"RCSV's worst group less ERM's, paired by seed: {spread(leads)} points.",
            beats("RCSV's worst group is above ERM's", worst, "rcsv", ["erm"], size),
        ]
    )


def _tables(
    name: str, size: str, command: Command, needs: str, reduced: str = ""
) -> tuple[Table, Table]:
    paper = PAPER[name]
    samplers = [f"methods.{method}.sampler=uniform" for method in LOSSES]
    shared = [override for override in command.overrides if not override.startswith("methods.")]
    uniform = Command(f"{command.folder}-uniform", command.experiment, [*LOSSES], shared + samplers)

    def table(suffix: str, place: int, commands: list[Command]) -> Table:
        figures = (paper.balanced, paper.uniform)[place].items()
        return Table(
            f"{name}{suffix}{size}",
            [f"rcsv-{paper.tables[place]}"],
            name,
            commands,
            partial((main_table, sampler_table)[place], paper),
            reduced,
            needs,
            f"The paper's worst groups: {', '.join(f'`{m}` {v:.1f}' for m, v in figures)}.",
            full_size_of=f"{name}{suffix}" if size else None,
        )

    return table("", 0, [command]), table("-samplers", 1, [command, uniform])


def _both_sizes(
    name: str, reduced: str, shared: Sequence[str] = (), frozen: Sequence[str] = ()
) -> list[Table]:
    others = ["ail", "vrex", "wrm", "dgbr"]
    hidden = ["methods.dgbr.model.name=mlp", "methods.dgbr.model.width=32"]
    overrides = [*shared, "methods.vrex.sampler=group_balanced", *hidden, *frozen]
    laptop = Command(name, f"{name}_frozen", [*_PAPERS_METHODS, *others], overrides)
    full = Command(f"{name}-full", name, _PAPERS_METHODS, shared)
    return [
        *_tables(name, "", laptop, f"the {name} data", reduced),
        *_tables(name, "-full", full, "GPUs"),
    ]


_IMAGES = "heads on frozen DINOv2-small, where the paper fine-tunes a ResNet-50."
_TEXT = "heads on frozen all-MiniLM-L6-v2, where the paper fine-tunes BERT-base."
_BIRDS_BUDGET = ["search.trials=64", *(f"methods.{m}.training.steps=600" for m in ("wrm", "dgbr"))]
_BERT = Command(
    "multinli-bert",
    "multinli",
    ["rcsv"],
    [
        "prepare.rows=32",
        "model.max_tokens=64",
        "optimizer.lr=5e-5",
        "optimizer.schedule=constant",
        "training.steps=8",
        "training.batch_size=4",
        "training.evaluations=4",
        "search.trials=1",
        "search.seeds=0",
    ],
)

TABLES = [
    *_both_sizes("waterbirds", _IMAGES, ["methods.irm.sampler=group_balanced"], _BIRDS_BUDGET),
    *_both_sizes("celeba", _IMAGES),
    *_both_sizes("multinli", _TEXT),
    *_both_sizes("civilcomments", _TEXT),
    Table(
        "multinli-tuned",
        [],
        "multinli",
        [Command("multinli-tuned", "multinli_small")],
        tuned_table,
        "300 steps on 3 layers of a MiniLM, where the paper fine-tunes BERT-base for 3 epochs.",
    ),
    Table("bert", [], "multinli", [_BERT], fine_tuning_table, "a few steps on 16 training pairs."),
]
