"""Optuna's view of a study, rebuilt from the trials' records whenever it is needed."""

import contextlib
import itertools
import json
import math
import sqlite3
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ray_ood.config.settings import Range
from ray_ood.runs.records import Record
from ray_ood.search.tpe import BatchTPE
from ray_ood.training.study import Params, Study

_RANDOM_TRIALS = 8
_MOST_EVIDENCE = 128
# TPE steers clear of the points that it has just given, which also adds them to its evidence.
_ASKS_TOGETHER = 64
# In a large search, one fit of TPE gives this many points.
_POINTS_FOR_A_FIT = 16
# Where TPE repeats itself this often, a random point is taken instead.
_ASKS_FOR_A_NEW_POINT = 8
_FEWEST_FOR_IMPORTANCE, _MOST_FOR_IMPORTANCE = 12, 1000


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _distribution(span: Range) -> BaseDistribution:
    if span.kind == "choice":
        return CategoricalDistribution(span.values)
    low, high = span.values
    if span.kind == "int":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=span.kind == "loguniform")


def _distributions(study: Study) -> dict[str, BaseDistribution]:
    return {key: _distribution(span) for key, span in study.ranges.items()}


def _covering(study: Study, records: Sequence[Record]) -> dict[str, BaseDistribution]:
    """Distributions that also hold the trials outside the present ranges."""
    space = _distributions(study)
    for key in study.changed:
        span = study.ranges.get(key)
        had = [*(span.values if span else ()), *(record.params[key] for record in records)]
        values = list(dict.fromkeys(had))
        kinds = set(map(type, values))
        if (span and span.kind == "choice") or not kinds <= {int, float}:
            space[key] = CategoricalDistribution(values or [None])
        elif kinds == {int} and (span is None or span.kind == "int"):
            space[key] = IntDistribution(min(values), max(values))
        elif values:
            log = span is not None and span.kind == "loguniform" and min(values) > 0
            space[key] = FloatDistribution(min(values), max(values), log=log)
    return space


def _frozen(record: Record, space: dict[str, BaseDistribution], failed: TrialState) -> FrozenTrial:
    """A trial's value is its best evaluation, not its last."""
    outcome = record.outcome
    state = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}.get(
        outcome.status, failed
    )
    value = None if outcome.rank is None else outcome.rank[0]
    return optuna.trial.create_trial(
        state=state,
        value=value,
        params=record.params,
        distributions=space,
        intermediate_values={} if value is None else dict(enumerate(outcome.rungs)),
        user_attrs=({"cause": outcome.cause} if outcome.cause else {})
        | ({} if record.eligible else {"eligible": False}),
    )


def _evidence(records: Sequence[Record], generator: np.random.Generator) -> list[Record]:
    """The best trials and a sample of the rest, since TPE refits on them all at every ask."""
    if len(records) <= _MOST_EVIDENCE:
        return list(records)
    ranked = sorted(records, key=lambda record: record.outcome.rank or (-1, -1), reverse=True)
    best = _MOST_EVIDENCE // 8
    rest = generator.choice(np.arange(best, len(ranked)), _MOST_EVIDENCE - best, replace=False)
    return ranked[:best] + [ranked[place] for place in rest]


def _inside(study: Study, params: Params, generator: np.random.Generator) -> Params:
    """The nearest point of the present space, so that a trial outside it still informs TPE.

    An option that was dropped becomes a random one, which favours none of those that are left.
    """
    near = {key: span.nearest(params[key]) for key, span in study.ranges.items()}
    return {
        key: near[key] if near[key] in span else span.at(generator.random())
        for key, span in study.ranges.items()
    }


@_quiet()
def ask(
    study: Study,
    records: Sequence[Record],
    first: int,
    count: int,
    seed: int,
    pending: Sequence[Params] = (),
    queued: Sequence[Params] = (),
    claim: Callable[[Params], bool] = lambda point: True,
    priors: Sequence[Params] = (),
) -> list[Params]:
    """The points of trials `first` onwards. They depend on the arguments alone.

    TPE keeps away from the `pending` trials, which have not ended. The `queued` points come
    first, and the `priors` follow the defaults. A point is taken only if `claim` accepts it, which
    it must do for `count` of them.
    """
    space, points = _distributions(study), list[Params]()
    defaults = {key: value for key, value in study.defaults().items() if value in study.ranges[key]}
    # One seed for all waves would repeat the same random points in each.
    generator = np.random.default_rng([seed, first])
    together = _POINTS_FOR_A_FIT if len(records) > _MOST_EVIDENCE and count > 1 else 1
    for start in range(0, count, _ASKS_TOGETHER):
        with warnings.catch_warnings(action="ignore"):
            sampler = BatchTPE(together, _RANDOM_TRIALS, int(generator.integers(2**32)))
        search = optuna.create_study(direction="maximize", sampler=sampler)
        for record in _evidence(records, generator):
            moved = replace(record, params=_inside(study, record.params, generator))
            # TPE ignores failed trials, and would keep trying there. Pruned ones it avoids.
            search.add_trial(_frozen(moved, space, TrialState.PRUNED))
        search.add_trials(
            optuna.trial.create_trial(
                state=TrialState.RUNNING, params=_inside(study, p, generator), distributions=space
            )
            for p in pending[-_MOST_EVIDENCE:]
        )
        for point in () if start else [*queued, *[defaults] * (first == 0), *priors]:
            search.enqueue_trial(point)
        for _ in range(min(_ASKS_TOGETHER, count - start)):
            asked = (search.ask(space).params for _ in range(_ASKS_FOR_A_NEW_POINT))
            drawn = map(study.random_point, itertools.repeat(generator))
            points.append(next(filter(claim, itertools.chain(asked, drawn))))
    return points


@_quiet()
def importances(study: Study, records: Sequence[Record]) -> dict[str, float]:
    """Each range's share in setting the best quarter of the trials apart, if anything does."""
    scored = [record for record in records if record.outcome.rank is not None and record.eligible]
    scores = sorted(record.outcome.at_best("score") for record in scored)
    if len(scores) < _FEWEST_FOR_IMPORTANCE or scores[0] == scores[len(scores) * 3 // 4]:
        return {}
    space, search = _distributions(study), optuna.create_study(direction="maximize")
    # One that was stopped early counts with the best score that it reached.
    search.add_trials(
        optuna.trial.create_trial(
            value=r.outcome.at_best("score"),
            params={key: r.params[key] for key in space},
            distributions=space,
        )
        for r in scored[:: math.ceil(len(scored) / _MOST_FOR_IMPORTANCE)]
    )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(search, evaluator=evaluator)


@_quiet()
def export(studies: Mapping[str, tuple[Study, Sequence[Record]]]) -> bytes:
    """All studies as a SQLite file, for optuna-dashboard and `optuna.load_study`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "study.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        ids = [storage.create_new_study([StudyDirection.MAXIMIZE], name) for name in studies]
        storage.engine.dispose()
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            for study_id, (study, records) in zip(ids, studies.values(), strict=True):
                _insert(database, study_id, _covering(study, records), records)
        return path.read_bytes()


def _insert(
    database: sqlite3.Connection,
    study_id: int,
    space: dict[str, BaseDistribution],
    records: Sequence[Record],
) -> None:
    """Optuna's `add_trial` takes 20 ms, as long as a packed trial trains; so we fill its tables."""

    def add(table: str, **row: object) -> int | None:
        statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return database.execute(statement, tuple(row.values())).lastrowid

    described = {key: distribution_to_json(distribution) for key, distribution in space.items()}
    by_number = {record.number: record for record in records}
    for number in range(max(by_number, default=-1) + 1):
        # Optuna's readers find a trial by its place, so one that has not ended keeps its own.
        if (record := by_number.get(number)) is None:
            add("trials", number=number, study_id=study_id, state=TrialState.WAITING.name)
            continue
        trial = _frozen(record, space, TrialState.FAIL)
        # Optuna stores UTC, and converts it to local time as it reads.
        start, end = (
            f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S.%f}"
            for moment in (record.ended - record.seconds, record.ended)
        )
        own = add(
            "trials",
            number=record.number,
            study_id=study_id,
            state=trial.state.name,
            datetime_start=start,
            datetime_complete=end,
        )
        for key, value in trial.params.items():
            stored = space[key].to_internal_repr(value)
            add(
                "trial_params",
                trial_id=own,
                param_name=key,
                param_value=stored,
                distribution_json=described[key],
            )
        if trial.value is not None:
            add("trial_values", trial_id=own, objective=0, value=trial.value, value_type="FINITE")
        for step, value in trial.intermediate_values.items():
            add(
                "trial_intermediate_values",
                trial_id=own,
                step=step,
                intermediate_value=value,
                intermediate_value_type="FINITE",
            )
        for key, value in trial.user_attrs.items():
            add("trial_user_attributes", trial_id=own, key=key, value_json=json.dumps(value))
