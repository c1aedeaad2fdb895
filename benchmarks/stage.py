"""The scratch folder, server and peer settings that every row shares."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import time
from pathlib import Path

import trustme

HERE = Path(__file__).parent
PEERS = HERE / ".peers"
SRT = PEERS / "node_modules/.bin/srt"
PEER_PYTHON = PEERS / "venv/bin/python"
ADDRESS = "127.0.0.1"
HOST = "bench.test"
LARGE_BYTES = 256 << 20
POOL_SIZE = 2
SECONDS = 30  # for any one answer

NGINX = """daemon off; user root; pid {0}/nginx.pid; error_log {0}/nginx.log;
events {{}}
http {{ access_log off; keepalive_requests 1000000;
  server {{ listen {1}:443 ssl; listen {1}:80; ssl_certificate {0}/server.pem; ssl_certificate_key {0}/server.pem;
    root {0}/www; }} }}"""


def median_of(measure, least, most, seconds):
    """Of `least` figures, and up to `most` while `seconds` last, so that a slow peer does not set a run's length."""
    figures, deadline = [], time.monotonic() + seconds
    while len(figures) < least or (len(figures) < most and time.monotonic() < deadline):
        figures.append(measure())
    return statistics.median(figures)


def median_seconds(work, rounds, seconds=5):
    """After one round that is not counted."""

    def timed():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    work()
    return median_of(timed, 3, rounds, seconds)


def timed_from(pool, work, rounds, rest):
    """Seconds from asking for a sandbox to the work's result, each time with the pool full and at rest."""

    def timed():
        while pool.warm < POOL_SIZE:
            time.sleep(0.01)
        time.sleep(rest)
        started = time.perf_counter()
        with pool.acquire() as box:
            work(box)
            return time.perf_counter() - started

    return median_of(timed, 3, rounds, 8)


def output(*command, **options):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if result.returncode:
        raise SystemExit(f"{command} failed: {result.stderr}")
    return result.stdout


@contextlib.contextmanager
def running(*command, port=None, address="127.0.0.1"):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            for _ in range(600 if port else 0):
                with contextlib.suppress(OSError), socket.create_connection((address, port)):
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


class Stage:
    def __init__(self, stack):
        self.stack = stack
        self.folder = folder = Path.home()
        authority = trustme.CA()
        self.ca = str(folder / "ca.pem")
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        for name in ("www", "project"):
            (folder / name).mkdir()
        (folder / "www/small").write_bytes(os.urandom(1024))
        (folder / "www/large").write_bytes(os.urandom(LARGE_BYTES >> 4) * 16)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {HOST}\n")
        (folder / "nginx.conf").write_text(NGINX.format(folder, ADDRESS))
        output("mount", "--bind", folder / "hosts", "/etc/hosts")
        stack.enter_context(running("nginx", "-c", folder / "nginx.conf", port=443, address=ADDRESS))
        os.environ["NODE_EXTRA_CA_CERTS"] = self.ca
        os.chdir(folder / "project")

    def srt_settings(self, *, inspect):
        network = {"allowedDomains": [HOST, f"{ADDRESS}:443"], "deniedDomains": []} | (
            {"tlsTerminate": {}} if inspect else {}
        )
        path = self.folder / f"srt-{inspect}.json"
        path.write_text(
            json.dumps(
                {"network": network, "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}}
            )
        )
        return path

    def srt(self, *, inspect):
        return [SRT, "--settings", self.srt_settings(inspect=inspect)]


def big_project_at(project):
    """A git checkout with 5,000 sources of 4 KiB, and 100,000 ignored files."""
    for top, folders, files, size in (("src", 250, 20, 4096), ("node_modules", 5000, 20, 64)):
        for folder in range(folders):
            (project / top / str(folder)).mkdir(parents=True)
            for file in range(files):
                (project / top / f"{folder}/{file}.py").write_text(f"# {folder} {file}\n" * (size // 9))
    (project / ".gitignore").write_text("node_modules\n")
    for command in ("init -q", "add -A", "-c user.name=a -c user.email=a@a.test commit -qm first"):
        output("git", "-C", project, *command.split())
    time.sleep(2.1)  # a file changed just now is read anew each time, by git and by fumehood
    return project
