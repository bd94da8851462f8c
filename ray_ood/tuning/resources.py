"""What a cluster can ever hold, and so how many trials run at once."""

import math
from dataclasses import dataclass
from pathlib import Path

import yaml

from ray_ood import cluster
from ray_ood.config.sections import ResourceSettings
from ray_ood.errors import UserError

# An autoscaler may have no limit; asking it for more than this at once helps nobody.
_MOST_NODES = 1000
_MOST_CPUS_FOR_A_GPU = 8


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class Layout:
    """`cpus` and `gpus` are for each worker, or for the trial's own process if it has none."""

    workers: int
    cpus: float
    gpus: float
    concurrency: int


def capacity() -> list[Nodes]:
    """The nodes of the cluster at its largest. With no cluster, this machine."""
    if not cluster.is_connected() or cluster.local_scratch():
        import torch

        return [Nodes(cluster.local_cpus(), torch.cuda.device_count())]
    import ray

    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    now = [Nodes(node.get("CPU", 0), node.get("GPU", 0)) for node in alive]
    choices = (now, _autoscaler_nodes(), launcher_nodes(Path.home() / "ray_bootstrap_config.yaml"))
    return max(choices, key=lambda nodes: (total(nodes, "gpus"), total(nodes, "cpus")))


def total(nodes: list[Nodes], resource: str) -> float:
    return float(sum(getattr(kind, resource) * kind.count for kind in nodes))


def _autoscaler_nodes() -> list[Nodes]:
    from ray._private.state import state

    config = state.get_cluster_config()
    return [
        Nodes(
            group.resources.get("CPU", 0),
            group.resources.get("GPU", 0),
            _MOST_NODES if group.max_count < 0 else min(group.max_count, _MOST_NODES),
        )
        for group in (config.node_group_configs if config else ())
    ]


def launcher_nodes(path: Path) -> list[Nodes]:
    """The node types in the cluster file that `ray up` leaves on the head."""
    config = (yaml.safe_load(path.read_text()) if path.is_file() else None) or {}
    limit = config.get("max_workers", _MOST_NODES)
    return [
        Nodes(
            kind.get("resources", {}).get("CPU", 0),
            kind.get("resources", {}).get("GPU", 0),
            min(kind.get("max_workers", 0), limit) + (name == config.get("head_node_type")),
        )
        for name, kind in config.get("available_node_types", {}).items()
    ]


def plan_layout(asked: ResourceSettings, nodes: list[Nodes], heavy: bool, jobs: int) -> Layout:
    """Fill in what was left open. `heavy` models use a GPU, or spare cores, where there are any."""
    nodes = [kind for kind in nodes if kind.count]
    team = max(1, asked.workers)
    gpus = float(heavy and total(nodes, "gpus") > 0) if asked.gpus is None else asked.gpus
    jobs = min(jobs, asked.max_concurrent or jobs)
    cpus = asked.cpus or (_spare_cpus(nodes, gpus, team * jobs) if heavy or gpus else 1.0)
    slots = sum(
        kind.count
        * math.floor(min(kind.cpus / cpus, kind.gpus / gpus if gpus else math.inf) + 1e-9)
        for kind in nodes
    )
    if slots < team:
        each = f"{cpus:g} CPU" + (f" and {gpus:g} GPU" if gpus else "")
        need = f"{team} workers with {each} each" if team > 1 else each
        if gpus and not total(nodes, "gpus"):
            mend = "Set resources.gpus=0"
        else:
            mend = f"Set resources.workers={slots}, or lower" if slots else "Lower"
            mend += " resources.cpus" + (" or resources.gpus" if gpus else "")
        raise UserError(
            f"A trial needs {need}, and there can never be more than {total(nodes, 'cpus'):g} CPUs "
            f"and {total(nodes, 'gpus'):g} GPUs here. {mend}."
        )
    return Layout(asked.workers, cpus, gpus, min(slots // team, jobs))


def _spare_cpus(nodes: list[Nodes], gpus: float, processes: int) -> float:
    if gpus:
        shares = [kind.cpus * gpus / kind.gpus for kind in nodes if kind.gpus]
        share = min(*shares, _MOST_CPUS_FOR_A_GPU) if shares else 1
        return float(math.floor(share)) if share >= 1 else max(0.01, math.floor(share * 100) / 100)
    largest = max((kind.cpus for kind in nodes), default=1)
    return float(max(1, int(largest) // processes))
