"""The same trial under stock Tune, on a new one-worker TorchTrainer each, two at a time."""

import contextlib
import time
import uuid
from pathlib import Path

from ray_ood.backend import cluster
from ray_ood.io.process_state import replaced


def _on_worker(config: dict) -> None:
    import ray.train

    from benchmarks.baselines.one_trial import train

    ray.train.report({"score": train(config["features"], config["seed"])})


def _trial(config: dict) -> None:
    import ray.train.torch
    from ray.tune.integration.ray_train import TuneReportCallback

    from ray_ood.backend.trainer import process_group

    name = uuid.uuid4().hex
    ray.train.torch.TorchTrainer(
        _on_worker,
        train_loop_config=config,
        # The one thing that is not stock: torch's TCP store would listen on every interface.
        torch_config=process_group("gloo", name),
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(name, config["storage"], callbacks=[TuneReportCallback()]),
    ).fit()


def seconds(features: Path, trials: int, storage: Path) -> float:
    """The time of the search alone, without starting Ray."""
    # Stock Ray has no fork server.
    with replaced(cluster, "warming_up", contextlib.nullcontext), cluster.connect():
        from ray import tune

        tuner = tune.Tuner(
            tune.with_resources(_trial, tune.PlacementGroupFactory([{"memory": 1}])),
            param_space={
                "seed": tune.grid_search(list(range(trials))),
                "features": str(features),
                "storage": str(storage),
            },
            tune_config=tune.TuneConfig(max_concurrent_trials=2),
            run_config=tune.RunConfig(storage_path=str(storage), verbose=0),
        )
        started = time.perf_counter()
        results = tuner.fit()
        if results.errors:
            raise results.errors[0]
        return time.perf_counter() - started
