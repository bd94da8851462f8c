"""A plain DDP script, for torchrun: `-m benchmarks.baselines.plain_ddp MODEL PHOTOS OUT DTYPE`."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import timm
import torch
import torch.distributed as dist

from benchmarks.baselines.plain_gpu import photos, train

# For each worker. The steps are whole blocks of ray-ood's stream, which have six each.
BATCH, WARM_UP, STEPS = 16, 12, 24

if __name__ == "__main__":
    name, files, folder, dtype = sys.argv[1:]
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=world)
    torch.manual_seed(rank)
    # Frozen batch norm, channels-last and fused Adam, as in ray-ood.
    model = timm.create_model(name, pretrained=True, num_classes=2).eval()
    model = torch.nn.parallel.DistributedDataParallel(
        model.to(memory_format=torch.channels_last), gradient_as_bucket_view=True
    )
    batches = photos(Path(files), 224, BATCH, 1, torch.device("cpu"))
    steps = itertools.islice(train(model, model, batches, getattr(torch, dtype)), WARM_UP + STEPS)
    ends = [time.perf_counter() for _ in steps]
    if rank == 0:
        Path(folder, "ends.json").write_text(json.dumps(ends))
    dist.destroy_process_group()
