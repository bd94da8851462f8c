"""AIL's trials in packs, beside the same trials one by one."""

import time
from collections.abc import Iterator

from benchmarks.harness import Bench, Result, data_folder
from benchmarks.search import random_trials
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import own_threads
from ray_ood.runs.experiment import Experiment
from ray_ood.search.preflight import open_data
from ray_ood.search.resources import split_into_packs
from ray_ood.training.context import JobContext
from ray_ood.training.family import family_of
from ray_ood.training.loop import Loop

TRIALS = 64


def measure(bench: Bench) -> Iterator[Result]:
    """One trial of each pack is also trained alone, straight after it. Both share the VAE."""
    experiment = Experiment.load("colored_mnist", ["ail"], {"source": str(data_folder() / "mnist")})
    data, rule = open_data(experiment)[1], RULES["worst_environment"]
    trials = random_trials(experiment.studies[0], TRIALS, 0)
    limit = family_of(trials[0].model).pack_limit(trials[0], data)
    context = JobContext(shared_stages=Folder.at(bench.folder()))

    def timed(members: list) -> tuple[float, float]:
        began = time.perf_counter()
        outcomes = Loop(members, data, rule, context=context).run().outcomes
        return time.perf_counter() - began, outcomes[0].at_best("score")

    packed, alone, gaps = [], [], []
    with own_threads(1):
        timed(trials[:1])  # The VAE and the imports, which either way are paid once.
        for pack in split_into_packs(trials, [limit] * TRIALS, slots=1):
            seconds, score = timed([trials[place] for place in pack])
            own_seconds, own_score = timed([trials[pack[0]]])
            packed.append(seconds)
            alone.append(own_seconds)
            gaps.append(abs(score - own_score))
    ratio = (sum(alone) / len(alone)) / (sum(packed) / TRIALS)
    detail = (
        f"{TRIALS} in {sum(packed):.0f} s, against {len(alone)} in {sum(alone):.0f} s, on one "
        f"thread. Those trials' validation scores differ by at most {100 * max(gaps):.2f} points."
    )
    yield Result("AIL's trials an hour in packs, over one by one", ratio, detail, at_least=5)
