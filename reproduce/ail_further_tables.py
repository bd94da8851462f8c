"""Beyond the AIL paper: our variant, where the adversary matters, and why poison defeats AIL."""

from collections.abc import Sequence

from reproduce.ail_tables import (
    PAPER_POISON,
    USUAL_NOISE,
    Cell,
    ablation,
    environments,
    lowest_of,
    test_size,
)
from reproduce.figures import beats, budget, markdown, reaches, spread, values
from reproduce.table import Command, Entry, Findings, Run, Table

# Ten times the largest offset of the paper.
_LARGE_OFFSETS: list[Cell] = [
    (USUAL_NOISE, {"beta": 0.03, "adversarial": adversarial}, None) for adversarial in (False, True)
]
# The experiment's `ail_largest`, but for its `balance`.
_EQUAL_CLUSTERS = (
    "methods.equal_clusters={method: ail_balanced, balance: 1, adversarial: false, lambda: 0, "
    "label_noise: 0, probe_decay: 0.1, vae_steps: 300}"
)


def _explained(entry: Entry) -> str:
    findings = entry.get("findings")
    return f"{100 * findings['attribute_explained']:.0f}" if findings else ""


def environments_table(runs: Sequence[Run]) -> Findings:
    entries, claims = runs[0].entries, []
    rows = [
        {
            "method": f"`{name}`",
            **budget(entry),
            **environments(entry),
            "shortcut explained": _explained(entry),
        }
        for name, entry in entries.items()
    ]
    if "ail_no_adversary" in entries:
        lowest, size = {n: lowest_of(e) for n, e in entries.items()}, test_size(entries["ail"])
        claims.append(
            beats("the adversary helps on text", lowest, "ail", ["ail_no_adversary"], size)
        )
    return Findings([markdown(rows)], claims)


def poison_weights_table(runs: Sequence[Run]) -> Findings:
    entries = runs[0].entries
    tests = {name: values(entry, "accuracy") for name, entry in entries.items()}
    rows = [
        {
            "study": f"`{name}`",
            **budget(entry),
            "training": spread(values(entry, "accuracy", "train")),
            "test": spread(tests[name]),
            "poison explained": _explained(entry),
        }
        for name, entry in entries.items()
    ]
    size = test_size(entries["erm"])
    claims = [
        beats("invariance resists poison, given the true split", tests, "irm", ["erm"], size),
        reaches(
            "the paper's figure is reached, by our variant that drops the smaller cluster",
            tests["ail_largest"],
            PAPER_POISON["ail"][1],
        ),
    ]
    return Findings([markdown(rows)], claims)


_POISON = Command(
    "poisoned_mnist-weights",
    "poisoned_mnist",
    ["erm", "irm", "equal_clusters", "ail_largest"],
    [_EQUAL_CLUSTERS, "search.trials=4"],
)
_BALANCED = Command("colored_mnist-balanced", "colored_mnist", ["ail_balanced"], ["search.seeds=2"])
_E5 = Command("punctuated_sst2-e5", "punctuated_sst2_e5")

TABLES = [
    Table(_BALANCED.folder, [], "mnist", [_BALANCED], environments_table),
    Table(_E5.folder, [], "sst2", [_E5], environments_table),
    Table(_POISON.folder, [], "mnist", [_POISON], poison_weights_table),
    ablation("adversary-offsets", [], _LARGE_OFFSETS),
]
