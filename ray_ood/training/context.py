"""Where a job runs, and what it reports from there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import Feed, Reader, read_here
from ray_ood.io.storage import Folder
from ray_ood.models.gpu_decoding import fastest_reader
from ray_ood.training.forward import DistContext
from ray_ood.training.scoreboard import Scoreboard


@dataclass(frozen=True)
class Progress:
    """How far a job has come: the share of its steps that is done, and its best score so far."""

    done: float
    best: float | None = None
    # The rows that it has trained on in this process, summed over a pack's members.
    rows: int = 0
    # Each member's latest worst-group accuracy on validation.
    worst_groups: Mapping[int, float] = field(default_factory=dict)
    # The status and the best score of each member that has one.
    scores: Mapping[int, tuple[str, float]] = field(default_factory=dict)


Report = Callable[[Progress], None]


@dataclass(frozen=True)
class JobContext:
    """Where a loop runs. None of this changes the steps that it takes."""

    distributed: DistContext = field(default_factory=DistContext)
    read: Reader = read_here
    report: Report = lambda progress: None
    report_seconds: float = 2.0
    checkpoints: Folder | None = None
    checkpoint_seconds: float = 60.0
    before_checkpoint: Callable[[Scoreboard], None] = lambda board: None
    # At its first evaluation after this time, the loop saves a checkpoint and leaves off.
    stop_at: float | None = None
    shared_stages: Folder | None = None
    # Whether other trials are likely to train the classifier in the same way at first.
    shares_classifier: bool = False
    # Unlike `report`, which follows a clock, this is called equally often on every rank.
    evaluated: Report = lambda progress: None

    def feed(self, dataset: Dataset) -> Feed:
        distributed, threads = self.distributed, torch.get_num_threads()
        read = fastest_reader(self.read, threads, distributed.device)
        return Feed(dataset, read, distributed.rank, distributed.world, threads)
