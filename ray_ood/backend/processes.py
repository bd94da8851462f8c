"""The processes of a private Ray: how each is started, and how all of them are ended."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

# These serve only the dashboard. They are held until Ray has started, and then give way to trials.
# With a much lower priority, they would hardly answer during a search that fills every core.
_WATCHERS, _WATCHERS_NICENESS = {"dashboard.py", "monitor.py"}, 5

# The processes that Ray was started with. Its workers descend from them.
_started: dict[psutil.Process, subprocess.Popen[bytes]] = {}


def spawner(home: Mapping[str, str]) -> Callable[..., Any]:
    """Stands in for the `Popen` with which Ray starts its processes.

    Each gets the variables in `home`, except the raylet, since the workers inherit its own.

    They start outside this one's process group. A signal to the group, as `timeout` sends it,
    would else end them first, and leave this process waiting for their answers. Linux still ends
    them if this process dies. Elsewhere Ray needs the shared group for that.
    """
    from ray._private.services import RAYLET_EXECUTABLE, ConsolePopen
    from ray._private.utils import detect_fate_sharing_support

    apart = sys.platform == "linux" and detect_fate_sharing_support()

    def spawn(command: list[str], env: dict[str, str], **options: Any) -> Any:
        is_raylet = command[0] == RAYLET_EXECUTABLE
        if apart:
            options["process_group"] = 0
        process: Any = ConsolePopen(command, env=env if is_raylet else {**env, **home}, **options)
        _started[started := psutil.Process(process.pid)] = process
        # Ray would wait a second for each process, and leave its children to end by themselves.
        # They hold nothing that outlives this Ray.
        process.terminate = lambda: _kill_with_children(started)
        if sys.platform != "win32" and _WATCHERS & {Path(word).name for word in command[:3]}:
            with contextlib.suppress(psutil.Error):
                started.suspend()
                started.nice(started.nice() + _WATCHERS_NICENESS)
        return process

    return spawn


def release_watchers() -> None:
    for process in _started if sys.platform != "win32" else ():
        with contextlib.suppress(psutil.Error):
            process.resume()


def _kill_with_children(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        parent.suspend()  # So that it starts no more of them.
        for process in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_private_ray() -> None:
    started = _started.copy()
    for process in started:
        _kill_with_children(process)
    _started.clear()
    for handle in started.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            handle.wait(0.2)
