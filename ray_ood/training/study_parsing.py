"""Turns an entry under an experiment's `methods` into studies, and refuses a wrong one."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_ood.config.files import merge_section
from ray_ood.config.plugins import Plugin, is_plugin
from ray_ood.config.sections import OWN_MODELS, ModelSettings
from ray_ood.config.settings import Range, Settings
from ray_ood.errors import UserError, unknown
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.methods.base import Method
from ray_ood.training.family import family_of
from ray_ood.training.study import Params, Study, StudySearch, method_config
from ray_ood.training.trial import SECTIONS

# Pretrained weights are ruined by the rates that suit a new head.
_FINE_TUNING_RATE = {"loguniform": [1e-6, 1e-4], "default": 1e-5}
# The fewer of them move, the higher the rate can be. Adapters begin at 0.
_PARTIAL_RATES = {
    "model.lora": {"loguniform": [3e-5, 1e-3], "default": 3e-4},
    "model.train_layers": {"loguniform": [1e-5, 3e-4], "default": 5e-5},
}
# What a study may hold beside its method's settings.
_OWN_KEYS = ("method", "groups", *SECTIONS)


def parse_studies(
    name: str,
    entry: object,
    shared: Mapping[str, Any],
    run_code: bool = False,
    copies: Folder | None = None,
) -> list[Study]:
    """The studies of one entry under `methods`: one, or one for each cell of its grid.

    `run_code` is for an experiment that the user asked to run. Without it no file is opened: a
    user's own method or model stays a name, and the study can be described but not trained.
    `copies` is where a run keeps such files.
    """
    own = dict(mapping(entry, f"methods.{name}"))
    method = own.pop("method", name)
    if not isinstance(method, str) or not (method in METHODS or is_plugin(method)):
        error = unknown("method", method, METHODS)
        hint = " A study with a name of its own needs `method: NAME`." if own else ""
        raise UserError(f"{error}{hint if method == name else ''}")
    plugins: dict[str, Plugin] = {}
    if run_code and is_plugin(method):
        method = _pinned(method, plugins, copies)
        _check_own_method(plugins[method])
    written: Params = {}
    given: set[str] = set()
    for section, kind in SECTIONS.items():
        override = mapping(own.pop(section, None), f"methods.{name}.{section}")
        values = merge_section(mapping(shared.get(section), section), override)
        given |= {f"{section}.{key}" for key in values}
        if section == "model" and run_code and "name" in values:
            values["name"] = _pinned(values["name"], plugins, copies)
        if section == "optimizer" and "lr" not in values and _fine_tunes(written):
            values["lr"] = partial_rate(written) or _FINE_TUNING_RATE
        written |= {f"{section}.{k}": v for k, v in _with_ranges(kind, values, section).items()}
    config, search = method_config(method, plugins), StudySearch()
    if _has_own_search(own, config):
        search = StudySearch.parse(own.pop("search") or {}, f"methods.{name}.search")
    given |= own.keys()
    if config:
        own = _with_ranges(config, own, f"methods.{name}", also=(*_OWN_KEYS, "search"))
    written = own | written

    ranges = {
        key: Range.parse(value, key if "." in key else f"methods.{name}.{key}")
        for key, value in written.items()
        if isinstance(value, Mapping)
    }
    fixed = {key: value for key, value in written.items() if key not in ranges}
    _check_ranges(Study(name, method, fixed, ranges, plugins))
    grid = {key: ranges.pop(key).values for key in list(ranges) if ranges[key].kind == "grid"}
    cells = [dict(zip(grid, cell, strict=True)) for cell in itertools.product(*grid.values())]
    studies = (
        Study(_cell_name(name, cell), method, fixed | cell, ranges, plugins, search)
        for cell in cells
    )
    return [_with_family_defaults(study, given) for study in studies]


def _with_family_defaults(study: Study, given: set[str]) -> Study:
    """Trees have defaults and ranges of their own, for the keys that were not `given`."""
    defaults, *others = (family_of(trial.model).defaults() for trial in study.extremes())
    if any(other != defaults for other in others):
        if "optimizer.lr" in given:
            return study
        raise UserError(
            f"The models of {study.name} need different learning rates. Make model.name a grid, "
            "which gives each a study with its own ranges, or give optimizer.lr."
        )
    taken = given | ({"training.steps"} if "training.epochs" in given else set())
    values = {f"{s}.{k}": v for s in defaults for k, v in defaults[s].items()}
    values |= family_of(next(study.extremes()).model).method_defaults(study.method)
    values = {key: value for key, value in values.items() if key not in taken}
    ranges = {k: Range.parse(v, k) for k, v in values.items() if isinstance(v, Mapping)}
    fixed = {key: value for key, value in values.items() if key not in ranges}
    kept = {key: span for key, span in study.ranges.items() if key not in fixed}
    return replace(study, fixed=study.fixed | fixed, ranges=kept | ranges)


def _has_own_search(entry: Mapping[str, Any], config: type[Settings] | None) -> bool:
    """A user's own method may have a setting that is called `search`."""
    if config:
        return "search" in entry and "search" not in config.names()
    search = entry.get("search")
    return isinstance(search, Mapping) and search.keys() <= set(StudySearch.names())


def _pinned(value: Any, plugins: dict[str, Plugin], copies: Folder | None) -> Any:
    """A name, or a range of names, with each file read into `plugins` and its digest added."""
    if isinstance(value, Mapping):
        return {key: _pinned(inner, plugins, copies) for key, inner in value.items()}
    if isinstance(value, list):
        return [_pinned(inner, plugins, copies) for inner in value]
    if not is_plugin(value):
        return value
    # A name with a digest stands for that very text, wherever the original has gone since.
    digest = value.rpartition("@")[2]
    if copies and re.fullmatch("[0-9a-f]{12}", digest) and copies.has(f"{digest}.py"):
        plugin = Plugin.of(value, copies.read(f"{digest}.py"))
    else:
        plugin = Plugin.read(value)
    plugins[plugin.pinned] = plugin
    return plugin.pinned


def _check_own_method(plugin: Plugin) -> None:
    kind, title = plugin.load(), f"{plugin.name} in {plugin.path}"
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"{title} is not a method. Subclass ray_ood.Method.")
    if kind.stages is Method.stages:
        raise UserError(f"{title} has no `stages`. Add one that returns a list of ray_ood.Stage.")
    if not (isinstance(kind.Config, type) and issubclass(kind.Config, Settings)):
        raise UserError(f"The Config of {title} must subclass Method.Config.")
    for name, declared in kind.Config.model_fields.items():
        if name.removesuffix("_") in _OWN_KEYS:
            raise UserError(f"'{name}' is a key of every study. Rename that setting of {title}.")
        if not isinstance(declared.default, int | float | str | None):
            raise UserError(
                f"The setting '{name}' of {title} needs a default that is a number, a word, "
                "True, False or None."
            )
    for name in kind.PACKED or ():
        if name not in kind.Config.model_fields:
            raise unknown("setting", name, kind.Config.model_fields, f"the PACKED of {title}")


def mapping(value: object, where: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UserError(f"'{where}' must hold keys and values, not {value!r}.")
    return value or {}


def partial_rate(written: Mapping[str, Any]) -> dict[str, Any] | None:
    """The range of the learning rate, if these dotted keys fine-tune only a part of a backbone."""
    return next((dict(rate) for key, rate in _PARTIAL_RATES.items() if written.get(key)), None)


def _fine_tunes(written: Params) -> bool:
    name = written.get("model.name", OWN_MODELS[0])
    names = Range.parse(name, "model.name").values if isinstance(name, Mapping) else [name]
    return any(ModelSettings.model_construct(name=option).is_backbone for option in names)


def _with_ranges(
    kind: type[Settings], values: Mapping[str, Any], where: str, also: tuple[str, ...] = ()
) -> dict[str, Any]:
    for key, value in values.items():
        if key not in (*kind.names(), *also):
            raise unknown("key", key, [*kind.names(), *also], where)
        if isinstance(value, list):
            raise UserError(
                f"'{where}.{key}' is a bare list. Say what kind of range it is, "
                f"as in {{choice: {value}}} or {{loguniform: [low, high]}}."
            )
    return kind.default_ranges() | dict(values)


def _check_ranges(study: Study) -> None:
    """Refuse a range that holds a value which its setting cannot take."""
    first = {key: span.values[0] for key, span in study.ranges.items()}
    study.trial({})
    list(study.extremes())
    for key, span in study.ranges.items():
        if span.options() is None:
            try:
                study.trial(
                    first | {key: span.values[0] + (span.values[1] - span.values[0]) / math.pi}
                )
            except UserError as error:
                raise UserError(
                    f"'{key}' takes whole numbers, so its range cannot be {span.kind}. "
                    f"Write {{int: {list(span.values)}}}, or a choice."
                ) from error


def _cell_name(name: str, cell: Params) -> str:
    # Without a file's digest, or a change to it would begin a new study and not be refused.
    cell = {key: v.rpartition("@")[0] if is_plugin(v) else v for key, v in cell.items()}
    return f"{name}[{','.join(f'{key}={value}' for key, value in cell.items())}]" if cell else name
