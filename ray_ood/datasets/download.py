"""Finds a benchmark's files: in the user's folder or archive, or by a checked download."""

import contextlib
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_ood.errors import UserError, summary
from ray_ood.io.events import note, progress
from ray_ood.io.storage import local_cache_folder

_TIMEOUT_S = 30
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError)


@dataclass(frozen=True)
class Download:
    """One file, its mirrors if it has any, and its checksum where it has a fixed one."""

    urls: tuple[str, ...]
    sha256: str | None
    # What to do if it cannot be downloaded. `{url}` stands for the first mirror.
    by_hand: str = "Download {url} by hand, and pass it, or its folder, as --source."
    # The file's name, if its address does not end in that.
    saved_as: str | None = None

    @property
    def name(self) -> str:
        return self.saved_as or self.urls[0].rsplit("/", 1)[1]

    @property
    def manual_route(self) -> str:
        return self.by_hand.format(url=self.urls[0]) if self.urls else self.by_hand

    def fetch(self) -> Path:
        """The file in the cache. Only one that matches the checksum is ever put there."""
        import pooch

        pooch.get_logger().setLevel("WARNING")
        folder = (local_cache_folder() / "downloads").uri
        failures = []
        for url in self.urls:
            try:
                checksum = self.sha256 and f"sha256:{self.sha256}"
                return Path(pooch.retrieve(url, checksum, self.name, folder, downloader=_get))
            except ValueError:
                failures.append(f"{url}: the file's checksum is wrong")
            except OSError as error:
                failures.append(f"{url}: {_cause(error)}")
        raise UserError(f"Cannot download {self.name} ({'; '.join(failures)}). {self.manual_route}")


def _get(url: str, target: str, _: Any) -> None:
    import requests

    note(f"Downloading {url}")
    with requests.get(url, stream=True, timeout=_TIMEOUT_S) as response:
        response.raise_for_status()
        total = int(response.headers.get("content-length", 0)) >> 10
        with open(target, "wb") as file, progress("KiB", total or None) as advance:
            for chunk in response.iter_content(1 << 18):
                if file.tell() == 0 and _is_page(chunk):
                    raise OSError("the server sent a web page, not the file")
                file.write(chunk)
                advance(len(chunk) >> 10)
            if file.tell() == 0:
                raise OSError("the server sent an empty file")


def _cause(error: OSError) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was cut"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the server cannot be reached"
    return str(error)


def _is_page(start: bytes) -> bool:
    return start.lstrip()[:1] == b"<"


@contextlib.contextmanager
def locate(marker: str, source: Path | None, download: Download) -> Iterator[Path]:
    """Yield the folder that holds the file `marker`, which may be a glob pattern.

    `source` is an archive, that folder, or one above it. Without it the archive is downloaded.
    An archive is unpacked for the length of the block only, so none is ever found half unpacked.
    """
    source = source or download.fetch()
    if not source.exists():
        raise UserError(f"The source {source} does not exist. {download.manual_route}")
    if source.name == marker:
        source = source.parent
    if source.is_dir() and (source / download.name).is_file() and not _holders(source, marker):
        source = source / download.name
    with _unpacked(source, download) if source.is_file() else contextlib.nullcontext(source) as top:
        holders = _holders(top, marker)
        if not holders:
            raise UserError(f"{source} holds no {marker}. {download.manual_route}")
        if len(holders) > 1:
            names = " and ".join(str(holder.relative_to(top)) for holder in holders[:2])
            raise UserError(f"In {source}, both {names} hold a {marker}. Pass one as --source.")
        yield holders[0]


def _holders(top: Path, marker: str) -> list[Path]:
    for pattern in (marker, f"*/{marker}", f"*/*/{marker}"):
        if found := sorted(top.glob(pattern)):
            return list(dict.fromkeys(path.parent for path in found))
    return []


@contextlib.contextmanager
def _unpacked(archive: Path, download: Download) -> Iterator[Path]:
    # The system's temporary folder may be held in memory, and archives are large.
    cache = Path(local_cache_folder().uri)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unpacked-", dir=cache) as target:
        try:
            _unpack(archive, target)
        except _ARCHIVE_ERRORS as error:
            raise UserError(
                f"Cannot unpack {archive}: {_flaw(archive, error)}. {download.manual_route}"
            ) from error
        yield Path(target)


def _unpack(archive: Path, target: str) -> None:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(target)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            path = Path(member.name)
            if path.is_absolute() or ".." in path.parts:
                raise tarfile.TarError(f"'{member.name}' would land outside the folder")
            # Plain files only: no link, device, owner or mode is taken from an archive.
            if member.isfile() and (content := tar.extractfile(member)):
                Path(target, path).parent.mkdir(parents=True, exist_ok=True)
                Path(target, path).write_bytes(content.read())


def _flaw(archive: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    with archive.open("rb") as file:
        start = file.read(512)
    if not start:
        return "the file is empty"
    if _is_page(start):
        return "it is a web page, not an archive"
    return f"it is cut short, damaged or no archive ({summary(error).rstrip(':')})"
