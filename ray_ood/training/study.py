"""A study: one method, and the values and ranges of all its settings, with those of inference."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import PositiveInt, model_validator

from ray_ood.config.plugins import Plugin
from ray_ood.config.settings import Range, Settings, setting
from ray_ood.errors import unknown
from ray_ood.methods import METHODS
from ray_ood.methods.xrm import TwinSettings
from ray_ood.training.trial import SECTIONS, TrialConfig

Kind = Literal["weak_view", "xrm", "ail"]
KINDS: tuple[str, ...] = get_args(Kind)
# A point of a search space, by dotted key: `lambda`, `optimizer.lr`.
Params = dict[str, Any]


class InferenceSettings(Settings):
    view: str | None = None
    # Gives the views, where the experiment embeds nothing. Default: the first study's model.
    backbone: str | None = None
    select_by: Kind | None = None
    # The rule to select by instead, if the groups mark no shortcut.
    fallback: str | None = None
    # The weak view's head has this weight decay: scikit-learn's 1 / (C * rows).
    decay: float = setting(2.0, gt=0)
    xrm: dict[str, Any] = setting({})
    # Settings of the method `ail`, with any `model`, `optimizer` and `training`.
    ail: dict[str, Any] = setting({})

    @model_validator(mode="after")
    def _known_twins(self) -> Self:
        TwinSettings.parse(self.xrm, "inference.xrm")
        return self


class StudySearch(Settings):
    """A study's own `search`. It is no part of the space, so it may change freely."""

    # Takes the place of the experiment's `search.trials`.
    trials: PositiveInt | None = None


def slug(name: str) -> str:
    """A study's name as a folder's, distinct from every other on any file system."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if dot:
            entry.setdefault(section, {})[name] = value
        else:
            entry[key] = value
    return entry


def method_config(method: str, plugins: Mapping[str, Plugin]) -> type[Settings] | None:
    """None for a user's own method whose file was not run. Its settings are taken as written."""
    kind = plugins[method].load() if method in plugins else METHODS.get(method)
    return None if kind is None else kind.Config


@dataclass(frozen=True)
class Study:
    name: str
    method: str
    fixed: Params
    ranges: dict[str, Range]
    plugins: Mapping[str, Plugin] = field(default_factory=dict)
    search: StudySearch = field(default_factory=StudySearch)
    # The settings that changed after the run began. A trial that does not name one had this value.
    changed: Params = field(default_factory=dict)
    # Points to try before any other, from another run. The sampler fills in what they leave out.
    first: list[Params] = field(default_factory=list)

    def trial(self, params: Params) -> TrialConfig:
        """The configuration at `params`. A range that they leave out takes its default."""
        defaults = {key: r.default for key, r in self.ranges.items() if r.default is not None}
        entry = _nested(self.fixed | defaults | params)
        sections: dict[str, Any] = {
            name: kind.parse(entry.pop(name, {}), name) for name, kind in SECTIONS.items()
        }
        groups = entry.pop("groups", None)
        if groups not in (None, *KINDS):
            raise unknown("way to infer groups", groups, KINDS, f"methods.{self.name}")
        if config := method_config(self.method, self.plugins):
            entry = config.parse(entry, f"methods.{self.name}").model_dump()
        used = (self.method, sections["model"].name)
        plugins = {name: self.plugins[name] for name in used if name in self.plugins}
        return TrialConfig(self.method, entry, **sections, plugins=plugins, groups=groups)

    def random_point(self, generator: np.random.Generator) -> Params:
        return {key: span.at(generator.random()) for key, span in self.ranges.items()}

    def defaults(self) -> Params:
        """The default of each setting that has a range. One with none takes its first value."""
        entry = self.trial({}).entry()
        values = {}
        for key, span in self.ranges.items():
            section, dot, name = key.partition(".")
            value = entry[section].get(name) if dot else entry.get(key)
            values[key] = span.values[0] if value is None else value
        return values

    def extremes(self) -> Iterator[TrialConfig]:
        """Configurations that between them hold both ends, or every option, of each range."""
        first = {key: span.values[0] for key, span in self.ranges.items()}
        yield self.trial(first)
        for key, span in self.ranges.items():
            for value in span.values[1:]:
                yield self.trial(first | {key: value})

    @property
    def start(self) -> str | None:
        """The study from whose saved model this one starts. Asking runs a user's own code."""
        trial = self.trial(self.defaults())
        return trial.method.starts_from(trial.config)

    def points(self, most: int) -> list[Params] | None:
        """Every point of the space, if it has no more than `most`."""
        options = [span.options() for span in self.ranges.values()]
        finite = [values for values in options if values is not None]
        if len(finite) < len(options) or math.prod(map(len, finite)) > most:
            return None
        return [dict(zip(self.ranges, point, strict=True)) for point in itertools.product(*finite)]

    def budget(self, trials: int) -> int:
        """The most trials that it gets when new, if the experiment's `search.trials` is that."""
        trials = self.search.trials or trials
        points = self.points(trials)
        return trials if points is None else len(points)

    def at_defaults(self) -> "Study":
        return replace(self, fixed=self.fixed | self.defaults(), ranges={}, search=StudySearch())

    def space(self) -> Params:
        """Every setting by dotted key, with each range as an experiment file writes it."""
        entry = next(self.extremes()).entry()
        sections = {f"{s}.{key}": value for s in SECTIONS for key, value in entry.pop(s).items()}
        return entry | sections | {key: span.written() for key, span in self.ranges.items()}

    def entry(self) -> dict[str, Any]:
        search = self.search.model_dump(exclude_defaults=True)
        return _nested(self.space()) | ({"search": search} if search else {})
