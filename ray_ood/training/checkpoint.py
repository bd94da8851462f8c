"""Training state on disk: an unfinished trial, and a stage that several trials share."""

import copy
import hashlib
import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from torch import Tensor, nn

from ray_ood.io.storage import Folder
from ray_ood.methods.base import Stage
from ray_ood.models.hardware import fetch
from ray_ood.models.saving import load_weights, pack_tensors, unpack_tensors
from ray_ood.training.forward import DistContext
from ray_ood.training.trial import TrialConfig, TrialResult

FORMAT = 1
FILE = "checkpoint.safetensors"
_FIX = "The same command trains that trial again from its first step."


@dataclass(frozen=True)
class Checkpoint:
    """`step` is the next one to take. Sampling needs no state: it follows from the step."""

    stage: int
    step: int
    outcomes: list[TrialResult]
    tensors: dict[str, Tensor]

    def save(self, folder: Folder) -> None:
        outcomes = [asdict(outcome) for outcome in self.outcomes]
        header = {"format": FORMAT, "stage": self.stage, "step": self.step, "outcomes": outcomes}
        folder.write(FILE, pack_tensors(self.tensors, {"ray_ood": json.dumps(header)}))

    @classmethod
    def load(cls, folder: Folder) -> "Checkpoint | None":
        if not folder.has(FILE):
            return None
        content = folder.read(FILE)
        tensors = unpack_tensors(content, folder, FILE, _FIX)
        length = int.from_bytes(content[:8], "little")
        try:
            header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["ray_ood"])
        except (ValueError, KeyError) as error:
            raise folder.damaged(FILE, "its header cannot be read", _FIX) from error
        folder.check_format(FILE, header["format"], FORMAT)
        outcomes = [TrialResult(**outcome) for outcome in header["outcomes"]]
        return cls(header["stage"], header["step"], outcomes, tensors)


class CheckpointWriter:
    """Writes one checkpoint at a time in a thread, while training goes on."""

    def __init__(self) -> None:
        self.writing: Future[None] | None = None

    def start(self, checkpoint: Checkpoint, folder: Folder) -> None:
        """Copy what training would change, and return."""
        self.wait()
        outcomes, tensors = copy.deepcopy(checkpoint.outcomes), fetch(checkpoint.tensors)
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(
            lambda: replace(checkpoint, outcomes=outcomes, tensors=tensors()).save(folder)
        )
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the last checkpoint is stored, or raise what kept it from that."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()


@dataclass(frozen=True)
class SharedStage:
    folder: Folder
    file: str
    modules: nn.ModuleList
    distributed: DistContext

    @classmethod
    def of(
        cls,
        folder: Folder | None,
        data: str,
        trial: TrialConfig,
        stage: Stage,
        distributed: DistContext,
    ) -> "SharedStage | None":
        if folder is None or stage.shared_by is None:
            return None
        training = trial.training.model_dump(include={"seed", "precision", "augment"})
        batch = stage.batch_size or trial.training.batch_size
        depends = [data, trial.method_name, dict(trial.model), training, batch, stage.shared_by]
        key = hashlib.sha256(json.dumps(depends, sort_keys=True).encode()).hexdigest()[:16]
        modules = nn.ModuleList(move.module for move in stage.moves if move.module is not None)
        return cls(folder, f"{stage.name}-{key}.safetensors", modules, distributed)

    def restore(self) -> bool:
        """Load the stage's result, if another trial has stored it."""
        if not self.distributed.agree(self.folder.has(self.file)):
            return False
        self.modules.load_state_dict(load_weights(self.folder, self.file))
        return True

    def store(self) -> None:
        if self.distributed.rank == 0:
            self.folder.write(self.file, pack_tensors(self.modules.state_dict()))
