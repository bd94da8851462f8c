"""For methods that refit: a fixed vector for each row, and the first model's stage."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.settings import Settings
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Method, SplitRunner, Stage, Task
from ray_ood.methods.step import Share, mean_loss
from ray_ood.models.classifier import Classifier

# Image files are pooled to this many pixels a side.
_SIDE = 16


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation. A constant one is not scaled."""
    deviation, mean = torch.std_mean(rows, 0, correction=0)
    return mean, torch.where(deviation > 1e-6 * mean.abs(), deviation, 1)


class FixedView(nn.Module):
    """Raw pixels in [0, 1], or standardised features: the data's, or a backbone's at the start.

    Where the batch holds the vectors they are read from it. Otherwise they are `kept` by row id.
    """

    vectors: Tensor

    def __init__(self, task: Task, view: str | None, keeps: bool = True) -> None:
        """Without `keeps` it holds no vectors, and serves only to `read`."""
        super().__init__()
        if view is None and task.kind == "features" and task.encoder_learns:
            view = next(iter(task.views))  # A user's own encoder starts out knowing nothing.
        self.view, self.pixels = view, not task.views and task.kind != "text"
        if self.pixels:
            self.kept = task.kind == "images"
            self.width = task.shape[0] * _SIDE**2 if self.kept else math.prod(task.shape)
        else:
            self.kept = task.encoder_learns or view is not None
            self.width = task.width if view is None else task.views[view]
        rows = len(task.labels) if self.kept and keeps else 0
        self.register_buffer("vectors", torch.zeros(rows, self.width))

    def keep(self, runner: SplitRunner) -> None:
        """Read the training rows. Call this before the classifier's first step."""
        if self.kept:
            self.vectors.copy_(self.read(runner, "train"))

    def read(self, runner: SplitRunner, split: str) -> Tensor:
        """The vectors of a whole split, for as long as the classifier's encoder has not moved."""
        if not self.kept:
            return runner.map(lambda share: self(share, runner.model), split)
        if self.pixels:
            return runner.map(self._pooled, split)
        train = runner.features(self.view).to(self.vectors.dtype)
        mean, scale = moments(train)
        rows = train if split == "train" else runner.features(self.view, split).to(train.dtype)
        return (rows - mean).div_(scale)

    def _pooled(self, share: Share) -> Tensor:
        pixels = share.inputs.to(self.vectors.dtype) / 255
        # Apple's GPU pools only sizes that divide evenly.
        pooled = nn.functional.adaptive_avg_pool2d(pixels.cpu() if pixels.is_mps else pixels, _SIDE)
        return pooled.flatten(1).to(pixels.device)

    def forward(self, share: Share, model: Classifier) -> Tensor:
        if self.kept:
            return self.vectors[share.rows]
        inputs: Tensor = share.inputs
        if self.pixels:
            return inputs.flatten(1).to(self.vectors.dtype).div_(255)
        features: Tensor = model.encoder(inputs)
        return features


class Refitting(Method):
    class Config(Settings):
        # Another study of the run. Its saved model takes the place of the first stage.
        start: str | None = None
        sampler: SamplerName = "uniform"

    @classmethod
    def starts_from(cls, config: Any) -> str | None:
        study: str | None = config.start
        return study

    def first_stage(self, rows: np.ndarray | None = None, needed: bool = True) -> Stage:
        """`rows` may depend on the setting `share`, and on no other."""
        return Stage(
            mean_loss,
            {"risk": self.config.sampler},
            name="erm",
            steps=None if needed and not self.config.start else 0,
            rows=rows,
            selects=False,
            shared_by=self.config.model_dump(include={"sampler", "share"}),
        )

    @staticmethod
    def last_inputs(runner: SplitRunner, split: str) -> Tensor:
        """What the last layer reads: [rows, width], or [members, rows, width] where they differ."""
        return runner.map(lambda share: runner.model.hidden(share.inputs), split)
