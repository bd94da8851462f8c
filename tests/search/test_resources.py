import pytest

from ray_ood import UserError
from ray_ood.config.sections import ResourceSettings
from ray_ood.search.resources import Layout, Nodes, concurrency, nodes_used, plan_layout

LAPTOP = [Nodes(cpus=2, gpus=0)]
CLUSTER = [Nodes(cpus=4, gpus=0), Nodes(cpus=16, gpus=4, count=2)]
GPUS_ON_DEMAND = Nodes(cpus=24, gpus=3, count=8, group="gpu", on_demand=True)
CLOUD = [Nodes(cpus=4, gpus=0, group="head"), GPUS_ON_DEMAND]
BARE_HEAD = [Nodes(cpus=0, gpus=0, group="head"), GPUS_ON_DEMAND]


@pytest.mark.parametrize(
    ("asked", "nodes", "heavy", "jobs", "expected"),
    [
        ({}, LAPTOP, False, 32, Layout(0, 1, 0, 2)),
        ({}, LAPTOP, True, 1, Layout(0, 2, 0, 1)),
        ({"workers": 2}, LAPTOP, True, 32, Layout(2, 1, 0, 1)),
        ({"workers": 4, "cpus": 0.5}, LAPTOP, False, 32, Layout(4, 0.5, 0, 1)),
        ({"workers": 2}, CLUSTER, True, 32, Layout(2, 4, 1, 4)),
        ({"gpus": 0.25}, CLUSTER, True, 99, Layout(0, 1, 0.25, 32)),
        ({"max_concurrent": 3}, CLUSTER, False, 99, Layout(0, 1, 0, 3)),
        # No GPU node is started for its cores, unless a job fits nowhere else.
        ({}, CLOUD, False, 99, Layout(0, 1, 0, 4)),
        ({"gpus": 0}, CLOUD, True, 1, Layout(0, 4, 0, 1)),
        ({}, BARE_HEAD, False, 99, Layout(0, 1, 0, 24)),
        ({"workers": 30}, CLOUD, False, 99, Layout(30, 1, 0, 1)),
        # A trial's GPUs are those of one node, if a node has enough.
        ({"workers": 2}, CLOUD, True, 99, Layout(2, 8, 1, 8)),
        ({"workers": 4}, CLOUD, True, 99, Layout(4, 8, 1, 6)),
    ],
)
def test_concurrency_follows_the_nodes(asked, nodes, heavy, jobs, expected):
    assert plan_layout(ResourceSettings(**asked), nodes, heavy, jobs) == expected


@pytest.mark.parametrize(
    ("asked", "nodes", "mend"),
    [
        ({"workers": 3}, LAPTOP, "resources.workers=2"),
        ({"gpus": 1}, LAPTOP, "resources.gpus=0"),
        ({"workers": 9}, CLUSTER, "resources.workers=8"),
        ({"cpus": 20, "gpus": 0}, CLUSTER, "Lower resources.cpus"),
    ],
)
def test_what_can_never_be_held_is_refused(asked, nodes, mend):
    with pytest.raises(UserError, match=mend):
        plan_layout(ResourceSettings(**asked), nodes, True, 32)


@pytest.mark.parametrize(
    ("nodes", "most", "jobs"),
    [(CLUSTER, None, 4), (CLUSTER * 2, None, 8), (CLUSTER * 2, 5, 5), (CLUSTER[:1], None, 1)],
)
def test_concurrency_follows_nodes_that_come_and_go(nodes, most, jobs):
    assert concurrency(Layout(2, 4, 1, concurrency=2), nodes, most) == jobs


@pytest.mark.parametrize(
    ("layout", "gpu_nodes"),
    [
        (Layout(0, 1, 0, 4), 0),
        (Layout(2, 8, 1, 3), 3),
        (Layout(4, 8, 1, 1), 4),
        (Layout(0, 8, 1, 24), 8),
    ],
)
def test_the_most_nodes_that_a_search_keeps_up(layout, gpu_nodes):
    used = {kind.group: kind.count for kind in nodes_used(layout, CLOUD)}
    assert (used["head"], used.get("gpu", 0)) == (1, gpu_nodes)
