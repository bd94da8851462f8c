"""A saved model and its decision rule, in `model.safetensors` and `model.json` and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
from torch import Tensor

from ray_ood.config.plugins import Plugin
from ray_ood.config.sections import TREES, ModelSettings
from ray_ood.data.manifest import Description, Embedded, Inputs
from ray_ood.data.pins import without_paths
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError
from ray_ood.io import checksums
from ray_ood.io.storage import Folder, Location
from ray_ood.models.backbones import load_backbone, rebuild_backbone
from ray_ood.models.backbones.locating import locate_backbone
from ray_ood.models.classifier import Classifier, Pretrained
from ray_ood.models.decision import Decision
from ray_ood.models.description import DESCRIPTION, FIX, FORMAT, WEIGHTS, Frozen, ModelDescription
from ray_ood.models.forest import Columns, Trees
from ray_ood.models.forest_module import Forest
from ray_ood.models.plugged import Plugged, saved_plugin


@dataclass(frozen=True)
class SavedModel:
    classifier: Classifier | Forest
    settings: ModelSettings
    inputs: Inputs
    classes: list[str]
    decision: Decision = field(default_factory=Decision)
    preprocessing: Preprocessing | None = None
    embedded: Embedded | None = None


def pack_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Copies, since safetensors refuses tied weights and the channels-last layout.
    plain = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    metadata = (metadata or {}) | {checksums.BINARY_KEY: checksums.BLANK}
    return checksums.sign_safetensors(safetensors.torch.save(plain, metadata))


def save_model(
    folder: Folder,
    model: Classifier,
    weights: Mapping[str, Tensor],
    settings: ModelSettings,
    data: Description,
) -> None:
    """Save `weights`, which fit a single classifier of the same kind as `model`."""
    description = _describe(settings, data)
    if isinstance(model.encoder, Pretrained) and (partial := model.encoder.partial):
        description["frozen"] = Frozen(pin=partial.pin, sha256=partial.sha256).model_dump()
    elif isinstance(model.encoder, Pretrained):
        description["architecture"] = model.encoder.backbone.architecture
    if isinstance(model.encoder, Plugged):
        model.encoder.save_code(folder)
    _write(folder, weights, description)


def save_forest(
    folder: Folder, weights: Mapping[str, Tensor], settings: ModelSettings, data: Description
) -> None:
    """Save `weights`, which are the arrays of some `Trees`."""
    _write(folder, weights, _describe(settings, data))


def _describe(settings: ModelSettings, data: Description) -> dict[str, Any]:
    return {
        "model": settings.model_dump(),
        "inputs": data.inputs.model_dump(),
        "classes": data.classes,
        "data": {"name": data.public_name, "origin": data.origin},
        **data.model_dump(mode="json", include={"preprocessing", "embedded"}),
    }


def _write(folder: Folder, weights: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    folder.write(WEIGHTS, pack_tensors(weights))
    folder.write_json(DESCRIPTION, FORMAT, without_paths(description)[0])


def save_decision(folder: Folder, decision: Decision) -> None:
    description = folder.read_json(DESCRIPTION, FORMAT)
    folder.write_json(DESCRIPTION, FORMAT, description | {"decision": decision.model_dump()})


def unpack_tensors(content: bytes, folder: Folder, name: str, fix: str = FIX) -> dict[str, Tensor]:
    """The tensors in `content`, which was read from that file."""
    try:
        checksums.verify_safetensors(content)
        return safetensors.torch.load(content)
    except checksums.Mismatch as error:
        raise folder.damaged(name, error, fix) from error
    except safetensors.SafetensorError as error:
        raise folder.damaged(name, "it is not a complete safetensors file", fix) from error


def load_weights(folder: Folder, name: str = WEIGHTS) -> dict[str, Tensor]:
    return unpack_tensors(folder.read(name), folder, name)


def load_model(
    folder: Folder,
    trust_code: bool | Plugin = False,
    backbone: Location | None = None,
    merge: bool = True,
) -> SavedModel:
    """A model of a user's own class loads only with `trust_code`: see `saved_plugin`.

    A partly tuned model needs its pretrained backbone, which `backbone` finds if it has moved to
    that folder. With `merge` it becomes a plain model; without, its state dict is as it was saved.
    """
    described = ModelDescription.read(folder)
    settings, data, architecture = described.settings, described.data, described.architecture
    classifier: Classifier | Forest
    if settings.name == TREES:
        classifier = _load_forest(folder, settings, data)
    elif frozen := described.frozen:
        classifier = _load_partly_tuned(folder, settings, data, frozen, backbone, merge)
    else:
        classifier = _load_classifier(folder, settings, data, architecture, trust_code)
    return SavedModel(
        classifier.eval(),
        settings,
        data.inputs,
        data.classes,
        described.decision,
        data.preprocessing,
        data.embedded,
    )


def _load_classifier(
    folder: Folder,
    settings: ModelSettings,
    data: Description,
    architecture: dict[str, Any],
    trust_code: bool | Plugin,
) -> Classifier:
    backbone = None
    if settings.is_backbone:
        backbone = rebuild_backbone(settings.name, data.inputs.kind, architecture)
    plugin = saved_plugin(folder, settings.name, trust_code)
    classifier = Classifier(settings, data.inputs, len(data.classes), backbone, plugin=plugin)
    return _with_weights(classifier, folder)


def _load_partly_tuned(
    folder: Folder,
    settings: ModelSettings,
    data: Description,
    frozen: Frozen,
    moved: Location | None,
    merge: bool,
) -> Classifier:
    name = locate_backbone(settings.name, frozen.pin, folder, moved)
    backbone = load_backbone(name, data.inputs.kind, pin=frozen.pin)
    classifier = Classifier(settings, data.inputs, len(data.classes), backbone)
    encoder = classifier.encoder
    assert isinstance(encoder, Pretrained)
    if encoder.tune_in_part(settings, frozen.pin).sha256 != frozen.sha256:
        raise UserError(
            f"The weights of {name} are not those that the model in {folder} was fine-tuned from. "
            "Say where those are with --backbone."
        )
    # A model that was trained in float64 is saved so.
    _with_weights(classifier, folder).to(classifier.head.biases[0].dtype)
    if merge:
        encoder.merge()
    return classifier


def _with_weights(classifier: Classifier, folder: Folder) -> Classifier:
    try:
        classifier.load_state_dict(load_weights(folder), assign=True)
    except RuntimeError as error:
        raise _not_its_weights(folder) from error
    return classifier


def _load_forest(folder: Folder, settings: ModelSettings, data: Description) -> Forest:
    columns = Columns.of(data, settings.view)
    try:
        trees = Trees.from_tensors(load_weights(folder))
    except KeyError as error:
        raise _not_its_weights(folder) from error
    if not trees.fit(columns, len(data.classes)):
        raise _not_its_weights(folder)
    return Forest(trees, columns)


def _not_its_weights(folder: Folder) -> UserError:
    return UserError(f"{folder / WEIGHTS} is damaged, or belongs to another model.")
