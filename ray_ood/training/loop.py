"""The one training loop. It never asks which method it runs, nor whether Ray is there."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import Deal
from ray_ood.data.sampling import Plan
from ray_ood.evaluation.metrics import Scores
from ray_ood.evaluation.selection import Rule
from ray_ood.io.storage import Folder
from ray_ood.methods.base import Stage
from ray_ood.methods.step import Share, Step, WeightedLoss
from ray_ood.models.backbones.base import to_device
from ray_ood.models.hardware import seed_torch, send, tuned_convolutions
from ray_ood.models.saving import load_weights
from ray_ood.training.checkpoint import Checkpoint, CheckpointWriter
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.forward import BatchForward, SplitForward, resolve_precision
from ray_ood.training.gradients import ForwardPass, GradientAverager, run_backward
from ray_ood.training.learner import Learner, prefixed, under
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.shared_stages import SharedClassifier, SharedModules
from ray_ood.training.trial import TrialConfig, TrialResult

_LOSS_SUM = "loss_sum"
_PROBED_ROWS = 4


class Loop:
    """Trains one trial, or a pack of them, and keeps the best weights of each."""

    def __init__(
        self,
        trials: Sequence[TrialConfig],
        dataset: Dataset,
        rule: Rule,
        pruner: Pruner | None = None,
        context: JobContext | None = None,
        first_weights: Folder | None = None,
        packed: bool | None = None,
    ) -> None:
        """`packed` says whether even one trial is a pack. By default its method decides."""
        self.context, self.pruner = context or JobContext(), pruner
        self.trial, self.training = trials[0], trials[0].training
        self.distributed = self.context.distributed.for_precision(self.training.precision)
        view = None if self.trial.model.is_backbone else self.trial.model.view
        self.dataset = dataset.only("train", "validation").viewed(view)
        self.dataset = self.dataset.with_cache(self.training.cache_gb)
        self.feed = self.context.feed(self.dataset)
        self.validation = self.dataset.labels("validation")
        self.train_groups = self.dataset.labels("train").group_counts(weighted=True)
        if rule.inferred:  # Such a search is not even to log a metric that reads an attribute.
            self.validation = self.validation.keeping(())

        saved = Checkpoint.load(self.context.checkpoints) if self.context.checkpoints else None
        self.board = Scoreboard(saved.outcomes if saved else [TrialResult() for _ in trials], rule)
        packed = self.trial.packs_among(len(trials)) if packed is None else packed
        self.starts_anew = first_weights is None
        running = [trials[index] for index in self.board.running]
        self.learner = Learner(running, self.dataset, self.distributed.device, packed)
        if first_weights and not saved:
            self.learner.set_weights(load_weights(first_weights))
        asked = resolve_precision(self.training.precision, self.trial.model)
        self.precision = self.distributed.fastest(asked, self._probe)
        if self.precision == "float16":
            self.learner.scaler = torch.GradScaler(self.distributed.device.type)
        self.averager, self.writer = GradientAverager(self.distributed.world), CheckpointWriter()
        # DDP would wait for the GPU at every step, to learn that no other rank used these either.
        unread = self.learner.model.unread_parameters() if self.distributed.world > 1 else []
        self.unread = {id(parameter) for parameter in unread}
        self.stages = list(self.learner.method.stages())
        task_steps = self.learner.method.task.steps
        self.lengths = [task_steps if stage.steps is None else stage.steps for stage in self.stages]
        self.start = (saved.stage, saved.step) if saved else (0, 0)
        # Since the last evaluation.
        self.loss_sum = torch.zeros((), device=self.distributed.device)
        if saved:
            self.loss_sum = saved.tensors.get(_LOSS_SUM, self.loss_sum).to(self.distributed.device)
            self.learner.load(saved.tensors, self.stages[saved.stage])
            best = {index: under(f"best.{index}", saved.tensors) for index in range(len(trials))}
            self.board.best_weights = {index: weights for index, weights in best.items() if weights}
        self.whole = SplitForward(
            self.learner.model, self.feed, self.distributed, self.precision, (self.learner.method,)
        )
        self.saved_at = self.reported_at = time.monotonic()
        # Rows trained on in this process, summed over a pack's members.
        self.rows = 0
        self.left_off = False

    def _probe(self) -> Tensor:
        """The encoder's vectors for a few training rows."""
        encoder, rows = self.learner.model.encoder, self.dataset.resident_rows("train")
        inputs = self.dataset.inputs("train", rows[:_PROBED_ROWS])
        vectors: Tensor = encoder.eval()(to_device(inputs, self.distributed.device))
        encoder.train()
        return vectors

    @property
    def best_score(self) -> float | None:
        leader = self.board.leader
        return None if leader is None else self.board.outcomes[leader].at_best("score")

    def progress(self, done: float) -> Progress:
        metric = "inferred_groups" if self.board.rule.inferred else "worst_group"
        seen = (outcome.evaluations.get(metric) for outcome in self.board.outcomes)
        worst_groups = {member: values[-1] for member, values in enumerate(seen) if values}
        outcomes = enumerate(self.board.outcomes)
        scores = {member: (o.status, o.at_best("score")) for member, o in outcomes if o.rank}
        return Progress(done, self.best_score, self.rows, worst_groups, scores)

    def run(self, stages: int | None = None) -> Scoreboard:
        """Run all stages, or the first few. After leaving off at `stop_at`, trials still run."""
        self.context.report(Progress(0.0))
        try:
            with tuned_convolutions():
                for index in range(self.start[0], stages or len(self.stages)):
                    if self.board.running:
                        self._run_stage(index, self.start[1] if index == self.start[0] else 0)
                    if self.left_off:
                        return self.board
        finally:
            self.writer.wait()
        for index in self.board.running:
            self.board.outcomes[index].status = "complete"
        return self.board

    def _run_stage(self, index: int, start: int) -> None:
        stage, steps = self.stages[index], self.lengths[index]
        if start == 0:
            if stage.begin:
                stage.begin(self.whole)
            if stage.anew:
                self.learner.reset()
            self.learner.begin(stage)
        if steps == 0 and stage.selects:
            self._pause(index, 0, torch.zeros(len(self.learner.trials)), is_rung=False)
            return
        shared = self._shared(index)
        if self.left_off:
            return
        if shared and shared.restore():
            self.loss_sum = self.loss_sum.new_zeros(())  # A checkpoint may have left one.
            return
        count = min(steps, self.training.evaluations)
        stops = [steps * (part + 1) // count for part in range(count)]
        rungs = self.pruner.rungs(stops) if self.pruner and stage.selects else []
        batches = self.batches(index, range(start, steps))
        for first, stop in itertools.pairwise([0, *stops]):
            if stop <= start:
                continue
            for step, forward in itertools.islice(batches, stop - max(first, start)):
                self.loss_sum = self.loss_sum + self.backward(stage, step, forward)
                self.learner.step(step.index, steps)
                self.rows += forward.slots * len(self.learner.trials)
                if step.index + 1 < stop:
                    self._save_if_due(index, step.index + 1)
                self._report(index, step.index + 1)
            self._pause(index, stop, self.loss_sum / (stop - first), stop in rungs)
            if self.left_off or not self.board.running:
                return
        if shared:
            shared.store()

    def _shared(self, index: int) -> SharedModules | SharedClassifier | None:
        """Where members of a pack agree on a stage, a smaller pack first trains it for them all."""
        stage, folder = self.stages[index], self.context.shared_stages
        if folder is None or stage.shared_by is None:
            return None
        parts = (folder, self.dataset.manifest.fingerprint, self.learner, stage, self.distributed)
        if all(move.module is not None for move in stage.moves):
            return SharedModules(*parts)
        if not (self.context.shares_classifier and self.starts_anew and self.lengths[index]):
            return None
        shared = SharedClassifier(*parts)
        if 0 < len(missing := shared.missing()) < len(self.learner.trials):
            own = replace(self.context, checkpoints=shared.checkpoints(missing))
            trials, rule = list(missing.values()), self.board.rule
            smaller = Loop(trials, self.dataset, rule, context=own, packed=True)
            smaller.run(index + 1)
            self.left_off, self.rows = smaller.left_off, self.rows + smaller.rows
        return shared

    def batches(self, index: int, steps: range) -> Iterator[tuple[Step, BatchForward]]:
        """The steps of a stage, each with the means to run this rank's share of it."""
        stage, device = self.stages[index], self.distributed.device
        labels = self.learner.labels(stage.split)
        if stage.relabel:
            labels = stage.relabel(labels)
        size = stage.batch_size or self.training.rows_per_batch(len(labels))
        windows = self.dataset.windows(stage.split) if stage.reads_inputs else None
        samplers = list(stage.samples.values())
        plan = Plan(samplers, labels, size, self.training.seed, index, windows, stage.rows)
        parts = {name: slice(i * size, (i + 1) * size) for i, name in enumerate(stage.samples)}
        coupled = self.learner.model.learns_statistics
        micro_batch = self.training.micro_batch if stage.reads_inputs else None
        deal = (Deal.by_micro_batch if coupled else Deal.by_rank)(
            plan.slots, self.distributed.rank, self.distributed.world, micro_batch
        )
        slots = send(torch.from_numpy(deal.slots), device)
        augment = self.training.augment or self.feed.dataset.manifest.asks_for_augmentation
        stream = self.feed.steps(plan, stage.split, steps, augment, deal.slots)
        for number, rows in zip(steps, plan.batches(steps), strict=True):
            if not self.learner.packed:  # Dropout follows the step, so that resuming is exact.
                key = np.random.SeedSequence([*plan.key, number, self.distributed.rank])
                seed_torch(int(key.generate_state(1)[0]), device)
            inputs = to_device(next(stream), device) if stage.reads_inputs else None
            mine = Share(inputs, send(torch.from_numpy(rows[deal.slots]), device), slots)
            forward = BatchForward(
                mine, plan.slots, deal, self.distributed, self.precision, coupled
            )
            model = self.learner.model
            yield Step(number, model, parts, forward, rows, labels, plan.noise, device), forward

    def backward(self, stage: Stage, step: Step, forward: BatchForward) -> Tensor:
        """Leave the gradient of the global batch's loss in the parameters, and return the loss."""
        heads = self.learner.head_gradients
        if heads and forward.is_plain and isinstance(stage.loss, WeightedLoss):
            with torch.inference_mode():
                return heads.backward(stage.loss, step, forward.own.inputs)
        moving = self.learner.moving()
        for parameter in moving:
            parameter.grad = None
        losses = []

        def whole_loss() -> tuple[Tensor, Tensor | None]:
            loss = self.learner.loss(stage, step)
            losses.append(loss.detach())
            return loss, self.learner.loss_gradient(loss)

        last: ForwardPass = whole_loss
        if forward.is_cut:
            run_backward(whole_loss)
            *earlier, last = forward.replays() or [lambda: (losses[0], losses[0])]
            for replay in earlier:
                run_backward(replay)
        self.averager.backward(last, [p for p in moving if id(p) not in self.unread])
        return losses[0]

    def _pause(self, index: int, step: int, loss: Tensor, is_rung: bool) -> None:
        """Evaluate, drop the trials that end here, and now and then save a checkpoint."""
        before, taken = self.board.running, sum(self.lengths[:index]) + step
        self.loss_sum = torch.zeros((), device=self.distributed.device)
        self._evaluate(self.stages[index], taken, loss)
        if is_rung and self.pruner:
            self.board.prune(self.pruner)
        self.context.evaluated(self.progress(taken / max(1, sum(self.lengths))))
        after = self.board.running
        if not after:
            return
        if after != before:
            self.learner.keep([before.index(trial) for trial in after])
        if taken < sum(self.lengths):
            stop_at = self.context.stop_at
            self.left_off = stop_at is not None and self.distributed.agree(time.time() >= stop_at)
            self._save_if_due(index, step)

    def _evaluate(self, stage: Stage, taken: int, loss: Tensor) -> None:
        metrics, method = {"train_loss": loss.cpu().numpy()}, self.learner.method
        with contextlib.ExitStack() as scored:
            if stage.averaged:
                scored.enter_context(stage.averaged(self.learner.model, self._validation_loss()))
            if stage.selects:
                held = method.held_out()
                logits = self.whole.logits("validation") if held is None else held.cpu().numpy()
                for member, trial in enumerate(self.board.running):
                    self.board.outcomes[trial].remark = method.remark(member)
                metrics |= self.board.rule.metrics(logits, self.validation, self.train_groups)
            self.board.record(taken, metrics, self.learner.weights, stage.averaged is not None)

    def _validation_loss(self) -> Tensor:
        losses = Scores(self.whole.logits("validation"), self.validation.keeping(())).losses
        assert losses is not None
        mean = np.average(losses, -1, self.validation.weight)
        return torch.as_tensor(mean, dtype=self.learner.dtype).to(self.distributed.device)

    def _save_if_due(self, index: int, step: int) -> None:
        context = self.context
        due = self.left_off or time.monotonic() - self.saved_at >= context.checkpoint_seconds
        if due and context.checkpoints and self.distributed.rank == 0:
            self.writer.wait()
            context.before_checkpoint(self.board)
            tensors = self.learner.state() | {_LOSS_SUM: self.loss_sum}
            for trial, weights in self.board.best_weights.items():
                tensors |= prefixed(f"best.{trial}", weights)
            checkpoint = Checkpoint(index, step, self.board.outcomes, tensors)
            self.writer.start(checkpoint, context.checkpoints)
            self.saved_at = time.monotonic()

    def _report(self, index: int, step: int) -> None:
        if (now := time.monotonic()) - self.reported_at >= self.context.report_seconds:
            done = (sum(self.lengths[:index]) + step) / sum(self.lengths)
            self.context.report(self.progress(done))
            self.reported_at = now
