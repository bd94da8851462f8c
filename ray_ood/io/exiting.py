"""How a command ends: on a mistake, on Ctrl-C or SIGTERM, and when nobody reads its output."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from ray_ood.errors import UserError
from ray_ood.io import process_state

# Schedulers follow SIGTERM with SIGKILL, `docker stop` after only 10 seconds.
GRACE_SECONDS = 7.0


def discard(stream: IO[str]) -> None:
    """Send what is written to a closed pipe nowhere. Else Python's last flush fails on exit."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Output:
    """Standard output or error, whose reader may leave early, as `head` does."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            discard(self._stream)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            discard(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _pipes_may_close() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                setattr(sys, name, output := _Output(stream))
                stack.callback(setattr, sys, name, stream)
                stack.callback(output.flush)
        yield


def _stop_signals() -> list[signal.Signals]:
    """A shell starts a background job with Ctrl-C ignored, and so it stays."""
    return [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]


def exit_at_once_on_signals() -> None:
    """For the first moments of `ray-ood`, when there is nothing to clean up yet."""
    for number in _stop_signals():
        signal.signal(number, lambda number, _: os._exit(128 + number))


class _Interrupts:
    """Raises KeyboardInterrupt on SIGTERM too, and exits if the cleanup after it takes too long.

    Ray takes SystemExit for a fault. A script may catch Ctrl-C and go on, so only `ray-ood` itself,
    which `owns_process`, treats that as final.
    """

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.final = {signal.SIGTERM, signal.SIGINT} if owns_process else {signal.SIGTERM}
        self.received: int | None = None
        self.raised = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for number in self.final.intersection(_stop_signals()):
                before = signal.signal(number, self._handle)
                restore.callback(signal.signal, number, before or signal.SIG_DFL)
            restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            self.report_unraisable, sys.unraisablehook = sys.unraisablehook, self._unraisable
            if os.name == "posix":
                self._start_watching(restore)
            try:
                yield
            finally:
                if self.received:  # The process is about to exit, and must not be stopped twice.
                    restore.pop_all()

    def _start_watching(self, restore: contextlib.ExitStack) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        restore.callback(os.close, writer)
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()

        # A forked child shares the pipe, and its signals must not end this process. They are held
        # back until it has let go. These hooks cannot be removed, so they end with the block.
        watched, masks = set(self.final), threading.local()
        restore.callback(watched.clear)

        def hold() -> None:
            masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

        def release() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

        def let_go() -> None:
            if watched:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            release()

        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=let_go)

    def _handle(self, number: int, _: object) -> None:
        if self.raised:  # `timeout` signals the command, and then its whole group.
            return
        self.received = number
        if self.owns_process and not process_state.call_in_progress():
            # It is still importing, and an exception inside torch's import can abort the process.
            os._exit(128 + number)
        self.raised = True
        raise KeyboardInterrupt

    def _unraisable(self, report: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that lands in a finalizer, so the signal is sent again."""
        if self.received and report.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, self._send_again, [self.received]).start()
        else:
            self.report_unraisable(report)

    def _send_again(self, number: int) -> None:
        self.raised = False
        os.kill(os.getpid(), number)

    def _watch(self, reader: int) -> None:
        """Hears of a signal even while the main thread is stuck in a call to Ray or to a store."""
        with open(reader, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] in self.final:
                    time.sleep(GRACE_SECONDS)
                    self._exit_now(128 + number[0])

    def _exit_now(self, status: int) -> None:
        """A run may be killed between any two writes, so this loses nothing that was finished."""
        try:
            if processes := sys.modules.get("ray_ood.backend.processes"):
                processes.kill_private_ray()
            os.write(2, b"Stopped without cleaning up; the same command continues a search.\n")
        finally:
            os._exit(status)


@contextlib.contextmanager
def command(owns_process: bool) -> Iterator[None]:
    """`as_command`, for a user's script or for `ray-ood` itself."""
    interrupts = _Interrupts(owns_process)
    is_main = threading.current_thread() is threading.main_thread()
    with _pipes_may_close(), interrupts.installed() if is_main else contextlib.nullcontext():
        try:
            yield
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            print(f"Error: {where}{error.strerror or error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        finally:
            # Also where a library has turned the interrupt into an error of its own.
            if interrupts.received:
                if owns_process:  # All is cleaned up, and unloading torch and Ray takes seconds.
                    for stream in filter(None, (sys.stdout, sys.stderr)):
                        stream.flush()
                    os._exit(128 + interrupts.received)
                sys.exit(128 + interrupts.received)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Make a script exit in the same way as the `ray-ood` command.

    A `UserError` or an `OSError` prints one message and exits with status 2. Ctrl-C exits with
    130, and SIGTERM with 143 within 10 seconds. Output to a closed pipe is dropped.

    Returns
    -------
    context manager
        Put the body of the script inside it.

    Examples
    --------
    >>> import ray_ood
    >>> with ray_ood.as_command():
    ...     ray_ood.load("no/such/run")
    Traceback (most recent call last):
    SystemExit: 2
    """
    with command(owns_process=False):
        yield
