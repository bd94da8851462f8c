"""Optuna's view of a study, rebuilt from the trials' records whenever it is needed."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from ray_ood.config.ranges import Range
from ray_ood.tuning.records import Record
from ray_ood.tuning.study import Params, Study

_RANDOM_TRIALS = 8


def _distribution(span: Range) -> BaseDistribution:
    if span.kind == "choice":
        return CategoricalDistribution(span.values)
    low, high = span.values
    if span.kind == "int":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=span.kind == "loguniform")


def _distributions(study: Study) -> dict[str, BaseDistribution]:
    return {key: _distribution(span) for key, span in study.ranges.items()}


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
        user_attrs={"cause": outcome.cause} if outcome.cause else {},
    )


def ask(study: Study, records: Sequence[Record], first: int, count: int, seed: int) -> list[Params]:
    """The points of trials `first` onwards. They depend on the arguments alone."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = _distributions(study)
    # One seed for all waves would repeat the same random points in each.
    wave_seed = int(np.random.SeedSequence([seed, first]).generate_state(1)[0])
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=wave_seed
        )
    search = optuna.create_study(direction="maximize", sampler=sampler)
    # TPE ignores failed trials, and would keep trying where they failed. Pruned ones it avoids.
    search.add_trials(_frozen(record, space, TrialState.PRUNED) for record in records)
    if first == 0:
        search.enqueue_trial({k: v for k, v in study.defaults().items() if v in study.ranges[k]})
    return [search.ask(space).params for _ in range(count)]


def export(studies: Mapping[str, tuple[Study, Sequence[Record]]]) -> bytes:
    """All studies as a SQLite file, for optuna-dashboard and `optuna.load_study`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "study.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        for name, (study, records) in studies.items():
            space = _distributions(study)
            stored = optuna.create_study(study_name=name, storage=storage, direction="maximize")
            stored.add_trials(_frozen(record, space, TrialState.FAIL) for record in records)
        storage.engine.dispose()
        return path.read_bytes()
