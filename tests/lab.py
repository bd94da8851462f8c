"""Real machines in miniature: namespaces on one bridge, with no route out. It needs root.

Each node has its own network, processes, mounts, host name, home and temporary folder. All else
on the disk is shared, as a network folder would be.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
ADDRESSES = {"hub": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3", "laptop": "10.77.0.4"}
BUCKET = "s3://lab"
# A node's first process: it reaps the others, and its death is theirs.
_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(); signal.pause()"
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
_NAMESPACES = ("--net", "--mount", "--pid", "--uts")


def lacks(*programs: str) -> str | None:
    """Why there can be no lab here, if there cannot."""
    if missing := [p for p in ("unshare", "nsenter", "ip", *programs) if not shutil.which(p)]:
        return f"needs {', '.join(missing)}"
    line = ["unshare", *_NAMESPACES, "--fork", "ip", "link", "add", "trial", "type", "bridge"]
    if subprocess.run(line, capture_output=True).returncode:
        return "needs root, to make network namespaces"
    return None


def until(condition: Callable[[], object], what: str, seconds: float = 300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited in vain for {what}.")
        time.sleep(0.1)
    return found


class Command:
    """A process on a node, with its output in a file."""

    def __init__(self, line: list[str], environment: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                line, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self, seconds: float = 600) -> int:
        return self.process.wait(seconds)

    def check(self) -> str:
        if self.wait():
            raise RuntimeError(f"{' '.join(self.process.args)} failed:\n{self.output[-4000:]}")
        return self.output

    def kill(self, number: int = signal.SIGKILL) -> int:
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children():
                child.send_signal(number)
        return self.wait()


class Node:
    """A node that is not in `ADDRESSES` has loopback alone."""

    def __init__(self, lab: "Lab", name: str) -> None:
        self.lab, self.name, self.address = lab, name, ADDRESSES.get(name, "127.0.0.1")
        self.home = lab.folder / name
        (self.home / ".ray").mkdir(parents=True, exist_ok=True)
        (self.home / ".ray/auth_token").write_text(lab.token)
        (self.home / ".ray/auth_token").chmod(0o600)
        # Without this file a Ray head asks the clouds' metadata services about itself.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        line = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        # The node ends with this process, however that ends.
        line = ["setpriv", "--pdeathsig", "KILL", *line, sys.executable, "-uSc", _INIT]
        self.holder = psutil.Popen(line, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.init = self.holder.children()[0]
        self.namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")
        self.shell(
            f"hostname {name}; ip link set lo up; mount -t tmpfs own {lab.own}; "
            f"mount --bind {lab.folder}/hosts /etc/hosts; "
            f"mount --bind {lab.folder}/resolv.conf /etc/resolv.conf"
        )
        if name not in ADDRESSES:
            return
        if name == "hub":
            self.shell("ip link add eth0 type bridge")
        else:
            cable = f"to-{self.init.pid}"
            # The other end is made in this process's view, where the node's id is known.
            make = ["ip", "link", "add", cable, "type", "veth", "peer", "name", "eth0", "netns"]
            hub = ["nsenter", "--net", f"--target={lab.hub.init.pid}"]
            subprocess.run([*hub, *make, str(self.init.pid)], check=True)
            lab.hub.shell(f"ip link set {cable} master eth0 up")
        self.shell(f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def start(self, *line: object, folder: Path | None = None, **variables: str) -> Command:
        enter = ["nsenter", *_NAMESPACES, f"--target={self.init.pid}"]
        enter += ["env", f"--chdir={folder or self.home}"]
        environment = self.lab.environment | {"HOME": str(self.home)}
        environment |= ({} if self.name in ADDRESSES else _ON_LOOPBACK) | variables
        log = self.lab.folder / "logs" / f"{self.name}-{secrets.token_hex(4)}.log"
        return Command([*enter, *map(str, line)], environment, log)

    def run(self, *line: object, **options) -> str:
        return self.start(*line, **options).check()

    def shell(self, script: str) -> str:
        return self.run("bash", "-ec", script)

    def ray_ood(self, *arguments: object, **options) -> Command:
        return self.start(sys.executable, "-m", "ray_ood", *arguments, **options)

    def processes(self, *words: str) -> list[psutil.Process]:
        """Its live processes; given `words`, those whose command line holds one."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") != self.namespace:
                    continue
                line = " ".join(process.cmdline())
                if line and process != self.init and any(word in line for word in words or [""]):
                    found.append(process)
        return found

    def start_ray(self) -> None:
        role = ["--head", "--port=6379"] if self.name == "head" else ["--address=head:6379"]
        size = ["--num-cpus=1", f"--object-store-memory={256 << 20}"]
        self.run("ray", "start", *role, *size, f"--node-ip-address={self.address}")

    def preempt(self, raylet: psutil.Process) -> None:
        """Take one of its Ray nodes away as a cloud takes a spot node: drain it, then SIGTERM."""
        node = dict(word.partition("=")[::2] for word in raylet.cmdline())["--node_id"]
        head = "head" if self.name in ADDRESSES else self.address
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=preempted"]
        self.run("ray", "drain-node", f"--address={head}:6379", f"--node-id={node}", *reason)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def kill(self) -> None:
        """`kill -9` all its processes at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        self.holder.wait()
        self.holder.stdout.close()


class Lab:
    def __init__(self, folder: Path) -> None:
        self.folder, self.token, self.secret = folder, secrets.token_hex(32), secrets.token_hex(16)
        # Each node mounts a disk of its own here.
        self.own = folder / "own"
        for made in (self.own, folder / "logs", folder / "s3"):
            made.mkdir()
        hosts = {"localhost alone": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{a} {name}\n" for name, a in hosts.items()))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            **{k: v for k, v in os.environ.items() if k == "PYTHONPYCACHEPREFIX"},
            "OMP_NUM_THREADS": "1",
            "RAY_TMPDIR": str(self.own),
            "RAY_OOD_CACHE": str(folder / "cache"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "eth0",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "AWS_ENDPOINT_URL": f"http://{ADDRESSES['hub']}:8333",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "lab",
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }
        self.nodes: dict[str, Node] = {}
        self.hub = self.boot("hub")

    def boot(self, name: str) -> Node:
        """A new node of this name, in place of any old one."""
        if name in self.nodes:
            self.nodes.pop(name).kill()
        self.nodes[name] = Node(self, name)
        return self.nodes[name]

    def start_cluster(self) -> None:
        """A head and a worker, of one CPU each."""
        head, worker = self.boot("head"), self.boot("worker")
        head.start_ray()
        worker.start_ray()

    def start_s3(self) -> None:
        """SeaweedFS on the hub. It takes its one key from the environment."""
        quiet = ["-master.telemetry=false", "-webdav=false", "-admin.ui=false"]
        # Its parts talk through sockets with fixed names in /tmp, which two labs must not share.
        own = f"{self.own}/weed"
        script = (
            f"mkdir -p {own}/s3; touch {own}/weed; mount --bind {self.folder}/s3 {own}/s3; "
            f'mount --bind "$(command -v weed)" {own}/weed; mount --rbind {own} /tmp; '
            'cd /tmp; exec ./weed "$@"'
        )
        line = ["mini", "-dir=/tmp/s3", f"-ip={self.hub.address}", *quiet]
        self.s3 = self.hub.start(
            "unshare", "--mount", "bash", "-ec", script, "weed", *line, HOME="/tmp"
        )
        self.python(
            "from pyarrow import fs; import contextlib, time\n"
            "for _ in range(600):\n"
            "    with contextlib.suppress(OSError):\n"
            f"        s3, path = fs.FileSystem.from_uri('{BUCKET}?allow_bucket_creation=true')\n"
            "        s3.create_dir(path + '/ready'); break\n"
            "    time.sleep(0.2)"
        )

    def stop_s3(self) -> None:
        self.s3.kill()

    def python(self, code: str) -> str:
        """Run code on the hub, from where S3 can be reached."""
        return self.hub.run(sys.executable, "-c", code)

    def copy(self, source: object, target: object) -> None:
        self.python(
            "from ray_ood.io.storage import Folder\n"
            f"source, target = Folder.at({str(source)!r}), Folder.at({str(target)!r})\n"
            "for name in source.files(): target.write(name, source.read(name))"
        )


@contextlib.contextmanager
def open_lab() -> Iterator[Lab]:
    # A short path, since Ray's sockets lie below it.
    with tempfile.TemporaryDirectory(prefix="l", dir="/tmp") as folder:
        lab = Lab(Path(folder))
        try:
            yield lab
        finally:
            for node in lab.nodes.values():
                node.kill()
