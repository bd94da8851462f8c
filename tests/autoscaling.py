"""A cluster under Ray's real autoscaler, whose nodes are processes in one namespace."""

import contextlib
import json
import time

import psutil
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.held_method import HELD_AT_STEP
from tests.lab import ROOT, Command, Lab, until

METHOD = f"{ROOT}/tests/held_method.py:Held"
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "00000"
_STORE = {"object_store_memory": 100 << 20}


class Cloud:
    """A head without cores, and the types `cpu` and `gpu`. The GPUs are only declared."""

    def __init__(
        self, lab: Lab, cpu_nodes: int, gpu_nodes: int, idle_seconds: float, gpus_each: int = 1
    ) -> None:
        self.machine, self.steps = lab.boot("alone"), lab.folder / "steps"
        self.steps.mkdir()
        self.seen: list[dict[str, list[psutil.Process]]] = []
        types = {
            "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
            "cpu": {"resources": {"CPU": 1} | _STORE, "max_workers": cpu_nodes},
            "gpu": {
                "resources": {"CPU": gpus_each, "GPU": gpus_each} | _STORE,
                "max_workers": gpu_nodes,
                "labels": {"ray-ood/node-type": "gpu"},
            },
        }
        # By its class: the type `fake_multinode` reads a file of defaults that Ray's wheel lacks.
        provider = {"type": "external", "module": _PROVIDER, "launch_multiple": True}
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        config = {
            "cluster_name": "cloud",
            "provider": provider,
            "max_workers": cpu_nodes + gpu_nodes,
            "idle_timeout_minutes": idle_seconds / 60,
            "head_node_type": "ray.head.default",
            "available_node_types": {n: kind | {"node_config": {}} for n, kind in types.items()},
        }
        stages = ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        config |= {f"{stage}_commands": [] for stage in (*stages, "initialization")}
        config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
        validate_config(prepare_config(config))  # Else the autoscaler would end unnoticed.
        # As on Kubernetes, the head's home holds no cluster file.
        self.file = lab.folder / "cloud.yaml"
        self.file.write_text(json.dumps(config))
        # Without these, Ray's agents collect no metrics, and a node starts much faster.
        (lean := lab.folder / "lean").mkdir()
        for module in ("aiohttp", "grpc"):
            (lean / f"{module}.py").write_text("raise ModuleNotFoundError")
        self.machine.run(
            *("ray", "start", "--head", "--port=6379", f"--autoscaling-config={self.file}"),
            *("--num-cpus=0", "--include-dashboard=false", f"--object-store-memory={100 << 20}"),
            PYTHONPATH=f"{lean}:{ROOT}",
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=_HEAD_ID,
            RAY_prestart_worker_first_driver="0",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            STEPS=str(self.steps),
        )

    def workers(self) -> dict[str, list[psutil.Process]]:
        """The raylets of each type that are up. Every answer is kept in `seen`."""
        found: dict[str, list[psutil.Process]] = {"cpu": [], "gpu": []}
        for raylet in self.machine.processes("--raylet_socket_name"):
            with contextlib.suppress(psutil.Error, KeyError):
                found[raylet.environ()["RAY_NODE_TYPE_NAME"]].append(raylet)
        self.seen.append(found)
        return found

    def steps_taken(self) -> dict[str, list[int]]:
        """By each process that has trained with `Held`."""
        return {f.stem: list(map(int, f.read_text().split())) for f in self.steps.glob("*.log")}

    def wait(self, command: Command, condition, what: str):
        def holds():
            assert command.process.poll() is None, command.output
            self.workers()
            time.sleep(0.3)
            return condition()

        return until(holds, what)

    def preempt_a_held_trial(self, command: Command, held: int, kind: str) -> list[int]:
        """Once `held` processes wait, take a node away. Returns the steps of the next process."""

        def all_wait():
            return [steps[-1:] for steps in self.steps_taken().values()] == [[HELD_AT_STEP]] * held

        def resumed():
            return [steps for pid, steps in self.steps_taken().items() if pid not in old and steps]

        self.wait(command, all_wait, "the trials to reach their step")
        old, self.preempted_at = self.steps_taken(), time.monotonic()
        self.machine.preempt(self.workers()[kind][0])
        steps = self.wait(command, resumed, "the trial to resume")[0]
        (self.steps / "go").touch()
        return steps
