"""Makes a command's job in Ray's dashboard show a log and a status line of our own.

The dashboard has those only for a job that was submitted. It knows one by an entry in Ray's store
and a key in the driver's metadata, so a command writes both itself. The names are private to Ray.
"""

import contextlib
import json
import os
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray_ood.io.events import note

_PREFIX = "ray-ood-"
_KEY = "job_submission_id"
_STORED, _NAMESPACE = "_ray_internal_job_info_", b"job"

# The entry of the connection that this process made, while it lasts.
_own: list["JobEntry"] = []


def _worker() -> Any:
    return sys.modules["ray"]._private.worker.global_worker


def _now() -> int:
    return int(1000 * time.time())


def announce(url: str | None) -> None:
    if url:
        file = os.environ.get("RAY_OOD_CLUSTER_FILE")
        route = f", after `ray dashboard {file}` on your own machine" if file else ""
        note(f"Ray's dashboard is at {url}{route}. `ray get-auth-token` prints its token.")


def is_submitted() -> bool:
    """Whether `ray job submit` runs this process. What it prints is then the job's log."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def job_config(address: str = "") -> Any:
    """For `ray.init`. A block of `listed` must follow, or the dashboard would not list the job."""
    from ray.job_config import JobConfig

    if is_submitted() or "://" in address:
        return None
    return JobConfig(metadata={_KEY: _PREFIX + secrets.token_hex(4)})


class JobEntry:
    def __init__(self, name: str) -> None:
        from ray.dashboard.modules.job.common import JOB_LOGS_PATH_TEMPLATE, JobInfo, JobStatus

        node = _worker().node
        self.name = name
        self.log = Path(node.get_logs_dir_path(), JOB_LOGS_PATH_TEMPLATE.format(submission_id=name))
        self.info = JobInfo(
            JobStatus.RUNNING,
            # Not the arguments, since those of a user's script may hold a secret.
            entrypoint=shlex.quote(Path(sys.argv[0]).name),
            start_time=_now(),
            metadata={"driver": _worker().current_job_id.hex()},
            driver_node_id=node.node_id,
        ).to_json()

    def show(self, message: str, log: str) -> None:
        """Replace the job's status line and its log."""
        # A full disk or a lost head must not end the search from here.
        with contextlib.suppress(OSError):
            partial = self.log.with_suffix(".new")
            partial.write_text(log, errors="replace")
            partial.replace(self.log)
        self.update(message=message)

    def update(self, **fields: Any) -> None:
        self.info |= fields
        _store((_STORED + self.name).encode(), self.info)


def _store(key: bytes, info: dict[str, Any]) -> None:
    with contextlib.suppress(sys.modules["ray"].exceptions.RayError):
        _worker().gcs_client.internal_kv_put(key, json.dumps(info).encode(), True, _NAMESPACE, 2)


def _end_abandoned() -> None:
    """A command that was killed could not say so, and would be listed as running for ever."""
    store = _worker().gcs_client
    keys = store.internal_kv_keys((_STORED + _PREFIX).encode(), _NAMESPACE)
    for key, stored in store.internal_kv_multi_get(keys, _NAMESPACE).items() if keys else ():
        info = json.loads(stored)
        if info["status"] == "RUNNING" and (driver := (info.get("metadata") or {}).get("driver")):
            jobs = store.get_all_job_info(job_or_submission_id=driver).values()
            if ended := [job.end_time for job in jobs if job.is_dead]:
                died = {"status": "FAILED", "message": "Its command died.", "end_time": ended[0]}
                _store(key, info | died)


@contextlib.contextmanager
def _entry(name: str) -> Iterator[JobEntry]:
    entry, status = JobEntry(name), "FAILED"
    _end_abandoned()
    entry.show("Preparing.", "The search has not begun.\n")
    try:
        yield entry
        status = "SUCCEEDED"
    except KeyboardInterrupt:
        status = "STOPPED"
        raise
    finally:
        entry.update(status=status, end_time=_now())


@contextlib.contextmanager
def listed(config: Any) -> Iterator[None]:
    """List the job of a connection that was made with `config`, and at the end say how it ended."""
    with contextlib.ExitStack() as stack:
        if config is not None:
            _own.append(stack.enter_context(_entry(config.metadata[_KEY])))
            stack.callback(_own.clear)
        yield


def search_entry() -> contextlib.AbstractContextManager[JobEntry | None]:
    """Where a search shows itself. On a caller's own connection, it is a job beside theirs."""
    if _own or is_submitted() or sys.modules["ray"].util.client.ray.is_connected():
        return contextlib.nullcontext(next(iter(_own), None))
    return _entry(_PREFIX + secrets.token_hex(4))
