"""The checks of test_object_store.py. They run on the lab's hub, from where S3 can be reached."""

import gc
import http.server
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

import ray_ood
from ray_ood.errors import StorageError
from ray_ood.io import object_store
from ray_ood.io.storage import Folder


def refusal(function, *arguments):
    try:
        function(*arguments)
    except StorageError as error:
        return str(error)
    raise AssertionError(f"{function} was not refused")


def interrupted_writes_are_whole(bucket):
    """Workers get SystemExit from SIGTERM, and the driver KeyboardInterrupt."""
    draws, uri, interrupted = random.Random(0), f"{bucket}/written", 0
    with tempfile.NamedTemporaryFile() as file:
        file.write(large := draws.randbytes(11 << 20))  # Of more than one part.
        file.flush()
        object_store.write(uri, b"old")
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
        for count in range(24):
            try:
                signal.setitimer(signal.ITIMER_REAL, draws.uniform(1e-4, 3e-3))
                if count == 23:
                    object_store.upload(file.name, uri)
                else:
                    object_store.write(uri, b"new")
                signal.setitimer(signal.ITIMER_REAL, 0)
            except SystemExit:
                interrupted += 1
            assert object_store.read(uri) in (b"old", b"new", large)
        object_store.upload(file.name, uri)
    assert interrupted and object_store.read(uri) == large


def a_write_may_be_interrupted_anywhere(bucket):
    """Python runs a signal's handler as a function begins or a call returns. Each is tried."""
    uri = f"{bucket}/anywhere"
    for moment in itertools.count():
        object_store.write(uri, b"old")
        passed = itertools.count()

        def interrupt(frame, event, _, moment=moment, passed=passed):
            if event in ("call", "c_return") and next(passed) == moment:
                raise SystemExit

        try:
            sys.setprofile(interrupt)
            object_store.write(uri, b"new")
            sys.setprofile(None)
        except SystemExit:
            at_once = object_store.read(uri)
            time.sleep(0.02)
            assert at_once in (b"old", b"new") and object_store.read(uri) == at_once
        else:
            break
    assert moment > 10 and object_store.read(uri) == b"new"


def replaced_objects_are_read_again(bucket):
    def parquet(rows):
        pq.write_table(pa.table({"x": list(range(rows))}), sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()

    for old, new, take, expected in [
        (b"short", b"a longer one", lambda file: file.read(), b"a longer one"),
        (b"first", b"other", lambda file: file.read(), b"other"),
        (b"something", b"", lambda file: file.read(), b""),
        (parquet(3), parquet(900), lambda file: pq.ParquetFile(file).read().num_rows, 900),
    ]:
        object_store.write(uri := f"{bucket}/replaced", old)
        pending = [new]

        def replace_and_take(file, uri=uri, take=take, pending=pending):
            if pending:  # Between Arrow's HEAD and its GET.
                object_store.write(uri, pending.pop())
            return take(file)

        assert object_store.read_with(uri, replace_and_take) == expected


def an_expired_token_is_refused_at_once(bucket):
    """SeaweedFS has no tokens that expire, so this server answers as AWS does."""
    expired = threading.Event()
    reason = "<Code>ExpiredToken</Code><Message>The provided token has expired.</Message>"

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = f"<Error>{reason}</Error>".encode() if expired.is_set() else b"content"
            self.send_response(400 if expired.is_set() else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET = do_POST = do_PUT = answer

        def log_message(self, *arguments):
            pass

    def stream(uri):
        with object_store.opened(uri) as file:
            expired.set()
            file.read()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    object_store._leaving.wait = lambda pause: sys.exit("It waited for an expired token.")
    folder = Folder.at("s3://expiring/run")
    assert folder.has("run.json")
    causes = [refusal(stream, f"{folder}/table.csv")]
    causes += [refusal(folder.has, "x"), refusal(folder.read_json, "x", 1), refusal(folder.names)]
    causes += [refusal(folder.write, "x", b"content"), refusal(folder.read_table, "x")]
    assert all("token has expired" in cause for cause in causes), causes


def a_search_continues_after_sigterm(bucket, data, moments=50):
    """Each command is a fork, to save its imports. This process must therefore not touch S3."""
    from ray_ood.search import optuna_study
    from tests.support import tune_here

    experiment = {
        "data": data,
        "methods": {"erm": {}},
        "training": {"steps": 2, "evaluations": 2},
        "search": {"trials": 2, "seeds": 1},
        "resources": {"checkpoint_seconds": 0},
    }
    expected = tune_here(experiment, Path("local").absolute())["methods"]
    # Making Optuna's database would take most of each command's time. It is still uploaded.
    optuna_study.export = lambda studies: Path("local/study.db").read_bytes()
    gc.freeze()  # Else each fork copies all the memory that its collector visits.

    def command(run, writes_before, delay):
        write, writes = object_store.write, iter(range(10**6))

        def signalled(uri, content):
            if next(writes) == writes_before:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGTERM]).start()
            write(uri, content)

        system, path = object_store.resolve(run)
        found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
        assert not [entry.path for entry in found if entry.is_file and not entry.size]
        object_store.write = signalled
        with ray_ood.as_command():
            assert tune_here(experiment, run)["methods"] == expected
            if next(writes) > writes_before:
                time.sleep(60)  # The signal is on its way.

    def status_of(*arguments):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            command(*arguments)
            os._exit(0)
        except SystemExit as exit:
            os._exit(exit.code)
        finally:
            traceback.print_exc()
            os._exit(1)

    draws, stopped, finished = random.Random(0), 0, 0
    while stopped < int(moments):
        # Most moments come early, so that each run is stopped many times before it ends.
        moment = int(draws.triangular(0, 24, 0)), draws.uniform(0, 0.004)
        status = status_of(f"{bucket}/run-{finished}", *moment)
        assert status in (0, 143), f"status {status}, after {stopped} signals"
        stopped, finished = stopped + (status == 143), finished + (status == 0)
    assert status_of(f"{bucket}/run-{finished}", 10**6, 0) == 0
    print(json.dumps({"stopped": stopped, "finished": finished + 1}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
