"""Defaults that have changed since a release. A stored run goes on with those it began with."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ray_ood.io.events import note
from ray_ood.methods.ail_environments import AUTO
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.training.study import Params, Study

# All of these have a default range. A search stores the range, and only `train` stores the default.
FORMER_DEFAULTS: dict[str, Params] = {
    "irm": {"lambda": 100.0},
    "wrm": {"gamma": 0.385},
    "dgbr": {"reconstruction": 10.0, "balance": 1.0, "evenness": 1.0},
}


def at_first_defaults(study: Study, stored: Mapping[str, Study]) -> Study:
    """`study` at its defaults, or at the former ones if the `stored` study of its name has them."""
    now, before = study.at_defaults(), stored.get(study.name)
    if before is None or before.method != study.method:
        return now
    kept = {
        key: value
        for key, value in FORMER_DEFAULTS.get(study.method, {}).items()
        if key in study.ranges
        and study.ranges[key].default is None
        and before.fixed.get(key) == value
    }
    if kept:
        listed = ", ".join(f"{key} {value:g}" for key, value in kept.items())
        note(f"{study.name} keeps {listed}, as when it began. A new --out gets today's defaults.")
    return replace(now, fixed=now.fixed | kept)


def with_first_views(experiment: Experiment, run: Run, restart: Collection[str]) -> Experiment:
    """AIL's `view` was null by default. A stored study that has null keeps it in place of auto."""
    stored = {name: study for name, study in run.studies().items() if name not in restart}

    def kept(study: Study) -> Study:
        if study.method != "ail" or study.name not in stored or study.space()["view"] != AUTO:
            return study
        if stored[study.name].space().get("view", AUTO) is not None:
            return study
        note(f"{study.name} keeps view null, as when it began. A new --out gets today's defaults.")
        return replace(study, fixed=study.fixed | {"view": None})

    return replace(experiment, studies=[kept(study) for study in experiment.studies])
