"""Grows trees with LightGBM, for gradients that are given. No other file calls it."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ray_ood.errors import summary
from ray_ood.models.forest import Columns, Trees

# From the scores [outputs, rows], their gradients and Hessians in the same shape.
Targets = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_BINNING = {"verbosity": -1, "feature_pre_filter": False, "min_data_in_bin": 5}
# In logits, before the learning rate. A method's gradient may be far larger than its Hessian.
_LARGEST_LEAF = 4.0
# The bits of a split's `decision_type` in LightGBM's text format.
_CATEGORICAL, _DEFAULT_LEFT, _HAS_GAPS = 1, 2, 8
_ON_MACOS = sys.platform == "darwin"
_BESIDE_TORCH = """
import torch, lightgbm
rows = torch.rand(4096, 64)
rows = (rows @ rows.T[:, :8]).numpy()
lightgbm.train({"verbosity": -1, "num_threads": 2}, lightgbm.Dataset(rows, rows[:, 0]), 2)
torch.rand(512, 512).exp().sum()
"""


@cache
def lightgbm_fault() -> str | None:
    """Why LightGBM cannot be used in this process, and what to do. None if it can."""
    # There torch and LightGBM each bring an OpenMP, and the two may crash or hang a process.
    if _ON_MACOS and not _runs_beside_torch():
        return (
            "LightGBM does not load beside torch on this Mac, or crashes there. If libomp is "
            "missing, run `brew install libomp`"
        )
    try:
        import lightgbm  # noqa: F401
    except (ImportError, OSError) as error:
        return f"LightGBM cannot be loaded ({summary(error)}). Install it and OpenMP's libgomp"
    return None


def _runs_beside_torch() -> bool:
    command = [sys.executable, "-P", "-c", _BESIDE_TORCH]
    try:
        return subprocess.run(command, capture_output=True, timeout=120).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@dataclass(frozen=True)
class TreeShape:
    learning_rate: float
    leaves: int
    leaf_rows: int
    column_share: float
    l2: float


class Grower:
    """A table's training rows in bins, which all the trials of a process share."""

    def __init__(self, table: np.ndarray, columns: Columns) -> None:
        import lightgbm

        self.columns = columns
        self.binned = lightgbm.Dataset(
            table.T,
            np.zeros(table.shape[1], np.float32),
            categorical_feature=np.flatnonzero(columns.codes).tolist(),
            params=_BINNING | {"num_threads": torch.get_num_threads()},
        ).construct()
        # False where every column is constant, which LightGBM takes for an error.
        self.can_split = any(map(self.binned.feature_num_bin, range(len(columns))))

    def grow(
        self, scores: np.ndarray, rounds: int, targets: Targets, shape: TreeShape, seed: int
    ) -> tuple[Trees, np.ndarray]:
        """The trees of some more rounds, and the training rows' scores after them.

        Each call has a booster of its own. All state is then in the arguments, and a trial that
        is resumed between two calls grows the same trees.
        """
        import lightgbm

        none = Trees.constant(np.zeros(len(scores)), self.columns)
        self.binned.set_init_score(scores.ravel())
        booster = lightgbm.Booster(self.parameters(shape, len(scores), seed), self.binned)
        reached = []

        def by_output(values: np.ndarray) -> np.ndarray:
            return values.T.reshape(scores.shape)

        def objective(values: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
            gradient, hessian = targets(by_output(values))
            return gradient.ravel(), hessian.ravel()

        def keep(values: np.ndarray, _: Any) -> tuple[str, float, bool]:
            reached.append(by_output(values).copy())
            return "scores", 0.0, False

        for _ in range(rounds):
            booster.update(fobj=objective)
        booster.eval_train(keep)
        texts = booster.model_to_string().partition("end of trees")[0].split("\nTree=")[1:]
        grown = [_parse(text, place % len(scores), none) for place, text in enumerate(texts)]
        return Trees.sum([none, *grown]), reached[0]

    @staticmethod
    def parameters(shape: TreeShape, outputs: int, seed: int) -> dict[str, Any]:
        return _BINNING | {
            "objective": "none",
            "metric": "none",
            "num_class": outputs,
            "learning_rate": shape.learning_rate,
            "num_leaves": shape.leaves,
            "min_data_in_leaf": shape.leaf_rows,
            # Sets of categories are easily fitted to noise, so they are small and shrunk.
            "max_cat_to_onehot": 32,
            "max_cat_threshold": 8,
            "cat_smooth": 50,
            "feature_fraction": shape.column_share,
            "lambda_l2": shape.l2,
            "max_delta_step": _LARGEST_LEAF,
            "feature_fraction_seed": seed,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": torch.get_num_threads(),
        }


def _parse(text: str, output: int, none: Trees) -> Trees:
    """One tree of LightGBM's text format."""
    lines = dict(line.split("=") for line in text.splitlines() if "=" in line)

    def numbers(key: str, kind: type = np.int32) -> np.ndarray:
        return np.array(lines.get(key, "").split(), kind)

    kinds, exact = numbers("decision_type"), numbers("threshold", np.float64)
    members = np.zeros((len(kinds), none.members.shape[1]), np.uint8)
    bounds, words = numbers("cat_boundaries"), numbers("cat_threshold", np.uint32)
    for split in np.flatnonzero(kinds & _CATEGORICAL):
        first, last = bounds[int(exact[split]) :][:2]
        bits = np.unpackbits(words[first:last].astype("<u4").view(np.uint8), bitorder="little")
        packed = np.packbits(bits)[: members.shape[1]]
        members[split, : len(packed)] = packed
    # Rounded down, a threshold splits float32 values exactly as it did in float64.
    nearest = exact.clip(max=np.finfo(np.float32).max).astype(np.float32)
    below = np.nextafter(nearest, np.float32(-np.inf))
    return replace(
        none,
        sizes=numbers("num_leaves"),
        outputs=np.array([output], np.int32),
        values=numbers("leaf_value", np.float32),
        columns=numbers("split_feature"),
        thresholds=np.where(nearest > exact, below, nearest),
        # Where training saw no gap in the column, LightGBM reads one as 0.
        gaps_go_left=np.where(kinds & _HAS_GAPS, kinds & _DEFAULT_LEFT > 0, exact >= 0),
        members=members,
        children=np.stack([numbers("left_child"), numbers("right_child")], axis=1),
    )
