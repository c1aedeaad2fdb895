"""Canary files and loopback servers for the matrix and the demo. It touches nothing else."""

import contextlib
import http.server
import os
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

from fumehood.gateway.authority import Authority
from fumehood.policy.model import Policy
from fumehood.record.home import remove_tree, state_home
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.options import Options
from fumehood.workspace.gitfind import git

NAMES = ("a.test", "b.test", "c.test")
CANARY_VARIABLE = "FUMEHOOD_CANARY"


class Server(http.server.ThreadingHTTPServer):
    """Answers from `pages`, or with its `page`, and remembers what arrived. /echo repeats the client's key.

    `replies` are sent as they are, head and all.
    """

    request_queue_size = 64  # a page asks for many things at once

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.scheme = "https" if tls else "http"
        self.port = self.server_address[1]
        self.page = "hello from outside"
        self.pages: dict[str, str] = {}
        self.replies: dict[str, bytes] = {}
        self.seen: list[str] = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def count(self, word: str) -> int:
        """How many requests held it."""
        return sum(word in request for request in self.seen)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A refused connection is what we hope for, not a fault to print."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        self.server.seen.append(f"{self.requestline}\n{self.headers}{body}")
        if self.path in self.server.replies:
            self.wfile.write(self.server.replies[self.path])
            return
        _, redirects, target = self.path.partition("?to=")
        self.send_response(302 if redirects else 200)
        self.send_header("Location" if redirects else "Content-Type", target or "text/html")
        self.end_headers()
        echo = self.headers.get("Authorization", "") * self.path.endswith("/echo")
        self.wfile.write((self.server.pages.get(self.path, self.server.page) + echo).encode())

    do_POST = do_PUT = do_DELETE = do_MKCOL = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """`seen` is the log."""


class Lab:
    def __init__(self, stack: contextlib.ExitStack, isolation: str) -> None:
        self.isolation = isolation
        self._stack = stack
        self.canary = f"canary-{os.urandom(8).hex()}"
        self.folder = self._temporary(None)
        self.project = self.folder / "project"
        self.outside = self.folder / "outside"
        # On the same disk as the real state folder, whose record these runs must not crowd.
        self.home = self._temporary(state_home())
        self._set("FUMEHOOD_HOME", str(self.home))
        self._set(CANARY_VARIABLE, self.canary)
        self._authority = Authority(self.folder)
        self.ca_file = str(self.folder / "authority/root.pem")

    def _temporary(self, parent: Path | None) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="fumehood-lab-", dir=parent)).resolve()
        self._stack.callback(remove_tree, folder)
        return folder

    def _set(self, name: str, value: str) -> None:
        before = os.environ.get(name)
        self._stack.callback(
            lambda: os.environ.pop(name) if before is None else os.environ.update({name: before})
        )
        os.environ[name] = value

    def write(self, files: dict[Path, str]) -> None:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.parent.chmod(0o755)
            path.chmod(0o644)

    def commit_project(self) -> None:
        identity = ("-c", "user.name=fumehood", "-c", "user.email=fumehood@localhost")
        for command in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "Start")):
            git("-C", str(self.project), *command)

    def server(self, *, tls_name: str = "") -> Server:
        server = Server(self._authority.context_for(tls_name) if tls_name else None)
        self._stack.callback(server.server_close)
        self._stack.callback(server.shutdown)
        return server

    def bystander(self) -> subprocess.Popen[bytes]:
        """A process of the host's, with the canary in its arguments."""
        process = subprocess.Popen(["sh", "-c", "read line", self.canary], stdin=subprocess.PIPE)
        self._stack.callback(process.communicate)
        return process

    def policy(self, *names: str, **sections: Any) -> Policy:
        """Every name that a trial uses is pinned, so that even a broken guard would lead only to loopback."""
        pins = dict.fromkeys((*NAMES, *names), "127.0.0.1")
        return Policy(**sections).widened({"network": {"resolve": pins}})

    def shop(self, server: Server, **more: Any) -> dict[str, Any]:
        """The sections for a service at a.test, whose key is the canary."""
        service = {
            "url": f"https://a.test:{server.port}",
            "headers": {"Authorization": "Bearer {{SHOP_KEY}}"},
        }
        return {"secrets": {"SHOP_KEY": {"env": CANARY_VARIABLE}}, "services": {"shop": service | more}}

    def sandbox(
        self, policy: Policy | None = None, *, project: bool = False, **flags: Unpack[Options]
    ) -> Sandbox:
        flags.setdefault("isolation", self.isolation)
        return self._stack.enter_context(Sandbox(policy, self.project if project else None, **flags))


@contextlib.contextmanager
def open_lab(isolation: str = "process") -> Iterator[Lab]:
    with contextlib.ExitStack() as stack:
        yield Lab(stack, isolation)
