"""Boosted trees as ONNX nodes, from feature vectors to logits."""

from typing import Any

import numpy as np

from ray_ood.models.forest import Columns, Trees
from ray_ood.models.forest_module import Forest
from ray_ood.serving.export.graph import DOUBLE, FLOAT, Graph

_NODE_KEYS = (
    *("treeids", "nodeids", "modes", "featureids", "values"),
    *("truenodeids", "falsenodeids", "missing_value_tracks_true"),
)


def add_forest(graph: Graph, forest: Forest, features: str) -> str:
    trees = forest.trees
    scores = graph(
        "TreeEnsembleRegressor",
        _read_columns(graph, forest.columns, features),
        outputs=1,
        n_targets=len(trees.bias),
        base_values=trees.bias.tolist(),
        **_ensemble(trees, forest.columns),
    )
    return graph("Pad", scores, [0, 1, 0, 0]) if len(trees.bias) == 1 else scores


def _read_columns(graph: Graph, columns: Columns, features: str) -> str:
    """`Columns.read`. The values are float32's, held as doubles so that leaves add up in those."""
    values = graph("Cast", features, to=DOUBLE)
    owners = np.repeat(np.arange(len(columns)), np.diff([*columns.starts, len(columns.weights)]))
    marks = graph("Gather", values, columns.gaps.clip(0), axis=1)
    sums = graph(
        "ScatterElements",
        graph("Sub", marks, marks),
        graph("Expand", owners, graph("Shape", values)),
        graph("Mul", values, columns.weights),
        axis=1,
        reduction="add",
    )
    shifted = graph("Add", sums, columns.shifts.astype(float))
    rounded = graph("Cast", graph("Cast", shifted, to=FLOAT), to=DOUBLE)
    is_gap = graph("And", graph("Greater", marks, 0.0), columns.gaps >= 0)
    return graph("Where", is_gap, np.nan, rounded)


def _ensemble(trees: Trees, columns: Columns) -> dict[str, list[Any]]:
    """A split on a set of categories becomes a chain of tests, one for each member."""
    nodes: list[tuple[Any, ...]] = []
    targets: list[tuple[int, int, int, float]] = []
    members = np.unpackbits(trees.members, axis=1)
    for tree, (output, splits, leaves) in enumerate(trees.spans()):
        tests = [
            [("BRANCH_EQ", float(code)) for code in np.flatnonzero(members[split])]
            if columns.codes[trees.columns[split]]
            else [("BRANCH_LEQ", float(trees.thresholds[split]))]
            for split in splits
        ]
        *firsts, first_leaf = np.cumsum([0, *map(len, tests)]).tolist()
        for split, first, chain in zip(splits, firsts, tests, strict=True):
            children = trees.children[split].tolist()
            left, right = (firsts[c] if c >= 0 else first_leaf + ~c for c in children)
            column, gaps = int(trees.columns[split]), int(trees.gaps_go_left[split])
            for node, (mode, value) in enumerate(chain, first):
                otherwise = node + 1 if node + 1 < first + len(chain) else right
                nodes.append((tree, node, mode, column, value, left, otherwise, gaps))
        for node, value in enumerate(trees.values[leaves].tolist(), first_leaf):
            nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
            targets.append((tree, node, output, value))
    # An ensemble must have a tree.
    nodes, targets = nodes or [(0, 0, "LEAF", 0, 0.0, 0, 0, 0)], targets or [(0, 0, 0, 0.0)]
    keys = [f"nodes_{key}" for key in _NODE_KEYS]
    keys += [f"target_{key}" for key in ("treeids", "nodeids", "ids", "weights")]
    lists = map(list, [*zip(*nodes, strict=True), *zip(*targets, strict=True)])
    return dict(zip(keys, lists, strict=True))
