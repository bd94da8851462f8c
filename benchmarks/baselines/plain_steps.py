"""A plain training loop over tensors in memory."""

import time
from collections.abc import Iterator

import timm
import torch


def timed_steps(
    name: str, images: torch.Tensor, labels: torch.Tensor, bfloat16: bool
) -> Iterator[float]:
    """Take a step whenever its seconds are asked for. `images` is [steps, batch, 3, side, side]."""
    # Frozen batch norm, channels-last and fused Adam, as in ray-ood: only the stream differs.
    model = timm.create_model(name, pretrained=True, num_classes=2).eval()
    model.to(memory_format=torch.channels_last)
    images = [batch.contiguous(memory_format=torch.channels_last) for batch in images]
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    for batch, label in zip(images, labels, strict=True):
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = model(batch)
        torch.nn.functional.cross_entropy(logits.float(), label).backward()
        optimizer.step()
        yield time.perf_counter() - began
