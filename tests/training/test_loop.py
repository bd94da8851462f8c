import threading
from dataclasses import replace

import pytest
import torch

from ray_ood.data.pins import Pin
from ray_ood.errors import StorageError
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.training.checkpoint import Checkpoint
from ray_ood.training.context import JobContext
from ray_ood.training.scoreboard import Pruner
from tests.models.tiny import make_pixels
from tests.support import (
    assert_same,
    make_bert,
    make_loop,
    make_text,
    make_trial,
)


def assert_resumes_exactly(trials, dataset, folder, **options):
    def interrupt(progress):
        if progress.done >= 0.5:
            raise KeyboardInterrupt

    every_time = {"checkpoints": Folder.at(folder), "checkpoint_seconds": 0, "report_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        make_loop(
            trials, dataset, context=JobContext(report=interrupt, **every_time), **options
        ).run()
    assert Checkpoint.load(Folder.at(folder)).step > 0
    resumed = make_loop(trials, dataset, context=JobContext(**every_time), **options)
    whole = make_loop(trials, dataset, **options)
    assert resumed.run().outcomes == whole.run().outcomes
    assert_same(resumed.learner.state(), whole.learner.state(), 0)
    assert_same(resumed.board.best_weights, whole.board.best_weights, 0)


@pytest.mark.parametrize("method", ["rcsv", "dgbr"])
def test_a_pruned_pack_resumes_exactly(method, features, tmp_path):
    training = {"precision": "float32", "steps": 36, "evaluations": 9}
    trials = [
        make_trial(
            method,
            model={"name": "mlp", "width": 4},
            optimizer={"name": "adam", "lr": 0.3 / 2**place},
            training=training,
        )
        for place in range(6)
    ]
    assert_resumes_exactly(trials, features, tmp_path, pruner=Pruner())


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fine_tuning_with_dropout_resumes_exactly(optimizer, tmp_path):
    trial = make_trial(
        "rcsv",
        model={"name": make_bert(tmp_path / "bert", dropout=0.2)},
        optimizer={"name": optimizer, "lr": 0.01, "schedule": "linear"},
        training={"precision": "float32", "steps": 8},
    )
    assert_resumes_exactly(trial, make_text(tmp_path / "text"), tmp_path / "checkpoints")


def test_training_goes_on_while_a_checkpoint_is_written(features, tmp_path, monkeypatch):
    stepped, written, save = threading.Event(), [], Checkpoint.save

    def slow_save(checkpoint, folder):
        assert stepped.wait(60)
        written.append(checkpoint.tensors["model.head.biases.0"])
        save(checkpoint, folder)

    def after_step(progress):
        if progress.done == 0.25:
            biases.append(loop.learner.model.head.biases[0].detach().clone())
        if progress.done == 1:
            stepped.set()

    monkeypatch.setattr(Checkpoint, "save", slow_save)
    context = JobContext(report=after_step, report_seconds=0, checkpoints=Folder.at(tmp_path))
    trial, biases = make_trial("erm", training={"steps": 4, "evaluations": 1}), []
    loop = make_loop(trial, features, context=context)
    loop.saved_at -= context.checkpoint_seconds
    loop.run()
    assert Checkpoint.load(Folder.at(tmp_path)).step == 1
    assert_same(written, biases, 0)


def test_a_checkpoint_that_cannot_be_written_stops_the_trial(features, tmp_path, monkeypatch):
    def refuse(checkpoint, folder):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(Checkpoint, "save", refuse)
    context = JobContext(checkpoints=Folder.at(tmp_path), checkpoint_seconds=0)
    with pytest.raises(StorageError, match="full"):
        make_loop(make_trial("erm", training={"steps": 2}), features, context=context).run()


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_random_batch_norm_learns_unless_its_run_began_without(version, tmp_path):
    model = {"name": "timm/test_resnet", "pretrained": False, "image_size": 16}
    dataset = replace(make_pixels(tmp_path), pins={model["name"]: Pin(version=version)})
    trial = make_trial("erm", model=model, training={"steps": 1, "batch_size": 8})
    loop, maps = make_loop(trial, dataset), []
    layer = loop.learner.model.encoder.backbone.network.bn1
    layer.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0].detach()))
    loop.run()
    assert_same(layer.running_mean, (version > 1) * 0.1 * maps[0].mean((0, 2, 3)))


def test_the_penalty_is_in_float32_under_bfloat16(features):
    loop = make_loop(make_trial("rcsv", training={"precision": "bfloat16"}), features)
    (step, _), products = next(loop.batches(0, range(1))), []
    step.map(lambda rows: products.append(rows.inputs @ rows.inputs.T) or rows.inputs)
    assert products[0].dtype == torch.bfloat16
    assert step.logits().dtype == loop.stages[0].loss(step).dtype == torch.float32
    assert loop.learner.method.average.dtype == torch.float32


@pytest.mark.parametrize(
    "method", ["erm", "ermrs_y", "rcsv_u", "ail", "correlation", "wrm", "dgbr", "jigsaw"]
)
def test_these_methods_declare_no_label_but_the_class(method):
    assert METHODS[method].needs(METHODS[method].Config()) == set()


def test_the_loop_has_no_way_to_the_test_split(features):
    with pytest.raises(KeyError):
        make_loop(make_trial("erm"), features).whole.logits("test")


def test_rungs_lie_at_a_ninth_and_a_third_and_keep_the_best_third():
    stops = list(range(10, 190, 10))
    assert Pruner().rungs(stops) == [20, 60]
    assert Pruner().rungs([10]) == []
    assert Pruner([[0.1, 0.9, 0.5, 0.7]]).cut(0, [0.2, 0.8]) == 0.8
    assert Pruner([[0.9]]).cut(0, [0.2]) < 0
