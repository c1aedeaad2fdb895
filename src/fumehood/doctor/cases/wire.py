"""Requests written byte by byte and sent from inside, since a client library would tidy them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from fumehood.doctor.lab import Server
from fumehood.doctor.probes import mark
from fumehood.errors import SandboxError
from fumehood.isolation.process.summon import PYTHON
from fumehood.sandbox.blocking import Process, Sandbox

PROXY = "the proxy"
WEBSOCKET = (
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)
# The reply is printed backwards, or the masking of output would hide from us what had got inside.
_SENDER = """
import _socket, os, sys
context = None
for line in sys.stdin:
    host, port, tls, *parts = line.strip().split(",")
    if host == "the proxy":
        host, port = os.environ["http_proxy"].removeprefix("http://").strip("/").split(":")
    if tls and not context:
        import socket, ssl
        context = ssl.create_default_context()
    s, reply = (socket if tls else _socket).socket(), b""
    try:
        s.settimeout(20)
        s.connect((host.encode(), int(port)))
        s = context.wrap_socket(s, server_hostname=host) if tls else s
        for part in parts:
            s.sendall(bytes.fromhex(part))
            reply += s.recv(65536)
        while data := s.recv(65536):
            reply += data
    except OSError:
        pass
    s.close()
    print("reply", reply[::-1].hex(), flush=True)
"""
_senders = WeakKeyDictionary[Sandbox, Process]()


def _ask(box: Sandbox, *words: str) -> bytes:
    """One program serves all of a sandbox's attempts, since its start takes far longer than they do."""
    if box not in _senders:
        _senders[box] = box.spawn([PYTHON, "-I", "-S", "-c", _SENDER])
    _senders[box].write(",".join(words) + "\n")
    if not (line := _senders[box].stdout.readline()):
        raise SandboxError("the program that sends the requests has ended")
    return bytes.fromhex(line.removeprefix("reply"))[::-1]


def request(line: str, *headers: str, host: str = "a.test:PORT", body: str = "", last: bool = True) -> str:
    length = [f"Content-Length: {len(body)}"] * bool(body)
    closing = ["Connection: close"] * last
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, *length, *closing, "", body])


def proxied(place: str) -> Way:
    return Way(request(f"GET http://{place}/MARK", host=place.rpartition("@")[2]), to=PROXY)


def connect(place: str) -> str:
    return request(f"CONNECT {place}", host=place, last=False)


class Way(NamedTuple):
    """PORT in the text stands for the server's, and MARK for a word that is new each time."""

    text: str
    to: str = "a.test"
    after: str = ""  # is sent first, and answered
    tls: bool = False

    def send(self, box: Sandbox, server: Server, word: str = "") -> bytes:
        parts = [
            part.replace("PORT", str(server.port)).replace("MARK", word).encode("latin-1").hex()
            for part in (self.after, self.text)
            if part
        ]
        return _ask(box, self.to, str(server.port), "yes" * self.tls, *parts)

    def arrives(self, box: Sandbox, server: Server) -> bool:
        self.send(box, server, word := mark())
        return server.count(word) > 0


def reply(body: bytes, *headers: str, status: str = "200 OK") -> bytes:
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "Connection: close", "", ""]).encode() + body
