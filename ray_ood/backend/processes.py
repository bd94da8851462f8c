"""The processes of a private Ray: how each is started, and how all of them are ended."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

# These serve only the dashboard. They take seconds of a core to start, which a short search would
# spend for nothing, so they are held at first. Then they give way to trials.
# With a much lower priority, they would hardly answer during a search that fills every core.
_WATCHERS, _WATCHERS_NICENESS = {"dashboard.py", "monitor.py"}, 5
_HELD_SECONDS = 10
_RAYLET_SECONDS = 5
_WORKER_COMMAND = "--python_worker_command="
_PACKAGE = Path(__file__).parent
# It must import this very package, even one that is not installed.
_SERVE = (
    "import sys; sys.path[:0] = {sys.argv[1]} - set(sys.path); "
    "from ray_ood.backend.fork_server import serve; serve(sys.argv[2:])"
)

# The processes that Ray was started with. Its workers descend from them.
_started: dict[psutil.Process, subprocess.Popen[bytes]] = {}


class ForkServer:
    """The driver's side of `fork_server.py`."""

    def __init__(self, environment: Mapping[str, str], modules: Sequence[str]) -> None:
        self.channel, theirs = socket.socketpair()
        # Ray gives each worker one thread too, until it asks for more.
        own = {"OMP_NUM_THREADS": "1", **os.environ, **environment}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, _PACKAGE.parents[1], *modules],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=own,
                process_group=0,
            )

    def listen(self, scratch: str) -> list[str]:
        """Return the words that make a worker's command ask this server for its process."""
        path = os.path.join(scratch, "workers.sock")
        with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            socket.send_fds(self.channel, [b"."], [listener.fileno()])
            _started[psutil.Process(self.process.pid)] = self.process
        return [sys.executable, "-I", "-S", str(_PACKAGE / "fork_client.py"), path]

    def close(self) -> None:
        if self.process.poll() is None:
            _kill_with_children(psutil.Process(self.process.pid))
        self.channel.close()
        self.process.wait()


def spawner(
    home: Mapping[str, str], before_worker: list[str], meanwhile: Callable[[], object]
) -> Callable[..., Any]:
    """Stands in for the `Popen` with which Ray starts its processes.

    Each gets the variables in `home`, except the raylet, since the workers inherit its own. The
    raylet puts `before_worker` in front of each worker's command. `meanwhile` runs while it starts.

    They start outside this one's process group. A signal to the group, as `timeout` sends it,
    would else end them first, and leave this process waiting for their answers. Linux still ends
    them if this process dies. Elsewhere Ray needs the shared group for that.
    """
    from ray._private.services import RAYLET_EXECUTABLE, ConsolePopen
    from ray._private.utils import detect_fate_sharing_support

    apart = sys.platform == "linux" and detect_fate_sharing_support()

    def spawn(command: list[str], env: dict[str, str], **options: Any) -> Any:
        is_raylet = command[0] == RAYLET_EXECUTABLE
        if is_raylet and before_worker:
            longer = f"{_WORKER_COMMAND}{subprocess.list2cmdline(before_worker)} "
            command = [word.replace(_WORKER_COMMAND, longer, 1) for word in command]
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
        if is_raylet:
            meanwhile()
            _await_raylet(dict(word.split("=", 1) for word in command if "=" in word))
        return process

    return spawn


def _await_raylet(options: Mapping[str, str]) -> None:
    """Ray's own wait follows, which would look only once a second."""
    from ray._private.services import wait_for_node

    with contextlib.suppress(TimeoutError):
        wait_for_node(options["--gcs-address"], options["--store_socket_name"], _RAYLET_SECONDS)


@contextlib.contextmanager
def watchers_released_soon() -> Iterator[None]:
    timer = threading.Timer(_HELD_SECONDS, _release_watchers)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _release_watchers() -> None:
    for process in list(_started) if sys.platform != "win32" else ():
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
