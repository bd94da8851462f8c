"""`--from RUN`: each study's first trials take the best settings of another run."""

from dataclasses import replace

from ray_ood.config.settings import Range
from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.runs import RUN
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import Record, ranked
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records
from ray_ood.runs.winners import read_winner
from ray_ood.training.family import family_of
from ray_ood.training.idle import idle_settings
from ray_ood.training.study import Params, Study

# With the defaults, these take the place of the random trials with which TPE begins.
_MOST_POINTS = 7


def with_first_trials(experiment: Experiment, source: Folder) -> Experiment:
    """The other run is only read, and none of its code is run."""
    if not source.has(RUN):
        raise UserError(f"{source} is not a run. Give --from the --out folder of another search.")
    run = Run(source)
    others = run.studies()
    best = {name: found for name, study in others.items() if (found := _best_trials(run, study))}
    if not best:
        raise UserError(f"{source} has no finished trial to begin from. Run its search first.")
    studies, pairs = [], {}
    for study in experiment.studies:
        other = _closest(study, [others[name] for name in best], best)
        points = [_carried(study, other, record) for record in best[other.name]]
        first = [point for n, point in enumerate(points) if point and point not in points[:n]]
        # Most of a small budget is left for what the other run could not know.
        most = max(1, study.budget(experiment.search.trials) // 3)
        studies.append(replace(study, first=first[:most]))
        if first:
            pairs[study.name] = other.name
    if not pairs:
        raise UserError(
            f"This experiment searches no setting that {source} has a value for. Leave out --from."
        )
    named = [name if name == other else f"{name} (from {other})" for name, other in pairs.items()]
    more = f" and {len(named) - 5:,} more" if named[5:] else ""
    note(f"Beginning with the best settings of {source} in: {', '.join(named[:5])}{more}.")
    return replace(experiment, studies=studies)


def _best_trials(run: Run, study: Study) -> list[Record]:
    """The winner comes first, since more seeds may have put it above the highest score."""
    records = stored_records(run.jobs(study.name), study)
    winner = read_winner(run.winner(study.name))
    order = sorted(ranked(records), key=lambda r: not winner or r.number != winner["trial"])
    return order[:_MOST_POINTS]


def _closest(study: Study, others: list[Study], best: dict[str, list[Record]]) -> Study:
    """One of the same method if there is any: by its name, or else by its model and its score."""

    def closeness(other: Study) -> tuple[object, ...]:
        same = [other.fixed.get(key) == study.fixed.get(key) for key in ("model.name", "groups")]
        score = best[other.name][0].outcome.rank
        return _same_method(study, other), other.name == study.name, same, score

    return max(others, key=closeness)


def _same_method(study: Study, other: Study) -> bool:
    """A user's own method stays the same one when its file is edited."""
    return study.method.partition("@")[0] == other.method.partition("@")[0]


def _carried(study: Study, other: Study, record: Record) -> Params:
    """The trial's settings that `study` searches, each moved inside its range."""
    trial = other.trial(record.params)
    values = replace(other, fixed=other.fixed | record.params, ranges={}).space()
    idle, defaults = idle_settings(trial), study.defaults()
    point: Params = {}
    model = study.trial(defaults).model
    same_model = trial.model.name == model.name
    same_family = type(family_of(trial.model)) is type(family_of(model))
    for key, span in study.ranges.items():
        # Another method's `lambda` or `gamma` means something else.
        if key in values and key not in idle and ("." in key or _same_method(study, other)):
            value = values[key]
            # A head's learning rate says nothing of the best rate for a backbone, or for trees.
            if "." in key and not same_model and not (same_family and value in span):
                value = defaults[key]
            point |= _within(span, key, value)
    return point


def _within(span: Range, key: str, value: object) -> Params:
    nearest = span.nearest(value)
    return {key: nearest} if nearest in span else {}
