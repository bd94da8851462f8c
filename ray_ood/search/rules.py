"""Settles a run's selection rule and its `decision`, from the request and the stored run."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ray_ood.config.sections import CUTS, DecisionSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.anonymity import shareable_labels
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.support import Support, unmeasured
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note
from ray_ood.runs.experiment import Experiment, read_own
from ray_ood.runs.run import Run
from ray_ood.runs.winners import read_winner


def with_rule(
    experiment: Experiment, dataset: Dataset, run: Run, restart: Collection[str] = ()
) -> Experiment:
    """Check the selection rule against the validation rows, or choose one that they support.

    A run that is continued keeps the rule that it began with, however few rows support it.
    """
    labels, stored = shareable_labels(dataset), run.stored()
    continued = stored.get("studies", {}).keys() - set(restart)
    begun = stored["identity"]["search.select"] if continued else None
    support = {name: Support.of(labels["validation"], rule.needs) for name, rule in RULES.items()}
    possible = [name for name in RULES if support[name].known.any()]
    usable = [name for name in possible if not support[name].is_blind or name == begun]
    select, fallback = experiment.search.select, experiment.inference.fallback
    if fallback and fallback not in (plain := [n for n in usable if not RULES[n].inferred]):
        raise unknown("rule for this data", fallback, plain, "inference.fallback")
    if select is None:
        select = next(name for name in possible if support[name].is_enough)
        select = begun if begun == possible[0] else select
        if select != possible[0]:
            few = support[possible[0]].share("validation", RULES[possible[0]].needs or "")
            note(f"Selecting by {select}, since {few}.")
    needs = RULES[select].needs or ""
    if select not in usable:
        raise UserError(
            f"The selection rule {select} {_lack(support[select], needs, dataset)}. "
            f"Set search.select to one of: {', '.join(usable)}."
        )
    if not support[select].is_enough:
        few = support[select].share("validation", needs)
        note(f"Warning: {few}, and {select} selects models by those rows alone.")
    _check_threshold(experiment, labels["validation"], dataset)
    for text in unmeasured(labels):
        note(f"Warning: {text}")
    return replace(experiment, search=experiment.search.model_copy(update={"select": select}))


def _check_threshold(experiment: Experiment, validation: Labels, dataset: Dataset) -> None:
    threshold, support = experiment.decision.threshold, Support.of(validation, "attribute")
    if not experiment.decision.reads_attribute or support.is_enough:
        return
    if support.is_blind:
        raise UserError(
            f"The threshold {threshold} {_lack(support, 'attribute', dataset)}. "
            "Set decision.threshold to worst_class or class_mean."
        )
    few = support.share("validation", "attribute")
    note(f"Warning: {few}, and the threshold {threshold} is fitted on those rows alone.")


def _lack(support: Support, needs: str, dataset: Dataset) -> str:
    if not support.known.any():
        return f"needs the {needs} of validation rows, which {dataset.manifest.name} lacks"
    unseen = int((support.rows * (support.known == 0)).argmax())
    return (
        f"needs the {needs} of validation rows of every class, but "
        f"{support.share('validation', needs)}, and none of those is of the class "
        f"'{dataset.manifest.classes[unseen]}'"
    )


def _changed(decision: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Each way of setting the threshold replaces the others."""
    replaced = CUTS if any(changes.get(key) is not None for key in CUTS) else ()
    return {key: value for key, value in decision.items() if key not in replaced} | dict(changes)


def _remembered(run: Run, stored: Mapping[str, Any]) -> dict[str, Any]:
    if "decision" in stored:
        return dict(stored["decision"])
    # A run of format 1 has it only in its winners, and in its copy of the latest experiment.
    for study in stored["studies"]:
        try:
            winner = read_winner(run.winner(study)) or {}
        except DamagedFile:
            continue
        if (asked := winner.get("decision", {}).get("asked")) is not None:
            return dict(asked)
    return dict((read_own(run.folder) or {}).get("decision", {}))


def with_decision(experiment: Experiment, run: Run) -> Experiment:
    """The run's decision, changed by the overrides and by what is new in the experiment's file.

    A file that says what it said before asks for nothing, so it does not undo an override.
    """
    if not (stored := run.stored()):
        return experiment
    before = stored.get("decision_in_file", {})
    in_file = experiment.decision_in_file
    news = {key: value for key, value in in_file.items() if before.get(key, ...) != value}
    decision = _changed(_remembered(run, stored), news)
    for key, value in experiment.decision_overrides.items():
        if key == "decision":
            decision = dict(value or {})
        else:
            decision = _changed(decision, {key.partition(".")[2]: value})
    settings = DecisionSettings.parse(decision, "decision")
    if settings != experiment.decision:
        kept = json.dumps(settings.model_dump(exclude_defaults=True), ensure_ascii=False)
        note(
            f"{run.folder} keeps the decision settings from an earlier command: {kept}. To change "
            "them, add decision.KEY=VALUE to the command, or decision=null for the defaults."
        )
    return replace(experiment, decision=settings, decision_in_file=_changed(before, in_file))
