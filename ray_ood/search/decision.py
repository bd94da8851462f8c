"""Turns a winner's logits into its decision and its metrics. No model is run here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ray_ood.config.sections import DecisionSettings, ThresholdMetric
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import FEWEST_JUDGED, Labels
from ray_ood.errors import UserError
from ray_ood.evaluation.anonymity import shareable_labels
from ray_ood.evaluation.calibration import fit_calibration
from ray_ood.evaluation.environments import across_environments
from ray_ood.evaluation.fairness import GAP_NAMES, RATES_OF_GAPS, gap_summary, outcome_cells
from ray_ood.evaluation.metrics import Metrics, Scores, average
from ray_ood.evaluation.positives import Detection, positive_class
from ray_ood.evaluation.selection import RULES, Rule
from ray_ood.evaluation.thresholds import (
    best_threshold,
    threshold_reaching,
    thresholds_by_attribute,
)
from ray_ood.io.events import note
from ray_ood.models.decision import AttributeThresholds, Decision
from ray_ood.runs.experiment import Experiment

# By seed, the saved model's first, and then by split.
Logits = Mapping[int, Mapping[str, np.ndarray]]


def positive_of(asked: DecisionSettings, dataset: Dataset) -> int | None:
    counts = dataset.labels("train").class_counts()
    return positive_class(dataset.manifest.classes, counts, asked.positive)


def rule_of(experiment: Experiment, dataset: Dataset) -> Rule:
    """The experiment's selection rule, with its limit and its positive class."""
    limit = {str(gap): most for gap, most in (experiment.search.limit or {}).items()}
    positive = positive_of(experiment.decision, dataset)
    return replace(RULES[experiment.search.select or ""], limit=limit, positive=positive)


def check_limit(rule: Rule, dataset: Dataset) -> None:
    """Refuse a limit on a gap that the validation rows cannot measure."""
    labels, name = dataset.labels("validation"), dataset.manifest.name
    if not rule.limit:
        return
    if labels.attribute is None:
        raise UserError(
            f"search.limit needs the attribute of validation rows, which {name} lacks. "
            "Prepare the data with --attribute."
        )
    if rule.positive is None:
        raise UserError(
            f"search.limit needs one positive class, and {name} has {len(labels.classes)} classes. "
            "Name it with decision.positive=CLASS."
        )
    measured = gap_summary(labels.label, labels, rule.positive)
    for gap in (gap for gap in rule.limit if gap not in measured):
        raise UserError(
            f"The validation rows of {name} cannot measure {GAP_NAMES[gap]}, since fewer than two "
            "attributes have the rows for it. Leave it out of search.limit."
        )
    _warn_of_few_rows(rule, shareable_labels(dataset)["validation"])


def _warn_of_few_rows(rule: Rule, labels: Labels) -> None:
    """A rate of a handful of rows moves in steps that are wider than the limit."""
    cell = outcome_cells(labels, rule.positive or 0)
    negatives, positives = (
        np.bincount(cell[cell >= 0], minlength=2 * len(labels.attributes)).reshape(-1, 2).T
    )
    rows = {
        "true_positive": positives,
        "false_positive": negatives,
        "selection": positives + negatives,
    }
    counts = np.array([rows[rate] for gap in rule.limit for rate in RATES_OF_GAPS[gap]])
    fewest = np.where(counts > 0, counts, FEWEST_JUDGED).min(0)
    if fewest.min() < FEWEST_JUDGED:
        note(
            f"Warning: a rate of the attribute '{labels.attributes[fewest.argmin()]}' rests on "
            f"{fewest.min()} validation row(s), so a useful model will hardly keep search.limit. "
            "Merge that attribute with another, or give validation more rows."
        )


def check_decision(asked: DecisionSettings, select: str, dataset: Dataset) -> None:
    """Refuse, before any trial, a rule or a threshold that the validation rows cannot bear out."""
    positive_of(asked, dataset)
    labels, name = dataset.labels("validation"), dataset.manifest.name
    if RULES[select].ranks:
        counts = labels.group_counts() if select == "worst_auroc" else labels.class_counts()
        if not ((counts > 0).sum(0) > 1).any():
            among = " with the same attribute" if select == "worst_auroc" else ""
            raise UserError(
                f"{select} needs validation rows of two classes{among}, which {name} lacks. "
                "Set search.select to worst_class."
            )
    if asked.cut is None:
        return
    if len(labels.classes) != 2:
        raise UserError(
            f"decision.{asked.cut} is for two classes, and {name} has {len(labels.classes)}. "
            "Leave it out."
        )
    if not isinstance(asked.threshold, float) and not labels.class_counts().all():
        raise UserError(
            f"The validation rows of {name} are all of one class, so no threshold can be fitted. "
            "Set decision.threshold to a probability."
        )


def fit_decision(
    asked: DecisionSettings, rule: Rule, logits: np.ndarray, labels: Labels
) -> Decision:
    """A threshold that is fitted for a metric keeps within the rule's limit, if any can."""
    scale, bias, positive = 1.0, tuple[float, ...](), rule.positive
    if asked.calibrate:
        scale, bias = fit_calibration(logits, labels.label, labels.weight)
    decision = Decision(scale=scale, bias=bias, positive=positive)
    if asked.cut is None or positive is None:
        return decision
    probability = decision.probabilities(logits)[:, positive]
    threshold = getattr(asked, asked.cut)
    if threshold == "per_attribute":
        return _per_attribute(decision, rule, logits, labels)
    if isinstance(threshold, str):
        threshold = best_threshold(probability, labels, positive, threshold, rule.limit)
    elif asked.cut != "threshold":
        threshold = threshold_reaching(probability, labels, positive, asked.cut, threshold)
    return decision.model_copy(update={"threshold": threshold})


def _per_attribute(decision: Decision, rule: Rule, logits: np.ndarray, labels: Labels) -> Decision:
    """The thresholds serve the rule's own metric where they can, and else the worst group."""
    positive = decision.positive or 0
    metric = rule.name if rule.name in get_args(ThresholdMetric) else "worst_group"
    fitting = decision.probabilities(logits)[:, positive], labels, positive, metric, rule.limit
    thresholds = thresholds_by_attribute(*fitting)
    own = AttributeThresholds(thresholds=thresholds) if thresholds else None
    return decision.model_copy(update={"threshold": best_threshold(*fitting), "per_attribute": own})


def fit_and_score(
    asked: DecisionSettings, logits: Logits, dataset: Dataset, rule: Rule
) -> tuple[Decision, dict[str, Any]]:
    """The saved model's decision, and the metrics of `winner.json`. Each seed is fitted anew."""
    positive = positive_of(asked, dataset)
    rule, labels = replace(rule, positive=positive), shareable_labels(dataset)
    entities = {split: dataset.entities(split) for split in labels}
    # A saved model names the attributes that have a threshold, so a rare one gets none.
    pairs = enumerate(
        zip(labels["validation"].attributes, dataset.manifest.attributes, strict=True)
    )
    rare = {code for code, (shown, name) in pairs if shown != name}
    decisions = {
        seed: fit_decision(asked, rule, by_split["validation"], labels["validation"]).without(rare)
        for seed, by_split in logits.items()
    }
    saved, *fresh = (_metrics(decisions[seed], logits[seed], labels, entities) for seed in logits)
    first, *others = logits
    decision = decisions[first]
    described: dict[str, Any] = {
        "asked": asked.model_dump(exclude_defaults=True),
        "positive": None if positive is None else dataset.manifest.classes[positive],
        "threshold": decision.turning_point() if len(labels["train"].classes) == 2 else None,
    }
    if own := decision.per_attribute:
        manifest = dataset.manifest
        columns = manifest.origin.get("attribute") or ["attribute"]
        names = {code: manifest.attributes[code] for code in own.thresholds}
        unknown = tuple(manifest.origin.get("unknown", ()))
        own = own.model_copy(update={"columns": tuple(columns), "names": names, "unknown": unknown})
        decision = decision.model_copy(update={"per_attribute": own})
        thresholds = {names[code]: value for code, value in own.thresholds.items()}
        described |= {"thresholds": thresholds, "attribute_columns": columns}
    limit = (
        {"limit": dict(rule.limit), "within_limit": rule.is_within_limit(saved["validation"])}
        if rule.limit
        else {}
    )
    return decision, {
        "decision": described,
        **limit,
        **{split: average([run[split] for run in fresh or [saved]]) for split in saved},
        "seeds": [{"seed": seed, **run} for seed, run in zip(others, fresh, strict=True)],
        "saved": saved,
    }


def _metrics(
    decision: Decision,
    logits: Mapping[str, np.ndarray],
    labels: Mapping[str, Labels],
    entities: Mapping[str, np.ndarray],
) -> dict[str, Metrics]:
    train_groups, metrics = labels["train"].group_counts(weighted=True), {}
    for split, values in logits.items():
        prediction = decision.decide(values, labels[split].attribute)
        probabilities = decision.probabilities(values)
        metrics[split] = Scores(values, labels[split], train_groups, prediction).metrics()
        detection = Detection(
            labels[split], prediction, decision.positive, probabilities, entity=entities[split]
        )
        metrics[split] |= detection.metrics()
    if across := across_environments(metrics):
        metrics["all_environments"] = across
    return metrics
