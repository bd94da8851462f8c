"""Search robust-training methods on Ray, and get the model that does best on the worst group.

The names below are the whole public API. Everything else may change between releases.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from ray_ood.errors import UserError
from ray_ood.io import events, process_state
from ray_ood.io.exiting import as_command

if TYPE_CHECKING:
    from ray_ood.api.audit import audit
    from ray_ood.api.catalogue import catalogue
    from ray_ood.api.check import check
    from ray_ood.api.diagnose import diagnose
    from ray_ood.api.estimator import RobustClassifier
    from ray_ood.api.export import export
    from ray_ood.api.predict import load, predict
    from ray_ood.api.prepare import embed, prepare
    from ray_ood.api.report import report
    from ray_ood.api.status import status
    from ray_ood.api.trials import trials
    from ray_ood.api.tune import count_gpus, train, tune
    from ray_ood.api.watch import watch
    from ray_ood.config.settings import setting
    from ray_ood.methods.base import Method, Move, Stage
    from ray_ood.methods.step import Step

    list = catalogue

__version__ = "0.1.0"
# `list` is public too, but a star import of it would hide the built-in.
__all__ = [
    "Method",
    "Move",
    "RobustClassifier",
    "Stage",
    "Step",
    "UserError",
    "as_command",
    "audit",
    "check",
    "count_gpus",
    "diagnose",
    "embed",
    "export",
    "load",
    "predict",
    "prepare",
    "report",
    "setting",
    "status",
    "train",
    "trials",
    "tune",
    "watch",
]

# Imported on first use: torch and Ray take seconds, and `ray-ood --help` needs neither.
_HOMES = {
    "prepare": "prepare.prepare",
    "embed": "prepare.embed",
    "train": "tune.train",
    "tune": "tune.tune",
    "status": "status.status",
    "trials": "trials.trials",
    "watch": "watch.watch",
    "report": "report.report",
    "diagnose": "diagnose.diagnose",
    "predict": "predict.predict",
    "load": "predict.load",
    "audit": "audit.audit",
    "export": "export.export",
    "check": "check.check",
    "count_gpus": "tune.count_gpus",
    "list": "catalogue.catalogue",
}
# The estimator, and what a user's own method is made of.
_PARTS = {
    "RobustClassifier": "api.estimator",
    "Method": "methods.base",
    "Move": "methods.base",
    "Stage": "methods.base",
    "Step": "methods.step",
    "setting": "config.settings",
}


def __getattr__(name: str) -> Any:
    if name in _PARTS:
        return _imported(_PARTS[name], name)
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_ood' has no attribute '{name}'")
    module, function = _HOMES[name].split(".")
    return _public(name, _imported(f"api.{module}", function))


def _imported(module: str, name: str) -> Any:
    with process_state.preserved_over_import():
        return getattr(importlib.import_module(f"ray_ood.{module}"), name)


@functools.cache
def _public(name: str, function: Any) -> Any:
    public = process_state.preserved()(
        events.listening(_imported("io.console", "print_event"))(function)
    )
    # Pickle finds a function by these names.
    public.__module__, public.__qualname__ = __name__, name
    return public
