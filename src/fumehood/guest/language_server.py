"""One language server, spoken to over its standard streams."""

import collections
import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import threading
import time
from typing import Any

from fumehood.guest.serving import Problem

_CAPABILITIES = {
    "workspace": {
        "configuration": True,
        "workspaceFolders": True,
        "didChangeWatchedFiles": {"dynamicRegistration": True},
    },
    "textDocument": {
        "hover": {"contentFormat": ["markdown", "plaintext"]},
        "publishDiagnostics": {"versionSupport": True},
        "diagnostic": {"dynamicRegistration": True},
    },
    "window": {"workDoneProgress": True},
}
_ASK_AGAIN = (-32800, -32801, -32802)  # cancelled, or overtaken by a change
# Until pyright has said this, it answers from the files that it has come across so far.
_LISTED = re.compile(r"Found \d+ source file|No source files found")


class Server:
    def __init__(self, command: list[str], environment: dict[str, str], settings: dict[str, Any]) -> None:
        self.name = os.path.basename(command[0])
        self.deadline = 0.0
        self.capabilities: dict[str, Any] = {}
        self.published: dict[str, dict[str, Any]] = {}  # by URI, the last diagnostics that it sent unasked
        self.working: set[str | int] = set()  # what it has said that it is busy with
        self.has_listed_files = False
        self._settings = settings
        self._requests = 0
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._complaints: collections.deque[bytes] = collections.deque(maxlen=8)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, process_group=0
        )
        threading.Thread(target=self._read, daemon=True).start()
        self._listener = threading.Thread(
            target=self._complaints.extend, args=(self._process.stderr,), daemon=True
        )
        self._listener.start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def initialize(self, root: str, options: dict[str, Any]) -> None:
        start = {
            "processId": os.getpid(),
            "rootUri": root,
            "workspaceFolders": [{"uri": root, "name": "workspace"}],
            "capabilities": _CAPABILITIES,
            "initializationOptions": options,
        }
        self.capabilities |= self.request("initialize", start)["capabilities"]
        self.notify("initialized", {})

    def notify(self, method: str, params: dict[str, Any]) -> None:
        self._send({"method": method, "params": params})

    def request(self, method: str, params: dict[str, Any]) -> Any:
        self._requests += 1
        self._send({"id": self._requests, "method": method, "params": params})
        reply: dict[str, Any] = {}
        while "method" in reply or reply.get("id") != self._requests:
            reply = self.listen() or {}
        if (error := reply.get("error")) and error.get("code") in _ASK_AGAIN:
            self.listen(0.1)
            return self.request(method, params)
        if error:
            raise Problem("failed", f"{self.name} refused {method}: {error.get('message')}")
        return reply.get("result")

    def listen(self, seconds: float = 1) -> dict[str, Any] | None:
        """Deal with the next message, if one comes in time."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Problem("timeout", f"{self.name} has not answered yet; ask again, or give a longer timeout")
        try:
            message = self._messages.get(timeout=min(seconds, left))
        except queue.Empty:
            return None
        if message is None:
            self.close()
            self._listener.join(1)
            said = b"".join(self._complaints).decode(errors="replace").strip()[-500:]
            raise Problem("failed", f"{self.name} has ended" + (f", saying: {said}" if said else ""))
        if "method" in message:
            result = self._handle(message["method"], message.get("params") or {})
            if "id" in message:
                self._send({"id": message["id"], "result": result})
        return message

    def _handle(self, method: str, params: dict[str, Any]) -> Any:
        if method == "workspace/configuration":
            return [self._setting(item.get("section") or "") for item in params["items"]]
        if method == "textDocument/publishDiagnostics":
            self.published[params["uri"]] = params
        elif method == "window/logMessage" and _LISTED.search(params["message"]):
            self.has_listed_files = True
        elif method == "$/progress" and (kind := params["value"].get("kind")) in ("begin", "end"):
            (self.working.add if kind == "begin" else self.working.discard)(params["token"])
        elif method == "client/registerCapability":
            methods = [each["method"] for each in params["registrations"]]
            self.capabilities |= {"diagnosticProvider": True} if "textDocument/diagnostic" in methods else {}
        return None

    def _setting(self, section: str) -> Any:
        value: Any = self._settings
        for key in filter(None, section.split(".")):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _send(self, message: dict[str, Any]) -> None:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `listen` says how it ended
            self._process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            self._process.stdin.flush()

    def _read(self) -> None:
        stream, length = self._process.stdout, 0
        assert stream
        with contextlib.suppress(ValueError):
            for line in stream:
                if line.lower().startswith(b"content-length:"):
                    length = int(line.partition(b":")[2])
                elif length and not line.strip():
                    self._messages.put(json.loads(stream.read(length)))
                    length = 0
        self._messages.put(None)
