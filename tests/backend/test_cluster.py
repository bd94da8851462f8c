"""The private local Ray: closed to the outside, and gone when its command ends."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from ray_ood import UserError
from ray_ood.backend import cluster
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("ray")

TRAIN_FROM_PYTHON = """
import contextlib, psutil, ray_ood, time, torch
from ray_ood.backend import cluster, processes
from tests.process_settings import settings
def release_and_wait():
    # Else so short a run might end before its dashboard has listened or called anybody.
    processes._release_watchers()
    while not cluster.dashboard_url():
        time.sleep(0.2)
    return contextlib.nullcontext()
cluster.watchers_released_soon = release_and_wait
# strace can fail or hang where a process is stopped and then killed at once.
psutil.Process.suspend = lambda process: None
train = ray_ood.train
torch.manual_seed(7)
before = settings()
train("e.yaml", out="run")
changed = {name: (before[name], now) for name, now in settings().items() if now != before[name]}
assert not changed, changed
alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=30)[1]
assert not alive, alive
"""


def test_a_cluster_is_joined_only_if_it_answers(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert cluster.address_to_join() is None
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        (tmp_path / "ray/ray_current_cluster").write_text(address)
        assert cluster.address_to_join() == address
    assert cluster.address_to_join() is None
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UserError, match="No Ray cluster answers"), cluster.connect():
        pass


@pytest.mark.slow
def test_a_start_that_times_out_is_one_message_and_leaves_no_process(tmp_path, monkeypatch):
    from ray._private import services

    (stuck := tmp_path / "gcs_server").write_text(
        f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n"
    )
    stuck.chmod(0o755)
    monkeypatch.setattr(services, "GCS_SERVER_EXECUTABLE", str(stuck))
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "1")
    with pytest.raises(UserError, match=r"Ray did not start .* too busy"), cluster.connect():
        pass
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "pid").read_text())).wait(30)


def can_trace_in_a_namespace():
    if not all(map(shutil.which, ["strace", "unshare", "ip"])):
        return False
    return subprocess.run(["unshare", "-rn", "strace", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_two_worker_run_listens_on_loopback_and_calls_nobody(features, tmp_path):
    if not can_trace_in_a_namespace():
        pytest.skip("needs strace, ip, and the right to make a network namespace")
    (tmp_path / "e.yaml").write_text(
        f"data: {features.folder.uri}\nmethods: [rcsv]\ntraining: {{steps: 2}}\n"
        "resources: {workers: 2, cpus: 0.5}"
    )
    (home := tmp_path / "home").mkdir()
    # The namespace has no way out, so a call that should not be made is seen and goes nowhere.
    watched = 'while sleep 1; do ss -Hlntu; done > listeners & "$@"; s=$?; kill $!; exit $s'
    line = ["unshare", "-rn", "sh", "-c", f"ip link set lo up; {watched}", "sh"]
    line += ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-o", "calls"]
    line += ["-e", "trace=bind,listen,connect,sendto", "-e", "signal=none"]
    line += [sys.executable, "-c", TRAIN_FROM_PYTHON]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_"))}
    environment |= {"HOME": str(home), "RAY_TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    # Only if strace itself fails or hangs does it get a second try.
    for _ in range(2):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        limited = ["timeout", "--signal=KILL", "150", *line]
        done = subprocess.run(limited, cwd=tmp_path, env=environment, capture_output=True)
        if done.returncode != -signal.SIGKILL and b"strace: " not in done.stderr:
            break
    assert done.returncode == 0, done.stderr

    sockets = {row.split()[4] for row in (tmp_path / "listeners").read_text().splitlines()}
    assert b"http://127.0.0.1:8265" in done.stderr and "127.0.0.1:8265" in sockets
    hosts = {socket.rpartition(":")[0].strip("[]") for socket in sockets}
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    calls = (tmp_path / "calls").read_text()
    found = re.findall(r'(\w+)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    loopback = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert sum(call == "bind" and address in loopback for call, _, address in found) > 3
    # Ray finds a free port by binding it on every interface, and lets go without listening.
    listening = re.findall(
        r'(\d+) +bind\((\d+), .*?"(?:0\.0\.0\.0|::)".*\n(?:.*\n)*?\1 +(\w+)\((\d+)', calls
    )
    assert not [entry for entry in listening if entry[2] == "listen" and entry[1] == entry[3]]
    assert {address for call, _, address in found if call != "bind"} <= loopback
    assert "53" not in {port for _, port, _ in found}
    assert [path.name for path in home.rglob("*.yaml")] == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_ray_is_gone_after_a_signal_to_the_process_group(number, features, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_worker_niceness", raising=False)
    (tmp_path / "e.yaml").write_text(
        f"data: {features.folder.uri}\nmethods: [erm]\nsearch: {{trials: 100000}}\n"
        "training: {steps: 2}\nresources: {dashboard: false, max_concurrent: 1}"
    )
    line = [sys.executable, "-m", "ray_ood", "tune", "e.yaml", "--out", "run"]
    with psutil.Popen(
        line,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            while not list(tmp_path.glob("run/jobs/erm/*/records.json")):
                assert process.poll() is None
                time.sleep(0.2)
            children = process.children(recursive=True)
            assert "raylet" in {child.name() for child in children}
            workers = [child for child in children if child.name().startswith("ray::JobTrial")]
            assert not [child for child in children if "dashboard.py" in str(child.cmdline()[:3])]
            assert {worker.nice() for worker in workers} == {process.nice()}
            [raylet] = [child for child in children if child.name() == "raylet"]
            assert raylet.environ()["HOME"] == os.environ["HOME"]
            assert os.getpgid(raylet.pid) != process.pid
            process.send_signal(number)  # `timeout` signals the command, and then its group.
            os.killpg(process.pid, number)
            errors = process.communicate(timeout=120)[1]
        finally:
            if process.poll() is None:
                process.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert process.returncode == 128 + number, errors
    assert "the same command continues" in errors
    assert "Traceback" not in errors
