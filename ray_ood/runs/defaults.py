"""Defaults that have changed since a release. A stored run goes on with those it began with."""

from collections.abc import Mapping
from dataclasses import replace

from ray_ood.io.events import note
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
