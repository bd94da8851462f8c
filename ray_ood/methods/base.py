"""A method is a sequence of stages, most often one. A stage is a loss with state."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, get_args

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.sections import ModelSettings, OptimizerSettings
from ray_ood.config.settings import Settings
from ray_ood.data.labels import Labels, SamplerName
from ray_ood.data.manifest import Inputs
from ray_ood.errors import unknown
from ray_ood.methods.step import RowFunction, Step, WeightedLoss
from ray_ood.models.classifier import Classifier

NO_HIDDEN_LAYER = "it shapes a hidden layer, and the model linear has none. Set model.name to mlp"


@dataclass(frozen=True)
class Task:
    """What a method knows before it starts. `labels` are the training rows', as it may see them."""

    labels: Labels
    # The length of the vectors that the model's encoder gives its head.
    width: int
    # False where the encoder has no parameters, and so always gives the same vectors.
    encoder_learns: bool
    steps: int
    seed: int
    # () for one trial, or (members,) for a pack.
    pack: tuple[int, ...] = ()
    # The dataset's kind of input, and the shape of one row's as the model receives it.
    kind: str = "features"
    shape: tuple[int, ...] = ()
    # The widths of the views that `SplitRunner.features` can give; none for a model on raw pixels.
    views: Mapping[str, int] = field(default_factory=dict)
    # The length of the vectors that the model's last layer reads: see `Classifier.hidden`.
    hidden: int = 0
    # False where the last layer is all that can learn: a linear head on fixed vectors.
    hidden_learns: bool = False
    # For a method that is `fitted_on_validation`: those rows' labels, and a code for each one's
    # entity, which is the row's own where it has none.
    validation: Labels | None = None
    validation_entities: np.ndarray | None = None
    # How many numbers the classifier of one trial trains.
    parameters: int = 0


class SplitRunner(Protocol):
    """Lets a method read a whole split between stages."""

    @property
    def model(self) -> Classifier: ...

    def map(self, function: RowFunction, split: str = "train") -> Tensor:
        """`function` on every row in order, without gradients or dropout."""

    def features(self, view: str | None, split: str = "train") -> Tensor:
        """One of `Task.views` for every row. None: what the model's head is given."""


@dataclass(frozen=True)
class Inferred:
    """The environment in which a method put each training row, as one of `count`."""

    count: int
    environment: Tensor
    # The row's weight in that environment.
    weight: Tensor
    # How far the row lies from the middle of its class's rows there. The nearest are typical.
    distance: Tensor


@dataclass(frozen=True)
class Move:
    """Some parameters that a stage trains, and their optimiser. `Move()` trains the classifier.

    Parameters
    ----------
    module : torch.nn.Module, optional
        A submodule of the method. The default is the classifier.
    optimizer : OptimizerSettings, optional
        The default is the experiment's optimiser.
    last_layer : bool, default False
        Train only the classifier's last layer.

    Examples
    --------
    Train the whole classifier, and then its last layer alone on class-balanced batches.

    >>> from ray_ood import Method, Move, Stage
    >>> class Retrain(Method):
    ...     def stages(self):
    ...         head = [Move(last_layer=True)]
    ...         return [
    ...             Stage(self.loss, {"batch": "uniform"}),
    ...             Stage(self.loss, {"batch": "class_balanced"}, name="head", moves=head),
    ...         ]
    ...
    ...     def loss(self, step):
    ...         return step.losses().mean()
    """

    module: nn.Module | None = None
    optimizer: OptimizerSettings | None = None
    last_layer: bool = False


@dataclass(frozen=True)
class Stage:
    """A phase of training: a number of steps that minimise one loss.

    Parameters
    ----------
    loss : callable
        Takes a `Step`, and returns the loss to minimise.
    samples : dict
        Maps a name of your choice to a sampler, such as "uniform" or "group_balanced". Each step
        draws one batch with each sampler.
    name : str, default "train"
        The stage's name in logs and messages.
    split : str, default "train"
        The split that batches are drawn from.
    steps, batch_size : int, optional
        The defaults are the experiment's. A stage of 0 steps is scored once, after `begin`.
    moves : list of Move, default [Move()]
        The parameters to train.
    begin : callable, optional
        Takes a `SplitRunner`, with which it can run the model on a whole split. It is called once
        before the first step, and not again on resuming.
    reads_inputs : bool, default True
        Set it to False if the loss reads only values that the method has stored by row id.
    selects : bool, default True
        Whether this stage's weights are scored on validation, and so can be selected or pruned.
    shared_by : dict, optional
        The method's settings that the stage's result depends on. Trials that agree on them, and
        on the data, the model and the seed, train the stage once. It must not be scored, and must
        train either the method's own modules or the classifier, and change nothing else. For the
        classifier, the trials must also agree on `optimizer` and `training`.
    anew : bool, default False
        Reset the classifier to its initial weights, after `begin` has run.
    rows : numpy.ndarray of bool, optional
        A mask over the split. Only these rows are drawn, with replacement.
    relabel : callable, optional
        Takes the split's labels, and returns those that the samplers and the loss should see.
    packed : bool, default True
        Set it to False if the stage trains modules of the method that all members of a pack
        have in common. Its loss is then one number, and each `Move` names its optimiser.
    averaged : callable, optional
        For a stage whose result is an average of weights. At each evaluation it takes the
        classifier and its validation loss, and returns a context manager within which the
        classifier has the weights to score. The last of these are kept, and not the best.

    Examples
    --------
    Warm up for 100 steps that are not scored, and then train on class-balanced batches.

    >>> from ray_ood import Method, Stage
    >>> class WarmUp(Method):
    ...     def stages(self):
    ...         return [
    ...             Stage(self.loss, {"batch": "uniform"}, name="warm", steps=100, selects=False),
    ...             Stage(self.loss, {"batch": "class_balanced"}),
    ...         ]
    ...
    ...     def loss(self, step):
    ...         return step.losses().mean()
    """

    loss: Callable[[Step], Tensor]
    samples: Mapping[str, SamplerName]
    name: str = "train"
    split: str = "train"
    steps: int | None = None
    batch_size: int | None = None
    moves: Sequence[Move] = (Move(),)
    begin: Callable[[SplitRunner], None] | None = None
    reads_inputs: bool = True
    selects: bool = True
    shared_by: Mapping[str, Any] | None = None
    anew: bool = False
    rows: np.ndarray | None = None
    relabel: Callable[[Labels], Labels] | None = None
    packed: bool = True
    averaged: Callable[[Classifier, Tensor], AbstractContextManager[None]] | None = None

    def __post_init__(self) -> None:
        for sampler in self.samples.values():
            if sampler not in get_args(SamplerName):
                raise unknown("sampler", sampler, get_args(SamplerName))


class Method(nn.Module):
    """The base class of training methods. Subclass it, and write `stages`.

    Keep all state in buffers and submodules, because that is what a checkpoint saves.

    A pack is several trials that train together, stacked along a leading dimension. A method
    opts in by naming settings in `PACKED`. They become buffers of shape `task.pack`, and the
    logits, the loss and the method's own state must have that leading shape too.

    Parameters
    ----------
    configs : list of Config
        The settings of each trial in the pack. The first becomes `self.config`.
    task : Task
        What is known before training, such as the training labels. It becomes `self.task`.

    Examples
    --------
    Save this as `mine.py`, and then name the method as `mine.py:LogitPenalty`.

    >>> from ray_ood import Method, Stage, setting
    >>> class LogitPenalty(Method):
    ...     class Config(Method.Config):
    ...         strength: float = setting(0.1, {"loguniform": [1e-3, 1]}, ge=0)
    ...
    ...     def stages(self):
    ...         return [Stage(self.loss, {"batch": "class_balanced"})]
    ...
    ...     def loss(self, step):
    ...         penalty = step.logits().var(-1).mean()
    ...         return step.losses().mean() + self.config.strength * penalty
    """

    class Config(Settings):
        """The method's settings, each with its default and its default range."""

    # The settings in which the members of a pack may differ. None: the method does not pack.
    PACKED: ClassVar[tuple[str, ...] | None] = None

    config: Any

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__()
        self.config, self.task = configs[0], task
        self.member_buffers: list[str] = []
        for name in self.PACKED or ():
            values = torch.tensor([getattr(c, name) for c in configs], dtype=torch.float64)
            self.register_member_buffer(name, values.reshape(task.pack))

    def register_member_buffer(self, name: str, value: Tensor) -> None:
        """Keep a tensor whose leading dimensions are `task.pack`."""
        self.register_buffer(name, value)
        self.member_buffers.append(name)

    @classmethod
    def for_packs(cls) -> "type[Method]":
        """The class that trains a pack, for a method that needs other state there."""
        return cls

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        """The training labels that it reads besides the class. It is given no others."""
        balanced = {"group_balanced": "attribute", "environment_balanced": "environment"}
        return {label for sampler, label in balanced.items() if sampler in dict(config).values()}

    @classmethod
    def fitted_on_validation(cls) -> bool:
        """Whether it fits to the validation rows and their attributes. See `held_out`."""
        return False

    @classmethod
    def starts_from(cls, config: Any) -> str | None:
        """The study whose saved model gives the classifier its first weights, if one does."""
        return None

    @classmethod
    def view_read(cls, config: Any) -> str | None:
        """The name of the view in `Task.views` that it reads, if it names one."""
        return None

    @classmethod
    def check(cls, config: Any, labels: Labels) -> None:
        """Raise a UserError if these settings cannot work on these training labels."""

    @classmethod
    def check_validation(cls, labels: Labels) -> None:
        """The same for validation labels, if it is `fitted_on_validation`."""

    @classmethod
    def objection(cls, inputs: Inputs, model: ModelSettings) -> str | None:
        """Why it cannot train this model on these inputs, and how to fix that. None if it can."""
        return None

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def held_out(self) -> Tensor | None:
        """Validation logits [*pack, rows, classes] from fits that never saw the row.

        A method that is `fitted_on_validation` is judged by these in place of its model's own.
        """
        return None

    def remark(self, member: int) -> str | None:
        """A warning to show with this trial's result, if there is one."""
        return None

    def finder(self) -> nn.Module | None:
        """The state from which `findings` follow. It is kept with the model of the best step."""
        return None

    def finder_state(self, member: int) -> dict[str, Tensor]:
        """What the `finder` must load to stand for one member."""
        return {} if (finder := self.finder()) is None else finder.state_dict()

    def findings(self, whole: SplitRunner) -> Inferred:
        """The environments that it inferred. Only a method with a `finder` has any."""
        raise NotImplementedError


class Reweighting(Method):
    """A method whose loss is a `WeightedLoss`. A penalty that needs a gradient goes in `loss`."""

    @property
    def loss(self) -> WeightedLoss:
        return WeightedLoss(self.row_weights)

    def row_weights(self, losses: Tensor, step: Step) -> Tensor:
        raise NotImplementedError
