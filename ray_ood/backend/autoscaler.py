"""What a cluster's autoscaler may add: read from its configuration, or else found by asking it."""

import contextlib
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import yaml

from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.search.resources import Nodes

# An autoscaler may have no limit; asking it for more than this at once helps nobody.
_MOST_NODES = 1000
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_RPC_SECONDS = 30

Config = dict[str, Any]


def read_config(path: Path) -> Config:
    """Empty for a file that is missing, or is not one YAML mapping."""
    with contextlib.suppress(OSError, UnicodeError, yaml.YAMLError):
        return config if isinstance(config := yaml.safe_load(path.read_text()), dict) else {}
    return {}


def node_types(config: Config) -> list[Nodes]:
    """Each type's nodes that are always up, and those that are started on demand."""
    limit, nodes = min(config.get("max_workers", _MOST_NODES), _MOST_NODES), []
    for name, kind in config.get("available_node_types", {}).items():
        cpus, gpus = (kind.get("resources", {}).get(key, 0) for key in ("CPU", "GPU"))
        is_head, fewest = name == config.get("head_node_type"), kind.get("min_workers", 0)
        more = min(kind.get("max_workers", 0 if is_head else limit), limit) - fewest
        nodes += [Nodes(cpus, gpus, fewest + is_head, name), Nodes(cpus, gpus, more, name, True)]
    return [kind for kind in nodes if kind.count > 0]


def current_config() -> Config:
    """The configuration of the joined cluster's autoscaler. Only the head can see it."""
    import ray

    context = ray.get_runtime_context()
    source = _source(context.gcs_address, context.get_job_id())
    return read_config(source) if isinstance(source, Path) else source


@cache
def _source(address: str, job: str) -> Path | Config:
    """Looked for once in each job. Ray's own store of a cluster's configuration stays empty."""
    if config := kuberay_config():
        return config
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if options.get("--gcs-address") == address and "--autoscaling-config" in options:
            with contextlib.suppress(psutil.Error):
                return Path(process.cwd(), os.path.expanduser(options["--autoscaling-config"]))
    return Path.home() / "ray_bootstrap_config.yaml"


def kuberay_config() -> Config:
    """From this pod's RayCluster, which the head of a cluster that autoscales may read."""
    if "RAY_CLUSTER_NAME" not in os.environ:
        return {}
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    try:
        client = KubernetesHttpApiClient(_POD_NAMESPACE.read_text().strip())
        resource = client.get(f"rayclusters/{os.environ['RAY_CLUSTER_NAME']}")
    except OSError:  # The errors of `requests` are among them.
        return {}
    grows = resource["spec"].get("enableInTreeAutoscaling")
    return dict(_derive_autoscaling_config_from_ray_cr(resource)) if grows else {}


def _status() -> Any:
    import ray
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    client = ray._private.worker.global_worker.gcs_client
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_RPC_SECONDS))


def has_hidden_limits() -> bool:
    """Whether an autoscaler manages the nodes, with a configuration that we cannot see."""
    if node_types(current_config()):
        return False
    return any(node.instance_id for node in _status().cluster_resource_state.node_states)


def ask_for(bundles: list[dict[str, float]], minutes: float) -> None:
    """Return once the cluster holds `bundles`, or its autoscaler has said that it never can."""
    import ray

    note("Asking the cluster's autoscaler for the resources of one trial.")
    group, deadline = ray.util.placement_group(bundles), time.monotonic() + minutes * 60
    try:
        while not group.wait(1):
            refused = _status().autoscaling_state.infeasible_gang_resource_requests
            if any(group.id.hex() in request.details for request in refused):
                return
            if time.monotonic() > deadline:
                raise waited_in_vain("No node joined", minutes)
    finally:
        ray.util.remove_placement_group(group)


def waited_in_vain(what: str, minutes: float) -> UserError:
    return UserError(
        f"{what} in {minutes:g} minutes: the cluster is busy, or cannot grow. See `ray status`, "
        "or raise resources.wait_minutes. The same command continues the run."
    )
