"""Which features a backbone gives, and how a shared document names it without a local path."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import OWN_MODELS
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder

# Raise it when the same backbone would give other features, and keep giving the earlier ones.
# Version 1 cuts texts at 128 tokens, and knows no projection and no sentence-transformers modules.
VERSION = 2
# What shared files say in place of the path of a backbone's folder.
LOCAL = "local-backbone"
FILE, FORMAT = "backbones.json", 1
# The keys that lead to a value in a document.
Keys = tuple[str | int, ...]
LOCAL_FILE = "local-path"
_FOLDERS_IN_TEXT = re.compile(r"(?<![^\s'\"(=])~?/(?:[^/\s'\"]+/)+")
# A study is named after its method, and a cell of a grid after its values: `NAME[KEY=VALUE,...]`.
_FOLDERS_IN_NAME = re.compile(r"(?:^|(?<==))(?:/(?!/)|~/|\.\./)(?:[^=\[]*/)?")


class Pin(BaseModel, frozen=True):
    """The defaults describe a backbone about which nothing was recorded but its name."""

    version: int = 1
    # The commit on the Hugging Face hub.
    revision: str | None = None
    # Of its files, where the backbone is a local folder.
    sha256: str | None = None
    # Whether sentence-transformers' files were found on the hub. They must then be loaded too.
    sentence_modules: bool = False


class RunPins(BaseModel, frozen=True):
    """A run's backbones by name or absolute path. A run without this file has version 1."""

    version: int = 1
    backbones: dict[str, Pin] = {}

    @classmethod
    def read(cls, run: Folder) -> "RunPins":
        try:
            return cls.model_validate(run.read_json(FILE, FORMAT) if run.has(FILE) else {})
        except ValidationError as error:
            raise UserError(f"{run / FILE} is damaged. Copy the run again.") from error

    def write(self, run: Folder) -> None:
        run.write_json(FILE, FORMAT, self.model_dump(exclude_defaults=True))

    def folder_of(self, sha256: str) -> str | None:
        """Where the backbone with these files was, preferring a folder that is still there."""
        folders = [name for name, pin in self.backbones.items() if pin.sha256 == sha256]
        return max(folders, key=os.path.isdir, default=None)


def folder_sha256(folder: str, version: int) -> str:
    """The hash of a backbone's files, with sentence-transformers' folders, such as `1_Pooling`."""
    modules = Path(folder).glob("[0-9]*_*/*") if version > 1 else ()
    digest = hashlib.sha256()
    for path in [*sorted(Path(folder).iterdir()), *sorted(modules)]:
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def without_path(backbone: str) -> str:
    """A backbone's name for a file that may be shared. A folder becomes `LOCAL`."""
    is_path = os.path.isdir(backbone) or backbone.startswith(("/", ".", "~"))
    return LOCAL if is_path or backbone.count("/") > 1 else backbone


def names_without_folders(study: str) -> tuple[str, str]:
    """A study's name without its paths' folders, and another for when that name is taken."""
    short = _FOLDERS_IN_NAME.sub("", study)
    return short, f"{short}-{hashlib.sha256(study.encode()).hexdigest()[:6]}"


def study_named(asked: str, studies: Collection[str]) -> str:
    """The name under which `studies` holds the one that a user calls `asked`, else `asked`."""
    short, other = names_without_folders(asked)
    return next((name for name in (asked, other, short) if name in studies), asked)


def _shareable(keys: Keys, value: str) -> str:
    is_model = keys[-2:] == ("model", "name") and value not in OWN_MODELS
    if (is_model or keys[-1] == "method") and is_plugin(value):
        # A path inside the project's own folder says nothing about the machine or its user.
        return value.rpartition("/")[2] if value.startswith(("/", "~", "..")) else value
    if is_model or keys[-1] in ("backbone", "attention_backbone"):
        return without_path(value)
    if keys[-1] == "cause":
        return _FOLDERS_IN_TEXT.sub("", value)
    is_setting = keys[-2:-1] in (("origin",), ("prepare",))
    return LOCAL_FILE if is_setting and "/" in value and os.path.exists(value) else value


def without_paths(document: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Keys, str]]:
    """A copy of `document` that holds no local path, and the paths that were replaced in it."""
    replaced: dict[Keys, str] = {}

    def copy(keys: Keys, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: copy((*keys, key), inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [copy((*keys, place), inner) for place, inner in enumerate(value)]
        if isinstance(value, str) and (shareable := _shareable(keys, value)) != value:
            replaced[keys] = value
            return shareable
        return value

    return copy((), document), replaced
