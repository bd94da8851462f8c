"""What to search on a dataset that comes with no experiment. Test rows play no part in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_ood.config.folds import FoldSettings
from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import HEADS, OWN_MODELS, TREES, ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.evaluation.positives import positive_class
from ray_ood.evaluation.support import MEASURABLE_ROWS, Support
from ray_ood.training.family import family_of
from ray_ood.training.study_parsing import partial_rate

_FROZEN = {"images": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"}
_FINE_TUNED = {"images": "facebook/dinov2-small", "text": "distilbert/distilbert-base-uncased"}
# With fewer training rows, a whole backbone learns them by heart, rare groups first.
_ROWS_TO_FINE_TUNE = 10_000
_ROWS_FOR_A_HIDDEN_LAYER = 2_000
_FEW_ROWS, _MANY_ROWS = 5_000, 50_000
_ROWS_FOR_LOGISTIC = 50_000
_RARE = 0.1


@dataclass(frozen=True)
class Choice:
    """Some sections of an experiment, and the reason for them."""

    sections: dict[str, Any]
    reason: str


def _span(low: float, high: float, default: float) -> dict[str, Any]:
    return {"loguniform": [low, high], "default": default}


def _steps(rows: int, batch_size: int, epochs: float, least: int, most: int) -> dict[str, Any]:
    steps = min(max(round(epochs * rows / batch_size, -2), least), most)
    return {"steps": int(steps), "batch_size": batch_size}


def _on_backbone_features(rows: int) -> dict[str, Any]:
    return {
        "optimizer": {
            "name": "sgd",
            "lr": _span(3e-5, 1e-2, 1e-3),
            "weight_decay": _span(1e-3, 10, 0.3),
        },
        "training": _steps(rows, 128, 3, 1500, 5000),
        "search": {"trials": 64},
    }


def _from_scratch(rows: int, name: str) -> dict[str, Any]:
    return {
        "optimizer": {
            "name": "adam",
            "lr": _span(3e-4, 3e-3, 1e-3) if name == "cnn" else _span(1e-3, 3e-2, 5e-3),
            "weight_decay": _span(1e-4, 0.1, 3e-3),
            "schedule": "cosine",
        },
        "training": _steps(rows, 256, 8, 400, 3000) | {"evaluations": 10},
        "search": {"trials": 16 if name == "cnn" else 32},
    }


def on_a_table(rows: int, name: str, classes: int) -> dict[str, Any]:
    """A table's features lie in [-1, 1] already. Standardised, a rare category would be huge."""
    linear, width = name == "linear", min(max(32, 2 * classes), 256)
    return {
        "model": {"name": name, "standardize": False} | ({} if linear else {"width": width}),
        "optimizer": {
            "name": "adam",
            "lr": _span(3e-3, 0.2, 0.03) if linear else _span(2e-3, 3e-2, 1e-2),
            "weight_decay": _span(1e-5, 0.1 if linear else 1e-2, 1e-3),
            "schedule": "cosine",
        },
        "training": _steps(rows, 512, 10, 400, 3000),
        "search": {"trials": 32},
    }


def on_trees(dataset: Dataset, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """More rows bear larger trees, and more of them, and need fewer trials to choose among."""
    rows = dataset.rows("train")
    leaves = min(max(round(math.sqrt(rows) / 10), 6), 48)
    # Balanced batches already put the threshold where a mean over their groups is highest.
    by_mean = str(overrides.get("search.select")).endswith("mean")
    return {
        "model": {
            "name": TREES,
            "leaves": {"int": [leaves // 2, 2 * leaves], "default": leaves},
            "tune_threshold": len(dataset.manifest.classes) == 2 and not by_mean,
        },
        "optimizer": {
            "lr": _span(0.03, 0.2, 0.08) if rows < _FEW_ROWS else _span(0.1, 0.25, 0.15),
            "weight_decay": _span(0.3, 30 if rows < _FEW_ROWS else 10, 2),
        },
        "training": {"steps": 100 if rows < _MANY_ROWS else 150, "evaluations": 5},
        "search": {"trials": 12 if rows < _FEW_ROWS else 5},
    }


def _fine_tuning(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    part = {key: overrides.get(f"model.{key}") for key in ("train_layers", "lora")}
    return {
        "model": {"name": name} | {key: value for key, value in part.items() if value},
        "optimizer": {
            "name": "adamw",
            "lr": partial_rate(overrides) or _span(2e-6, 5e-5, 1e-5),
            "weight_decay": _span(1e-3, 1, 0.01),
            "schedule": "linear",
        },
        "training": {"epochs": 3, "batch_size": 32},
        "search": {"trials": 6},
    }


def choose_model(dataset: Dataset, gpus: int, overrides: Mapping[str, Any]) -> Choice:
    """The model with its ranges. On a table, `better_model` may yet put trees in its place."""
    name, backbone = (
        value if isinstance(value := overrides.get(key), str) else None
        for key in ("model.name", "embed.backbone")
    )
    if name == TREES:
        frozen = choose_model(dataset, gpus, {**overrides, "model.name": "linear"}).sections
        sections = {"embed": frozen["embed"]} if "embed" in frozen else {}
        sections |= on_trees(dataset, overrides)
        sections["model"] |= {"view": view} if (view := frozen["model"].get("view")) else {}
        return Choice(sections, f"{TREES}, as asked")
    manifest, rows = dataset.manifest, dataset.rows("train")
    kind = manifest.inputs.kind
    if kind in _FROZEN and not (name or backbone) and partial_rate(overrides):
        name = (_FINE_TUNED if gpus else _FROZEN)[kind]
    if kind in _FROZEN and not (name or backbone) and gpus and rows >= _ROWS_TO_FINE_TUNE:
        name = _FINE_TUNED[kind]
        reason = f"{name}, fine-tuned, since there is a GPU and there are {rows:,} training rows"
        return Choice(_fine_tuning(name, overrides), reason)
    if name and name not in OWN_MODELS and not is_plugin(name) and not backbone:
        return Choice(_fine_tuning(name, overrides), f"{name}, fine-tuned")
    if kind != "features" and (backbone or (kind in _FROZEN and name in (None, *HEADS))):
        model, reason = {"name": name or "linear"}, "as asked"
        if backbone is None:
            backbone = _FROZEN[kind]
            lack = "more training rows" if gpus else "a GPU"
            reason = f"since fine-tuning needs {lack}. Set embed.backbone to use another backbone"
            if kind == "text":
                model["view"] = "mean_token"
                reason += ", which you should do if the text is not in English"
        sections = {"embed": {"backbone": backbone}, "model": model, **_on_backbone_features(rows)}
        return Choice(sections, f"{model['name']} on frozen features of {backbone}, {reason}")
    if kind == "features" and "backbone" in manifest.origin:
        model = {"name": name or "linear"}
        reason = f"{model['name']}, on the features of {manifest.origin['backbone']}"
        return Choice({"model": model, **_on_backbone_features(rows)}, reason)
    if name:
        reason = "as asked"
    elif kind == "features":
        name = "mlp" if rows >= _ROWS_FOR_A_HIDDEN_LAYER else "linear"
        reason = f"for {rows:,} training rows of {dataset.shape[0]:,} features"
    else:
        name = "cnn" if gpus else "mlp"
        reason = f"for small images {'with' if gpus else 'without'} a GPU"
    if is_table(dataset) and name != "cnn":
        return Choice(on_a_table(rows, name, len(manifest.classes)), f"{name}, {reason}")
    return Choice({"model": {"name": name}, **_from_scratch(rows, name)}, f"{name}, {reason}")


def is_table(dataset: Dataset) -> bool:
    return bool((steps := dataset.manifest.preprocessing) and steps.features)


def _several(codes: np.ndarray | None) -> bool:
    return codes is not None and len(np.unique(codes[codes >= 0])) > 1


def can_infer_groups(dataset: Dataset, model: Choice) -> bool:
    """Whether there are vectors to infer them from, or a backbone to give some."""
    backbone = ModelSettings(name=model.sections["model"]["name"]).is_backbone
    return backbone or "embed" in model.sections or dataset.manifest.inputs.kind not in _FROZEN


def choose_methods(train: Labels, infers: bool) -> Choice:
    """The likeliest to win comes first, since `train` takes that one, and so does a tie."""
    methods: dict[str, Any] = {}
    # Weighted by its rows, a rare class would be the worst group whatever its attribute.
    rcsv = {"lambda": _span(0.1, 30, 1), "class_weights": "uniform"}
    support = Support.of(train, "attribute")
    if train.attribute is not None and _several(train.attribute) and not support.is_blind:
        methods = {"group_dro": {}, "ermrs_yz": {}, "rcsv": rcsv}
        known = float((train.attribute >= 0).mean())
        reason = "the training rows have attributes"
        if known < 0.5 or not support.is_enough:
            by_class: dict[str, Any] = {"ermrs_y": {}}
            methods = methods | by_class if support.is_enough else by_class | methods
            reason = f"only {known:.1%} of the training rows have attributes"
    else:
        methods = {"ermrs_y": {}, "rcsv_u": {"class_weights": "uniform"}}
        reason = "the training rows have no attribute that splits them into groups"
        if _several(train.attribute):
            reason = "one class has no training rows with an attribute"
        if infers:
            inferred = {"groups": "weak_view"}
            methods |= {"ermrs_yz": inferred, "rcsv": rcsv | inferred}
    if _several(train.environment) and not Support.of(train, "environment").is_blind:
        methods["vrex"] = {}
        reason += ", and the rows come from several environments"
    methods["erm"] = {}
    if inferring := [name for name, study in methods.items() if "groups" in study]:
        reason += f". For {' and '.join(inferring)}, a weak model infers the groups"
    return Choice({"methods": methods}, f"{', '.join(methods)}, since {reason}")


def suited_to_folds(methods: Choice, folds: FoldSettings, dataset: Dataset) -> Choice:
    """A method that compares environments needs two in every training, whichever are left out."""
    studies = {k: v for k, v in methods.sections["methods"].items() if k not in ("vrex", "erm")}
    reason = "a fold trains on too few environments to compare them"
    if (folds.count or len(dataset.manifest.environments)) > 2 + folds.leaves_one_out:
        studies.pop("rcsv_u", None)
        studies |= {name: {} for name in ("group_dro", "vrex", "mixup") if name not in studies}
        reason = "each fold trains on several environments"
    studies["erm"] = {}
    return Choice({"methods": studies}, f"{', '.join(studies)}, since {reason}")


def suited_to_trees(methods: Choice, overrides: Mapping[str, Any]) -> Choice:
    """The same studies, with the trees' ranges. ERM stays a plain model.

    On group-balanced batches alone, trees would spend their splits on a small group's few rows.
    """
    ranges: dict[str, dict[str, Any]] = {
        "erm": {"model": {"tune_threshold": False}},
        "group_dro": {"sampler": "class_balanced"},
        "rcsv": {"risk_sampler": "class_balanced"},
        "rcsv_u": {"risk_sampler": "class_balanced"},
    }
    if overrides.get("search.select") == "accuracy":
        # RCSV's penalty is equalised odds as a loss, so it gets the larger search.
        ranges["rcsv"] |= {
            "lambda": _span(0.3, 2, 0.8),
            "rho": 0.5,
            "risk_sampler": "uniform",
            "class_weights": "train",
            "training": {"steps": 400, "evaluations": 5},
            "search": {"trials": 10},
        }
    family = family_of(ModelSettings(name=TREES))
    suited = {
        name: study | family.method_defaults(name) | ranges.get(name, {})
        for name, study in methods.sections["methods"].items()
    }
    return Choice({"methods": suited}, methods.reason)


def with_logistic(methods: Choice, model: Choice, dataset: Dataset) -> Choice:
    """Add the head that is taken where validation is too easy to choose among the others."""
    frozen = "embed" in model.sections or "backbone" in dataset.manifest.origin
    linear = frozen and model.sections["model"]["name"] == "linear"
    if not linear or dataset.rows("train") > _ROWS_FOR_LOGISTIC:
        return methods
    study = {
        "model": {"standardize": False},
        "optimizer": {"lr": 1e-3, "weight_decay": 0},
        "search": {"trials": 1},
    }
    reason = f"{methods.reason}. logistic is added, in case validation is too easy to choose by"
    return Choice({"methods": methods.sections["methods"] | {"logistic": study}}, reason)


def choose_rule(validation: Labels, infers: bool, by_domain: bool = False) -> Choice:
    """`infers` says whether any study infers groups, and `by_domain` whether folds are domains."""
    sections: dict[str, Any] = {}
    kinds = ("identity", "attribute", "environment")
    support = {needs: Support.of(validation, needs) for needs in kinds}
    by_attribute = support["attribute"].is_enough
    if support["identity"].is_enough and _measurable(validation.identity_groups().sum(-1)):
        rule, reason = "worst_identity_group", "since the validation rows have identities"
    elif by_attribute:
        rule, reason = _worst_or_mean(validation.group_counts(), "group", "attributes")
    elif by_domain and not _rare(validation):
        rule, reason = "accuracy", "as in DomainBed"
    elif support["environment"].is_enough and _has_environments(validation):
        rule, reason = "worst_environment", "since the validation rows have environments"
    else:
        few = [f"too few known {needs} values" for needs in kinds if support[needs].known.any()]
        lack = " and ".join(few) or "no attributes"
        rule, reason = _worst_or_mean(validation.class_counts(), "class", lack)
        if infers:
            reason += f". If the inferred groups show no shortcut, {rule} is used instead"
            rule, sections = "inferred_groups", {"inference": {"fallback": rule}}
    if _rare(validation):
        positive = positive_class(validation.classes, validation.class_counts(), None) or 0
        share = validation.class_counts()[positive] / len(validation)
        ranking = "worst_auroc" if by_attribute else "auroc"
        reason += (
            f". '{validation.classes[positive]}' is only {share:.1%} of the rows. If you need a "
            f"ranking rather than a yes or no, set search.select={ranking}"
        )
    return Choice({"search": {"select": rule}, **sections}, f"{rule}, {reason}")


def _measurable(counts: np.ndarray) -> bool:
    return bool(counts[counts > 0].min() >= MEASURABLE_ROWS)


def _has_environments(validation: Labels) -> bool:
    """An environment's accuracy hardly counts a rare class, so that is judged by class instead."""
    codes = validation.environment
    if codes is None or not _several(codes) or _rare(validation):
        return False
    return _measurable(np.bincount(codes[codes >= 0]))


def _worst_or_mean(counts: np.ndarray, cell: str, known: str) -> tuple[str, str]:
    if _measurable(counts):
        return f"worst_{cell}", f"since the validation rows have {known}"
    smallest = int(counts[counts > 0].min())
    rows = f"{smallest} row{'s' * (smallest > 1)}"
    return (
        f"{cell}_mean",
        f"since one {cell} has only {rows} in validation, too few to select by the worst {cell}",
    )


def _rare(labels: Labels) -> bool:
    counts = labels.class_counts()
    return len(counts) == 2 and 0 < counts.min() < _RARE * len(labels)
