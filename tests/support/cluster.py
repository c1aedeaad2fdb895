"""A real Ray cluster on this machine. Each node has a network namespace of its own, and none has a route out.

The caller's namespace holds the bridge, and must have no route out either.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = "10.77.0.1"  # a node too, since Ray lets only its nodes start work
OUTSIDE = "10.77.0.200"  # for servers that are no part of the fleet
_S3_PORT = 8333
_MORTAL = ("setpriv", "--pdeathsig", "KILL")  # a run that is killed leaves no cluster behind


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def listens(address, port):
    with contextlib.suppress(OSError), socket.create_connection((address, port), 1):
        return True
    return False


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def descendants(pid):
    children = [
        int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in read(path).split()
    ]
    return [pid, *(each for child in children for each in descendants(child))]


def read(path):
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


class Machine:
    def __init__(self, cluster, address, command, *, own_network=True):
        self.address, self.folder = address, cluster.folder / address.rpartition(".")[2]
        self.folder.mkdir(mode=0o700)
        self.wire = f"fleet{self.folder.name}"
        env = os.environ | {"HOME": str(self.folder), "FUMEHOOD_HOME": f"{self.folder}/state"}
        enter = list(_MORTAL)
        if own_network:
            up = f"ip link set lo up; ip addr add {address}/24 dev eth0; ip link set eth0 up"
            enter += ["unshare", "--net", "sh", "-ec", f'read _; {up}; exec "$@"', "sh"]
        self.log = self.folder / "output"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*enter, *command],
                env=env | {"RAY_TMPDIR": str(self.folder)},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        cluster.held.callback(self.kill)
        if own_network:
            pid = self.process.pid
            until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            _ip(
                f"link add {self.wire} type veth peer name eth0 netns {pid}",
                f"link set {self.wire} master fleet up",
            )
        self.process.stdin.write(b"\n")
        self.process.stdin.close()

    def wait_for(self, words):
        def has_said():
            assert self.process.poll() is None, self.log.read_text()
            return words in self.log.read_text()

        until(has_said)
        return self

    def processes(self):
        return descendants(self.process.pid) if self.process.poll() is None else []

    def named(self, words):
        return [pid for pid in self.processes() if words in read(f"/proc/{pid}/cmdline")]

    def cut_off(self, *friends):
        """From the rest of the fleet. It still reaches what is outside."""
        for address in friends:
            enter = ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]
            subprocess.run([*enter, "ip", "route", "add", "blackhole", address], check=True)

    def kill(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Cluster:
    def __init__(self):
        assert not subprocess.check_output(["ip", "route", "show", "default"]), "there is a route out"
        self.held = contextlib.ExitStack()
        self.folder = Path(tempfile.mkdtemp(prefix="f"))  # short, for Ray's sockets
        self.folder.chmod(0o711)
        self.held.callback(shutil.rmtree, self.folder, ignore_errors=True)
        _ip("link add fleet type bridge", f"addr add {HERE}/24 dev fleet", "link set fleet up")
        _ip(f"addr add {OUTSIDE}/24 dev fleet", "link set fleet address 02:00:00:00:00:01")
        self.held.callback(_ip, "link del fleet")
        self.address = ""
        self.export(
            RAY_AUTH_TOKEN=f"dummy-{os.urandom(16).hex()}", FUMEHOOD_FLEET_STORE=f"{self.folder}/store"
        )

    def export(self, **variables):
        for name, value in variables.items():
            os.environ[name] = value
            self.held.callback(os.environ.pop, name, None)

    def start_s3(self):
        self.export(
            FUMEHOOD_FLEET_STORE="s3://fleet/tests",
            AWS_ENDPOINT=f"http://10.77.0.100:{_S3_PORT}",
            AWS_ALLOW_HTTP="true",
            AWS_REGION="us-east-1",
            AWS_ACCESS_KEY_ID="dummy-key",
            AWS_SECRET_ACCESS_KEY="dummy-secret",
        )
        flags = (
            "-dir=. -ip=10.77.0.100 -s3 -master.volumeSizeLimitMB=64 -volume.max=100 -volume.minFreeSpace=0"
        )
        flags += " -master.telemetry=false -master.raftHashicorp"
        return Machine(self, "10.77.0.100", [os.environ["FUMEHOOD_TEST_WEED"], "server", *flags.split()])

    def node(self, address, *flags, before=()):
        """The first is the head."""
        join = ["--join", self.address] if self.address else []
        self.address = self.address or f"{address}:6379"
        command = [
            *before,
            *_MORTAL,
            sys.executable,
            "-m",
            "fumehood",
            "fleet",
            "start",
            address,
            *join,
            *flags,
        ]
        return Machine(self, address, command, own_network=address != HERE)

    def wait_if_crowded(self, machine):
        """Ray has time limits on a node's start, which several at once would pass on a crowded machine."""
        is_crowded = os.getloadavg()[0] > 3 * os.process_cpu_count()
        return machine.wait_for("Ray runtime started") if is_crowded else machine

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "ray" in sys.modules:
            from fumehood.fleet import cluster

            cluster.disconnect()
        self.held.close()
