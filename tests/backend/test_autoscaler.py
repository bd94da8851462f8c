"""A search under Ray's autoscaler, from a bare head back to a bare head."""

import json
import sys

import pandas as pd
import pytest

from tests.autoscaling import METHOD, Cloud
from tests.held_method import HELD_AT_STEP
from tests.lab import lacks, open_lab, until
from tests.support import make_bert, make_text, tune_here

pytestmark = pytest.mark.slow

ASK_WITHOUT_SEEING_THE_LIMITS = """
from ray_ood.backend import autoscaler
from ray_ood.backend.executor import RayExecutor
from ray_ood.config.sections import ResourceSettings
from ray_ood.search.resources import total

def gpus(**asked):
    return total(RayExecutor(ResourceSettings(gpus=1, wait_minutes=3, **asked)).nodes(), "gpus")

with RayExecutor(ResourceSettings()).connected():
    assert autoscaler.has_hidden_limits()
    assert gpus(workers=4) == 0
    assert gpus() == 1
"""


@pytest.fixture(scope="module")
def lab():
    if reason := lacks():
        pytest.skip(reason)
    with open_lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def cloud(lab):
    return Cloud(lab, cpu_nodes=2, gpu_nodes=3, idle_seconds=4)


def test_a_search_grows_the_cluster_outlives_a_preemption_and_leaves_no_node(
    lab, cloud, tmp_path, monkeypatch
):
    experiment = {
        "data": make_text(tmp_path / "words").folder.uri,
        "embed": {"backbone": make_bert(tmp_path / "bert")},
        "methods": {"held": {"method": METHOD}, "too": {"method": METHOD, "training": {"seed": 1}}},
        "training": {"steps": 12, "batch_size": 8, "evaluations": 3},
        "search": {"trials": 4, "seeds": 1},
        "resources": {"checkpoint_seconds": 0},
    }
    (file := tmp_path / "e.yaml").write_text(json.dumps(experiment))
    assert cloud.workers() == {"cpu": [], "gpu": []}
    command = cloud.machine.ray_ood("tune", file, "--out", tmp_path / "run")

    cloud.wait(command, lambda: cloud.machine.processes("_Embedder"), "the embedding")
    assert len(cloud.workers()["gpu"]) == 1
    cloud.wait(command, lambda: not cloud.workers()["gpu"], "the GPU node to leave")
    embedded = len(cloud.seen)
    assert cloud.preempt_a_held_trial(command, 2, "cpu")[0] == HELD_AT_STEP
    assert command.check().count("which will resume from its checkpoint") == 1
    until(lambda: not any(cloud.workers().values()), "the last node to leave")
    assert max(len(up["gpu"]) for up in cloud.seen) == 1
    assert not any(up["gpu"] for up in cloud.seen[embedded:])
    assert len({raylet for up in cloud.seen for raylet in up["cpu"]}) == 3

    monkeypatch.setenv("RAY_OOD_CACHE", lab.environment["RAY_OOD_CACHE"])
    expected = tune_here(experiment, tmp_path / "whole")
    found = json.loads((tmp_path / "run/results.json").read_text())
    assert [study["trials"] for study in found["methods"].values()] == [4, 4]
    assert all(found[key] == expected[key] for key in ("methods", "recommended"))
    trials = [pd.read_parquet(tmp_path / run / "trials.parquet") for run in ("run", "whole")]
    pd.testing.assert_frame_equal(*(t.drop(columns="seconds") for t in trials), check_exact=True)


def test_an_autoscaler_whose_limits_are_out_of_sight_is_asked(cloud):
    """As if the autoscaler ran in another container, the driver cannot read its configuration."""
    hide = f'mount --bind /dev/null {cloud.file}; exec "$@"'
    line = ["unshare", "--mount", "sh", "-ec", hide, "sh", sys.executable, "-c"]
    cloud.machine.run(*line, ASK_WITHOUT_SEEING_THE_LIMITS)
