"""Which way of choosing a winner does best on validation rows that had no part in the choice."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.harness import Bench, Result
from benchmarks.search import random_trials
from ray_ood.data.dataset import Dataset
from ray_ood.data.samplers import generator
from ray_ood.evaluation.selection import RULES
from ray_ood.methods.dfr import halves
from ray_ood.models.classifier import build_classifier
from ray_ood.runs.experiment import Experiment
from ray_ood.search.plan import Plan
from ray_ood.search.preflight import open_data
from ray_ood.training.family import TorchFamily
from ray_ood.training.loop import Loop

TRIALS, SPLITS = 48, 100
METHODS = ("ermrs_yz", "group_dro", "rcsv")
PLAIN = ("worst_group", 1)
WAYS = [(rule, count) for rule in ("worst_group", "expected_worst_group") for count in (1, 4, 8)]


def _evaluations(trials, data: Dataset) -> tuple[np.ndarray, list[list[dict]]]:
    """Validation logits [evaluations, trials, rows, classes], and the weights that gave them."""
    loop, logits, weights = Loop(trials, data, RULES["worst_group"]), [], []
    record = loop.board.record

    def recording(*arguments):
        places = loop.board.running
        logits.append(dict(zip(places, loop.whole.logits("validation"), strict=True)))
        weights.append({place: loop.learner.weights(m) for m, place in enumerate(places)})
        record(*arguments)

    loop.board.record = recording
    ended = [place for place, outcome in enumerate(loop.run().outcomes) if outcome.rank]
    return np.array([[at[p] for p in ended] for at in logits]), [
        [at[p] for p in ended] for at in weights
    ]


def _held_out(experiment: Experiment, data: Dataset, method: int) -> dict[tuple, list[float]]:
    """For each way, the worst group on one half of validation, after choosing on the other."""
    trials = random_trials(experiment.studies[method], TRIALS, seed=method)
    logits, weights = _evaluations(trials, data)
    labels, model = data.labels("validation"), build_classifier(trials[0].model, data, 0).eval()
    inputs = torch.from_numpy(data.inputs("validation", np.arange(len(labels))))
    scores, entities = defaultdict(list), data.entities("validation")
    for split in range(SPLITS):
        own = halves(labels.group, entities, generator(split))
        chooser, judge = (
            replace(labels.keeping(()), label=labels.label[rows], attribute=labels.attribute[rows])
            for rows in (own, ~own)
        )
        metrics = RULES["expected_worst_group"].metrics(logits[:, :, own], chooser, None)
        for name, count in WAYS:
            rank = metrics[name] + 1e-9 * metrics[RULES[name].tie_break]
            best = np.argsort(-rank.max(0), kind="stable")[:count]
            chosen = (weights[rank[:, t].argmax()][t] for t in best)
            model.load_state_dict(TorchFamily().average(chosen))
            with torch.no_grad():
                judged = RULES["worst_group"].metrics(model(inputs[~own]).numpy(), judge, None)
            scores[name, count].append(100 * float(judged["worst_group"]))
    return scores


def compare(name: str, experiment: Experiment, data: Dataset) -> Iterator[Result]:
    by_method = [_held_out(experiment, data, method) for method in range(len(METHODS))]
    for way in WAYS[1:]:
        gains = [np.mean(scores[way]) - np.mean(scores[PLAIN]) for scores in by_method]
        detail = ", ".join(f"{m} {gain:+.1f}" for m, gain in zip(METHODS, gains, strict=True))
        what = f"{name}: points gained by {way[0]}, averaging {way[1]}"
        yield Result(what, float(np.mean(gains)), f"{detail}.")


def measure(bench: Bench) -> Iterator[Result]:
    yield from compare("Waterbirds", Experiment.load("waterbirds_frozen", METHODS), bench.features)
    for name in ("demo", "toy"):
        yield from compare(name, *open_data(Experiment.load(name, METHODS)))
    if bench.table:
        table = Dataset.open(bench.table)
        experiment = Experiment.load(Plan.choose(table, 0, {}).document, METHODS)
        yield from compare(table.manifest.name, experiment, table)
