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
LARGE_BYTES = 512 << 20

NGINX = """daemon off; user root; pid {0}/nginx.pid; error_log {0}/nginx.log;
events {{}}
http {{ access_log off; keepalive_requests 1000000;
  server {{ listen {1}:443 ssl; listen {1}:80; ssl_certificate {0}/server.pem; ssl_certificate_key {0}/server.pem;
    root {0}/www; }} }}"""


def median_seconds(work, rounds):
    """After one round that is not counted."""
    work()
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def output(*command, **options):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if result.returncode:
        raise SystemExit(f"{command} failed: {result.stderr}")
    return result.stdout


@contextlib.contextmanager
def running(*command, port=None, address="127.0.0.1"):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            for _ in range(600 if port else 0):
                with contextlib.suppress(OSError), socket.create_connection((address, port)):
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()


class Stage:
    def __init__(self, stack):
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
