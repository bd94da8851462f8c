"""The device, the sizes and the generated data that the suite's parts share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from benchmarks import generated
from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import read_ahead
from ray_ood.training.context import JobContext
from ray_ood.training.forward import DistContext


@dataclass(frozen=True)
class Sizes:
    resnet: str
    side: int
    photos: int
    image_batch: int
    bert: dict[str, int]
    words: int
    text_batch: int
    width: int
    members: int
    # Of each timing.
    seconds: float


_TINY_BERT = {"vocab_size": 128, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
FULL = Sizes("resnet50", 224, 1024, 128, {}, 126, 64, 2048, 64, 12.0)
TINY = Sizes("resnet18", 28, 16, 2, _TINY_BERT, 6, 4, 8, 3, 0.0)


@dataclass(frozen=True)
class Setup:
    device: torch.device
    sizes: Sizes
    threads: int
    scratch: Path

    def context(self, **options: object) -> JobContext:
        """As a search with `resources.ray=false` gives it to a trial."""
        return JobContext(DistContext(device=self.device), read_ahead(self.threads), **options)

    @cached_property
    def photos(self) -> Dataset:
        return generated.photos(self.scratch / "photos", self.sizes.photos, self.sizes.side)

    @cached_property
    def texts(self) -> Dataset:
        return generated.texts(self.scratch / "texts", 8 * self.sizes.text_batch, self.sizes.words)

    @cached_property
    def bert(self) -> str:
        return generated.bert(self.scratch / "bert", **self.sizes.bert)

    @property
    def resnet(self) -> dict[str, object]:
        """The `model` section of the ResNet."""
        name = f"torchvision/{self.sizes.resnet}"
        return {"name": name, "pretrained": False, "image_size": self.sizes.side}
