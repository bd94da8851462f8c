"""A real cluster of two nodes in namespaces of their own, with a real S3 and Prometheus."""

import json
import signal
import time
import urllib.parse
from pathlib import Path

import pytest
import safetensors.torch

from tests import faults
from tests.lab import BUCKET, ROOT, lacks, open_lab, until
from tests.support import assert_same, tune_here

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lab():
    if reason := lacks("weed", "prometheus", "curl"):
        pytest.skip(reason)
    with open_lab() as lab:
        lab.start_s3()
        lab.start_cluster()
        yield lab


def watch_with_prometheus(lab):
    """Start it with our configuration, and return a function that asks it."""
    head = lab.nodes["head"]
    config = (ROOT / "clusters/prometheus.yml").read_text().replace("10s", "5s")
    config = config.replace("/etc/ray", f"{head.home}/.ray").replace("/tmp/ray", f"{lab.own}/ray")
    (head.home / "prometheus.yml").write_text(config)
    server = head.start("prometheus", "--config.file=prometheus.yml", "--web.listen-address=:9090")

    def ask(query):
        url = f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(query)}"
        return json.loads(head.run("curl", "-sf", "--retry-connrefused", "--retry", 9, url))[
            "data"
        ]["result"]

    return server, ask


def test_one_trainer_spans_both_nodes_on_s3_and_can_be_watched(lab, features, tmp_path, request):
    head, worker, out = lab.nodes["head"], lab.nodes["worker"], f"{BUCKET}/spanning"
    training = {"steps": 20, "batch_size": 17, "precision": "float64", "evaluations": 1}
    experiment = {
        "data": features.folder.uri,
        # The second study never ends, so the sweep is still there to be looked at.
        "methods": {"rcsv": {}, "erm": {"training": {"steps": 10**7}}},
        "optimizer": {"name": "sgd", "lr": 0.05},
        "training": training,
        "search": {"trials": 1, "seeds": 0},
    }
    local = tune_here(experiment, tmp_path / "local", ["rcsv"])["methods"]["rcsv"]
    lab.copy(features.folder.uri, f"{BUCKET}/data")
    experiment |= {"data": f"{BUCKET}/data", "resources": {"workers": 2}}
    prometheus, ask = watch_with_prometheus(lab)
    command = faults.Sweep(lab, experiment, out).start()
    request.addfinalizer(command.kill)

    def published():
        assert command.process.poll() is None, command.output
        time.sleep(1)
        return ask('ray_ood_trial_worst_group{study="rcsv",trial="0",run="spanning"}')

    score = pytest.approx(local["validation"]["worst_group"])
    assert float(until(published, "the trial's metric", 600)[0]["value"][1]) == score
    assert [len(node.processes("ray::RayTrainWorker")) for node in (head, worker)] == [1, 1]
    until(lambda: ask("ray_ood_rows_per_second > 0") and ask("ray_ood_best_score"), "the others")
    for panel in json.loads((ROOT / "clusters/grafana.json").read_text())["panels"]:
        assert ask(panel["targets"][0]["expr"].replace("$run", ".*")), panel["title"]
    prometheus.kill()

    def dashboard(path, token=lab.token):
        header = f"Authorization: Bearer {token}"
        return head.run("curl", "-s", "-H", header, f"http://127.0.0.1:8265/api/v0/{path}")

    assert "dashboard is at http://127.0.0.1:8265" in command.output
    tasks = json.loads(dashboard("tasks?limit=10000"))["data"]["result"]["result"]
    [task] = [task for task in tasks if task["name"] == "rcsv trial 0"]
    assert "trial 0: {'lambda'" in dashboard(f"logs/file?task_id={task['task_id']}")
    assert "rcsv" not in dashboard("tasks", token="wrong")
    status = json.loads(lab.hub.ray_ood("status", out, "--json").check())
    assert (status["state"], list(status["jobs"])) == ("running", ["erm trial 0"])

    # Ray Train would restart the workers by itself, with no work to take, and so hang.
    worker.preempt(worker.processes("--raylet_socket_name")[0])
    until(lambda: "Lost erm trial 0" in command.output, "the preemption to be seen", 120)

    assert command.kill(signal.SIGTERM) == 143
    assert "the same command continues" in command.output
    lab.copy(out, tmp_path / "fetched")
    models = ["fetched/jobs/rcsv/00000/model", "local/winners/rcsv"]
    assert_same(*(safetensors.torch.load_file(tmp_path / m / "model.safetensors") for m in models))
    logs = [Path(f"/proc/{n.init.pid}/root{lab.own}/ray") for n in (head, worker)]
    written = [command.log, *(tmp_path / "fetched").rglob("*")]
    written += [file for folder in logs for file in folder.glob("session_2*/logs/worker-*")]
    for file in filter(Path.is_file, written):
        assert not any(key.encode() in file.read_bytes() for key in (lab.secret, lab.token)), file
    until(lambda: not head.processes("RayTrainWorker", "JobTrial"), "its processes to end")
    lab.boot("worker").start_ray()


def test_a_folder_that_is_not_shared_is_refused_before_any_trial(lab):
    sweep = faults.Sweep(lab, faults.HEADS, f"{lab.own}/run")
    command = sweep.start()
    assert command.wait() == 2
    assert f"node {lab.nodes['worker'].address} cannot see {sweep.out}" in command.output
    assert not list(sweep.files().glob("*"))


def test_a_sweep_outlives_its_workers_a_node_and_its_driver(lab, tmp_path):
    """The quick cases of the fault campaign, on one sweep."""
    tune_here(faults.HEADS, tmp_path)

    def all_three(sweep, command, draws):
        for node in (lab.nodes["head"], lab.nodes["worker"]):
            for process in node.processes("ray::JobTrial"):
                process.kill()
        until(lambda: "Lost " in command.output or command.process.poll(), "the loss to be seen")
        lab.boot("worker")
        faults.driver(sweep, command, draws)

    faults.strike(faults.Sweep(lab, faults.HEADS, f"{lab.folder}/struck"), all_three, 1, tmp_path)
