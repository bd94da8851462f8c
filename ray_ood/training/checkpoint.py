"""A trial in mid-course: one safetensors file, with its position and history in the header."""

import json
from dataclasses import asdict, dataclass

import safetensors.torch
from torch import Tensor

from ray_ood.errors import UserError
from ray_ood.models.saving import pack_tensors
from ray_ood.storage import Folder
from ray_ood.training.trial import Outcome

FORMAT = 1
FILE = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """`step` is the next one to take. Sampling needs no state: it follows from the step."""

    stage: int
    step: int
    outcomes: list[Outcome]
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
        length = int.from_bytes(content[:8], "little")
        try:
            header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["ray_ood"])
            tensors = safetensors.torch.load(content)
        except (ValueError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(f"{folder / FILE} is damaged. Delete it to start anew.") from error
        if header["format"] > FORMAT:
            raise UserError(f"{folder / FILE} is from a later ray-ood. Upgrade ray-ood.")
        outcomes = [Outcome(**outcome) for outcome in header["outcomes"]]
        return cls(header["stage"], header["step"], outcomes, tensors)
