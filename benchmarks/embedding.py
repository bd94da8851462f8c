"""`ray-ood embed` with DINOv2-small, beside a DataLoader loop. Both are whole commands."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Bench, Result, timed
from ray_ood.data.dataset import Dataset
from ray_ood.io.storage import Folder
from ray_ood.models.backbones import load_backbone
from ray_ood.models.hardware import has_bfloat16

BACKBONE, ROWS = "facebook/dinov2-small", {"train": 896, "validation": 64, "test": 64}


def measure(bench: Bench) -> Iterator[Result]:
    load_backbone(BACKBONE, "images")  # Neither side is to pay for the download.
    data = bench.resample(bench.images, {split: np.arange(rows) for split, rows in ROWS.items()})
    files = bench.folder()
    for split in ROWS:
        (files / split).mkdir()
        for row, image in enumerate(data.columns(split, ["image"])["image"].to_pylist()):
            (files / split / f"{row}.jpg").write_bytes(image)
    loop = ("benchmarks.baselines.embed_loop", BACKBONE, files, bench.folder() / "out.pt")
    before, out = timed(*loop).seconds, bench.folder()
    line = ("ray_ood", "embed", data.folder.uri, "--backbone", BACKBONE, "--out", out)
    ours = timed(*line, environment={"RAY_OOD_CACHE": str(bench.folder())}).seconds
    after = timed(*loop).seconds
    precision = Dataset.open(Folder.at(out)).manifest.embedded.precision
    fast = has_bfloat16(torch.device("cpu"))
    detail = (
        f"{sum(ROWS.values()):,} images in {ours:.1f} s at the precision {precision}, against "
        f"{before:.1f} s before it and {after:.1f} s after, on a CPU "
        f"{'with' if fast else 'without'} bfloat16."
    )
    ratio = (before + after) / 2 / ours
    yield Result("embed's speed, over a DataLoader's", ratio, detail, 1.7 if fast else 1.5)
