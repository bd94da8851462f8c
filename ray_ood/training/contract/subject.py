"""A method under test, and the tiny datasets and short runs that it is tested on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import MANIFEST, Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.errors import UserError
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.methods.base import Stage
from ray_ood.methods.step import Step
from ray_ood.training.context import JobContext
from ray_ood.training.forward import BatchForward
from ray_ood.training.loop import Loop
from ray_ood.training.study import Params, Study
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import TrialConfig

Kind = Literal["features", "pixels"]

INPUTS: dict[Kind, Inputs] = {
    "features": Inputs(kind="features", views={"features": (4,)}),
    "pixels": Inputs(kind="pixels", views={"pixels": (4, 6, 6)}),
}
LABELS = ("attribute", "environment")
# An odd validation split, which workers cannot share evenly.
_ROWS = {"train": 240, "validation": 91, "test": 3}
# The share of rows whose attribute goes against their label, in each environment.
_CONTRARY = np.array([0.2, 0.4])
# SGD in float64: Adam would hide a wrongly scaled gradient, and float32 would add rounding errors.
_SHARED = {
    "model": {"depth": 2},
    "optimizer": {"name": "sgd", "lr": 0.01, "weight_decay": 0.01},
    "training": {"steps": 6, "batch_size": 15, "evaluations": 2, "precision": "float64"},
}
_WIDTHS = {"linear": 1, "mlp": 16, "cnn": 2}
_TOLERANCE = 1e-8
Trace = dict[str, Tensor]


def tiny_dataset(home: Folder, kind: Kind, classes: int, labels: Collection[str]) -> Dataset:
    """The same inputs whichever of `LABELS` are kept. It is written under `home` once."""
    folder = home / "-".join([kind, str(classes), *sorted(labels)])
    if folder.has(MANIFEST):
        return Dataset.open(folder)
    description = Description(
        name="the contract's data",
        inputs=INPUTS[kind],
        classes=[f"class {k}" for k in range(classes)],
        attributes=["a", "b"] * ("attribute" in labels),
        environments=["first", "second"] * ("environment" in labels),
    )
    generator, chunks = np.random.default_rng(0), []
    for split, rows in _ROWS.items():
        label, environment = (
            generator.integers(classes, size=rows),
            generator.integers(2, size=rows),
        )
        attribute = (label % 2) ^ (generator.random(rows) < _CONTRARY[environment])
        # One feature, or one channel, for each of three classes, and the last for the attribute.
        values = np.column_stack([np.eye(3)[label], attribute])
        values = values + generator.normal(0, 0.2, values.shape)
        if kind == "pixels":
            grain = generator.normal(0, 20, (rows, *INPUTS[kind].views[kind]))
            values = (50 + 150 * values[..., None, None] + grain).clip(0, 255)
        chunks.append(
            Rows(
                split,
                [str(row) for row in range(rows)],
                {kind: values},
                label,
                attribute if "attribute" in labels else None,
                environment if "environment" in labels else None,
            )
        )
    return write_dataset(Source(description, chunks), folder)


class CheckFailed(UserError):
    """A method has failed a check. The message says how, and what to change."""


@dataclass(frozen=True)
class Setup:
    kind: Kind
    model: str

    def __str__(self) -> str:
        return f"{self.model} on {self.kind}"


@dataclass(frozen=True)
class Subject:
    """The method under test."""

    study: Study
    # The folder for the data and the checkpoints.
    home: Folder

    @classmethod
    def of(cls, method: str, settings: Mapping[str, Any], home: Folder) -> "Subject":
        return cls(parse_studies(method, settings, _SHARED, run_code=True)[0], home)

    @cached_property
    def setups(self) -> list[Setup]:
        """Each model that the method accepts, with a kind of data that it can read."""
        usable: dict[str, Setup] = {}
        for model in ("mlp", "linear", "cnn"):
            for kind, inputs in INPUTS.items():
                trial = self.trial(Setup(kind, model))
                readable = model != "cnn" or kind == "pixels"
                if readable and not trial.method.objection(inputs, trial.model):
                    usable.setdefault(model, Setup(kind, model))
        if not usable:
            raise UserError(
                f"{self.study.name} cannot be checked: the checks use linear, mlp and cnn models "
                "on features or pixels, and its `objection` rejects all of them."
            )
        return list(usable.values())

    def trial(self, setup: Setup, params: Params | None = None) -> TrialConfig:
        model = {"model.name": setup.model, "model.width": _WIDTHS[setup.model]}
        return self.study.trial(model | (params or {}))

    def inside(self, share: float = 0.5) -> Params:
        """A point `share` of the way along each real range, since a default may turn a term off."""
        point = {}
        for key, span in self.study.ranges.items():
            if span.kind == "uniform":
                point[key] = span.values[0] + share * (span.values[1] - span.values[0])
            elif span.kind == "loguniform":
                point[key] = span.values[0] * (span.values[1] / span.values[0]) ** share
        return point

    def data(self, setup: Setup, classes: int = 3, labels: Collection[str] = LABELS) -> Dataset:
        return tiny_dataset(self.home, setup.kind, classes, labels)


class ShortLoop(Loop):
    """The real loop, with no stage longer than the trial's `steps`."""

    def __init__(
        self, trials: Sequence[TrialConfig], dataset: Dataset, context: JobContext | None = None
    ) -> None:
        super().__init__(trials, dataset, RULES["worst_class"], context=context)
        self.lengths = [min(steps, self.learner.method.task.steps) for steps in self.lengths]

    def finish(self) -> "ShortLoop":
        """Run to the end, which the first trial must reach."""
        outcome = self.run().outcomes[0]
        if outcome.status == "failed":
            raise CheckFailed(f"{outcome.cause}, with {self.trial.settings}")
        if outcome.best is None:
            raise CheckFailed("no stage is scored. Set `selects=True` in the last one")
        return self


def trace(loop: Loop) -> Trace:
    """Run a loop. Return its raw gradients at every step, and its last state."""
    traced, backward = {}, loop.backward

    def recording(stage: Stage, step: Step, forward: BatchForward) -> Tensor:
        loss = backward(stage, step, forward)
        gradients = [p.grad.flatten() for p in loop.learner.moving() if p.grad is not None]
        traced[f"gradient.{stage.name}.{step.index}"] = torch.cat(gradients)
        return loss

    loop.backward = recording  # type: ignore[method-assign]
    loop.run()
    return traced | loop.learner.state()


def require_same(actual: Trace, expected: Trace, when: str, fix: str, exact: bool = False) -> None:
    """Fail with the name of the first tensor that differs. NaN counts as a difference."""
    tolerance = 0 if exact else _TOLERANCE
    for name in {**expected, **actual}:
        one, other = actual.get(name), expected.get(name)
        if (
            one is None
            or other is None
            or one.shape != other.shape
            or not torch.allclose(one.double(), other.double(), tolerance, tolerance)
        ):
            raise CheckFailed(f"{when}, {name} differs. {fix}")
