"""When a frozen backbone runs in int8 unasked: where that saves minutes and costs no accuracy."""

import torch

from ray_ood.io.events import note
from ray_ood.models.embedding import Embedding
from ray_ood.models.hardware import has_bfloat16, usable_gpus
from ray_ood.models.int8 import has_int8

# `make bench ONLY=precision` has measured these, on whole images of their own size.
_MEASURED = ("facebook/dinov2-small",)
_FEWEST_ROWS = 1000


def takes_int8(embedding: Embedding, before: str | None, is_remote: bool) -> bool:
    """For an embedding with no precision set. Stored work keeps the one that it had `before`."""
    if embedding.backbone not in _MEASURED or embedding.focus or embedding.image_size:
        return False
    if before:
        return before == "int8"
    if is_remote or usable_gpus() or has_bfloat16(torch.device("cpu")) or not has_int8():
        return False
    manifest = embedding.dataset.manifest
    rows = sum(split.rows for split in manifest.splits.values())
    if manifest.inputs.kind not in ("images", "pixels") or rows < _FEWEST_ROWS:
        return False
    # Where most rows are in the cache already, the rest are done sooner in the same way.
    if is_faster := 2 * embedding.rows_left() > rows:
        note("The backbone runs in int8, which is faster on this CPU than float32.")
    return is_faster
