"""The checks that every method must pass.

Each returns True if the method passes and False if the check does not apply, or raises CheckFailed.
"""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

import safetensors.torch

from ray_ood.config.plugins import explained
from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import read_here
from ray_ood.io.storage import Folder
from ray_ood.models.saving import pack_tensors
from ray_ood.training.checkpoint import Checkpoint
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.contract.subject import (
    CheckFailed,
    ShortLoop,
    Subject,
    Trace,
    require_same,
    trace,
)
from ray_ood.training.learner import prefixed
from ray_ood.training.study import slug
from ray_ood.training.trial import TrialConfig

ROW_BY_ROW = (
    "In a function given to `step.map`, a row's output must depend on no other row, and "
    "randomness must come from `step.noise`"
)
_ADAM = {"optimizer.name": "adam", "optimizer.weight_decay": 0, "training.precision": "float32"}
_LEARNING = _ADAM | {
    "optimizer.lr": 0.03,
    "training.steps": 60,
    "training.batch_size": 64,
    "training.evaluations": 6,
}
_LEAST_ACCURACY = 0.8


class _Learnt(Exception):
    """Stops a run as soon as it is accurate enough."""


def _stop_once_learnt(progress: Progress) -> None:
    if progress.best is not None and progress.best >= _LEAST_ACCURACY:
        raise _Learnt


def _learns(subject: Subject, classes: int) -> bool:
    setup, context = subject.setups[0], JobContext(report=_stop_once_learnt, report_seconds=0)
    loop = ShortLoop([subject.trial(setup, _LEARNING)], subject.data(setup, classes), context)
    with contextlib.suppress(_Learnt):
        loop.finish()
    if (accuracy := loop.board.outcomes[0].at_best("score")) < _LEAST_ACCURACY:
        raise CheckFailed(
            f"on {classes} classes that are easy to tell apart, the worst has {accuracy:.0%} "
            f"accuracy, and needs {_LEAST_ACCURACY:.0%}. Check the loss and the default settings"
        )
    return True


def learns(subject: Subject) -> bool:
    return _learns(subject, 2)


def handles_three_classes(subject: Subject) -> bool:
    return _learns(subject, 3)


def reads_only_declared_labels(subject: Subject) -> bool:
    setup = subject.setups[0]
    trial = subject.trial(setup, subject.inside())
    declared = subject.data(setup, labels=trial.needs("train") | trial.needs("validation"))
    require_same(
        trace(ShortLoop([trial], declared)),
        trace(ShortLoop([trial], subject.data(setup))),
        "on data with only the labels that it declares",
        "List every label that it reads in `needs`, and take randomness from `step.noise`",
        exact=True,
    )
    return True


def _ending(loop: ShortLoop) -> Trace:
    return loop.learner.state() | prefixed("best", loop.board.best_weights[0])


def resumes_exactly(subject: Subject) -> bool:
    """Resume from the middle and the end of every stage, in float32 and with Adam's state."""
    setup, folder = subject.setups[0], subject.home / f"checkpoints-{uuid.uuid4().hex}"
    point = subject.inside() | _ADAM | {"training.evaluations": 3}
    trials, data = [subject.trial(setup, point)], subject.data(setup)
    kept: dict[tuple[int, int], Checkpoint] = {}

    def keep_the_last(board: object) -> None:
        if saved := Checkpoint.load(folder):
            steps = uninterrupted.lengths[saved.stage]
            if saved.step in (steps // 2, steps):
                kept[saved.stage, saved.step] = saved

    always = JobContext(checkpoints=folder, checkpoint_seconds=0, before_checkpoint=keep_the_last)
    uninterrupted = ShortLoop(trials, data, always)
    keep_the_last(uninterrupted.finish().board)
    if not kept:
        raise CheckFailed("it ends before any checkpoint is due. Give a stage more steps")
    for (stage, step), saved in kept.items():
        saved.save(folder)
        require_same(
            _ending(ShortLoop(trials, data, JobContext(checkpoints=folder)).finish()),
            _ending(uninterrupted),
            f"resumed at step {step} of the stage '{uninterrupted.stages[stage].name}'",
            "Keep all state in buffers or submodules, and take randomness from `step.noise`",
            exact=True,
        )
    return True


def allows_micro_batches(subject: Subject) -> bool:
    setup = subject.setups[-1]
    point = subject.inside() | {"training.steps": 2, "training.evaluations": 1}
    micro, full = (
        trace(ShortLoop([subject.trial(setup, point | extra)], subject.data(setup)))
        for extra in ({"training.micro_batch": 8}, {})
    )
    require_same(micro, full, f"in micro-batches ({setup})", ROW_BY_ROW)
    return True


class _Unpacked(TrialConfig):
    """A trial without the pack's leading dimension, as with a cnn."""

    @property
    def packs(self) -> bool:
        return False


def packs_without_change(subject: Subject) -> bool:
    """Train three trials as a pack. The second diverges, which must not affect the others."""
    setups = [setup for setup in subject.setups if subject.trial(setup).packs]
    for setup in setups:
        members = []
        for share, rate in ((0.5, 0.01), (0.4, 1e200), (0.3, 0.02)):
            trial = subject.trial(setup, subject.inside())
            packed = {name.removesuffix("_") for name in trial.method.for_packs().PACKED or ()}
            own = {key: value for key, value in subject.inside(share).items() if key in packed}
            optimizer = trial.optimizer.model_copy(update={"lr": rate, "weight_decay": rate})
            members.append(replace(trial, settings={**trial.settings, **own}, optimizer=optimizer))
        pack = ShortLoop(members, subject.data(setup)).finish()
        for place in (0, 2):
            alone = ShortLoop([_Unpacked(**vars(members[place]))], subject.data(setup)).finish()
            fix = (
                "Read the settings in PACKED from `self`, not `self.config`; keep state with "
                "`register_member_buffer`; and never reduce over the leading dimension"
            )
            if pack.board.outcomes[place].status == "failed":
                raise CheckFailed(f"one member's NaN reached another ({setup}). {fix}")
            member = pack.learner.trials.index(members[place])
            require_same(
                pack.learner.weights(member), alone.learner.weights(0), f"packed ({setup})", fix
            )
    return bool(setups)


CHECKS: dict[str, Callable[[Subject], bool]] = {
    "learns": learns,
    "handles three classes": handles_three_classes,
    "reads only declared labels": reads_only_declared_labels,
    "resumes exactly": resumes_exactly,
    "allows micro-batches": allows_micro_batches,
    "packs without change": packs_without_change,
}


@dataclass(frozen=True)
class WorkersCheck:
    """Compares workers with one process. Run `record` on the workers, and then call `verify`."""

    cases: dict[str, tuple[TrialConfig, Dataset]]
    folder: Folder

    @classmethod
    def of(cls, subject: Subject) -> "WorkersCheck":
        point = subject.inside() | {"training.steps": 3, "training.evaluations": 1}
        # One that may pack, and one that cannot.
        setups = (subject.setups[0], subject.setups[-1])
        cases = {str(setup): (subject.trial(setup, point), subject.data(setup)) for setup in setups}
        return cls(cases, subject.home / f"workers-{slug(subject.study.name)}")

    @explained()
    def record(self, context: JobContext) -> None:
        # Read the rows directly: it makes no difference to a method, and Ray Data is slow to start.
        context = replace(context, read=read_here)
        for name, (trial, dataset) in self.cases.items():
            traced = trace(ShortLoop([trial], dataset, context))
            file = self._file(name, context.distributed.rank, context.distributed.world)
            self.folder.write(file, pack_tensors(traced))

    def verify(self, workers: int) -> bool:
        for name, (trial, dataset) in self.cases.items():
            alone = trace(ShortLoop([trial], dataset))
            for rank in range(workers):
                traced = safetensors.torch.load(self.folder.read(self._file(name, rank, workers)))
                require_same(traced, alone, f"on {workers} workers ({name})", ROW_BY_ROW)
        return True

    @staticmethod
    def _file(case: str, rank: int, workers: int) -> str:
        return f"{slug(case)}-{rank}-of-{workers}.safetensors"
