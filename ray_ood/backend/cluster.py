"""The one place that joins a Ray cluster, or starts a private one on loopback."""

import contextlib
import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from ray_ood.backend.dashboard import job_config, listed
from ray_ood.backend.processes import ForkServer, kill_private_ray, spawner, watchers_released_soon
from ray_ood.errors import UserError, summary
from ray_ood.io.process_state import replaced

# Ray's defaults look up the machine's outward address, listen on it and send usage statistics.
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_CLOSED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_FOR_WORKERS = {
    # Tune would send these two to its actors, which then could not take a worker that is waiting.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "PL_DISABLE_FORK": "1",
}
# The user's own values of these variables are kept.
_TUNING = {
    # Ray's 15 would leave its workers 3% of a core that another program wants too.
    "RAY_worker_niceness": "0",
    # After Ray's single second, a waiting worker may be gone before its first trial is scheduled.
    # Ray Data's readers would be gone between two blocks of a slow model, and load their rows anew.
    "RAY_idle_worker_killing_time_threshold_ms": "120000",
    # Whatever wakes up beside a trial stalls all of its threads, so less of Ray does. No cloud
    # takes this machine away with notice, and nothing here needs its timers' default pace.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
}
# What the workers of each kind of command import.
FOR_TRIALS = ("ray_ood.backend.trainable", "scipy.optimize")
FOR_EMBEDDING = ("ray_ood.backend.embedder", "transformers.modeling_utils")
_SCRATCH = "RAY_OOD_LOCAL_SCRATCH"
_IN_USE = "ray-ood.lock"
# A socket's path holds about 100 bytes, and Ray adds some 85 to the temporary folder's.
_LONGEST_TEMP_PATH = 8
# Whether the private Ray has a dashboard, which may be still on its way.
_expects_dashboard = False
# The fork server that is waiting for a private Ray, if one is.
_waiting: list[ForkServer] = []


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and put the old values back afterwards."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def has_dashboard() -> bool:
    return _expects_dashboard or bool(dashboard_url())


def dashboard_url() -> str | None:
    """None also while the dashboard of a private Ray is still starting."""
    if not is_connected():
        return None
    private = sys.modules["ray"]._private
    address = private.worker.get_dashboard_url()
    if not address and _expects_dashboard:
        names, store = private.ray_constants, private.worker.global_worker.gcs_client
        key = names.DASHBOARD_ADDRESS.encode()
        address = (store.internal_kv_get(key, names.KV_NAMESPACE_DASHBOARD) or b"").decode()
    return None if not address else address if "://" in address else f"http://{address}"


def local_scratch() -> str | None:
    """A folder that all processes of a private local Ray share; None on the user's cluster."""
    return os.environ.get(_SCRATCH)


def address_to_join() -> str | None:
    """The cluster that `RAY_ADDRESS` names, or the one that `ray start` left running here."""
    address = os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        return None if address == "local" else address
    temp = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR"))
    try:
        recorded = Path(temp or "/tmp", "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return address
    # The file outlives a cluster that was killed.
    return recorded if _answers(recorded) else address


def has_cluster() -> bool:
    """Whether `connect` would use a Ray that is there already, and start no private one."""
    return is_connected() or bool(address_to_join())


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError):
        return False
    return True


@contextlib.contextmanager
def warming_up(modules: Sequence[str] = FOR_TRIALS) -> Iterator[None]:
    """Have the workers of a private Ray do their imports now, while this process does its own.

    Only on Linux is it safe to fork a process that has imported torch.
    """
    if sys.platform != "linux" or _waiting or has_cluster():
        yield
        return
    with contextlib.closing(server := ForkServer(_CLOSED | _FOR_WORKERS, modules)):
        _waiting.append(server)
        try:
            yield
        finally:
            _waiting.clear()


@contextlib.contextmanager
def connect(
    dashboard: bool = False, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Have Ray inside the block. A connection that the caller made is used and left open.

    `dashboard` says whether a private Ray starts one. Nothing waits for it. `meanwhile` is
    called while a private Ray starts.
    """
    if is_connected():
        yield
        return
    address = address_to_join()
    with _joined(address) if address else _private(dashboard, meanwhile):
        yield


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    """Around `ray.init`: keep Ray's handlers off this process's signals, and shut it down after."""
    import ray

    logger = logging.getLogger("ray")
    level = logger.level
    with (
        replaced(ray._private.utils, "set_sigterm_handler", lambda handler: None),
        # This one prints a stack trace on SIGTERM, as if the process had crashed.
        replaced(ray._private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        try:
            yield
        finally:
            ray.shutdown()
            logger.setLevel(level)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    fix = "Start it, or unset RAY_ADDRESS to run on this machine."
    if address != "auto" and "://" not in address and not _answers(address):
        raise UserError(f"No Ray cluster answers at {address}. {fix}")
    import ray

    job = job_config(address)
    with _driver():
        try:
            ray.init(address, job_config=job, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Cannot join Ray at {address} ({summary(error)}). {fix}") from error
        with listed(job):
            yield


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """A folder for Ray's files. It is locked while in use, so one that a kill left is known."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or os.name != "posix"
    parent = Path(tempfile.gettempdir() if short else "/tmp")
    for mark in parent.glob(f"ood-*/{_IN_USE}"):
        with contextlib.suppress(OSError, NotImplementedError):
            # A new folder has its mark a moment before its lock.
            if time.time() - mark.stat().st_mtime > 60:
                with filelock.FileLock(mark, blocking=False):
                    shutil.rmtree(mark.parent)
    folder = tempfile.TemporaryDirectory(prefix="ood-", dir=parent, ignore_cleanup_errors=True)
    with folder as scratch, filelock.FileLock(Path(scratch, _IN_USE)):
        yield scratch


@contextlib.contextmanager
def _private(dashboard: bool, meanwhile: Callable[[], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(_scratch())
        own = {_SCRATCH: scratch} | {name: os.environ.get(name, to) for name, to in _TUNING.items()}
        stack.enter_context(environment(_CLOSED | _FOR_WORKERS | _token(scratch) | own))
        stack.enter_context(warming_up())
        before_worker = _waiting.pop().listen(scratch) if _waiting else []
        from ray._private import ray_constants

        # Ray reads the switch when it is imported, which the caller may have done already.
        stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(kill_private_ray)  # Ray's shutdown knows nothing of a start that failed.
        stack.enter_context(_driver())
        stack.enter_context(replaced(sys.modules[__name__], "_expects_dashboard", dashboard))
        with _without_waiting(dashboard):
            _start(scratch, job := job_config(), before_worker, meanwhile)
        stack.enter_context(watchers_released_soon())
        stack.enter_context(listed(job))
        yield


@contextlib.contextmanager
def _without_waiting(dashboard: bool) -> Iterator[None]:
    """Have `ray.init` start only the processes that we use, and not wait for the dashboard.

    The log monitor sends the workers' output to a driver, and ours takes none. On one machine,
    the autoscaler's monitor only feeds the dashboard. With no dashboard, Ray would still start
    its server, for the usage statistics.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    unused = ["start_log_monitor", *([] if dashboard else ["start_monitor", "start_api_server"])]
    with contextlib.ExitStack() as stack:
        for name in unused:
            stack.enter_context(replaced(Node, name, lambda *_, **__: None))
        stack.enter_context(replaced(ray_constants, "RAY_DASHBOARD_STARTUP_TIMEOUT_S", 0))
        yield


def _start(
    scratch: str, job: Any, before_worker: list[str], meanwhile: Callable[[], object]
) -> None:
    import ray

    from ray_ood.models.hardware import local_cpus, usable_gpus

    # A head asks the clouds' metadata services about itself unless its home holds this file.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
    home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
    with replaced(ray._private.services, "ConsolePopen", spawner(home, before_worker, meanwhile)):
        try:
            ray.init(
                address="local",
                num_cpus=local_cpus(),
                num_gpus=usable_gpus(),
                include_dashboard=None,  # With True, a dashboard that is late is an error.
                logging_level=logging.CRITICAL,
                log_to_driver=False,
                job_config=job,
                _temp_dir=scratch,
            )
        except Exception as error:  # Ray raises a bare Exception when its start times out.
            raise UserError(
                f"Ray did not start ({summary(error)}). This machine may be too busy, or short of "
                "memory. Run the same command again when it has less to do."
            ) from error
    logging.getLogger("ray").setLevel(logging.ERROR)


def _token(scratch: str) -> dict[str, str]:
    """Point Ray at the user's own token, which it would not find from the private home."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
        except OSError:
            path = Path(scratch, "auth_token")
        path.write_text(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(path)}
