"""A model family: all that a search needs in order to train, save and score one kind of model.

Torch modules are one family, and boosted trees another. The search reaches them only through
`ModelFamily`.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from ray_ood.config.sections import HEADS, TREES, ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Inputs
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.selection import RULES, Rule
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.methods.base import Inferred
from ray_ood.models.classifier import Classifier, build_classifier, check_own_model, feature_views
from ray_ood.models.saving import load_model, save_model
from ray_ood.training import partial_tuning
from ray_ood.training.boosting.family import OWN_KEYS, TreesFamily
from ray_ood.training.context import JobContext
from ray_ood.training.forward import DistContext, SplitForward, resolve_precision
from ray_ood.training.learner import FINDER, under
from ray_ood.training.loop import Loop
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.timing import JobCost, loop_cost
from ray_ood.training.trial import TrialConfig

Weights = Mapping[str, Tensor]
# The driver may have far less memory than a worker.
_PREFLIGHT_ROWS = 16
_MOST_MEMBERS = 128
# The weights and activations of a pack, in numbers. Past the processor's cache it gains nothing.
_MOST_NUMBERS = 2_000_000
# The validation logits of all its members are held at once.
_MOST_LOGITS = 50_000_000


class Fitted(Protocol):
    """Trials that were trained together. A member is a trial's place among them."""

    @property
    def board(self) -> Scoreboard:
        """Each member's history. Some still run if the job's time ran out."""

    def save(self, member: int, folder: Folder) -> None:
        """Save a member's best model."""

    def findings(self, member: int) -> tuple[Inferred, Weights] | None:
        """What a member's method inferred of the training rows, and the weights that did so.

        Every rank must call this, since all of them read the rows.
        """


class ModelFamily(Protocol):
    def defaults(self) -> dict[str, dict[str, Any]]:
        """By section, the values and ranges that it takes where an experiment gives none."""

    def method_defaults(self, method: str) -> dict[str, Any]:
        """Those that it takes for a built-in method's settings, in place of the method's own."""

    def unread(self, model: ModelSettings) -> set[str]:
        """The dotted keys of `model`, `optimizer` and `training` that only other families read."""

    def objection(self, trial: TrialConfig, inputs: Inputs) -> str | None:
        """Why the trial's method cannot train its model on such inputs, if it cannot."""

    def check(
        self, study: str, trial: TrialConfig, dataset: Dataset, embedded: Inputs | None
    ) -> None:
        """Refuse a model that cannot read the data, or the `embedded` inputs made from it."""

    def preflight(self, study: str, trial: TrialConfig, dataset: Dataset) -> None:
        """Begin to train a trial, so that a fault of the user's own code shows at once."""

    def is_heavy(self, model: ModelSettings) -> bool:
        """Whether a trial is long, and gains from a GPU or from several cores."""

    def pack_limit(self, trial: TrialConfig, dataset: Dataset) -> int:
        """The most trials like this one that are worth training together."""

    def cost(
        self,
        trial: TrialConfig,
        members: int,
        timed: Dataset,
        real: Dataset,
        distributed: DistContext,
    ) -> JobCost:
        """Of a job with `members` such trials on `real`, from a few steps on `timed`."""

    def fit(
        self,
        trials: Sequence[TrialConfig],
        dataset: Dataset,
        rule: Rule,
        pruner: Pruner | None,
        context: JobContext,
        start: Folder | None,
    ) -> Fitted:
        """Train `trials`, from their checkpoint if there is one, or else from the model `start`."""

    def average(self, models: Iterable[Weights]) -> dict[str, Tensor]:
        """The weights of one model that is the average of these."""

    def logits(
        self,
        trial: TrialConfig,
        folder: Folder,
        dataset: Dataset,
        splits: Sequence[str],
        context: JobContext,
        weights: Weights | None = None,
    ) -> dict[str, np.ndarray]:
        """Load the model in `folder`, with other `weights` if given, and score whole splits."""


@dataclass(frozen=True)
class _FittedModules:
    loop: Loop

    @property
    def board(self) -> Scoreboard:
        return self.loop.board

    def save(self, member: int, folder: Folder) -> None:
        model, best = self.loop.learner.model, self.board.best_weights[member]
        weights = {name: best[name] for name in model.state_dict()}
        save_model(folder, model, weights, self.loop.trial.model, self.loop.dataset.manifest)

    def findings(self, member: int) -> tuple[Inferred, Weights] | None:
        method = self.loop.learner.method
        if (finder := method.finder()) is None:
            return None
        finder.load_state_dict(under(FINDER, self.board.best_weights[member]))
        return method.findings(self.loop.whole), finder.state_dict()


class TorchFamily:
    """Heads, the small CNN, backbones and users' own modules, which the one loop trains."""

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {}

    def method_defaults(self, method: str) -> dict[str, Any]:
        return {}

    def unread(self, model: ModelSettings) -> set[str]:
        return OWN_KEYS

    def objection(self, trial: TrialConfig, inputs: Inputs) -> str | None:
        return trial.method.objection(inputs, trial.model)

    def check(
        self, study: str, trial: TrialConfig, dataset: Dataset, embedded: Inputs | None
    ) -> None:
        model, read = trial.model, trial.method.view_read(trial.config)
        if embedded and model.is_backbone:
            raise UserError(
                f"The experiment embeds its data, so the model cannot be '{model.name}'. "
                "Use linear or mlp; set embed.backbone for other features, or embed=null to "
                "fine-tune."
            )
        if embedded or not (model.is_backbone or read):
            check_own_model(model, embedded or dataset.manifest.inputs)
            return
        built = build_classifier(model, dataset, 0, plugin=trial.model_plugin)
        if read and read not in (views := feature_views(built, dataset.manifest.inputs)):
            raise unknown("view", read, views, f"methods.{study}")

    def preflight(self, study: str, trial: TrialConfig, dataset: Dataset) -> None:
        if self.is_heavy(trial.model):
            small = trial.training.model_copy(update={"micro_batch": _PREFLIGHT_ROWS})
            trial = replace(trial, training=small)
        loop = Loop([trial], dataset, RULES["accuracy"])
        for index, stage in enumerate(loop.stages):
            # A step of a backbone, or a pass over a split, could take the driver minutes.
            if stage.begin or trial.model.is_backbone:
                break
            loop.learner.begin(stage)
            for step, forward in loop.batches(index, range(min(1, loop.lengths[index]))):
                loop.backward(stage, step, forward)
        layers = loop.learner.model.modules() if trial.model_plugin else ()
        if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers):
            note(
                f"In {study}, batch norm keeps the statistics that it starts with. Unless those "
                "are pretrained, use GroupNorm or LayerNorm."
            )

    def is_heavy(self, model: ModelSettings) -> bool:
        return model.name not in HEADS

    def pack_limit(self, trial: TrialConfig, dataset: Dataset) -> int:
        if not trial.packs:
            return 1
        model, inputs, classes = trial.model, dataset.manifest.inputs, len(dataset.manifest.classes)
        width = math.prod(inputs.shape(model.view))
        units = model.width * model.depth if model.name == "mlp" else classes
        numbers = units * (width + 2 * trial.training.rows_per_batch(dataset.rows("train")))
        logits = classes * dataset.rows("validation")
        return max(1, min(_MOST_MEMBERS, _MOST_NUMBERS // numbers, _MOST_LOGITS // logits))

    def cost(
        self,
        trial: TrialConfig,
        members: int,
        timed: Dataset,
        real: Dataset,
        distributed: DistContext,
    ) -> JobCost:
        return loop_cost(trial, members, timed, real, distributed)

    def fit(
        self,
        trials: Sequence[TrialConfig],
        dataset: Dataset,
        rule: Rule,
        pruner: Pruner | None,
        context: JobContext,
        start: Folder | None,
    ) -> Fitted:
        loop = Loop(trials, dataset, rule, pruner, context, start)
        if loop.trial.model.is_partly_tuned:
            partial_tuning.prepare(loop, has_weights=start is not None)
        if not loop.run().running:
            context.report(loop.progress(1.0))
        return _FittedModules(loop)

    def average(self, models: Iterable[Weights]) -> dict[str, Tensor]:
        """A running mean, so that what the models share stays exact, and only two are in memory."""
        mean: dict[str, Tensor] = {}
        for count, weights in enumerate(models, 1):
            for name, tensor in weights.items():
                if mean.setdefault(name, tensor).is_floating_point():
                    mean[name] = mean[name].lerp(tensor, 1 / count)
        return mean

    def logits(
        self,
        trial: TrialConfig,
        folder: Folder,
        dataset: Dataset,
        splits: Sequence[str],
        context: JobContext,
        weights: Weights | None = None,
    ) -> dict[str, np.ndarray]:
        # A saved model holds no path, and a job's is too deep in its run to look one up.
        local = trial.model.name if os.path.isdir(trial.model.name) else None
        model = load_model(folder, trial.model_plugin or False, local, merge=False).classifier
        assert isinstance(model, Classifier)
        if weights is not None:
            model.load_state_dict(weights)
        partial_tuning.cache_frozen_layers(model, dataset)
        feed = context.feed(dataset.viewed(None if trial.model.is_backbone else trial.model.view))
        precision = resolve_precision(trial.training.precision, trial.model)
        forward = SplitForward(
            model.to(context.distributed.device), feed, context.distributed, precision
        )
        return {split: np.ascontiguousarray(forward.logits(split)) for split in splits}


def family_of(model: ModelSettings) -> ModelFamily:
    """The one place that asks which family a model belongs to."""
    return TreesFamily() if model.name == TREES else TorchFamily()
