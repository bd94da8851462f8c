"""Trains one trial of boosted trees, stage by stage, and keeps its best round."""

import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ray_ood.data.dataset import Dataset
from ray_ood.data.samplers import generator
from ray_ood.evaluation.selection import Rule
from ray_ood.models.forest import Trees, as_logits
from ray_ood.models.forest_module import Forest
from ray_ood.training.boosting.growing import TreeShape
from ray_ood.training.boosting.objective import Objective, TreeRunner, build_method
from ray_ood.training.boosting.table import Table, blocks
from ray_ood.training.boosting.threshold import ThresholdSearch
from ray_ood.training.checkpoint import Checkpoint
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.learner import prefixed, under
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.trial import TrialConfig, TrialResult

ROUNDS, LEAVES, LEAF_ROWS, COLUMN_SHARE = 200, 12, 20, 0.5
# A trial ends once this many evaluations have improved neither its score nor its loss.
_PATIENCE = 3
_SCORES = ("scores", "validation_scores")


def rounds_of(trial: TrialConfig) -> int:
    """A round reads the whole training split, and so is an epoch as well as a step."""
    epochs = trial.training.epochs
    return max(1, round(epochs)) if epochs else trial.training.steps or ROUNDS


class Boosting:
    """Trees are not shared among workers: each rank grows the same ones, and the first saves."""

    def __init__(
        self,
        trial: TrialConfig,
        dataset: Dataset,
        rule: Rule,
        pruner: Pruner | None = None,
        context: JobContext | None = None,
    ) -> None:
        self.trial, self.pruner, self.context = trial, pruner, context or JobContext()
        model, optimizer = trial.model, trial.optimizer
        self.dataset = dataset.only("train", "validation").viewed(model.view)
        self.dataset = self.dataset.with_cache(trial.training.cache_gb)
        self.table, self.labels = Table.of(self.dataset), trial.labels(self.dataset, "train")
        self.validation = self.dataset.labels("validation")
        self.train_groups = self.dataset.labels("train").group_counts(weighted=True)
        if rule.inferred:  # Such a search is not even to log a metric that reads an attribute.
            self.validation = self.validation.keeping(())
        self.threshold = ThresholdSearch.of(rule, self.validation) if model.tune_threshold else None
        self.shape = TreeShape(
            optimizer.lr,
            model.leaves or LEAVES,
            model.leaf_rows or min(LEAF_ROWS, max(1, len(self.labels) // LEAF_ROWS)),
            model.column_share or COLUMN_SHARE,
            optimizer.weight_decay,
        )
        torch.manual_seed(trial.training.seed)
        self.method = build_method(trial, self.labels, self.dataset.shape[0], rounds_of(trial))
        self.stages = list(self.method.stages())
        self.lengths = [rounds_of(trial) if s.steps is None else s.steps for s in self.stages]
        self.saved = Checkpoint.load(self.context.checkpoints) if self.context.checkpoints else None
        self.board = Scoreboard(self.saved.outcomes if self.saved else [TrialResult()], rule)
        classes = len(self.labels.classes)
        self._begin_at(np.zeros(classes if classes > 2 else 1))
        if self.saved:
            tensors = self.saved.tensors
            self.trees = Trees.from_tensors(under("trees", tensors))
            self.scores, self.validation_scores = (tensors[s].numpy() for s in _SCORES)
            self.method.load_state_dict(under("method", tensors))
            if best := under("best", tensors):
                self.board.best_weights[0] = best
        self.saved_at = self.reported_at = time.monotonic()
        # Rows trained on in this process.
        self.rows = 0
        self.left_off = False

    def _begin_at(self, bias: np.ndarray) -> None:
        self.trees = Trees.constant(bias, self.table.columns)
        self.scores = np.repeat(bias[:, None], len(self.labels), axis=1)
        self.validation_scores = np.repeat(bias[:, None], len(self.validation), axis=1)

    def progress(self, done: float) -> Progress:
        outcome = self.board.outcomes[0]
        metric = "inferred_groups" if self.board.rule.inferred else "worst_group"
        worst_groups = {0: seen[-1]} if (seen := outcome.evaluations.get(metric)) else {}
        return Progress(done, outcome.rank and outcome.rank[0], self.rows, worst_groups)

    def run(self) -> Scoreboard:
        """If it leaves off at `stop_at`, the board's trial is still running."""
        self.context.report(Progress(0.0))
        first, start = (self.saved.stage, self.saved.step) if self.saved else (0, 0)
        for index in range(first, len(self.stages)):
            if self.board.running and not self.left_off:
                self._run_stage(index, start if index == first else 0)
        if self.board.running and not self.left_off:
            self.board.outcomes[0].status = "complete"
        return self.board

    def _run_stage(self, index: int, start: int) -> None:
        stage, rounds = self.stages[index], self.lengths[index]
        if start == 0 and stage.begin:
            forest = Forest(self.trees, self.table.columns)
            stage.begin(TreeRunner(forest, partial(blocks, self.dataset)))
        objective = Objective(stage, self.labels, self.trial, index, rounds)
        if start and self.saved:
            for place, optimizer in enumerate(objective.optimizers):
                optimizer.load(under(f"optimizer.{place}", self.saved.tensors))
        elif stage.anew or not len(self.trees.sizes):
            self._begin_at(objective.prior())
        if rounds == 0 and stage.selects:
            self._evaluate(index, 0, 0.0)
        count = min(rounds, self.trial.training.evaluations)
        stops = [rounds * (part + 1) // count for part in range(count)]
        rungs = self.pruner.rungs(stops) if self.pruner and stage.selects else []
        for first, stop in itertools.pairwise([0, *stops]):
            if stop <= start:
                continue
            self._evaluate(index, stop, self._grow(objective, range(first, stop)))
            if self.pruner and stop in rungs:
                self.board.prune(self.pruner)
            if self.board.running and index == len(self.stages) - 1 and self._has_stalled():
                self.board.outcomes[0].status = "complete"
            done = (sum(self.lengths[:index]) + stop) / sum(self.lengths)
            self.context.evaluated(self.progress(done))
            if not self.board.running or done == 1:
                return
            self._pause(objective, index, stop, done)
            if self.left_off:
                return

    def _grow(self, objective: Objective, rounds: range) -> float:
        """Add those rounds' trees, and return their mean loss."""
        losses: list[float] = []

        def targets(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            loss, gradient, hessian = objective.targets(scores, rounds[len(losses)])
            losses.append(loss)
            return gradient, hessian

        seed = int(generator(*objective.key, rounds.start).integers(2**31))
        torch.manual_seed(seed)
        if objective.grows and (grower := self.table.grower).can_split:
            trees, self.scores = grower.grow(self.scores, len(rounds), targets, self.shape, seed)
            self.trees = Trees.sum([self.trees, trees])
            added = trees.scores(self.table.validation, self.table.columns)
            self.validation_scores = self.validation_scores + added
        else:
            for _ in rounds:
                targets(self.scores)
        self.rows += len(rounds) * len(objective.slots)
        return float(np.mean(losses))

    def _evaluate(self, index: int, number: int, loss: float) -> None:
        metrics, cut = {"train_loss": np.array(loss)}, 0.0
        if self.stages[index].selects:
            cut = self.threshold.best(self.validation_scores[0]) if self.threshold else 0.0
            logits = as_logits(self.validation_scores - cut)
            metrics |= self.board.rule.metrics(logits, self.validation, self.train_groups)
            self.board.outcomes[0].remark = self.method.remark(0)
        trees = replace(self.trees, bias=self.trees.bias - cut)
        self.board.record(sum(self.lengths[:index]) + number, metrics, lambda _: trees.tensors())

    def _has_stalled(self) -> bool:
        outcome = self.board.outcomes[0]
        if outcome.best is None:
            return False
        losses = outcome.evaluations["loss"]
        return len(losses) - 1 - max(outcome.best, int(np.argmin(losses))) >= _PATIENCE

    def _pause(self, objective: Objective, index: int, number: int, done: float) -> None:
        """Report, and save a checkpoint, if either is due."""
        context, now = self.context, time.monotonic()
        if now - self.reported_at >= context.report_seconds:
            context.report(self.progress(done))
            self.reported_at = now
        if context.stop_at is not None:
            self.left_off = context.distributed.agree(time.time() >= context.stop_at)
        due = self.left_off or now - self.saved_at >= context.checkpoint_seconds
        if due and context.checkpoints and context.distributed.rank == 0:
            context.before_checkpoint(self.board)
            tensors = self.state() | prefixed("best", self.board.best_weights.get(0, {}))
            for place, optimizer in enumerate(objective.optimizers):
                tensors |= prefixed(f"optimizer.{place}", optimizer.state())
            Checkpoint(index, number, self.board.outcomes, tensors).save(context.checkpoints)
            self.saved_at = time.monotonic()

    def state(self) -> dict[str, Tensor]:
        scores = map(torch.from_numpy, (self.scores, self.validation_scores))
        tensors = dict(zip(_SCORES, scores, strict=True)) | prefixed("trees", self.trees.tensors())
        return tensors | prefixed("method", self.method.state_dict())
