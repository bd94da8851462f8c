"""`ray up`, `ray submit` and `ray job submit` of tune_waterbirds.py, over a private sshd."""

import json
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.harness import Bench, Result
from ray_ood import UserError
from ray_ood.io.storage import cache_folder
from tests.lab import ROOT, Lab, Node, lacks, open_lab, until

_SEARCH = ("--method", "erm", "--method", "rcsv", "search.trials=4", "search.seeds=0")


def _serve_ssh(node: Node, key: Path) -> None:
    """An sshd that lets root in with `key`, to the node's home and an environment without a hub."""
    home, packages = node.home, sysconfig.get_path("purelib")
    (home / "ray_bootstrap_config.yaml").unlink()  # `ray up` brings the real one.
    (home / "passwd").write_text(
        f"root:x:0:0::{home}:/bin/bash\nsshd:x:999:999::/run/sshd:/usr/sbin/nologin\n"
    )
    # No index can be reached, so pip finds the dependencies installed, and installs ray-ood alone.
    node.run(sys.executable, "-m", "venv", "--without-pip", home / "ray-ood-env")
    [own] = home.glob("ray-ood-env/lib/*/site-packages")
    (own / "dependencies.pth").write_text(packages)
    for program in ("pip", "ray"):
        script = (Path(sys.executable).parent / program).read_text().partition("\n")[2]
        (home / "ray-ood-env/bin" / program).write_text(
            f"#!{home}/ray-ood-env/bin/python\n{script}"
        )
        (home / "ray-ood-env/bin" / program).chmod(0o755)
    kept = {k: v for k, v in node.lab.environment.items() if k not in ("PATH", "PYTHONPATH")}
    kept |= {
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",
        "RAY_OVERRIDE_RESOURCES": '{"CPU":1}',
    }
    (home / ".bashrc").write_text("".join(f"export {k}='{v}'\n" for k, v in kept.items()))
    node.shell(f"mount --bind {home}/passwd /etc/passwd; mount -t tmpfs run /run; mkdir /run/sshd")
    options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=no", "PidFile=none"]
    options += ["PasswordAuthentication=no", f"ListenAddress={node.address}"]
    node.run(shutil.which("sshd"), "-f", os.devnull, "-h", key, *(f"-o{o}" for o in options))


def _cluster_file(lab: Lab, key: Path) -> Path:
    """clusters/machines.yaml with the lines that a user fills in."""
    text = (ROOT / "clusters/machines.yaml").read_text()
    config = yaml.safe_load(text.replace("/mnt/shared/ray-ood", str(lab.folder / "shared")))
    head, worker = lab.nodes["head"].address, lab.nodes["worker"].address
    config["provider"] |= {"head_ip": head, "worker_ips": [worker]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(key)}
    (lab.folder / "machines.yaml").write_text(yaml.safe_dump(config))
    return lab.folder / "machines.yaml"


def measure(bench: Bench) -> Iterator[Result]:
    if reason := lacks("sshd", "ssh", "rsync"):
        raise UserError(f"Launching a cluster {reason}.")
    bench.features  # noqa: B018 (The nodes have no network, so they find this in the cache.)
    arguments = [*(["--source", os.path.abspath(bench.source)] if bench.source else []), *_SEARCH]
    with open_lab() as lab:
        (lab.folder / "shared").mkdir()
        (lab.folder / "shared/cache").symlink_to(cache_folder().uri)
        laptop, key = lab.boot("laptop"), lab.folder / "key"
        laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for name in ("head", "worker"):
            _serve_ssh(lab.boot(name), key)
        file, here = _cluster_file(lab, key), {"folder": ROOT, "PYTHONPATH": ""}

        def result(what: str, began: float, output: str, run: Path) -> Result:
            methods = json.loads((run / "results.json").read_text())["methods"]
            print("\n".join(f"  {line}" for line in output.splitlines() if line.startswith("To ")))
            detail = ", ".join(f"{name} {entry['trials']}" for name, entry in methods.items())
            return Result(f"{what}, seconds", time.monotonic() - began, f"Trials: {detail}.")

        began = time.monotonic()
        laptop.run("ray", "up", "--yes", "--disable-usage-stats", file, **here)
        output = laptop.run("ray", "submit", file, "tune_waterbirds.py", "--", *arguments, **here)
        assert "2 jobs at a time" in " ".join(output.split()), output[:4000]
        remote, fetched = lab.folder / "shared/runs/waterbirds_frozen", laptop.home / "fetched"
        laptop.run("ray", "rsync-down", file, f"{remote}/", f"{fetched}/", **here)
        yield result("ray up and ray submit on two nodes", began, output, fetched)

        began, out = time.monotonic(), lab.folder / "shared/runs/job"
        laptop.start("ray", "dashboard", file, **here)
        until(lambda: ":8265" in laptop.run("ss", "-Hltn"), "the dashboard's tunnel")
        line = ["ray", "job", "submit", "--address", "http://127.0.0.1:8265"]
        line += ["--", "python", "ray-ood/tune_waterbirds.py", *arguments, "--out", out]
        yield result("ray job submit", began, laptop.run(*line, **here), out)
