"""Chooses the settings of a study's next trials, and never the same configuration twice."""

import itertools
import math
from collections.abc import Hashable, Iterator

from ray_ood.config.sections import SearchSettings
from ray_ood.config.settings import Range
from ray_ood.runs.changes import Space
from ray_ood.runs.trial_log import TrialLog
from ray_ood.search import optuna_study
from ray_ood.search.priors import prior_points
from ray_ood.training.idle import idle_settings
from ray_ood.training.study import Params, Study

# A changed range is probed until no more than this share of it, at either end, is untried.
_UNTRIED_SHARE = 0.15


class Proposer:
    """Its answers follow from the run's folder alone, so an interruption changes none of them."""

    def __init__(self, study: Study, trial_log: TrialLog, search: SearchSettings) -> None:
        self.study, self.trial_log, self.seed = study, trial_log, search.seed
        self.space = Space(study)
        self.wanted = study.search.trials or search.trials
        idle = [idle_settings(trial).keys() & study.ranges.keys() for trial in study.extremes()]
        self._may_idle = any(idle)
        asked = trial_log.asked
        self._seen = {self._identity(params) for params in asked if self.space.holds(params)}
        # All that is left of the space, if the budget covers it.
        self._rest = self._untried(max(0, self.wanted - len(asked)))
        self.budget = self.wanted
        if self._rest is not None:
            self.budget = min(self.wanted, len(asked) + len(self._rest))

    def next(self, most: int) -> list[Params]:
        """The points of the next trials, which the caller must then ask its log for."""
        asked = self.trial_log.asked
        count = min(most, self.budget - len(asked))
        if self._rest is not None:
            points, self._rest = self._rest[:count], self._rest[count:]
            return [point | self.space.named for point in points]
        records = self.trial_log.records
        ended = {record.number for record in records}
        probes = itertools.islice(self._probes(asked), math.ceil(count / 2))
        # Another run's best settings say more than the priors. Trial 0 takes the defaults.
        priors = [] if self.study.first else prior_points(self.study, self.wanted // 3)
        points = optuna_study.ask(
            self.study,
            records,
            len(asked),
            count,
            self.seed,
            pending=[params for number, params in enumerate(asked) if number not in ended],
            queued=[*self._first(asked), *probes],
            priors=priors[max(0, len(asked) - 1) :],
            claim=self._claim,
        )
        return [point | self.space.named for point in points]

    def _identity(self, params: Params) -> Hashable:
        """Equal for points that differ only in settings which do nothing there."""
        idle = idle_settings(self.study.trial(params)) if self._may_idle else {}
        return tuple((key, params[key]) for key in self.study.ranges if key not in idle)

    def _claim(self, point: Params) -> bool:
        """Whether the point is new. From now on it is not."""
        is_new = (identity := self._identity(point)) not in self._seen
        self._seen.add(identity)
        return is_new

    def _untried(self, most: int) -> list[Params] | None:
        """Every configuration that no trial has, unless there are more than `most`."""
        found: dict[Hashable, Params] = {}
        for point in self._points():
            if point is None:
                return None
            if (identity := self._identity(point)) not in self._seen:
                found.setdefault(identity, point)
            if len(found) > most:
                return None
        first = list(self._first([]))
        return sorted(found.values(), key=lambda p: [not f.items() <= p.items() for f in first])

    def _points(self) -> Iterator[Params | None]:
        """The points of the space. None stands for the endless ones of a continuous range."""
        ranges = self.study.ranges
        options = {key: span.options() or span.values[:1] for key, span in ranges.items()}
        continuous = {key for key, span in ranges.items() if span.options() is None}
        for values in _product(list(options.values())):
            point = dict(zip(options, values, strict=True))
            is_endless = continuous and continuous - idle_settings(self.study.trial(point)).keys()
            yield None if is_endless else point

    def _first(self, asked: list[Params]) -> Iterator[Params]:
        """The settings from another run that fit the ranges, and are yet to be tried."""
        ranges = self.study.ranges
        for point in self.study.first:
            fits = all(key in ranges and value in ranges[key] for key, value in point.items())
            if fits and not any(point.items() <= params.items() for params in asked):
                yield point

    def _probes(self, asked: list[Params]) -> Iterator[Params]:
        """The best trial, moved into each part of a changed range that no trial has reached.

        TPE stays near its best trials, so after many of them it would be slow to go there.
        """
        if not self.study.changed or (best := self.trial_log.best) is None:
            return
        ranges, inside = self.study.ranges, list(filter(self.space.holds, asked))
        point = {key: best.params[key] for key in ranges}
        for key in (key for key in ranges if key in self.study.changed):
            for value in _unreached(ranges[key], [params[key] for params in inside]):
                yield point | {key: value}


def _product(options: list[range | tuple[object, ...]]) -> Iterator[tuple[object, ...]]:
    """`itertools.product`, which would first copy a range of a billion whole numbers."""
    if not options:
        yield ()
        return
    for value in options[0]:
        yield from ((value, *rest) for rest in _product(options[1:]))


def _unreached(span: Range, tried: list[object]) -> list[object]:
    """The options that were not tried, or the middle of each long untried end of an interval."""
    if span.kind == "choice":
        return [option for option in span.values if option not in tried]
    shares = [span.share(value) for value in tried]
    gaps = [(max(shares), 1.0), (0.0, min(shares))]
    middles = [span.at((low + high) / 2) for low, high in gaps if high - low > _UNTRIED_SHARE]
    return [value for value in middles if value not in tried]
