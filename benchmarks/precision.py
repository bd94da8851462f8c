"""What features in bfloat16 or int8 cost in worst-group accuracy."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Bench, Result, search_here
from ray_ood.data.dataset import Dataset
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.models.hardware import has_bfloat16
from ray_ood.runs.experiment import Experiment

BACKBONE, SEEDS = "facebook/dinov2-small", 10


def _worst_group(bench: Bench, features: Dataset) -> float:
    """RCSV at the experiment's defaults: a search would add more noise than bfloat16 does."""
    overrides = {"data": features.folder.uri, "search.seeds": SEEDS}
    experiment = Experiment.load("waterbirds_frozen", ["rcsv"], overrides)
    experiment.studies[0] = experiment.studies[0].at_defaults()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        results = search_here(experiment, Folder.at(bench.folder()))
    return 100 * results["methods"]["rcsv"]["test"]["worst_group"]


def measure(bench: Bench) -> Iterator[Result]:
    if has_bfloat16(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        exact = bench.embedded(Embedding(bench.images, BACKBONE, precision="float32"))
        rough, how = bench.features, "The backbone ran in bfloat16"
    else:
        exact = bench.features
        rows = {split: np.arange(exact.rows(split)) for split in exact.manifest.splits}
        rounded = {
            split: torch.from_numpy(exact.inputs(split, ids)).bfloat16().float().numpy()
            for split, ids in rows.items()
        }
        rough = bench.resample(exact, rows, rounded)
        how = "This hardware has no bfloat16, so float32 features were only rounded to it"
    scores = [_worst_group(bench, features) for features in (exact, rough)]
    detail = f"{how}: {scores[1]:.2f} against {scores[0]:.2f}, over {SEEDS} seeds."
    yield Result("Points lost to bfloat16 features", scores[0] - scores[1], detail, at_most=0.5)
    coded = bench.embedded(Embedding(bench.images, BACKBONE, precision="int8"))
    score = _worst_group(bench, coded)
    detail = f"{score:.2f} against {scores[0]:.2f}, over {SEEDS} seeds."
    yield Result("Points lost to int8 features", scores[0] - score, detail, at_most=0.5)
