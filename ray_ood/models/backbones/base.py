"""What every backbone offers, such as named views of a batch, and how a frozen one is run."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.sections import FrozenPrecision
from ray_ood.data.dataset import Dataset
from ray_ood.data.pins import Pin
from ray_ood.errors import UserError, summary
from ray_ood.models.hardware import (
    Arithmetic,
    autocast,
    device_for,
    fastest_precision,
    fetch,
    send,
    tuned_convolutions,
)
from ray_ood.models.int8 import in_int8

# A batch: a tensor of numbers, or an array of strings with one or two columns.
BatchInputs = Tensor | np.ndarray
# Images or tokens by name, and a function that sends them through a network.
Batch = dict[str, Tensor]
Pass = Callable[[Batch], Any]
_COUNTED_ROWS = 1024
_PROBED_ROWS = 2


class Backbone(nn.Module):
    """Maps a batch to views, each one vector for each row. The first view is the default."""

    # The library to whose folders it can be exported.
    LIBRARY: ClassVar[str | None] = None

    def __init__(self, architecture: dict[str, Any], network: nn.Module | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        # Whether batch norm trains. Pretrained statistics are kept, and random ones are no use.
        self.learns_statistics = False
        # Where only a part is trained: the frozen modules before it, and a way around their work.
        self.always_eval: list[nn.Module] = []
        self.shortcut: Callable[[Pass, Batch], Any] | None = None
        self.network: Any = self.build() if network is None else network

    @classmethod
    def hub_repository(cls, name: str) -> str | None:
        """Where on the Hugging Face hub the weights are, if they are there."""
        return None

    @classmethod
    def named(cls, name: str, pretrained: bool, pin: Pin) -> Self:
        raise NotImplementedError

    def build(self) -> nn.Module:
        """The network of `self.architecture`, with random weights."""
        raise NotImplementedError

    def example(self) -> BatchInputs:
        raise NotImplementedError

    @property
    def max_tokens(self) -> int | None:
        """Where texts are cut, if they are."""
        return None

    def cut_rows(self, inputs: np.ndarray) -> int:
        """How many of these rows are longer than `max_tokens`."""
        return 0

    def cut_note(self, cut: int, rows: int) -> str:
        return (
            f"{cut:,} of {rows:,} texts are longer than {self.max_tokens:,} tokens, and are cut "
            "there. A new run without max_tokens reads whole texts."
        )

    def cut_notes(self, dataset: Dataset) -> list[str]:
        """A sentence that counts the dataset's cut texts, if there are any."""
        if not self.max_tokens:
            return []
        sizes = {split: dataset.rows(split) for split in dataset.manifest.splits}
        cut = sum(
            self.cut_rows(dataset.inputs(split, np.arange(start, min(start + _COUNTED_ROWS, rows))))
            for split, rows in sizes.items()
            for start in range(0, rows, _COUNTED_ROWS)
        )
        return [self.cut_note(cut, sum(sizes.values()))] if cut else []

    def widths(self) -> dict[str, int]:
        """The length of each view's vectors."""
        was_training = self.training
        with torch.no_grad():
            views = self.eval()(self.example())
        self.train(was_training)
        return {name: view.shape[-1] for name, view in views.items()}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.learns_statistics:
            freeze_batch_norm(self)
        for module in self.always_eval:
            module.training = False
        return self

    def run(self, through: Pass, batch: Batch) -> Any:
        return through(batch) if self.shortcut is None else self.shortcut(through, batch)


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def freeze_batch_norm(network: nn.Module) -> None:
    """Have it keep its statistics, so that a row's output depends on no other row."""
    for module in batch_norms(network):
        module.eval()


class ImageBackbone(Backbone):
    """Takes uint8 images of any size. `architecture` holds their `size`, `mean` and `std`."""

    def example(self) -> Tensor:
        device = next(self.parameters()).device
        return torch.zeros(1, 3, *self.architecture["size"], dtype=torch.uint8, device=device)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        def through(batch: Batch) -> dict[str, Tensor]:
            pixels = self.normalised(batch["images"])
            return self.views(pixels.contiguous(memory_format=torch.channels_last))

        views: dict[str, Tensor] = self.run(through, {"images": images})
        return views

    def normalised(self, images: Tensor) -> Tensor:
        """The images as the network takes them."""
        dtype = next(self.parameters()).dtype
        pixels = images.to(dtype)
        if (channels := pixels.shape[1]) == 1:
            pixels = pixels.expand(-1, 3, -1, -1)
        elif channels == 2:
            pixels = nn.functional.pad(pixels, (0, 0, 0, 0, 0, 1))
        if self.architecture.get("blue_first"):
            pixels = pixels.flip(1)
        size = tuple(self.architecture["size"])
        if pixels.shape[2:] != size:
            pixels = nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
        scaling = torch.tensor([self.architecture[key] for key in ("mean", "std")], dtype=dtype)
        mean, std = send(scaling, pixels.device).view(2, -1, 1, 1) * 255
        scaled: Tensor = (pixels - mean) / std
        return scaled

    def views(self, pixels: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError


def token_views(tokens: Tensor, prefix: int) -> dict[str, Tensor]:
    """The class token and the mean patch token, which follows `prefix` special tokens."""
    return {"class_token": tokens[:, 0], "mean_patch": tokens[:, prefix:].mean(1)}


def unavailable(name: str, pin: Pin, error: Exception) -> UserError:
    revision = f" at revision {pin.revision}" if pin.revision else ""
    return UserError(
        f"Cannot load the backbone '{name}'{revision} ({summary(error)}). Check the name and the "
        "network. A backbone is timm/NAME, torchvision/NAME, a transformers model on the Hugging "
        "Face hub, or a folder that holds one."
    )


def to_device(inputs: BatchInputs, device: torch.device) -> BatchInputs:
    """Numbers become a tensor on the device; strings stay as they are, for the tokenizer."""
    if isinstance(inputs, Tensor):
        return send(inputs, device)
    if inputs.dtype == object:
        return inputs
    # Arrays from Arrow are read-only, which torch cannot promise to respect.
    return send(torch.from_numpy(inputs if inputs.flags.writeable else inputs.copy()), device)


class FrozenBackbone:
    def __init__(
        self, backbone: Backbone, device: torch.device, precision: FrozenPrecision
    ) -> None:
        # Integers take a quarter of the room, and need more rows to keep the CPU busy.
        self._images_at_once = 8 if precision == "int8" else 4
        if precision == "int8":
            backbone, precision = in_int8(backbone), "float32"
        self.asked, self.device = precision, device_for(device, precision)
        self.backbone = backbone.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Chosen on the first rows.
        self.precision: Arithmetic | None = None

    def __call__(self, inputs: BatchInputs) -> dict[str, np.ndarray]:
        return self.start(inputs)()

    def start(self, inputs: BatchInputs) -> Callable[[], dict[str, np.ndarray]]:
        """Queue the work. The function that is returned waits for the views of these rows."""

        def probe() -> Tensor:
            views = self.backbone(to_device(inputs[:_PROBED_ROWS], self.device))
            return torch.cat(list(views.values()), 1)

        precision = self.precision or fastest_precision(self.asked, self.device, probe)
        self.precision, text = precision, inputs.dtype == object
        # A CPU is fastest when a batch's activations stay in its cache.
        size = {"cuda": 256, "mps": 64}.get(self.device.type, 64 if text else self._images_at_once)
        # Texts of like length share a batch, so that little of it is padding.
        lengths = [sum(map(len, row)) for row in inputs] if text else np.zeros(len(inputs))
        order = np.argsort(lengths, kind="stable")
        ordered = inputs[order] if text else inputs
        with torch.inference_mode(), autocast(self.device, precision), tuned_convolutions():
            parts = [
                self.backbone(to_device(ordered[start : start + size], self.device))
                for start in range(0, len(inputs), size)
            ]
        arrived = fetch({name: torch.cat([p[name] for p in parts]).float() for name in parts[0]})

        def wait() -> dict[str, np.ndarray]:
            views = {name: view.numpy()[np.argsort(order)] for name, view in arrived().items()}
            if precision == "float16" and not all(np.isfinite(v).all() for v in views.values()):
                self.precision = "float32"  # These rows overflow, though the first did not.
                return self(inputs)
            return views

        return wait
