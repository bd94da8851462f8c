"""A plain training loop over tensors in memory."""

import time

import timm
import torch


def seconds_a_step(name: str, images: torch.Tensor, labels: torch.Tensor, bfloat16: bool) -> float:
    """`images` is [steps, batch, 3, height, width]. The first step warms up, and is not timed."""
    # In evaluation mode batch norm is frozen, as it is in ray-ood.
    model = timm.create_model(name, pretrained=True, num_classes=2).eval()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    ends = []
    for batch, label in zip(images, labels, strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = model(batch)
        torch.nn.functional.cross_entropy(logits.float(), label).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / (len(ends) - 1)
