"""Boosted trees as a `ModelFamily`."""

import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.sections import ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.data.manifest import Inputs
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.selection import RULES, Rule
from ray_ood.io.storage import Folder
from ray_ood.models.classifier import check_own_model
from ray_ood.models.forest import Columns, Trees
from ray_ood.models.forest_module import Forest
from ray_ood.models.saving import load_weights, save_forest
from ray_ood.training.boosting.growing import lightgbm_fault
from ray_ood.training.boosting.loop import LEAVES, ROUNDS, Boosting, rounds_of
from ray_ood.training.boosting.objective import NeedsNetwork, Objective, TreeRunner, build_method
from ray_ood.training.boosting.table import blocks
from ray_ood.training.context import JobContext
from ray_ood.training.forward import DistContext
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.timing import JobCost
from ray_ood.training.trial import SECTIONS, TrialConfig

OWN_KEYS = {"model.leaves", "model.leaf_rows", "model.column_share", "model.tune_threshold"}
_READ = OWN_KEYS | {
    *(f"model.{key}" for key in ("name", "view")),
    *(f"optimizer.{key}" for key in ("lr", "weight_decay")),
    *(f"training.{key}" for key in ("steps", "epochs", "seed", "evaluations", "cache_gb")),
}
_TRIED_ROWS, _TRIED_WIDTH, _TRIED_ROUNDS = 32, 4, 2
_TIMED_ROUNDS = 10
# The loss is divided by lambda, and trees have no optimiser that would make up for that.
_INVARIANCE = {"lambda": {"loguniform": [0.1, 10], "default": 1.0}}
# For a hundred steps that each read all the rows, where the methods' own suit thousands of batches.
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "group_dro": {"eta": {"loguniform": [0.05, 0.5], "default": 0.2}},
    # With a small rho, each round would overshoot, and the next one would undo it.
    "rcsv": {
        "lambda": {"loguniform": [0.2, 3], "default": 0.7},
        "rho": {"loguniform": [0.1, 1], "default": 0.3},
        "gamma": 0.9,
    },
    # Without a quantile, the best and the worst row of each class would own every round.
    "rcsv_u": {
        "lambda": {"loguniform": [0.01, 0.5], "default": 0.1},
        "quantile": {"uniform": [0.05, 0.5], "default": 0.2},
        "gamma": 0.9,
    },
    "irm": _INVARIANCE,
    "vrex": _INVARIANCE,
}
_METHOD_DEFAULTS["xrm"] = _METHOD_DEFAULTS["group_dro"]


@dataclass(frozen=True)
class _FittedTrees:
    boosting: Boosting

    @property
    def board(self) -> Scoreboard:
        return self.boosting.board

    def save(self, member: int, folder: Folder) -> None:
        weights, boosting = self.board.best_weights[member], self.boosting
        save_forest(folder, weights, boosting.trial.model, boosting.dataset.manifest)

    def findings(self, member: int) -> None:
        return None


class TreesFamily:
    """LightGBM's trees, on a table's columns or on any other feature vectors."""

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {
            "model": {"leaves": {"int": [4, 32], "default": LEAVES}},
            "optimizer": {
                "lr": {"loguniform": [0.05, 0.3], "default": 0.1},
                "weight_decay": {"loguniform": [0.1, 100], "default": 3.0},
            },
            "training": {"steps": ROUNDS, "evaluations": 10},
        }

    def method_defaults(self, method: str) -> dict[str, Any]:
        return copy.deepcopy(_METHOD_DEFAULTS.get(method, {}))

    def unread(self, model: ModelSettings) -> set[str]:
        return {f"{s}.{key}" for s, kind in SECTIONS.items() for key in kind.names()} - _READ

    def objection(self, trial: TrialConfig, inputs: Inputs) -> str | None:
        if inputs.kind != "features":
            return (
                f"trees read a table or feature vectors, and the data holds {inputs.kind}. "
                "Add `embed: {backbone: NAME}`, or choose another model"
            )
        if objection := trial.method.objection(inputs, trial.model):
            return objection
        if need := needs_network(trial):
            return str(NeedsNetwork(need))
        return (fault := lightgbm_fault()) and f"{fault}, or set model.name to mlp"

    def check(
        self, study: str, trial: TrialConfig, dataset: Dataset, embedded: Inputs | None
    ) -> None:
        inputs = embedded or dataset.manifest.inputs
        check_own_model(trial.model, inputs)
        own = trial.model.view or inputs.default_view
        if not embedded and (read := trial.method.view_read(trial.config)) not in (None, own):
            raise unknown("view", read, [own], f"methods.{study}")

    def preflight(self, study: str, trial: TrialConfig, dataset: Dataset) -> None:
        labels = trial.labels(dataset, "train")
        try:
            _try_stages(trial, labels, dataset.viewed(trial.model.view).shape[0], None)
        except NeedsNetwork as error:
            raise UserError(f"{study} cannot run here: {error}.") from error

    def is_heavy(self, model: ModelSettings) -> bool:
        return False

    def pack_limit(self, trial: TrialConfig, dataset: Dataset) -> int:
        return 1

    def cost(
        self,
        trial: TrialConfig,
        members: int,
        timed: Dataset,
        real: Dataset,
        distributed: DistContext,
    ) -> JobCost:
        """A short trial is timed the second time, when the rows are binned already."""
        rounds, seconds = rounds_of(trial), []
        short = {"steps": min(rounds, _TIMED_ROUNDS), "epochs": None, "evaluations": 1}
        trial = replace(trial, training=trial.training.model_copy(update=short))
        for _ in range(2):
            began = time.perf_counter()
            outcome = Boosting(trial, timed, RULES["accuracy"]).run().outcomes[0]
            seconds.append(time.perf_counter() - began)
        longer, larger = rounds / rounds_of(trial), real.rows("train") / timed.rows("train")
        return JobCost(round(outcome.steps * longer), seconds[-1] * longer * larger, 0.0)

    def fit(
        self,
        trials: Sequence[TrialConfig],
        dataset: Dataset,
        rule: Rule,
        pruner: Pruner | None,
        context: JobContext,
        start: Folder | None,
    ) -> _FittedTrees:
        (trial,) = trials
        boosting = Boosting(trial, dataset, rule, pruner, context)
        if not boosting.run().running:
            context.report(boosting.progress(1.0))
        return _FittedTrees(boosting)

    def average(self, models: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """All their trees together, which gives the mean of their logits."""
        parts = [Trees.from_tensors(weights) for weights in models]
        return Trees.sum(parts).scaled(1 / len(parts)).tensors()

    def logits(
        self,
        trial: TrialConfig,
        folder: Folder,
        dataset: Dataset,
        splits: Sequence[str],
        context: JobContext,
        weights: Mapping[str, Tensor] | None = None,
    ) -> dict[str, np.ndarray]:
        dataset = dataset.viewed(trial.model.view).with_cache(trial.training.cache_gb)
        trees = Trees.from_tensors(weights or load_weights(folder))
        forest = Forest(trees, Columns.of(dataset.manifest, dataset.view))
        return {
            split: np.vstack([forest(torch.from_numpy(b)).numpy() for b in blocks(dataset, split)])
            for split in splits
        }


def needs_network(trial: TrialConfig) -> str | None:
    """What the method does that trees do not allow, if anything. It is tried on made-up rows.

    A user's own method may fail on those for reasons of its own, so `preflight` tries real ones.
    """
    places = np.arange(_TRIED_ROWS)
    names = ("first", "second")
    labels = Labels(places % 2, places // 2 % 2, places // 4 % 2, names, names, names)
    rows = np.random.default_rng(0).random((_TRIED_ROWS, _TRIED_WIDTH), np.float32)
    try:
        _try_stages(trial, labels.keeping(trial.needs("train")), _TRIED_WIDTH, rows)
    except NeedsNetwork as error:
        return error.what
    except Exception:
        if not trial.plugins:
            raise
    return None


def _try_stages(trial: TrialConfig, labels: Labels, width: int, rows: np.ndarray | None) -> None:
    """Take one round of each stage at logits of 0. Without `rows`, stop at one that reads them."""
    method, classes = build_method(trial, labels, width, _TRIED_ROUNDS), len(labels.classes)
    for index, stage in enumerate(method.stages()):
        if stage.begin:
            if rows is None:
                return
            stage.begin(TreeRunner(lambda x: x.new_zeros(len(x), classes), lambda _: iter([rows])))
        objective = Objective(stage, labels, trial, index, _TRIED_ROUNDS)
        objective.targets(np.zeros((len(objective.is_label), len(labels))), 0)
