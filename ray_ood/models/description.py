"""A saved model's `model.json`. Reading it needs no torch."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ray_ood.config.sections import ModelSettings
from ray_ood.data.manifest import Description
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.models.decision import Decision

FORMAT = 2
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
FIX = "Copy the model again, or repeat its `ray-ood tune` or `train`, which trains it again."


@dataclass(frozen=True)
class ModelDescription:
    settings: ModelSettings
    data: Description
    decision: Decision
    # Of a fine-tuned backbone.
    architecture: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder) -> "ModelDescription":
        if not (folder.has(DESCRIPTION) and folder.has(WEIGHTS)):
            raise UserError(f"{folder} holds no saved model: it needs {DESCRIPTION} and {WEIGHTS}.")
        stored = folder.read_json(DESCRIPTION, FORMAT, FIX)
        try:
            settings = ModelSettings.parse(stored["model"], "model")
            decision = Decision.model_validate(stored.get("decision", {}))
            architecture = stored["architecture"] if settings.is_backbone else {}
            data = Description.model_validate(stored | {"name": ""})
        except (KeyError, ValidationError) as error:
            raise folder.damaged(DESCRIPTION, "it does not describe a model", FIX) from error
        return cls(settings, data, decision, architecture)

    @property
    def classes(self) -> list[str]:
        return self.data.classes

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.data.preprocessing
