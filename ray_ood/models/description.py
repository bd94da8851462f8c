"""A saved model's `model.json`. Reading it needs no torch."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from ray_ood.config.sections import ModelSettings
from ray_ood.data.manifest import Description
from ray_ood.data.pins import Pin
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.models.decision import Decision

FORMAT = 2
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
FIX = "Copy the model again, or repeat its `ray-ood tune` or `train`, which trains it again."


class Frozen(BaseModel):
    """What a partly tuned model says of the pretrained weights that it leaves out."""

    pin: Pin
    sha256: str


@dataclass(frozen=True)
class ModelDescription:
    settings: ModelSettings
    data: Description
    decision: Decision
    # The first is of a wholly fine-tuned backbone, and the second of a partly fine-tuned one.
    architecture: dict[str, Any]
    frozen: Frozen | None

    @classmethod
    def read(cls, folder: Folder) -> "ModelDescription":
        if not (folder.has(DESCRIPTION) and folder.has(WEIGHTS)):
            raise UserError(f"{folder} holds no saved model: it needs {DESCRIPTION} and {WEIGHTS}.")
        stored = folder.read_json(DESCRIPTION, FORMAT, FIX)
        try:
            settings = ModelSettings.parse(stored["model"], "model")
            decision = Decision.model_validate(stored.get("decision", {}))
            frozen = Frozen.model_validate(stored["frozen"]) if settings.is_partly_tuned else None
            architecture = stored["architecture"] if settings.is_backbone and not frozen else {}
            data = Description.model_validate(stored | {"name": ""})
        except (KeyError, ValidationError) as error:
            raise folder.damaged(DESCRIPTION, "it does not describe a model", FIX) from error
        return cls(settings, data, decision, architecture, frozen)

    @property
    def classes(self) -> list[str]:
        return self.data.classes

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.data.preprocessing
