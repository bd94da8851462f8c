"""Leaves the caller's process as it was: Ray, torch and other libraries change global settings."""

import atexit
import contextlib
import csv
import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

# The settings belong to the whole process, so calls that nest or overlap share one copy of them.
_lock = threading.Lock()
_calls = 0
_restore = contextlib.ExitStack()
_is_ours = False


def own_process() -> None:
    """Say that this process is the `ray-ood` command, and no program of the user's."""
    global _is_ours
    _is_ours = True
    # Else Python's exit spends up to a second on collecting what torch and Ray have made.
    atexit.register(gc.freeze)


def is_ours() -> bool:
    return _is_ours


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """For imports, which make many objects that last, and lose a fifth of their time to Python's
    garbage collector. In our own process, it never looks at those objects again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _is_ours:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def call_in_progress() -> bool:
    return _calls > 0


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the process's global settings back afterwards. It also serves as a decorator."""
    global _calls
    with _lock:
        if not _calls:
            _save_interpreter(_restore)
            _save_logging(_restore)
            _save_numerics(_restore)
        _calls += 1
    try:
        with _signal_handlers():
            yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _restore.close()


@contextlib.contextmanager
def preserved_over_import() -> Iterator[None]:
    """Some libraries set environment variables, or draw random numbers, as they load."""
    with contextlib.ExitStack() as restore:
        if not call_in_progress():
            restore.callback(_set_environment, dict(os.environ))
            _save_numerics(restore)
        restore.enter_context(_collector_paused())
        yield


@contextlib.contextmanager
def _signal_handlers() -> Iterator[None]:
    """Only the main thread can change a handler."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _set_environment(values: Mapping[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in values.items() if os.environ.get(k) != v})


def _save_interpreter(restore: contextlib.ExitStack) -> None:
    restore.callback(_set_environment, dict(os.environ))
    restore.callback(setattr, sys, "excepthook", sys.excepthook)
    restore.callback(csv.field_size_limit, csv.field_size_limit())
    restore.enter_context(warnings.catch_warnings())
    if not faulthandler.is_enabled():
        restore.callback(faulthandler.disable)
    if sys.platform != "win32":
        import resource

        files = resource.RLIMIT_NOFILE
        restore.callback(resource.setrlimit, files, resource.getrlimit(files))


def _save_logging(restore: contextlib.ExitStack) -> None:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}

    def set_levels() -> None:
        for logger, level in levels.items():
            if logger.level != level:
                logger.setLevel(level)

    restore.callback(set_levels)
    restore.callback(logging.setLogRecordFactory, logging.getLogRecordFactory())


def _save_numerics(restore: contextlib.ExitStack) -> None:
    """The random generators and the thread count, of the libraries that the caller has loaded."""
    restore.callback(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        restore.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return
    restore.callback(_set_threads, torch, torch.get_num_threads())
    restore.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:
        # Reading the GPUs' generators would start CUDA. Until then they have only a seed.
        restore.callback(torch.cuda.manual_seed_all, torch.initial_seed())


def _set_threads(torch: Any, threads: int) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
