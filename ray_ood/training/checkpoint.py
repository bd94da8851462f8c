"""The state of an unfinished trial or pack, on disk."""

import copy
import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from torch import Tensor

from ray_ood.io.storage import Folder
from ray_ood.models.hardware import fetch
from ray_ood.models.saving import pack_tensors, unpack_tensors
from ray_ood.training.trial import TrialResult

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
