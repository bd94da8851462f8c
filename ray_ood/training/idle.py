"""Which settings cannot affect a configuration's result, and why."""

import inspect
import itertools
from collections.abc import Iterator

from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import HEADS
from ray_ood.training.family import family_of
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig

_AIL = ("ail", "ail_balanced")
# In these methods, a setting with this value turns the other settings off.
_SWITCHES: list[tuple[tuple[str, ...], str, object, tuple[str, ...]]] = [
    (("rcsv", "rcsv_u"), "lambda", 0, ("rho", "gamma", "absent_groups")),
    (("rcsv_u",), "tails", "loss", ("view",)),
    (("group_dro",), "eta", 0, ("adjustment",)),
    (("jtt",), "weight", 1, ("first",)),
    (("ail",), "adversarial", False, ("adversary_slow_lr",)),
    (_AIL, "adversarial", False, ("adversary_steps", "adversary_lr", "adversary_batch_size")),
    (_AIL, "adversary_steps", 0, ("adversary_lr", "adversary_batch_size")),
    (_AIL, "vae_steps", 0, ("vae_lr", "vae_batch_size")),
]
_OPTIMIZER = ("name", "lr", "weight_decay", "momentum", "schedule")
# All that only the first stage of DFR and AFR reads.
_FIRST_STAGE = ("sampler", "training.steps", "training.epochs", "training.batch_size")
_FIRST_STAGE_AND_OPTIMIZER = (*_FIRST_STAGE, *(f"optimizer.{key}" for key in _OPTIMIZER))


def idle_settings(trial: TrialConfig, kind: str | None = None) -> dict[str, str]:
    """The reason for each, by dotted key. `kind` is the model's kind of input, if it is known."""
    return dict([*_of_model(trial, kind), *_of_method(trial)])


def always_idle(study: Study, kind: str | None = None) -> dict[str, str]:
    """Those that do nothing anywhere in the study's space."""
    deciding = {"model.name", "start", "quantile", *(switch for _, switch, _, _ in _SWITCHES)}
    first = {key: span.values[0] for key, span in study.ranges.items()}
    ends = {key: span.values for key, span in study.ranges.items() if key in deciding}
    points = (first | dict(zip(ends, p, strict=True)) for p in itertools.product(*ends.values()))
    each = [idle_settings(study.trial(point), kind) for point in points]
    return {key: reason for key, reason in each[0].items() if all(key in idle for idle in each)}


def _of_model(trial: TrialConfig, kind: str | None) -> Iterator[tuple[str, str]]:
    model, name = trial.model, trial.model.name.partition("@")[0]
    for key in sorted(family_of(model).unread(model)):
        yield key, f"the model {name} does not read it"
    sizes = {"mlp": {"width", "depth"}, "cnn": {"width"}}.get(name, set())
    if is_plugin(name):
        make = trial.model_plugin and trial.model_plugin.load()
        sizes = set(inspect.signature(make).parameters) if callable(make) else {"width", "depth"}
    for key in ("width", "depth"):
        if key not in sizes:
            yield f"model.{key}", f"the model {name} has no {key} to set"
    if not model.is_backbone:
        for key in ("pretrained", "image_size", "max_tokens", "train_layers", "lora"):
            yield f"model.{key}", f"it is for a pretrained backbone, and the model is {name}"
    elif kind:
        yield f"model.{'image_size' if kind == 'text' else 'max_tokens'}", f"the inputs are {kind}"
    if kind not in (None, "features"):
        yield "model.standardize", f"it is for feature vectors, and the inputs are {kind}"
    if name in HEADS:
        yield "training.micro_batch", f"it only saves memory, and {name} takes the same steps"


def _of_method(trial: TrialConfig) -> Iterator[tuple[str, str]]:
    method, settings = trial.method_name, trial.settings
    for methods, switch, off, keys in _SWITCHES:
        if method in methods and settings[switch] == off:
            yield from ((key, f"{switch} is {str(off).lower()}") for key in keys)
    if method == "rcsv_u" and settings["tails"] == "loss":
        if settings["quantile"]:
            yield "rho", "a quantile above 0 takes its place"
        if not settings["lambda"]:
            yield "quantile", "lambda is 0"
    if method in ("dfr", "afr") and settings["start"]:
        reason = f"it is for the first stage, which the model of {settings['start']} replaces"
        yield from ((key, reason) for key in _FIRST_STAGE_AND_OPTIMIZER)
    elif method == "dfr" and trial.model.name == "linear":
        reason = "dfr fits a linear model whole, with a solver of its own"
        yield from ((key, reason) for key in _FIRST_STAGE_AND_OPTIMIZER)
