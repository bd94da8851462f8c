"""When a frozen backbone runs in int8 unasked: where that saves minutes and costs no accuracy."""

import torch

from ray_ood.io.events import note
from ray_ood.models.embedding import Embedding
from ray_ood.models.hardware import has_bfloat16, usable_gpus
from ray_ood.models.int8 import has_int8

# `make bench ONLY=precision` has measured these, on whole images of their own size.
_MEASURED = ("facebook/dinov2-small",)
_FEWEST_ROWS = 1000


def chooses_int8(embedding: Embedding) -> bool:
    """For a new embedding on this machine, whose precision was left unset."""
    rows = sum(split.rows for split in embedding.dataset.manifest.splits.values())
    is_measured = embedding.backbone in _MEASURED and not (embedding.focus or embedding.image_size)
    is_faster = has_int8() and not (usable_gpus() or has_bfloat16(torch.device("cpu")))
    # Where most rows are in the cache already, the rest are done sooner in the same way.
    if is_measured and is_faster and rows >= _FEWEST_ROWS and 2 * embedding.rows_left() > rows:
        note("The backbone runs in int8, which is faster on this CPU than the precision float32.")
        return True
    return False
