"""A classifier, its encoders and its head, built from the `model` section and the data."""

import copy
import itertools
import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.plugins import Plugin, is_plugin
from ray_ood.config.sections import ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Inputs
from ray_ood.data.pins import Pin
from ray_ood.errors import UserError, summary, unknown
from ray_ood.models.backbones import load_backbone, pin_backbone
from ray_ood.models.backbones.base import Backbone, BatchInputs
from ray_ood.models.backbones.partial import PartialTuning
from ray_ood.models.plugged import Plugged

_FEWEST_ROWS = 4

_STATISTICS_ROWS = 8192


class Perceptron(nn.Module):
    """Dense layers with ReLU between them, from rows [n, in] to logits [*pack, n, out].

    The members of a pack start from the same weights, since they share a seed.
    """

    def __init__(self, widths: list[int], pack: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(widths):
            bound = 1 / math.sqrt(inputs)
            for parameters, shape in ((self.weights, (outputs, inputs)), (self.biases, (outputs,))):
                first = torch.empty(shape).uniform_(-bound, bound)
                parameters.append(nn.Parameter(first.expand(*pack, *shape).clone()))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weight and bias."""
        return list(zip(self.weights, self.biases, strict=True))

    def forward(self, rows: Tensor) -> Tensor:
        # Rows run along the last axis inside: the first layer of a whole pack is then one matrix
        # product, and a softmax over a few classes vectorises.
        hidden = rows.T
        if self.training and len(self.weights) == 1:
            return _relative_logits(self.weights[0], self.biases[0], hidden).mT
        for layer, (weight, bias) in enumerate(self.layers()):
            hidden = shared_product(weight, hidden) if layer == 0 else weight @ hidden.relu_()
            hidden = hidden + bias.unsqueeze(-1)
        return hidden.mT

    def layer(self, index: int, rows: Tensor) -> Tensor:
        """One layer's pre-activation [*pack, n, out], for rows [n, in] or [*pack, n, in]."""
        weight, bias = self.weights[index], self.biases[index]
        product = shared_product(weight, rows.T) if rows.ndim == 2 else weight @ rows.mT
        values: Tensor = (product + bias.unsqueeze(-1)).mT
        return values

    def after(self, index: int, values: Tensor) -> Tensor:
        """The logits that follow from the pre-activation of layer `index`."""
        for later in range(index + 1, len(self.weights)):
            values = self.layer(later, values.relu())
        return values


def _relative_logits(weight: Tensor, bias: Tensor, columns: Tensor) -> Tensor:
    """Each logit less the first class's. No softmax can tell, and two classes cost half as much."""
    gaps = shared_product(_less_first(weight), columns) + _less_first(bias.unsqueeze(-1))
    return torch.cat([gaps.new_zeros(*gaps.shape[:-2], 1, gaps.shape[-1]), gaps], -2)


def _less_first(by_class: Tensor) -> Tensor:
    # The backward pass of a split is one copy, where that of two slices takes five passes.
    first, others = by_class.split_with_sizes([1, by_class.shape[-2] - 1], -2)
    return others - first


def shared_product(weight: Tensor, columns: Tensor) -> Tensor:
    """Every member's matrix times the one that they share, as one matrix product."""
    flat = weight.flatten(0, -2)
    rows = len(flat)
    # BLAS rounds a product of few rows otherwise, so one head would drift from its packed self.
    if rows < _FEWEST_ROWS:
        product = (nn.functional.pad(flat, (0, 0, 0, _FEWEST_ROWS - rows)) @ columns)[:rows]
    else:
        product = flat @ columns
    return product.view(*weight.shape[:-1], -1)


class Flat(nn.Module):
    """The inputs themselves, shifted and scaled. It has no parameters."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], scale: float) -> None:
        super().__init__()
        self.width = math.prod(shape)
        self.register_buffer("shift", torch.zeros(self.width))
        self.register_buffer("scale", torch.full((self.width,), scale))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs.flatten(1) - self.shift).div_(self.scale)


class Convolutional(nn.Module):
    """Yi et al.'s CNN, whose `width` is 200: four 3x3 convolutions, then average pooling."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.width = 4 * width
        self.layers = nn.Sequential()
        for depth in range(1, 5):
            convolution = nn.Conv2d(channels, depth * width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            self.layers.extend([convolution, nn.ReLU()])
            if depth in (1, 3):
                self.layers.append(nn.MaxPool2d(2, ceil_mode=True))
            channels = depth * width

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.to(next(self.parameters()).dtype) / 255
        maps: Tensor = self.layers(pixels.contiguous(memory_format=torch.channels_last))
        return maps.mean((2, 3))


class Pretrained(nn.Module):
    """One view of a backbone."""

    def __init__(self, backbone: Backbone, view: str, width: int) -> None:
        super().__init__()
        self.backbone, self.view, self.width = backbone, view, width
        self.partial: PartialTuning | None = None
        self.register_state_dict_post_hook(_drop_frozen)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_add_frozen)  # type: ignore[no-untyped-call]

    def tune_in_part(self, settings: ModelSettings, pin: Pin) -> PartialTuning:
        """From now on its state dict, and so every checkpoint, holds only what is trained."""
        self.partial = PartialTuning(self.backbone, self.view, settings, pin)
        return self.partial

    def merge(self) -> None:
        """Make it a plain backbone again, whose weights include any adapters."""
        if self.partial:
            self.partial.merge()
        self.partial = None

    def frozen_state(self, prefix: str) -> dict[str, Tensor]:
        if self.partial is None:
            return {}
        state, trained = self.backbone.state_dict(), self.partial.trained
        return {f"{prefix}backbone.{name}": t for name, t in state.items() if name not in trained}

    def forward(self, inputs: BatchInputs) -> Tensor:
        features: Tensor = self.backbone(inputs)[self.view]
        return features


def _drop_frozen(encoder: Pretrained, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in encoder.frozen_state(prefix):
        del state[name]


def _add_frozen(encoder: Pretrained, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state |= encoder.frozen_state(prefix)


class Classifier(nn.Module):
    """Maps a batch to logits [*pack, rows, classes]. A pack has many heads on one `Flat`."""

    def __init__(
        self,
        settings: ModelSettings,
        inputs: Inputs,
        classes: int,
        backbone: Backbone | None = None,
        pack: tuple[int, ...] = (),
        plugin: Plugin | None = None,
    ) -> None:
        super().__init__()
        self.encoder = _encoder(settings, inputs, classes, backbone, plugin)
        hidden = [settings.width] * settings.depth if settings.name == "mlp" else []
        self.head = Perceptron([self.encoder.width, *hidden, classes], pack)

    def forward(self, inputs: BatchInputs) -> Tensor:
        logits: Tensor = self.head(self.encoder(inputs))
        return logits

    def hidden(self, inputs: BatchInputs) -> Tensor:
        """What the last layer reads: an mlp's last hidden layer, or else the encoder's vectors."""
        rows: Tensor = self.encoder(inputs)
        for index in range(len(self.head.weights) - 1):
            rows = self.head.layer(index, rows).relu()
        return rows

    @property
    def learns_statistics(self) -> bool:
        """Whether it has batch norm that trains, through which a row's output depends on others."""
        return isinstance(self.encoder, Pretrained) and self.encoder.backbone.learns_statistics

    def unread_parameters(self) -> list[Tensor]:
        """The parts of a backbone, such as BERT's pooler, that its view never passes through."""
        encoder = self.encoder
        spare = [
            parameter
            for name, parameter in encoder.named_parameters()
            if parameter.requires_grad and (".pooler." in name or name.endswith("mask_token"))
        ]
        if not (spare and isinstance(encoder, Pretrained)):
            return []
        vectors = encoder.eval()(encoder.backbone.example())
        encoder.train(self.training)
        gradients = torch.autograd.grad(vectors.sum(), spare, allow_unused=True)
        return [p for p, gradient in zip(spare, gradients, strict=True) if gradient is None]

    @property
    def input_unit(self) -> Tensor | float:
        """The change in an input that counts as 1: a feature's deviation, or a pixel's range."""
        return getattr(self.encoder, "scale", 255.0)


def _encoder(
    settings: ModelSettings,
    inputs: Inputs,
    classes: int,
    backbone: Backbone | None,
    plugin: Plugin | None,
) -> Flat | Convolutional | Pretrained | Plugged:
    if backbone is not None:
        return _pretrained(settings, backbone)
    check_own_model(settings, inputs)
    if is_plugin(settings.name):
        if plugin is None:
            raise UserError(
                f"The model {settings.name} is custom code, and permission to run it was not given."
            )
        return Plugged(plugin, settings, inputs, classes)
    shape = inputs.shape(settings.view)
    if settings.name == "cnn":
        return Convolutional(shape[0], settings.width)
    return Flat(shape, 1.0 if inputs.kind == "features" else 255.0)


def _pretrained(settings: ModelSettings, backbone: Backbone) -> Pretrained:
    if settings.image_size:
        backbone.architecture["size"] = [settings.image_size] * 2
    if settings.max_tokens:
        backbone.architecture["max_tokens"] = settings.max_tokens
    try:
        widths = backbone.widths()
    except (AssertionError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        fix = "Leave out model.image_size." if settings.image_size else "Choose another backbone."
        raise UserError(
            f"'{settings.name}' cannot encode a row ({summary(error)}). {fix}"
        ) from error
    view = settings.view or next(iter(widths))
    if view not in widths:
        raise unknown(f"view of {settings.name}", view, widths)
    return Pretrained(backbone, view, widths[view])


def check_own_model(settings: ModelSettings, inputs: Inputs) -> None:
    """Refuse a model that is no backbone on inputs that it cannot read."""
    if inputs.kind == "text" and not is_plugin(settings.name):
        raise UserError(
            f"The model {settings.name} cannot read text. Add `embed: {{backbone: NAME}}` to train "
            "it on frozen features, or name a text encoder as the model to fine-tune that."
        )
    if settings.name == "cnn" and inputs.kind == "features":
        raise UserError("The model cnn reads images, not feature vectors. Use linear or mlp.")
    inputs.check(settings.view)


def feature_views(model: Classifier, inputs: Inputs) -> dict[str, int]:
    """The width of each view of features: the backbone's, the data's, or none on raw pixels."""
    if isinstance(model.encoder, Pretrained):
        return model.encoder.backbone.widths()
    return {name: shape[0] for name, shape in inputs.views.items() if inputs.kind == "features"}


# A process keeps the last backbone from one trial to the next.
@lru_cache(maxsize=1)
def _pretrained_backbone(name: str, kind: str, pin: Pin | None) -> Backbone:
    return load_backbone(name, kind, pin=pin)


def build_classifier(
    settings: ModelSettings,
    dataset: Dataset,
    seed: int,
    pack: tuple[int, ...] = (),
    plugin: Plugin | None = None,
) -> Classifier:
    """A new classifier, whose random weights depend on `seed` alone."""
    inputs = dataset.manifest.inputs
    backbone = None
    torch.manual_seed(seed)
    if settings.is_backbone:
        pin = dataset.pins.get(settings.name)
        if settings.pretrained:
            backbone = copy.deepcopy(_pretrained_backbone(settings.name, inputs.kind, pin))
        else:
            backbone = load_backbone(settings.name, inputs.kind, pretrained=False, pin=pin)
        torch.manual_seed(seed)
    model = Classifier(settings, inputs, len(dataset.manifest.classes), backbone, pack, plugin)
    if isinstance(model.encoder, Pretrained) and settings.is_partly_tuned:
        model.encoder.tune_in_part(settings, pin or pin_backbone(settings.name, inputs.kind))
    if inputs.kind == "features" and settings.standardize:
        model.encoder.shift, model.encoder.scale = _moments(dataset.viewed(settings.view))
    return model


def _moments(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """Each feature's mean and deviation over the training rows; a constant one is not scaled."""
    ids = dataset.resident_rows("train")
    rows = len(ids)
    parts = np.array_split(ids, -(-rows // _STATISTICS_ROWS))
    mean = sum(dataset.inputs("train", part).sum(0, dtype=np.float64) for part in parts) / rows
    squares = sum(np.square(dataset.inputs("train", part) - mean).sum(0) for part in parts)
    deviation = np.sqrt(squares / rows)
    scale = np.where(deviation > 1e-7 * np.abs(mean), deviation, 1)
    return torch.tensor(mean).float().flatten(), torch.tensor(scale).float().flatten()
