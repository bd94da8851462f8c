"""Studies that start from the saved model of another."""

from collections.abc import Collection
from typing import Any

from ray_ood.config.plugins import explained
from ray_ood.errors import UserError
from ray_ood.methods import METHODS
from ray_ood.models.description import WEIGHTS
from ray_ood.models.saving import unpack_tensors
from ray_ood.runs import WINNER
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.own_files import START, START_FORMAT
from ray_ood.runs.run import Run
from ray_ood.runs.winners import read_winner
from ray_ood.training.study import Study
from ray_ood.training.study_parsing import parse_studies


def _model(study: Study) -> dict[str, Any]:
    return {key: value for key, value in study.space().items() if key.startswith("model.")}


@explained()
def check_starts(experiment: Experiment, run: Run, restart: Collection[str]) -> None:
    own = {study.name: study for study in experiment.studies}
    for study in experiment.studies:
        if len({trial.method.starts_from(trial.config) for trial in study.extremes()}) > 1:
            raise UserError(f"{study.name} must start from one study. For several, use a grid.")
        if (name := study.start) is None:
            continue
        ended = name not in restart and run.winner(name).has(WINNER)
        if (first := own.get(name) or (run.studies().get(name) if ended else None)) is None:
            raise UserError(
                f"{study.name} starts from '{name}', which is not in this search and has no "
                f"winner in {run.folder}. Tune both together."
            )
        if name in own and first.start:
            raise UserError(f"{study.name} cannot start from {name}, which has a `start` itself.")
        if (method := METHODS.get(first.method)) and method.fitted_on_validation():
            raise UserError(
                f"{study.name} cannot start from {name}, because that was fitted on the "
                "validation rows, so the validation scores would be too high."
            )
        if _model(first) != _model(study) or any(key in first.ranges for key in _model(first)):
            raise UserError(
                f"{study.name} starts from {name}, so both need the same `model`, with no range."
            )


def keep_start(run: Run, study: str, start: str) -> None:
    """Copy the weights once, since a longer search may yet give `start` another winner."""
    kept, source = run.start(study), run.winner(start)
    if kept.has(WEIGHTS) or (winner := read_winner(source)) is None:
        return
    weights = source.read(WEIGHTS)
    unpack_tensors(weights, source, WEIGHTS)  # So that damage is named where it can be repaired.
    if "needs" not in winner:  # An older ray-ood scored it, and knew only its own methods.
        trial = parse_studies(start, winner["config"], {})[0].trial({})
        winner["needs"] = sorted(trial.needs("train"))
    kept.write_json(START, START_FORMAT, {"needs": winner["needs"]})
    kept.write(WEIGHTS, weights)


def inherited_needs(run: Run, study: str) -> list[str]:
    """The training labels that a study's first weights drew on."""
    kept = run.start(study)
    return list(kept.read_json(START, START_FORMAT)["needs"]) if kept.has(START) else []
