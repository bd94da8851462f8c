"""Which nodes a trial's processes go to, and which device they find there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ray_ood.errors import StorageError
from ray_ood.models.hardware import pick_device, unusable_gpus, usable_gpus
from ray_ood.search.resources import Layout, Nodes, fits_one_node, nodes_for

# Our cluster files give a GPU node its type's name under this label. The autoscaler knows only the
# labels that a file declares: told to avoid one of Ray's own, it would start such nodes in vain.
NODE_TYPE = "ray-ood/node-type"
_RAY_NODE_TYPE, _NODE_ID = "ray.io/node-group", "ray.io/node-id"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Placement:
    """`bundle` and `selector` are the Tune trial's. `scaling` adds to its `ScalingConfig`."""

    bundle: dict[str, float]
    selector: dict[str, str]
    scaling: dict[str, Any]


def _avoiding(label: str, values: set[str]) -> dict[str, str]:
    return {label: f"!in({','.join(sorted(values))})"} if values else {}


def place(layout: Layout, nodes: list[Nodes], labels: list[dict[str, str]]) -> Placement:
    """Whatever needs no GPU stays off the GPU nodes that could else be shut down.

    `labels` are those of each node that is up.
    """
    costly = {kind.group for kind in nodes if kind.gpus and kind.on_demand}
    costly -= {kind.group for kind in nodes if not kind.on_demand}
    unused = costly - {kind.group for kind in nodes_for(layout, nodes)}
    still_up = {node[_NODE_ID] for node in labels if node.get(_RAY_NODE_TYPE) in unused}
    selector = _avoiding(NODE_TYPE, unused) | _avoiding(_NODE_ID, still_up)
    if not layout.workers:
        return Placement({"CPU": layout.cpus, "GPU": layout.gpus}, selector, {})
    strategy = "STRICT_PACK" if fits_one_node(layout, nodes) else "PACK"
    scaling = {"placement_strategy": strategy, "label_selector": selector or None}
    # Around a TorchTrainer the trial only waits. A core reserved for it would be missed by the
    # workers, for ever on a small machine; but Tune refuses a request for nothing at all.
    return Placement({"memory": 1.0}, _avoiding(_RAY_NODE_TYPE, costly), scaling)


def _has_nvidia_card() -> bool:
    """Unlike NVIDIA's own library, the bus shows a card whose driver is missing."""
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )


def granted_device(gpus: float) -> torch.device:
    """The device of a process to which Ray has given `gpus`.

    A GPU that a node declares and does not have leaves the work to the CPU.
    """
    if not gpus or usable_gpus():
        return pick_device(gpus)
    if (reason := unusable_gpus()) or _has_nvidia_card():
        reason = reason or f"Check its driver, and that torch {torch.__version__} has CUDA."
        # This kind of error stops the search. Every trial would else fail here, one by one.
        raise StorageError(f"A node has a GPU that torch cannot use. {reason}")
    return pick_device(0)
