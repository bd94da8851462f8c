"""The things that a step changes: a model, its method's state, and their optimisers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.errors import UserError
from ray_ood.methods.base import Stage, Task
from ray_ood.methods.step import Step
from ray_ood.models.classifier import Classifier, build_classifier, feature_views
from ray_ood.training.head_gradients import HeadGradients
from ray_ood.training.optimizers import PackOptimizer, SingleOptimizer
from ray_ood.training.trial import TrialConfig

# The part of a GradScaler's state that changes.
_SCALING = ("scale", "_growth_tracker")

FINDER, HELD_OUT = "finder", "held_out"


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}


class Learner:
    """Holds one trial, or the trials of a pack along a leading dimension."""

    def __init__(
        self, trials: Sequence[TrialConfig], dataset: Dataset, device: torch.device, packed: bool
    ) -> None:
        first = trials[0]
        self.trials, self.dataset, self.device = list(trials), dataset, device
        self.packed = packed
        pack = (len(trials),) if self.packed else ()
        self.dtype = torch.float64 if first.training.precision == "float64" else torch.float32
        self.model, labels = self._new_model(), self.labels("train")
        encoder_learns = any(True for _ in self.model.encoder.parameters())
        fitted = first.method.fitted_on_validation()
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        task = Task(
            labels,
            width=self.model.encoder.width,
            encoder_learns=encoder_learns,
            steps=first.training.total_steps(len(labels)),
            seed=first.training.seed,
            pack=pack,
            kind=dataset.manifest.inputs.kind,
            shape=dataset.shape,
            views=feature_views(self.model, dataset.manifest.inputs),
            hidden=self.model.head.weights[-1].shape[-1],
            hidden_learns=encoder_learns or len(self.model.head.weights) > 1,
            validation=self.labels("validation") if fitted else None,
            validation_entities=dataset.entities("validation") if fitted else None,
            parameters=trained // math.prod(pack),
        )
        kind = first.method.for_packs() if packed else first.method
        self.method = kind([trial.config for trial in trials], task)
        # A user's `tensor.view` would fail on channels-last maps.
        layout = torch.preserve_format if first.model_plugin else torch.channels_last
        self.model.to(device, self.dtype, memory_format=layout).train()  # type: ignore[call-overload]
        self.method.to(device, self.dtype).train()
        # The weights of a head that was fitted before the first step.
        self.first_head: dict[str, Tensor] = {}
        self.stage: Stage | None = None
        self.optimizers: list[SingleOptimizer | PackOptimizer] = []
        self.head_gradients: HeadGradients | None = None
        # For float16, in which small gradients would round to 0.
        self.scaler: torch.GradScaler | None = None

    def labels(self, split: str) -> Labels:
        """What the method may see of a split's labels."""
        return self.trials[0].labels(self.dataset, split)

    def _new_model(self) -> Classifier:
        first, pack = self.trials[0], (len(self.trials),) * self.packed
        seed = first.training.seed
        return build_classifier(first.model, self.dataset, seed, pack, first.model_plugin)

    def reset(self) -> None:
        """Give the classifier the weights that it began with."""
        self.model.load_state_dict(self._new_model().state_dict() | self.first_head)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Give every member the weights of one classifier."""
        own = self.model.state_dict()
        self.model.load_state_dict({name: t.expand_as(own[name]) for name, t in weights.items()})

    def set_members(self, weights: Sequence[Mapping[str, Tensor]]) -> None:
        """Give each member its own `classifier_weights`."""
        self.model.load_state_dict(
            {
                name: torch.stack([own[name] for own in weights]) if self._per_member(name) else t
                for name, t in weights[0].items()
            }
        )

    def begin(self, stage: Stage) -> None:
        """Give the stage's parameters new optimisers."""
        self.stage, self.optimizers = stage, []
        self.model.zero_grad()  # The last stage's, to which autograd might be unable to add.
        self.head_gradients = HeadGradients(self.model) if self.packed else None
        for move in stage.moves:
            module = self.model if move.module is None else move.module
            parameters = [p for p in module.parameters() if p.requires_grad]
            if move.last_layer:
                parameters = [self.model.head.weights[-1], self.model.head.biases[-1]]
            members = [move.optimizer or trial.optimizer for trial in self.trials]
            self.optimizers.append(
                PackOptimizer(parameters, members)
                if self.packed and stage.packed
                else SingleOptimizer(parameters, members[0])
            )

    def loss(self, stage: Stage, step: Step) -> Tensor:
        """One number for each member. Any other shape would be summed without a word."""
        packed = self.packed and stage.packed
        loss, shape = stage.loss(step), (len(self.trials),) * packed
        if not isinstance(loss, Tensor) or loss.shape != shape:
            given = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(
                f"The loss of {type(self.method).__name__} gave {given}. It must return a tensor "
                + (
                    f"with a number for each packed trial, {list(shape)}, as `.mean(-1)` does."
                    if packed
                    else "of one number, as `.mean()` does."
                )
            )
        if not loss.requires_grad:
            raise UserError(
                f"The loss of {type(self.method).__name__} has no gradient. Compute it from "
                "`step.logits()` or `step.losses()`, without `detach` or `item`."
            )
        if self.packed and not packed:  # All members report it, and its gradient counts once.
            return torch.cat([loss[None], loss.detach().expand(len(self.trials) - 1)])
        return loss

    def loss_gradient(self, loss: Tensor) -> Tensor | None:
        """What the backward pass starts from, unless that is 1."""
        return self.scaler.scale(torch.ones_like(loss)) if self.scaler else None

    def step(self, step: int, steps: int) -> None:
        """Move the parameters along their gradients."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, SingleOptimizer):
                optimizer.step(step, steps, self.scaler)
            else:
                optimizer.step(step, steps)
        if self.scaler:
            self.scaler.update()

    def moving(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in optimizer.parameters]

    def weights(self, member: int) -> dict[str, Tensor]:
        """A copy of one member's weights, as one classifier holds them, and what goes along."""
        tensors = self.model.state_dict() | prefixed(FINDER, self.method.finder_state(member))
        if (logits := self.method.held_out()) is not None:
            tensors[HELD_OUT] = logits
        return self._copies(tensors, member)

    def classifier_weights(self, member: int) -> dict[str, Tensor]:
        return self._copies(self.model.state_dict(), member)

    def _copies(self, tensors: Mapping[str, Tensor], member: int) -> dict[str, Tensor]:
        return {
            name: (tensor[member] if self._per_member(name) else tensor).to("cpu", copy=True)
            for name, tensor in tensors.items()
        }

    def _per_member(self, name: str) -> bool:
        return self.packed and name.startswith(("head.", HELD_OUT))

    def keep(self, members: Sequence[int]) -> None:
        """Narrow a pack to some of its members, so that the others cost nothing more."""
        assert self.stage is not None
        index = torch.tensor(members, device=self.device)
        states = [optimizer.state() for optimizer in self.optimizers]
        self.trials = [self.trials[member] for member in members]
        moves = [move for stage in self.method.stages() if not stage.packed for move in stage.moves]
        common = {module for move in moves if move.module for module in move.module.modules()}
        for module in {*self.model.head.modules(), *self.method.modules()} - common:
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.detach()[index]))
        for name in self.method.member_buffers:
            setattr(self.method, name, getattr(self.method, name)[index])
        self.begin(self.stage)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load({name: tensor[index] for name, tensor in state.items()})

    def state(self) -> dict[str, Tensor]:
        tensors = prefixed("model", self.model.state_dict())
        tensors |= prefixed("method", self.method.state_dict())
        for index, optimizer in enumerate(self.optimizers):
            tensors |= prefixed(f"optimizer.{index}", optimizer.state())
        if self.scaler:
            scaling = self.scaler.state_dict()
            tensors |= prefixed("scaler", {name: torch.tensor(scaling[name]) for name in _SCALING})
        return tensors

    def load(self, tensors: Mapping[str, Tensor], stage: Stage) -> None:
        self.model.load_state_dict(under("model", tensors))
        self.method.load_state_dict(under("method", tensors))
        self.begin(stage)
        for index, optimizer in enumerate(self.optimizers):
            optimizer.load(under(f"optimizer.{index}", tensors))
        if self.scaler:  # The checkpoint may come from a GPU that needed none.
            scaling = {name: value.item() for name, value in under("scaler", tensors).items()}
            self.scaler.load_state_dict(self.scaler.state_dict() | scaling)
