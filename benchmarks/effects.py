"""Whether a search names a setting that does nothing, and one that is worth 3 points.

RCSV gets two more settings. `planted` takes up to 3 points off each logged score, so its effect is
known, and `idle` takes none. Each also moves lambda by up to 1%, so that it disturbs the training
as a real setting would. The noise, the sampling and the pruning are those of a real search.
"""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

from benchmarks.harness import Bench, Result
from benchmarks.search_cases import CASES, Case, search_quietly
from ray_ood.config.settings import setting
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.methods.rcsv import RCSV
from ray_ood.reporting.effects import Effect, effects
from ray_ood.runs.records import best_record
from ray_ood.runs.run import Run
from ray_ood.search import ablation
from ray_ood.search.ablation import other_values, stored_ablation
from ray_ood.search.jobs import TrainJob
from ray_ood.search.results import read_studies
from ray_ood.training.scoreboard import Scoreboard

WORTH = 0.03
SEEDS, DATASETS = range(5), ("adult", "bank", "digits", "toy")
SETTINGS = {
    "training.steps": 200,
    "search.seeds": 0,
    "search.finalists": 1,
    "search.ablation_seeds": 5,
}
# The range of `planted`, and the share of its worth that each value loses. The seed picks one.
SHAPES: list[tuple[dict, Callable[[float], float]]] = [
    ({"uniform": [0, 1]}, lambda value: value),
    ({"choice": [0.0, 1.0]}, lambda value: 1 - value),
    ({"uniform": [0, 1]}, lambda value: (2 * value - 1) ** 2),
]


class Planted(RCSV):
    class Config(RCSV.Config):
        idle: float = setting(0.5, {"uniform": [0, 1]})
        planted: float = setting(0.0, {"uniform": [0, 1]})

    PACKED = (*RCSV.PACKED, "idle", "planted")

    def penalty_weights(self, losses, step):
        scale = 1 + 0.01 * (self.idle + self.planted)
        return super().penalty_weights(losses, step) * scale.unsqueeze(-1)


@contextlib.contextmanager
def planting(lost: Callable[[float], float]) -> Iterator[None]:
    run, record, losses = TrainJob.run, Scoreboard.record, []

    def run_job(job, context):
        losses[:] = [WORTH * lost(trial.settings["planted"]) for trial in job.trials]
        run(job, context)

    def record_less(board, step, metrics, weights):
        score = np.reshape(metrics[board.rule.name], -1) - np.array(losses)[board.running]
        record(board, step, {**metrics, board.rule.name: score.clip(0)}, weights)

    def planted_values(span, own):
        return other_values(span, own) if set(span.values) == {0, 1} else []

    with (
        mock.patch.dict(METHODS, rcsv=Planted),
        # Each setting is measured on its own, so the others can be left out to save time.
        mock.patch.object(ablation, "other_values", planted_values),
        mock.patch.object(TrainJob, "run", run_job),
        mock.patch.object(Scoreboard, "record", record_less),
    ):
        yield


def searched(bench: Bench, case: Case, seed: int) -> tuple:
    """The study, the records of its trials, its winner, and the records of its ablation."""
    span, lost = SHAPES[seed % len(SHAPES)]
    with planting(lost):
        run = Run(Folder.at(bench.folder()))
        overrides = SETTINGS | {"methods.rcsv.planted": span}
        search_quietly(case.experiment(bench, seed, overrides=overrides), run.folder)
        study, records = read_studies(run)["rcsv"]
    return study, records, best_record(records), stored_ablation(run.jobs("rcsv"))


def judge(found: list[Effect], seed: int) -> list[bool]:
    """Whether `idle` is named rightly, whether `planted` is, and whether its interval holds 3."""
    by_key, lost = {effect.key: effect for effect in found}, SHAPES[seed % len(SHAPES)][1]
    idle, planted = by_key.get("idle"), by_key.get("planted")
    return [
        bool(idle and not idle.is_detected),
        bool(planted and planted.is_detected and lost(planted.worst) > lost(planted.best)),
        bool(planted and planted.size.low - 1e-6 <= 100 * WORTH <= planted.size.high + 1e-6),
    ]


def summarise(searches: dict[tuple[str, int], tuple]) -> Iterator[Result]:
    questions = {
        "a setting that does nothing is named rightly": 0.9,
        "a setting that is worth 3 points is named rightly": 0.9,
        "the interval of that setting holds 3": None,
    }
    for how in ("estimated", "measured"):
        verdicts = {
            (name, seed): judge(effects(*search, moved if how == "measured" else []), seed)
            for (name, seed), (*search, moved) in searches.items()
        }
        for place, (question, target) in enumerate(questions.items()):
            wrong = [f"{name} {seed}" for (name, seed), own in verdicts.items() if not own[place]]
            detail = f"Of {len(verdicts)} searches, not in: {', '.join(wrong) or 'none'}."
            yield Result(f"{how}, {question}", 1 - len(wrong) / len(verdicts), detail, target)


def measure(bench: Bench) -> Iterator[Result]:
    return summarise({(n, s): searched(bench, CASES[n], s) for n in DATASETS for s in SEEDS})
