"""What a private Ray runs in place of a worker: `python -I -S fork_client.py SOCKET COMMAND...`.

It asks the fork server for the worker, and lives as long as that does. If it gets none, it runs the
command itself. It starts in milliseconds, since it imports only from the standard library.
"""

import contextlib
import json
import os
import socket
import sys


def main(path: str, command: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
        server.connect(path)
        socket.send_fds(server, [b"."], [1, 2])
        request = {"command": command, "environment": dict(os.environ), "folder": os.getcwd()}
        server.sendall(json.dumps(request).encode() + b"\n")
        if server.recv(1):
            with contextlib.suppress(OSError):
                server.recv(1)
            return
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
