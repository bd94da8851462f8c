"""Sweeps on real Ray Tune."""

import contextlib
import os
import shutil
import threading

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from safetensors.numpy import load

import ray_ood
from ray_ood.config.sections import ResourceSettings
from ray_ood.io.storage import Folder
from ray_ood.search import scheduler as sweep
from tests.lab import until
from tests.support import ROOT, tune_here

pytestmark = pytest.mark.slow


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}, "rcsv": {}},
        "training": {"steps": 18, "batch_size": 32},
        "search": {"trials": 8, "seeds": 1},
    }


def test_tune_finds_what_one_process_finds_and_survives_failures(
    ray_cluster, experiment, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweep, "_MOST_LOSSES", 1)
    own = f"{ROOT}/examples/own_method.py:SpectralDecoupling"
    experiment["methods"]["own"] = {"method": own}
    experiment["methods"]["dfr"] = {"start": "erm", "heads": 1}
    experiment["methods"]["rcsv"] = {"groups": "weak_view"}
    experiment["search"]["average"] = 2
    expected = tune_here(experiment, tmp_path / "here")["methods"]
    fixed = {"method": "erm", "optimizer": {"lr": 0.01}}
    experiment["methods"] |= {
        "raises": fixed | {"model": {"name": "mlp", "width": 10**15}},
        "killed": fixed | {"training": {"steps": 10**8}},
    }

    out, ended = tmp_path / "ray", threading.Event()
    overrides = {"resources": {"cpus": 0.5, "max_concurrent": 2}}

    def kill_the_last_trial():
        while not ended.wait(0.5):
            status = ray_ood.status(out, quiet=True) if (out / "status.json").exists() else {}
            phases = [study["phase"] for study in status.get("studies", ())]
            if phases == [*["done"] * len(expected), "failed", "searching"] and any(
                status["jobs"].values()
            ):
                for child in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):  # A zombie has no command line.
                        if "ray::JobTrial" in " ".join(child.cmdline()):
                            child.kill()

    threading.Thread(target=kill_the_last_trial, daemon=True).start()
    try:
        found = ray_ood.tune(experiment, out=out, overrides=overrides)["methods"]
    finally:
        ended.set()
    assert {name: found[name] for name in expected} == expected
    assert "RuntimeError" in found["raises"]["failed"][0]["cause"]
    assert "process died" in found["killed"]["failed"][0]["cause"]


def test_a_busy_cluster_is_not_waited_for_for_ever(ray_cluster, experiment, tmp_path):
    import ray

    table = ray.util.placement_group_table
    group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    ray.get(group.ready(), timeout=120)
    try:
        with pytest.raises(ray_ood.UserError, match="No trial could start"):
            ray_ood.tune(experiment, out=tmp_path, overrides=["resources.wait_minutes=0.02"])
        # A request that was left behind would make an autoscaler start nodes for nothing.
        until(lambda: not [g for g in table().values() if g["state"] == "PENDING"], "it", 30)
    finally:
        ray.util.remove_placement_group(group)


def test_a_resnet_fine_tunes_on_waterbirds_through_two_workers(ray_cluster, real_data, tmp_path):
    metadata = next(real_data("waterbirds").rglob("metadata.csv"))
    sample = pd.read_csv(metadata).groupby(["split", "y", "place"]).sample(12, random_state=0)
    for name in sample["img_filename"]:
        os.makedirs((tmp_path / "source" / name).parent, exist_ok=True)
        shutil.copyfile(metadata.parent / name, tmp_path / "source" / name)
    sample.to_csv(tmp_path / "source/metadata.csv", index=False)
    overrides = {
        "source": tmp_path / "source",
        "model": {"name": "timm/resnet18.a1_in1k", "image_size": 64},
        "optimizer.lr": 1e-4,
        "training": {"steps": 30, "batch_size": 8, "evaluations": 3},
        "search": {"trials": 1, "seeds": 0},
        "resources.cpus": 0.5,
    }
    ray_ood.tune("waterbirds", out=tmp_path / "run", methods=["rcsv"], overrides=overrides)
    losses = pd.read_parquet(tmp_path / "run/trials.parquet")["train_loss"].tolist()
    assert losses[-1] < 0.6 * losses[0]


def test_a_trainers_workers_stay_warm_until_one_raises(ray_cluster, tmp_path):
    import ray

    from ray_ood.backend.trainer import WarmTrainer
    from ray_ood.training.context import Progress

    def tell_process(context):
        context.report(Progress(1.0, rows=os.getpid()))

    def fail(context):
        if context.distributed.rank == 1:
            raise ValueError("only on the second rank")
        context.distributed.agree(True)

    processes = []
    with contextlib.closing(WarmTrainer(2, 0.5, 0, Folder.at(tmp_path))) as trainer:
        for _ in range(2):
            trainer.run(tell_process, lambda told: processes.append(told.rows))
        with pytest.raises(ValueError, match="only on the second rank"):
            trainer.run(fail)
        trainer.run(tell_process, lambda told: processes.append(told.rows))
    assert processes[0] == processes[1] != processes[2]
    everything = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert everything.wait(60)
    ray.util.remove_placement_group(everything)


def test_embedding_outlives_the_loss_of_an_actor(ray_cluster, features, tmp_path, capsys):
    from ray_ood.backend.embedder import embed_on_ray_data

    class DiesOnce:
        """Stands for an `Embedding` and its backbone, which dies at its first block of two rows."""

        dataset, device = features, torch.device("cpu")

        def frozen(self, gpus):
            return self

        def start(self, inputs):
            if len(inputs) == 2 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return lambda: {"rows": np.full((1, 1), len(inputs), np.float32)}

    blocks = [("train", np.arange(rows), None) for rows in (1, 2)]
    found = sorted(embed_on_ray_data(DiesOnce(), blocks, ResourceSettings()))
    assert [(place, load(views)["0:rows"].item()) for place, views in found] == [(0, 1), (1, 2)]
    assert "Lost a worker" in capsys.readouterr().err
