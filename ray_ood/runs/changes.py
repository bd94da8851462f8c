"""How a study may change between two commands, and what its earlier trials then count for."""

from dataclasses import replace
from typing import Any

from ray_ood.config.plugins import is_plugin
from ray_ood.runs.records import Record
from ray_ood.training.idle import idle_settings
from ray_ood.training.study import Params, Study


def differing(before: Study, now: Study) -> list[str]:
    """The settings whose value or range differs."""
    old, new = before.space(), now.space()
    return [key for key in old | new if old.get(key) != new.get(key)]


def objection(before: Study, now: Study, asked: list[Params]) -> str | None:
    """The change that makes `now` another study, if any. `asked` are the trials of `before`.

    A range may change freely. A fixed value must be one that a trial has had, since otherwise a
    forgotten override would rule out every trial.
    """
    old, new = before.space(), now.space()
    for key in differing(before, now):
        had = [(_values(before) | before.changed | params).get(key) for params in asked]
        if key in now.ranges:
            # The trials of a user's own model cannot be repeated without its code.
            is_allowed = all(value in now.ranges[key] for value in had if is_plugin(value))
        else:
            is_allowed = new.get(key) in had and not any(map(is_plugin, set(had) - {new.get(key)}))
        if not is_allowed:
            return f"{key} was {old.get(key)}, and is now {new.get(key)}"
    return None


def continued(before: Study, now: Study) -> Study:
    """`now`, with all that it must remember to go on from the trials of `before`."""
    values = _values(before)
    changed = {key: values.get(key) for key in differing(before, now)}
    return replace(now, changed=changed | before.changed, first=now.first or before.first)


def _values(study: Study) -> Params:
    """The settings that have no range."""
    values = {key: value for key, value in study.space().items() if key not in study.ranges}
    training = next(study.extremes()).training
    if not training.epochs and "training.steps" not in study.ranges:
        values["training.steps"] = training.total_steps(rows=0)
    return values


def history(study: Study) -> dict[str, Any]:
    """What `run.json` keeps of a study beside its entry."""
    return {key: kept for key, kept in (("changed", study.changed), ("first", study.first)) if kept}


class Space:
    """Reads a study's trials in the light of its present ranges."""

    def __init__(self, study: Study) -> None:
        self.study = study
        values = _values(study) if study.changed else {}
        # Every new trial names these, so that it stays right through any later change.
        self.named = {key: values.get(key) for key in study.changed if key not in study.ranges}

    def completed(self, params: Params) -> Params:
        """With the value of each setting that was fixed when the trial was asked for."""
        changed, ranges = self.study.changed, self.study.ranges
        params = params | {key: was for key, was in changed.items() if key not in params}
        # A value that the trial never read, such as a linear model's width, rules nothing out.
        if outside := [key for key in changed if key in ranges and params[key] not in ranges[key]]:
            idle = idle_settings(self.study.trial(params))
            params |= {key: ranges[key].values[0] for key in outside if key in idle}
        return params

    def holds(self, params: Params) -> bool:
        params, ranges = self.completed(params), self.study.ranges
        return all(
            params[key] in ranges[key] if key in ranges else params[key] == self.named[key]
            for key in self.study.changed
        )

    def judged(self, record: Record) -> Record:
        if not self.study.changed:
            return record
        return replace(
            record, params=self.completed(record.params), eligible=self.holds(record.params)
        )
