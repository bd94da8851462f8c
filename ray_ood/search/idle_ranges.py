"""Keeps a search from spending its trials on a setting that does nothing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ray_ood.config.plugins import explained
from ray_ood.config.settings import Range
from ray_ood.data.dataset import Dataset
from ray_ood.errors import UserError
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.training.idle import always_idle, idle_settings
from ray_ood.training.study import Study
from ray_ood.training.trial import SECTIONS


@explained()
def without_idle_ranges(
    experiment: Experiment, dataset: Dataset, run: Run, restart: Collection[str] = ()
) -> Experiment:
    """Refuse a range that does nothing in any study that has it.

    Where it is a default, or is shared with a study that needs it, the setting is only fixed at
    its default. A study that the run holds goes on searching whatever it began with.
    """
    kind = "features" if experiment.embed else dataset.manifest.inputs.kind
    stored = {name: study for name, study in run.studies().items() if name not in restart}
    every = {study.name: study for study in (*experiment.in_file, *experiment.studies)}
    idle = {name: always_idle(study, kind) for name, study in every.items()}
    used = {
        (key, span)
        for study in every.values()
        for key, span in study.ranges.items()
        if key not in idle[study.name]
    }
    studies = []
    for study in experiment.studies:
        begun = stored[study.name].ranges if study.name in stored else {}
        keys = [key for key in study.ranges if key in idle[study.name] and key not in begun]
        for key in keys:
            if (key, study.ranges[key]) not in used and _was_asked_for(study, key, kind):
                raise _refusal(study.name, key, idle[study.name][key])
        defaults = study.defaults()
        fixed = study.fixed | {key: defaults[key] for key in keys}
        ranges = {key: span for key, span in study.ranges.items() if key not in keys}
        studies.append(replace(study, fixed=fixed, ranges=ranges))
    _check_grids([study for study in studies if study.name not in stored], idle)
    return replace(experiment, studies=studies)


def _was_asked_for(study: Study, key: str, kind: str) -> bool:
    """Not so for a default range, nor for a shared one that only this method has no use for."""
    trial, (section, dot, name) = next(study.extremes()), key.partition(".")
    default = (SECTIONS[section] if dot else trial.method.Config).default_ranges().get(name or key)
    if default and Range.parse(default, key) == study.ranges[key]:
        return False
    return not dot or key in idle_settings(replace(trial, method_name="erm"), kind)


def _check_grids(studies: list[Study], idle: Mapping[str, Mapping[str, str]]) -> None:
    """A grid over such a setting would run one search several times."""
    grids = defaultdict(list)
    for study in studies:
        if study.name.endswith("]"):
            grids[study.name.partition("[")[0]].append(study)
    for name, cells in grids.items():
        for key, reason in idle[cells[0].name].items():
            varies = len({cell.fixed.get(key) for cell in cells}) > 1
            if varies and f"{key}=" in cells[0].name and all(key in idle[c.name] for c in cells):
                raise _refusal(name, key, reason)


def _refusal(study: str, key: str, reason: str) -> UserError:
    return UserError(
        f"{study} searches '{key}', which does nothing there: {reason}. "
        "Leave it out, or give it one value."
    )
