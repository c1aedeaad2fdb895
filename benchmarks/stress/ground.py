"""What the cases share: their checks, a count of what is held, and a server."""

import contextlib
import http.server
import os
import re
import threading
import time
from pathlib import Path

from fumehood import Policy
from fumehood.gateway.authority import Authority
from fumehood.record.store import Store
from fumehood.sandbox.runs import open_store

MIB = 1 << 20
PATIENCE = 60  # seconds, for what takes milliseconds on a quiet machine


def soon(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met


def processes():
    """The case has a process namespace to itself."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def memory(field="VmRSS", pid="self"):
    """In MiB. VmHWM is the peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return memory()


def faults_of_store():
    """After the recovery that any next command does."""
    store = open_store()
    with store.database.reading() as db:
        faults = [row[0] for row in db.execute("PRAGMA integrity_check") if row[0] != "ok"]
    for run in store.runs():
        faults += filter(None, [store.verify(run), run.ended is None and f"{run.id} was not wound up"])
    return faults + [f"{path} was left" for path in store.home.glob("live/*")]


class Case:
    def __init__(self, scale, cgroups):
        self.scale = scale
        self.misses = 0
        self._cgroups = cgroups

    def scaled(self, full):
        return max(round(full * self.scale), 1)

    def say(self, figure):
        print(f"        {figure}", flush=True)

    def check(self, holds, figure):
        self.misses += not holds
        print(f"  {'ok  ' if holds else 'MISS'}  {figure}", flush=True)

    def all_of(self, count, total, what):
        self.check(count == total > 0, f"{count:,} of {total:,} {what}")

    def none(self, found, what):
        self.check(not found, f"{len(found)} {what}" + f": {list(found)[:3]}" * bool(found))

    def cgroups(self):
        return [path for folder in self._cgroups for path in folder.glob("fumehood-*")]

    def memory_in_all(self):
        """The MiB charged to the case's cgroup, with the kernel's own and cached files."""
        names = ("memory.usage_in_bytes", "memory.current")
        files = [folder / name for folder in self._cgroups for name in names]
        return next(int(file.read_text()) for file in files if file.exists()) / MIB

    def held(self):
        """What a run that is still on record keeps, such as its last picture, is not counted."""
        pids, files, store = processes(), 0, Store()
        kept = {store.artifacts(run.id) for run in store.runs()}
        for folder, folders, names in Path.home().walk():
            folders[:] = [name for name in folders if folder / name not in kept]
            files += len(folders) + len(names)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return {
                "processes": len(pids),
                "descriptors": sum(map(descriptors, pids)),
                "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
                "cgroups": len(self.cgroups()),
                "files": files,
            }
        return self.held()  # one ended as it was counted

    def leaks_nothing(self, before):
        soon(lambda: all(count <= before[name] for name, count in self.held().items()), 20)
        for name, count in self.held().items():
            self.check(count <= before[name], f"{name}: {before[name]} before, {count} after")


class Site(http.server.ThreadingHTTPServer):
    """a.test. It answers with the path, and remembers each write."""

    request_queue_size = 4096

    def __init__(self, handler=None, *, tls=False):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.writes = []
        self.place = f"a.test:{self.server_address[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.place}"
        self.network = {"write": [self.place], "resolve": {"a.test": "127.0.0.1"}}
        if tls:
            context = Authority(Path.home()).context_for("a.test")
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.network["ca_files"] = [str(Path.home() / "authority/root.pem")]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def policy(self, **sections):
        return Policy(network=self.network, **sections)

    def unrecorded(self, store):
        """The writes that arrived with no decision on record. Those that were looked at are forgotten."""
        decisions = (event for run in store.runs() for event in store.events(run, "decision"))
        allowed = {event.get("url") for event in decisions if event["decision"] == "allow"}
        arrived = [self.writes.pop() for _ in range(len(self.writes))]
        return len(arrived), [path for path in arrived if self.url + path not in allowed]

    def handle_error(self, request, client_address):
        """Its clients are killed on purpose."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def begin(self, size):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def page(self):
        return self.path

    def do_GET(self):
        self.begin(len(page := self.page().encode()))
        self.wfile.write(page)

    def do_POST(self):
        self.server.writes.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    def log_message(self, format, *args):
        """`writes` is the log."""
