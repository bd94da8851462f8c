"""Sources of rows: one file for each benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_ood.data.writer import Source
from ray_ood.datasets.amazon_reviews import AMAZON_REVIEWS
from ray_ood.datasets.base import Benchmark
from ray_ood.datasets.celeba import CELEBA
from ray_ood.datasets.civilcomments import CIVILCOMMENTS
from ray_ood.datasets.colored_mnist import COLORED_MNIST
from ray_ood.datasets.colored_mnist10 import COLORED_MNIST10
from ray_ood.datasets.digits import DIGITS
from ray_ood.datasets.multinli import MULTINLI
from ray_ood.datasets.pacs import PACS
from ray_ood.datasets.poisoned_mnist import POISONED_MNIST
from ray_ood.datasets.punctuated_sst2 import PUNCTUATED_SST2
from ray_ood.datasets.toy import TOY
from ray_ood.datasets.waterbirds import WATERBIRDS
from ray_ood.errors import UserError, unknown
from ray_ood.io.storage import Location

BENCHMARKS: dict[str, Benchmark] = {
    "digits": DIGITS,
    "waterbirds": WATERBIRDS,
    "colored_mnist": COLORED_MNIST,
    "punctuated_sst2": PUNCTUATED_SST2,
    "poisoned_mnist": POISONED_MNIST,
    "toy": TOY,
    "colored_mnist10": COLORED_MNIST10,
    "celeba": CELEBA,
    "multinli": MULTINLI,
    "civilcomments": CIVILCOMMENTS,
    "pacs": PACS,
    "amazon_reviews": AMAZON_REVIEWS,
}


def read_benchmark(name: str, source: Location | None, settings: Mapping[str, Any]) -> Source:
    """A benchmark's rows. They are read as they are written, so this call itself is quick."""
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    benchmark = BENCHMARKS[name]
    if source is not None and not benchmark.takes_source:
        raise UserError(f"{name} is generated, and reads no source. Leave the source out.")
    recipe = benchmark.recipe.parse(settings, "")
    return benchmark.read(recipe, None if source is None else Path(source).expanduser())
