"""The files in clusters/, as far as they can be checked without their clouds."""

import json
import os
import re
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from ray_ood.backend import autoscaler
from ray_ood.backend.nodes import launcher_nodes
from ray_ood.backend.placement import NODE_TYPE
from ray_ood.config.sections import ResourceSettings
from ray_ood.search.resources import Layout, fits_one_node, plan_layout, total
from tests.support import ROOT

CLUSTERS = ROOT / "clusters"
LAUNCHED = ["gpu.yaml", "machines.yaml"]
PACKAGE = {
    "ray_ood",
    "search_spaces",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "tune_waterbirds.py",
}


def read(name):
    """The file's last document."""
    return list(yaml.safe_load_all((CLUSTERS / name).read_text()))[-1]


@pytest.fixture
def shell(tmp_path):
    """Runs bash in a home of its own, where each of `programs` is a few lines of shell."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "ray-ood").mkdir()
    (tmp_path / "ray-ood/clusters").symlink_to(CLUSTERS)

    def run(script, programs, **variables):
        for name, body in programs.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        variables |= {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        line = ["bash", "-c", script]
        return subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def test_gpus_that_the_cluster_may_scale_up_to_count():
    assert total(launcher_nodes(CLUSTERS / "gpu.yaml"), "gpus") == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", LAUNCHED)
def test_rays_validator_accepts_them_and_adds_nothing_open(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    written = yaml.safe_load((CLUSTERS / name).read_text())
    validate_config(config := prepare_config(written))
    [start] = [line for line in config["head_start_ray_commands"] if "ray start" in line]
    assert "--dashboard-host=127.0.0.1" in start and "--disable-usage-stats" in start
    assert config["auth_mode"] == "token"
    assert "security_group" not in config["provider"]  # Ray would add SSH from everywhere to it.
    assert not [line for line in config["worker_start_ray_commands"] if "ray stop" in line]
    assert "ray-wheels" not in str(config)  # Ray's defaults install a nightly build.
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(prepare_config(written | {"max_wrokers": 1}))


def test_the_shell_in_them_parses():
    scripts = [path.read_text() for path in CLUSTERS.glob("*.sh")]
    for name in LAUNCHED:
        config = yaml.safe_load((CLUSTERS / name).read_text())
        scripts += [line for key in config if key.endswith("_commands") for line in config[key]]
    for script in scripts:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_the_pinned_versions_are_ones_that_the_package_takes():
    lines = (CLUSTERS / "versions.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    assert [name for name, version in pins.items() if version not in wanted[name]] == []
    cluster = read("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"]) == (pins["ray"], {"mode": "token"})
    # An image with a CUDA of its own would have another than torch's.
    assert f"rayproject/ray:{pins['ray']}-py311-cpu\n" in (CLUSTERS / "Dockerfile").read_text()


def test_only_the_package_is_shipped():
    for name in LAUNCHED:
        assert set(read(name)["file_mounts"].values()) == PACKAGE | {"clusters"}
    lines = (CLUSTERS / "Dockerfile.dockerignore").read_text().splitlines()
    assert lines[1] == "*"
    assert {line[1:] for line in lines if line[0] == "!"} == PACKAGE | {"clusters/versions.txt"}


def test_on_aws_a_node_reaches_one_bucket_and_the_head_its_own_instances():
    made, config = read("aws.yaml")["Resources"], read("gpu.yaml")
    made = {name: resource["Properties"] for name, resource in made.items()}
    templates = {made[f"{n}Template"]["LaunchTemplateName"]: n for n in ("Head", "Worker")}
    for kind, owner in {"head": "Head", "gpu": "Worker"}.items():
        node = config["available_node_types"][kind]["node_config"]
        assert templates[node["LaunchTemplate"]["LaunchTemplateName"]] == owner
        given = made[f"{owner}Template"]["LaunchTemplateData"]
        assert f"{owner}Profile" in str(given["IamInstanceProfile"]) and given["SecurityGroupIds"]
        assert made[f"{owner}Role"]["ManagedPolicyArns"] == [{"Ref": "UseBucket"}]
    assert "Policies" not in made["WorkerRole"] and "BucketName" not in made["Bucket"]
    [ssh] = made["Nodes"]["SecurityGroupIngress"]
    assert (ssh["ToPort"], ssh["CidrIp"]) == (22, {"Fn::Sub": "${YourAddress}/32"})

    policies = [made["UseBucket"], *made["HeadRole"]["Policies"]]
    for statement in (s for policy in policies for s in policy["PolicyDocument"]["Statement"]):
        resources, condition = json.dumps(statement["Resource"]), str(statement.get("Condition"))
        for action in statement["Action"]:
            assert "*" not in action and ('"*"' not in resources or ":Describe" in action)
            if action.startswith("s3:"):
                assert "Bucket.Arn" in resources and "aws:ResourceAccount" in condition
            if ":instance/" in resources and "ec2:CreateAction" not in condition:
                assert f"Tag/ray-cluster-name': '{config['cluster_name']}'" in condition


def assert_waterbirds_fits(config):
    """Four trials of two workers, each on one node; heads do not need a GPU's node."""
    nodes, asked = autoscaler.node_types(config), read("../search_spaces/waterbirds.yaml")
    layout = plan_layout(ResourceSettings(**asked["resources"]), nodes, True, 48)
    assert layout == Layout(2, 8, 1, concurrency=4) and fits_one_node(layout, nodes)
    assert plan_layout(ResourceSettings(), nodes, False, 48) == Layout(0, 1, 0, concurrency=8)
    assert config["available_node_types"]["gpu"]["labels"] == {NODE_TYPE: "gpu"}


def test_on_aws_a_trial_stays_on_one_node_in_one_zone():
    assert_waterbirds_fits(config := read("gpu.yaml"))
    assert re.fullmatch(r"us-west-2[a-d]", config["provider"]["availability_zone"])


@pytest.mark.slow
def test_on_kubernetes_the_limits_are_read_before_any_worker_is_up(tmp_path, monkeypatch):
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient as Client

    job = read("rayjob.yaml")["spec"]
    stored = {"metadata": {"name": "ray-ood-x", "namespace": "team"}, "spec": job["rayClusterSpec"]}
    (tmp_path / "namespace").write_text("team")
    monkeypatch.setattr(autoscaler, "_POD_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "ray-ood-x")
    monkeypatch.setattr(Client, "__init__", lambda self, namespace: None)
    monkeypatch.setattr(Client, "get", lambda self, path: {"rayclusters/ray-ood-x": stored}[path])
    assert_waterbirds_fits(autoscaler.kuberay_config())
    stored["spec"]["enableInTreeAutoscaling"] = False
    assert autoscaler.kuberay_config() == {}


def test_the_job_has_a_deadline_and_deleting_it_keeps_the_runs():
    kinds = [doc["kind"] for doc in yaml.safe_load_all((CLUSTERS / "rayjob.yaml").read_text())]
    assert kinds == ["NetworkPolicy", "RayJob"]
    job, claim = read("rayjob.yaml")["spec"], read("volume.yaml")
    assert job["activeDeadlineSeconds"] and job["shutdownAfterJobFinishes"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"] and claim["spec"]["storageClassName"]
    cluster = job["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert pod["containers"][0]["resources"]["limits"]["memory"]
        assert pod["securityContext"]["runAsNonRoot"]


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs Linux")
def test_taking_own_machines_down_spares_the_users_other_processes(shell, tmp_path):
    setup = "\n".join(read("machines.yaml")["setup_commands"][:4])
    with (
        subprocess.Popen(["sleep", "600"], env={"RAY_OOD_NODE": str(tmp_path)}) as ours,
        subprocess.Popen(["sleep", "600"], env={"RAY_OOD_NODE": f"{tmp_path}2"}) as other,
    ):
        programs = {"ray": 'echo "$@"', "sleep": "exec /bin/sleep 0.05"}
        done = shell(f"{setup}\nsource ~/.bashrc; ray stop; ray status", programs)
        ended = [ours.poll(), other.poll()]
        ours.kill()
        other.kill()
    assert (done.stdout, ended) == ("status\n", [-15, None])


def test_a_cloud_worker_shuts_down_only_when_its_head_stays_away(shell):
    # The head answers the fifth call alone.
    programs = {
        "timeout": "echo >> calls; (($(wc -l < calls) == 5))",
        "sleep": "",
        "sudo": "echo $@",
    }
    done = shell("bash ray-ood/clusters/watchdog.sh head 6379; wc -l < calls", programs)
    assert done.stdout.split() == ["shutdown", "-h", "now", "15"]


def test_grafana_gets_a_private_password_and_no_anonymous_user(shell, tmp_path):
    (tmp_path / ".ray").mkdir()
    programs = {"docker": 'echo "$* <$GF_SECURITY_ADMIN_PASSWORD>"', "cp": "", "seq": ""}
    grafana = shell("bash ray-ood/clusters/monitoring.sh", programs).stdout.splitlines()[-1]
    password = tmp_path / ".ray/grafana_password"
    assert password.stat().st_mode & 0o077 == 0
    line, given = re.fullmatch(r"(.*) <(\w{32})>", grafana).groups()
    assert given == password.read_text().strip() and given not in line
    assert "--env GF_SECURITY_ADMIN_PASSWORD --env GF_AUTH_ANONYMOUS_ENABLED=false" in line


@pytest.mark.parametrize("memory", [{"SLURM_MEM_PER_NODE": "10"}, {"SLURM_MEM_PER_CPU": "5"}])
def test_under_slurm_ray_is_told_the_jobs_share_and_its_failure_ends_the_job(shell, memory):
    job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "2", "SLURMD_NODENAME": "first"}
    programs = {"srun": "echo $@; false", "ray": "", "timeout": "false", "sleep": ""}
    done = shell("bash ray-ood/clusters/slurm.sh touch ran", programs, **job, **memory)
    told = f"--num-cpus=2 --num-gpus=0 --object-store-memory={2 << 20} --memory={8 << 20}"
    assert told in done.stdout
    assert done.returncode == 1 and "Ray did not start" in done.stderr
