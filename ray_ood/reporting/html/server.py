"""Serves one page, on loopback, to the user who asked for it."""

import contextlib
import hashlib
import os
import re
import socketserver
import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, Self

from ray_ood.errors import UserError

_ADDRESS = "127.0.0.1"
# A foreign site whose name resolves to loopback sends that name. A tunnel may change the port.
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "frame-ancestors 'none'",
}


def _is_another_user(client_port: int, server_port: int) -> bool:
    """Everyone on a shared machine can reach loopback. Linux lists the owner of each socket."""
    ends = [f"{client_port:04X}", f"{server_port:04X}"]
    return any(
        [end[-4:] for end in fields[1:3]] == ends and int(fields[7]) not in (0, os.geteuid())
        for table in map(Path, ("/proc/net/tcp", "/proc/net/tcp6"))
        if table.exists()
        for fields in map(str.split, table.read_text().splitlines()[1:])
    )


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 30

    def do_GET(self) -> None:
        if not _HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, f"Open this page as {_ADDRESS} or localhost")
        elif _is_another_user(self.client_address[1], self.server.server_address[1]):
            self.send_error(HTTPStatus.FORBIDDEN, "This page is another user's")
        elif self.path.partition("?")[0] != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self._send(self.server.page())

    def _send(self, page: bytes) -> None:
        tag = f'"{hashlib.sha256(page).hexdigest()}"'
        is_known = self.headers.get("If-None-Match") == tag
        self.send_response(HTTPStatus.NOT_MODIFIED if is_known else HTTPStatus.OK)
        for name, value in (_HEADERS | {"ETag": tag, "Content-Length": str(len(page))}).items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):  # The tab was closed meanwhile.
            self.end_headers()
            self.wfile.write(b"" if is_known else page)

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing: an open page asks every two seconds."""


class _Server(socketserver.ThreadingTCPServer):
    """Not an `HTTPServer`, which looks up its own name in the DNS."""

    daemon_threads = True
    # On Windows, this option would let two servers share a port.
    allow_reuse_address = os.name == "posix"
    page: Callable[[], bytes]


def _listen(ports: Sequence[int]) -> _Server:
    for port in ports[:-1]:
        with contextlib.suppress(OSError):
            return _Server((_ADDRESS, port), _Handler)
    try:
        return _Server((_ADDRESS, ports[-1]), _Handler)
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {ports[-1]}: {error.strerror}. Choose another --port."
        ) from error


class PageServer:
    """Listens on the first of `ports` that is free. Port 0 stands for any."""

    def __init__(self, page: Callable[[], bytes], ports: Sequence[int]) -> None:
        self._server = _listen(ports)
        self._server.page = page
        self.url = f"http://{_ADDRESS}:{self._server.server_address[1]}/"
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive():
            self._thread.join(1)  # On Windows, Ctrl-C does not interrupt an endless wait.

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
