"""The cache of frozen layers' outputs: one file for each row, on a disk, up to a limit."""

import contextlib
import math
import os
import re
import shutil
import time
import uuid
from pathlib import Path

from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, local_cache_folder

LIMIT_VARIABLE, _DEFAULT_GB = "RAY_OOD_LAYER_CACHE_GB", 8
# It leaves this much of the disk to others.
_FREE_BYTES = 2 << 30
# A file that was read less long before a trial began may belong to a search that still runs.
_IDLE_SECONDS = 3600
# Other processes write too, so each counts the files again after filling this share of the limit.
_SHARE_BETWEEN_COUNTS = 1 / 64
# A row's file, whole or partly written. Any other file in the folder is somebody else's.
_OURS = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]{64}\.[0-9a-f]{32}")


def limit_bytes() -> int:
    asked = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(asked) < math.inf:
            return int(float(asked) * 2**30)
    raise UserError(f"{LIMIT_VARIABLE} is '{asked}'. Give a number of gigabytes, or 0 for none.")


class LayerCache:
    """Nothing is held in memory: the operating system keeps the files that fit, for all trials.

    A full cache drops idle files, or else takes no more. Dropping the least recently used would
    gain nothing, since every epoch reads every row. A file that cannot be read or written is a
    miss, and never an error. A key is a SHA-256 in hexadecimal.
    """

    def __init__(self, source: Folder) -> None:
        """Its files are no more readable than `source`."""
        folder = (local_cache_folder() / "layers").as_private_as(source)
        self.folder, self.mode = Path(folder.uri), 0o666 & folder.access.mode
        self.limit, self.opened = limit_bytes(), time.time()
        # What may be written before the files are counted again.
        self.allowance, self.is_full = 0, False

    def get(self, key: str) -> bytes | None:
        content = None
        with contextlib.suppress(OSError):
            content = (self.folder / key).read_bytes()
            os.utime(self.folder / key)
        return content

    def __setitem__(self, key: str, content: bytes) -> None:
        if self.is_full:
            return
        partial = self.folder / f".{key}.{uuid.uuid4().hex}"
        try:
            if self.allowance < len(content):
                self.allowance = self._make_room(len(content))
            self.is_full = self.allowance < len(content)
            if not self.is_full:
                self.allowance -= len(content)
                # With no wait for the disk, unlike `Folder.write`: a damaged row is computed again.
                partial.touch(self.mode)
                partial.write_bytes(content)
                partial.replace(self.folder / key)
        except OSError:
            self.is_full = True
            with contextlib.suppress(OSError):
                partial.unlink()

    def _make_room(self, size: int) -> int:
        """Delete idle files as needed, the oldest first, and return the next allowance."""
        self.folder.mkdir(parents=True, exist_ok=True)
        files = []
        for entry in os.scandir(self.folder):
            if not _OURS.fullmatch(entry.name):
                continue
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        wanted = max(size, int(self.limit * _SHARE_BETWEEN_COUNTS))
        free = shutil.disk_usage(self.folder).free - _FREE_BYTES
        room = min(self.limit - sum(taken for _, taken, _ in files), free)
        for used, taken, path in sorted(files):
            if room >= wanted or used > self.opened - _IDLE_SECONDS:
                break
            with contextlib.suppress(OSError):
                os.unlink(path)
                room += taken
        return min(room, wanted)
