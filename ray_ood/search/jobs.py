"""Jobs, which an executor runs, and how they fail. Each leaves its result in the run's folder."""

import time
import traceback
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ray_ood.config.plugins import explained
from ray_ood.data.dataset import Dataset
from ray_ood.errors import StorageError, UserError, summary
from ray_ood.evaluation.selection import Rule
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.storage import Folder
from ray_ood.models.description import WEIGHTS
from ray_ood.models.saving import pack_tensors
from ray_ood.runs.lease import Permit
from ray_ood.runs.records import (
    FAILURE,
    FORMAT,
    HELD_OUT_LOGITS,
    LEFT_OUT,
    MODEL,
    RECORDS,
    Record,
    member_model,
    write_records,
)
from ray_ood.runs.tensorboard import write_curves
from ray_ood.search.findings import save_findings
from ray_ood.search.leaving_out import score_left_out
from ray_ood.training.checkpoint import FILE as CHECKPOINT
from ray_ood.training.context import JobContext
from ray_ood.training.family import Fitted, family_of
from ray_ood.training.forward import lost_a_peer
from ray_ood.training.learner import HELD_OUT
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.trial import TrialConfig


@dataclass(frozen=True)
class Fault:
    """A job that `raised` has failed, and one that was `lost` is run again. `storage` stops all."""

    kind: Literal["raised", "lost", "storage"]
    cause: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        trace = "".join(traceback.format_exception(error))
        # What a reader of Ray Data raised comes wrapped.
        while isinstance(cause := getattr(error, "cause", None), BaseException):
            error = cause
        if isinstance(error, StorageError | DamagedFile):
            return cls("storage", summary(error), trace)
        # Ray's own errors tell of a dead process or node, and so does a rank that lost its peer.
        lost = type(error).__module__.startswith("ray.") or lost_a_peer(error)
        return cls("lost" if lost else "raised", summary(error), trace)

    def write(self, job: Folder) -> None:
        """Keep the cause, for the results, and the traceback, for a bug report."""
        job.write_json(FAILURE, FORMAT, {"cause": self.cause, "traceback": self.traceback})


DIED = Fault("lost", "its process died, perhaps because it ran out of memory")


@dataclass(frozen=True, eq=False)
class Job:
    study: str
    folder: Folder
    dataset: Dataset
    permit: Permit | None = field(default=None, kw_only=True)

    @property
    def title(self) -> str:
        """Its name in the dashboard and in messages."""
        return f"{self.study} scoring"

    @property
    def description(self) -> str:
        """The head of its log."""
        return self.title

    @property
    def new_trials(self) -> int:
        """The trials that it adds to the search. Known ones on another seed do not count."""
        return 0

    def _check_permit(self) -> None:
        """Call this before writing."""
        if self.permit is not None:
            self.permit.check()

    def run(self, context: JobContext) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TrainJob(Job):
    """One trial, or a pack. `dataset` has no test split. It keeps its best member's model."""

    numbers: list[int]
    params: list[dict[str, Any]]
    trials: list[TrialConfig]
    rule: Rule
    pruner: Pruner | None
    shared_stages: Folder
    # The study's folder for TensorBoard. None for a winner on a fresh seed.
    curves: Folder | None
    checkpoint_seconds: float
    stop_at: float | None = None
    # The saved model that gives the first weights.
    start: Folder | None = None
    # Whether it keeps every member's model instead, each in its `member_model`.
    keeps_all: bool = False
    # Datasets that each leave one domain out. It then trains on these, and keeps no model.
    inner: tuple[Dataset, ...] = ()
    # See `JobContext`.
    shares_classifier: bool = False

    @property
    def new_trials(self) -> int:
        return 0 if self.curves is None else len(self.numbers)

    @property
    def title(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        if not self.new_trials:
            return f"{self.study} winner on seed {self.trials[0].training.seed}"
        return (
            f"{self.study} trial {first}"
            if first == last
            else f"{self.study} trials {first}-{last}"
        )

    @property
    def description(self) -> str:
        pairs = zip(self.numbers, self.params, strict=True)
        return "\n".join([self.title, *(f"  trial {n}: {params}" for n, params in pairs)])

    @explained()
    def run(self, context: JobContext) -> None:
        # A process may be lost between writing its records and saying so.
        if context.distributed.agree(self.folder.has(RECORDS)):
            return
        started = time.monotonic()
        own = replace(
            context,
            checkpoints=self.folder,
            checkpoint_seconds=self.checkpoint_seconds,
            before_checkpoint=self._before_checkpoint,
            stop_at=self.stop_at,
            shared_stages=self.shared_stages,
            shares_classifier=self.shares_classifier,
        )
        if self.inner:
            board = score_left_out(
                self.trials, self.inner, self.rule, own, self.folder, self._check_permit
            )
        else:
            board = self._fit(own)
        if board is None or context.distributed.rank != 0:
            return
        self._write_curves(board)
        seconds = (time.monotonic() - started) / len(self.trials)
        results = zip(self.numbers, self.params, board.outcomes, strict=True)
        write_records(self.folder, [Record(*result, seconds) for result in results])
        self.folder.delete(LEFT_OUT if self.inner else CHECKPOINT)

    def _fit(self, context: JobContext) -> Scoreboard | None:
        """Train, and save the models. None if the time ran out."""
        if self.start and not self.start.has(WEIGHTS):
            raise UserError("the study that it starts from has no winner")
        family = family_of(self.trials[0].model)
        fitted = family.fit(self.trials, self.dataset, self.rule, self.pruner, context, self.start)
        if (board := fitted.board).running:
            return None
        self._check_permit()
        leader = board.leader
        for member in board.best_weights:
            if self.keeps_all or member == leader:
                name = member_model(self.numbers[member]) if self.keeps_all else MODEL
                self._save(fitted, member, self.folder / name, context)
        return board

    def _before_checkpoint(self, board: Scoreboard) -> None:
        self._check_permit()
        if len(self.trials) == 1:
            self._write_curves(board)

    def _write_curves(self, board: Scoreboard) -> None:
        """Of the best member alone: TensorBoard cannot show thousands."""
        if self.curves is not None and (leader := board.leader) is not None:
            folder = self.curves / f"trial-{self.numbers[leader]:05d}"
            write_curves(folder, board.outcomes[leader].evaluations, self.params[leader])

    def _save(self, fitted: Fitted, member: int, folder: Folder, context: JobContext) -> None:
        findings, best = fitted.findings(member), fitted.board.best_weights[member]
        if context.distributed.rank != 0:
            return
        if findings:
            save_findings(folder, *findings, self.dataset)
        if HELD_OUT in best:
            folder.write(HELD_OUT_LOGITS, pack_tensors({HELD_OUT: best[HELD_OUT]}))
        fitted.save(member, folder)
