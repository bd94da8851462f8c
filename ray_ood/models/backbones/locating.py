"""Finds the pretrained backbone that a saved model names and does not contain."""

import os

from ray_ood.data.manifest import Embedded
from ray_ood.data.pins import LOCAL, Pin, RunPins, folder_sha256
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, Location


def _recorded_folder(sha256: str | None, model: Folder) -> str:
    """A model holds no path, so the run above it records where a local backbone is."""
    run = Folder(model.uri.rstrip("/").rsplit("/", 2)[0] or "/")
    if folder := sha256 and RunPins.read(run).folder_of(sha256):
        return folder
    raise UserError(
        "This model reads the features of a backbone in a local folder, and only its run records "
        "which. Say where it is with --backbone."
    )


def locate_backbone(name: str, pin: Pin, model: Folder, moved: Location | None) -> str:
    """What to load for the saved `model`, which recorded `name`. `moved` is --backbone."""
    if moved:
        name = Folder.at(moved).uri
    elif name == LOCAL:
        name = _recorded_folder(pin.sha256, model)
    if (pin.sha256 or moved) and not os.path.isdir(name):
        raise UserError(
            f"This model reads the features of the backbone in {name}, and there is no such "
            "folder. Say where it is with --backbone."
        )
    if pin.sha256 and folder_sha256(name, pin.version) != pin.sha256:
        raise UserError(
            f"The files in {name} are not those of the backbone that this model was trained on. "
            "Say where those are with --backbone."
        )
    return name


def locate_frozen(
    embedded: Embedded, model: Folder, moved: Location | None
) -> tuple[str, str | None]:
    """The frozen backbone, and any attention backbone. `moved` is whichever has its files."""
    if (attending := embedded.attending) is None:
        return locate_backbone(embedded.backbone, embedded.pin, model, moved), None
    folder = Folder.at(moved).uri if moved else ""
    attends = os.path.isdir(folder) and folder_sha256(folder, attending.version) == attending.sha256
    embeds = not attends or embedded.sha256 == attending.sha256
    return (
        locate_backbone(embedded.backbone, embedded.pin, model, moved if embeds else None),
        locate_backbone(attending.backbone, attending.pin, model, moved if attends else None),
    )
