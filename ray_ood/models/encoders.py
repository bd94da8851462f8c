"""Encoders: from a batch of inputs to one vector for each row."""

import math

import torch
from torch import Tensor, nn

from ray_ood.models.backbones.base import Backbone, BatchInputs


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
        return (inputs.flatten(1) - self.shift) / self.scale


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

    def forward(self, inputs: BatchInputs) -> Tensor:
        features: Tensor = self.backbone(inputs)[self.view]
        return features
