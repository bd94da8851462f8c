"""Decodes, resizes and augments JPEG files on an NVIDIA GPU, where that beats the CPU's threads."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import Block, Blocks, Reader, in_threads
from ray_ood.data.images import crop_of, decode, is_plain_jpeg
from ray_ood.models.hardware import send

_PROBED_ROWS = 32
# Decoders round differently. This is the most that pixels may differ on average, of 255.
_SAME_PIXELS = 1.0
# These bound the memory that whole images take on the GPU. Pillow gets the larger ones.
_FILES_AT_ONCE, _MOST_PIXELS = 16, 8_000_000

# By dataset and number of threads. A process measures once, so its trials see the same pixels.
_gpu_is_faster: dict[tuple[str, int], bool] = {}


def decode_on(device: torch.device, dataset: Dataset, block: Block) -> Tensor:
    """`dataset.inputs(*block)`, on the device. Pillow decodes what is not a plain JPEG file."""
    import torchvision

    (split, rows, draws), (height, width) = block, dataset.shape[1:]
    files, resize = dataset.stored(split, rows), dataset.resize(augmented=draws is not None)
    drawn = [None] * len(rows) if draws is None else draws
    pixels = torch.empty(len(rows), *dataset.shape, dtype=torch.uint8, device=device)
    plain = []
    for slot, content in enumerate(files):
        if is_plain_jpeg(content, _MOST_PIXELS):
            plain.append(slot)
        else:
            image = decode(content, resize, (height, width), drawn[slot])
            pixels[slot] = send(torch.from_numpy(image.copy()), device)
    for start in range(0, len(plain), _FILES_AT_ONCE):
        slots = plain[start : start + _FILES_AT_ONCE]
        contents = [torch.frombuffer(bytearray(files[slot]), dtype=torch.uint8) for slot in slots]
        images = torchvision.io.decode_jpeg(contents, mode="RGB", device=device)
        for slot, whole in zip(slots, images, strict=True):
            resized = nn.functional.interpolate(
                whole[None].float(), resize, mode="bilinear", antialias=True
            )[0]
            top, left, mirrored = crop_of(resize, (height, width), drawn[slot])
            resized = resized.flip(-1) if mirrored else resized
            pixels[slot] = resized[:, top : top + height, left : left + width].round()
    return pixels


def _decode_aside(stream: Any, device: torch.device, dataset: Dataset, block: Block) -> Tensor:
    """On a stream of its own, so that it waits for none of the model's work."""
    with torch.cuda.stream(stream):
        pixels = decode_on(device, dataset, block)
    stream.synchronize()
    return pixels


def read_on_gpu(device: torch.device, dataset: Dataset, blocks: Blocks) -> Iterator[Tensor]:
    stream = torch.cuda.Stream(device)

    def read(block: Block) -> Tensor:
        try:
            return _decode_aside(stream, device, dataset, block)
        except RuntimeError:  # nvJPEG refuses a few kinds of file that Pillow reads.
            return torch.from_numpy(dataset.inputs(*block))

    for pixels in in_threads(read, blocks, 1):
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(device))
        yield pixels


def _measure(device: torch.device, dataset: Dataset, block: Block, threads: int) -> bool:
    """Whether the GPU gives Pillow's pixels, and sooner than all the threads together."""
    split, rows, draws = block
    few = (split, rows[:_PROBED_ROWS], None if draws is None else draws[:_PROBED_ROWS])
    stream = torch.cuda.Stream(device)
    try:
        _decode_aside(stream, device, dataset, few)  # This reads the files and starts nvJPEG.
    except (ImportError, AttributeError, RuntimeError):  # Not every torchvision has nvJPEG.
        return False
    began = time.perf_counter()
    on_gpu = _decode_aside(stream, device, dataset, few)
    between = time.perf_counter()
    on_cpu = dataset.inputs(*few)
    is_faster = between - began < (time.perf_counter() - between) / threads
    error = np.abs(on_gpu.cpu().numpy().astype(np.int16) - on_cpu).mean()
    return bool(is_faster and error <= _SAME_PIXELS)


def fastest_reader(read: Reader, threads: int, device: torch.device) -> Reader:
    """A reader that uses `read`, which has so many threads, unless the GPU proves faster."""

    def fastest(dataset: Dataset, blocks: Blocks) -> Iterator[Any]:
        may_vary = not torch.are_deterministic_algorithms_enabled()
        if device.type == "cuda" and dataset.manifest.inputs.kind == "images" and may_vary:
            key = (dataset.manifest.fingerprint, threads)
            if key not in _gpu_is_faster and len(blocks):
                _gpu_is_faster[key] = _measure(device, dataset, blocks[0], threads)
            if _gpu_is_faster.get(key):
                return read_on_gpu(device, dataset, blocks)
        return read(dataset, blocks)

    return fastest
