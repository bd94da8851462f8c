"""Where a trial goes, what it finds there, and whose fault it is when it is lost."""

import pytest
import torch

import ray_ood
from ray_ood.backend import nodes, placement
from ray_ood.backend.placement import granted_device, place
from ray_ood.errors import StorageError
from ray_ood.search.jobs import Fault
from ray_ood.search.resources import Layout, Nodes

CLOUD = [Nodes(4, 0, group="head"), Nodes(16, 2, count=4, group="big", on_demand=True)]
UP = [{"ray.io/node-id": "a", "ray.io/node-group": "head"}]
UP += [{"ray.io/node-id": "b", "ray.io/node-group": "big"}]
OFF_BIG = {"ray-ood/node-type": "!in(big)", "ray.io/node-id": "!in(b)"}


def test_work_without_a_gpu_stays_off_gpu_nodes_that_could_shut_down():
    assert place(Layout(0, 1, 0, 4), CLOUD, UP).selector == OFF_BIG
    assert place(Layout(2, 1, 0, 2), CLOUD, UP).scaling["label_selector"] == OFF_BIG
    assert place(Layout(0, 8, 1, 8), CLOUD, UP).selector == {}
    assert place(Layout(0, 8, 0, 1), CLOUD, UP).selector == {}  # It fits nowhere else.
    assert place(Layout(0, 1, 0, 4), [*CLOUD, Nodes(16, 2, group="big")], UP).selector == {}


@pytest.mark.parametrize(("workers", "strategy"), [(2, "STRICT_PACK"), (3, "PACK")])
def test_a_trials_workers_share_a_node_that_can_hold_them(workers, strategy):
    found = place(Layout(workers, 8, 1, 2), CLOUD, UP)
    assert found.scaling == {"placement_strategy": strategy, "label_selector": None}
    assert found.selector == {"ray.io/node-group": "!in(big)"}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_paid_for_and_unusable_stops_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_PCI_DEVICES", tmp_path)
    assert granted_device(1).type == "cpu"
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text("0x10de\n")
    (tmp_path / "card/class").write_text("0x030200\n")
    assert granted_device(0).type == "cpu"
    with pytest.raises(StorageError, match="a GPU that torch cannot use"):
        granted_device(1)


def test_a_node_with_edited_code_of_the_same_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_ood, "__file__", str(tmp_path / "__init__.py"))
    (tmp_path / "loop.py").write_text("rate = 1")
    version = nodes._code_version()
    assert nodes._inspect([], version) is None
    (tmp_path / "loop.py").write_text("rate = 2")
    assert "--no-restart" in str(nodes._inspect([], version))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "lost"),
        (torch.distributed.DistBackendError("NCCL communicator was aborted"), "lost"),
        (RuntimeError("Gloo does not support this operation"), "raised"),
        (KeyError("igloo"), "raised"),
    ],
)
def test_only_a_broken_connection_counts_as_a_lost_peer(error, kind):
    assert Fault.of(error).kind == kind
