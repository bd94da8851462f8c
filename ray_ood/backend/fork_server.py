"""A process that imports torch and Ray once, and forks each worker of a private Ray.

A worker that Ray starts by itself spends several seconds on those imports, and shares none of their
memory. The server computes nothing, so it has no threads or connections that a fork would break.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any

_CONTEXT = "--serialized-runtime-env-context="
_SET_PARENT_DEATH_SIGNAL = 1


def serve(modules: list[str]) -> None:
    """Standard input is a socket to the driver. It brings the socket that Ray's workers call."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    gc.disable()
    for module in ("ray", "torch", *modules):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    if _has_opened_a_gpu():  # CUDA fails in a fork, so Ray is left to start its own workers.
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for a worker.
    with socket.socket(fileno=os.dup(0)) as driver:
        if not (given := socket.recv_fds(driver, 1, 1)[1]):
            return
        with socket.socket(fileno=given[0]) as listener:
            while True:
                if driver in select.select([driver, listener], [], [])[0]:
                    return  # The driver has gone.
                client, _ = listener.accept()
                if os.fork() == 0:
                    break
                client.close()
    _become_worker(client)


def _has_opened_a_gpu() -> bool:
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()).startswith(("/dev/nvidia", "/dev/dxg", "/dev/kfd")):
                return True
    return False


def _become_worker(client: socket.socket) -> None:
    """Do what `setup_worker.py` would. The client keeps any request that needs a new process."""
    import ray
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs

    outputs = socket.recv_fds(client, 1, 2)[1]
    with client.makefile("rb") as lines:
        request: dict[str, Any] = json.loads(lines.readline())
    _python, _setup, *words = request["command"]
    serialized = next((w.removeprefix(_CONTEXT) for w in words if w.startswith(_CONTEXT)), "{}")
    context = RuntimeEnvContext.deserialize(serialized)
    read_at_start = any(name.startswith(("PYTHON", "LD_")) for name in context.env_vars)
    is_plain = vars(context) == vars(RuntimeEnvContext(env_vars=context.env_vars))
    if read_at_start or not is_plain or words[0].startswith("-"):
        os._exit(0)
    client.sendall(b".")

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    for target, given in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(given, target)
        os.close(given)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    update_envs(context.env_vars)
    # Ray read its settings at its import, among them whether to ask for a token.
    ray._raylet.Config.initialize("")
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.argv = [word for word in words if not word.startswith((_CONTEXT, "--language="))]
    runpy.run_path(sys.argv[0], run_name="__main__")
