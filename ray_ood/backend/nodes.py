"""The nodes of a cluster: what they can ever hold, and whether they can run a job."""

import hashlib
import time
import uuid
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import psutil

import ray_ood
from ray_ood.backend import autoscaler, cluster
from ray_ood.errors import StorageError, UserError, summary
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.search.resources import Nodes, this_machine, total

_JOINING_SECONDS = 600
# A folder, and a file in it by which a node knows it for the driver's.
Mark = tuple[Folder, str]
_WAIT_SECONDS = 120
_OWN_DISKS = {"apfs", "btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
_FIX = "Put the data, --out and RAY_OOD_CACHE on S3, or in a folder that all nodes share."


def is_joined() -> bool:
    """Whether this is the user's cluster, and not a private Ray."""
    return cluster.is_connected() and not cluster.local_scratch()


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def capacity() -> list[Nodes]:
    """The nodes of the cluster at its largest. With no cluster, this machine."""
    if not is_joined():
        return [this_machine()]
    _await_workers()
    alive = [node["Resources"] for node in live_nodes()]
    now = [Nodes(node.get("CPU", 0), node.get("GPU", 0)) for node in alive]
    choices = (autoscaler.node_types(autoscaler.current_config()), now)
    return max(choices, key=lambda nodes: (total(nodes, "gpus"), total(nodes, "cpus"), bool(nodes)))


def may_grow() -> bool:
    """Whether an autoscaler may add nodes."""
    return is_joined() and (
        any(kind.on_demand for kind in capacity()) or autoscaler.has_hidden_limits()
    )


@cache
def _await_workers() -> None:
    """`ray up` returns before its workers have joined, and may not say what they hold."""
    kinds = autoscaler.current_config().get("available_node_types", {}).values()
    due = 1 + sum(kind.get("min_workers", 0) for kind in kinds if not kind.get("resources"))
    for waited in range(_JOINING_SECONDS):
        if (alive := len(live_nodes())) >= due:
            return
        if not waited:
            note(f"Waiting for the cluster's workers: {alive} of {due} nodes are up.")
        time.sleep(1)


def launcher_nodes(path: Path) -> list[Nodes]:
    """The node types in a cluster file of `ray up`."""
    return autoscaler.node_types(autoscaler.read_config(path))


def require(marks: Iterable[Mark]) -> None:
    """Raise if this node cannot see one of the folders."""
    import ray

    for folder, name in marks:
        if not folder.has(name):
            node = ray.util.get_node_ip_address()
            raise StorageError(f"The cluster's node {node} cannot see {folder.uri}. {_FIX}")


def _code_version() -> str:
    """The version, and a hash of the code: an edited package keeps its version."""
    files = sorted(Path(ray_ood.__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return f"{ray_ood.__version__} ({code.hexdigest()[:8]})"


def _inspect(marks: list[Mark], version: str) -> UserError | None:
    if (own := _code_version()) != version:
        return UserError(
            f"A node has ray-ood {own}, and this machine {version}. Install the same code on "
            "every node. `ray up` does that, but not with --no-restart."
        )
    try:
        require(marks)
    except UserError as error:
        return error
    return None


def check_nodes(data: Mark, out: Folder, may_grow: bool) -> None:
    """Ask every node that is up. One that joins later is asked with its first job."""
    if not is_joined():
        return
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id()
    others = [node for node in live_nodes() if node["NodeID"] != here]
    if not others:
        if may_grow and (own := [f for f in (data[0], out) if _on_own_disk(f)]):
            note(
                f"Warning: {own[0].uri} is on this node's own disk, which the nodes that join "
                f"later cannot see. {_FIX}"
            )
        return
    # A new name, since a node may hold a folder of its own at the same path.
    probe, version = f".probe-{uuid.uuid4().hex}", _code_version()
    out.write(probe, b"")
    try:
        task = ray.remote(num_cpus=0, max_retries=0)(_inspect)
        asked = {
            task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote([data, (out, probe)], version): node["NodeManagerAddress"]
            for node in others
        }
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_WAIT_SECONDS)[0]:
            try:
                if refusal := ray.get(answer):
                    raise refusal
            except ray.exceptions.RayTaskError as error:
                raise UserError(
                    f"The cluster's node {asked[answer]} cannot run ray-ood "
                    f"({summary(error.cause)}). Install it on every node."
                ) from error
            except ray.exceptions.RayError:
                continue  # The node has just gone.
    finally:
        out.delete(probe)


def _on_own_disk(folder: Folder) -> bool:
    if not folder.is_local:
        return False
    path = Path(folder.uri).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda m: len(m.mountpoint)).fstype in _OWN_DISKS
