"""A stage's result on disk, for the other trials of a run that would take the same steps."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ray_ood.io.storage import Folder
from ray_ood.methods.base import Stage
from ray_ood.models.saving import load_weights, pack_tensors
from ray_ood.training.forward import DistContext
from ray_ood.training.learner import Learner
from ray_ood.training.trial import TrialConfig


def _file(data: str, trial: TrialConfig, stage: Stage, *more: Any) -> str:
    training = trial.training.model_dump(include={"seed", "precision", "augment"})
    batch = stage.batch_size or trial.training.batch_size
    depends = [data, trial.method_name, dict(trial.model), training, batch, stage.shared_by, *more]
    key = hashlib.sha256(json.dumps(depends, sort_keys=True).encode()).hexdigest()[:16]
    return f"{stage.name}-{key}.safetensors"


@dataclass(frozen=True)
class _Shared:
    folder: Folder
    data: str
    learner: Learner
    stage: Stage
    distributed: DistContext


class SharedModules(_Shared):
    """Of a stage that trains only the method's own modules."""

    @property
    def file(self) -> str:
        return _file(self.data, self.learner.trials[0], self.stage)

    @property
    def modules(self) -> nn.ModuleList:
        return nn.ModuleList(move.module for move in self.stage.moves if move.module is not None)

    def restore(self) -> bool:
        """Load the stage's result, if another trial has stored it."""
        if not self.distributed.agree(self.folder.has(self.file)):
            return False
        self.modules.load_state_dict(load_weights(self.folder, self.file))
        return True

    def store(self) -> None:
        if self.distributed.rank == 0:
            self.folder.write(self.file, pack_tensors(self.modules.state_dict()))


class SharedClassifier(_Shared):
    """Of a stage that trains the classifier. Its optimiser and all of `training` must agree too."""

    def _files(self) -> list[str]:
        """One for each member. A pack and a single trial may round differently."""
        packed = self.learner.packed
        return [
            _file(self.data, t, self.stage, dict(t.optimizer), dict(t.training), t.groups, packed)
            for t in self.learner.trials
        ]

    def missing(self) -> dict[str, TrialConfig]:
        """One trial for each file that is not stored yet."""
        trials = dict(zip(self._files(), self.learner.trials, strict=True))
        agree = self.distributed.agree
        return {file: trial for file, trial in trials.items() if not agree(self.folder.has(file))}

    def checkpoints(self, files: Iterable[str]) -> Folder:
        """Where a pack that trains just these results keeps its checkpoint."""
        return self.folder / hashlib.sha256(" ".join(files).encode()).hexdigest()[:16]

    def restore(self) -> bool:
        if self.missing():
            return False
        files = self._files()
        stored = {file: load_weights(self.folder, file) for file in set(files)}
        self.learner.set_members([stored[file] for file in files])
        return True

    def store(self) -> None:
        for member, file in enumerate(self._files() if self.distributed.rank == 0 else ()):
            self.folder.write(file, pack_tensors(self.learner.classifier_weights(member)))
