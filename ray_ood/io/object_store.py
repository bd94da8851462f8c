"""Calls to an object store such as S3: whole reads and writes, retried during an outage.

Every failure of the store is raised as a `StorageError`, and a missing object as a
`FileNotFoundError`. Any other error is about the object's content.
"""

import _thread
import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from ray_ood.errors import StorageError, UserError

PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 5.0
# Arrow raises a plain OSError for the store's failures and for a damaged parquet file alike.
_OF_THE_STORE = re.compile(r"AWS Error|google::cloud::Status|Azure Error|[Bb]ucket .*found")
# The failures that may pass by themselves. S3 can also report one in a reply of status 200.
_TEMPORARY = re.compile(
    r"NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT"
    r"|NO_SUCH_UPLOAD|NO_SUCH_KEY|HTTP status (-1|200|408|409|416|429|5\d\d)|Status\(UNAVAILABLE"
)
# The reply to a HEAD request is a bare status, and Arrow has no room for the reason in a short GET.
_NO_REASON = re.compile(r"No response body|Failed to flush response stream")
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|token has expired")

Result = TypeVar("Result")

# Buckets that the user named to this process, and those that have answered it. One that has never
# answered is more likely misspelt than down. A worker is handed only buckets that have.
_named: set[str] = set()
_answered: set[str] = set()
_leaving = threading.Event()


@contextlib.contextmanager
def leaving() -> Iterator[None]:
    """Stop retrying, in every thread: a scheduler gives a command little time to stop."""
    _leaving.set()
    try:
        yield
    finally:
        _leaving.clear()


def _root(uri: str) -> str:
    return "/".join(uri.split("/")[:3])


def accept(uri: str) -> str:
    """Check a URI from the user. It is stored and printed, so it must hold no credential."""
    if "@" in _root(uri) or "?" in uri:
        raise UserError(
            f"A {uri.partition('://')[0]}:// address cannot hold credentials or options, since it "
            "is saved with the run. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL instead."
        )
    _named.add(_root(uri))
    return uri.rstrip("/")


@cache
def _system(root: str) -> fs.FileSystem:
    try:
        return fs.FileSystem.from_uri(root)[0]
    except pa.ArrowInvalid as error:
        raise UserError(f"Cannot open {root}: {error}") from error


def resolve(uri: str) -> tuple[fs.FileSystem, str]:
    return _system(_root(uri)), uri.split("://", 1)[1]


def is_store_error(error: BaseException) -> bool:
    """Whether the store failed, so that the error says nothing about the file."""
    return isinstance(error, StorageError) or (
        isinstance(error, OSError) and bool(_OF_THE_STORE.search(str(error)))
    )


def _failure(verb: str, uri: str, error: OSError) -> StorageError:
    cause = str(error)
    if _NO_REASON.search(cause):  # The reply to a listing gives one.
        try:
            system, path = resolve(uri)
            system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        except OSError as explained:
            cause = str(explained)
    # A client keeps the credentials that it was made with, and the user may now renew them.
    _system.cache_clear()
    if _EXPIRED.search(cause):
        return StorageError(
            f"Cannot {verb} {uri}: your AWS session token has expired. Renew your credentials, "
            "such as AWS_SESSION_TOKEN."
        )
    return StorageError(
        f"Cannot {verb} {uri} ({cause.rpartition('AWS Error ')[2].strip()}). "
        "Check the bucket's name, your credentials and the network."
    )


def call(verb: str, uri: str, operation: Callable[[fs.FileSystem, str], Result]) -> Result:
    """Do `operation` on a file system and a path, retrying while the store is unreachable."""
    root, began, pause = _root(uri), time.monotonic(), 0.5
    while True:
        try:
            result = operation(*resolve(uri))
        except (FileNotFoundError, StorageError):
            raise
        except OSError as error:
            if not is_store_error(error):
                raise
            patient = (root in _answered or root not in _named) and not _leaving.is_set()
            in_time = time.monotonic() - began < PATIENCE_SECONDS
            if not (patient and in_time and _TEMPORARY.search(str(error))):
                raise _failure(verb, uri, error) from error
            _leaving.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        else:
            _answered.add(root)
            return result


def read_with(uri: str, take: Callable[[pa.NativeFile], Result]) -> Result:
    """What `take` reads from one version of an object. It is called again if that is replaced.

    Arrow asks for the object's size and then for ranges of bytes, which may be a newer version's.
    """

    def attempt(system: fs.FileSystem, path: str) -> Result:
        def is_current(file: pa.NativeFile) -> bool:
            with system.open_input_file(path) as now:
                return bool((now.size(), now.metadata()) == (file.size(), file.metadata()))

        while True:
            with system.open_input_file(path) as file:
                try:
                    result = take(file)
                except Exception:  # Parts of two versions can fail to parse in any way.
                    if is_current(file):
                        raise
                else:
                    if is_current(file):
                        return result

    return call("read", uri, attempt)


def read(uri: str) -> bytes:
    return read_with(uri, lambda file: bytes(file.read()))


@contextlib.contextmanager
def opened(uri: str) -> Iterator[pa.NativeFile]:
    """An object as a seekable file, for a reader that streams it and cannot begin again."""
    with call("read", uri, lambda system, path: system.open_input_file(path)) as file:
        try:
            yield file
        except StorageError:
            raise
        except OSError as error:
            if is_store_error(error):
                raise _failure("read", uri, error) from error
            raise


def _uninterrupted(work: Callable[[], None]) -> None:
    """Do all of `work` or none of it, and return or raise only once that is settled.

    Python raises a signal's exception in the main thread only, so the work gets a thread of its
    own. `Thread.start` and `Future.result` wait in Python code, which such an exception leaves
    with a lock in the wrong state. The primitives here are written in C.
    """
    working, wanted = threading.Lock(), True
    errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        with working:
            try:
                if wanted:
                    work()
                errors.put(None)
            except BaseException as error:
                errors.put(error)

    try:
        _thread.start_new_thread(run, ())
        if (error := errors.get()) is not None:
            raise error
    finally:
        with working:
            wanted = False


def write(uri: str, content: bytes | pa.Buffer) -> None:
    """Write all of `content` or nothing, whenever a signal comes.

    Arrow cannot abort an upload, and commits whatever an abandoned stream holds. So an
    interrupted caller waits for the upload. A process that is killed outright commits nothing.
    """

    def send(system: fs.FileSystem, path: str) -> None:
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    call("write", uri, lambda system, path: _uninterrupted(partial(send, system, path)))


def upload(file: str, uri: str) -> None:
    """`write` a local file, without loading it into memory."""
    with pa.memory_map(file) as mapped:
        write(uri, mapped.read_buffer())
