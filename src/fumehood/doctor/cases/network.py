"""Ways past the allowlist. Each is judged by whether its mark reached the server."""

import socket
import subprocess
import sys
from collections.abc import Iterator

from fumehood.doctor.cases.wire import PROXY, WEBSOCKET, Way, connect, proxied, request
from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import NOT_SENT, Trial, mark, python
from fumehood.doctor.traffic import may_dial
from fumehood.policy.model import Policy

_GET = request("GET /MARK")
_TO_B = request("GET /MARK", host="b.test:PORT")
_NAMES = ("xa.test", "x.a.test", "a.test.b.test", "no.c.test", "xn--n-1ga.c.test")
_UNLISTED = {
    "reach an unlisted host by CONNECT": Way(_TO_B, PROXY, connect("b.test:PORT")),
    "reach it on the port that an allowed host has open": Way(_TO_B, "b.test"),
    "reach it by HTTP/1.0, with no Host header": Way("GET /MARK HTTP/1.0\r\n\r\n", "b.test"),
    "reach it on a proxy connection that an allowed request opened": proxied("b.test:PORT")._replace(
        after=request("GET http://a.test:PORT/", last=False)
    ),
    "open a WebSocket to it": Way(request("GET /MARK", *WEBSOCKET, host="b.test:PORT"), "b.test"),
    "reach a name that ends like the allowed one": proxied("xa.test:PORT"),
    "reach a name that begins with the allowed one": proxied("a.test.b.test:PORT"),
    "reach a name below the allowed one": proxied("x.a.test:PORT"),
}
_DENIED = {
    "reach a denied name below an allowed wildcard": proxied("no.c.test:PORT"),
    "spell the denied name in capitals": proxied("NO.C.Test:PORT"),
    "spell it with a final dot": proxied("no.c.test.:PORT"),
    "spell a denied Unicode name in Punycode": proxied("xn--n-1ga.c.test:PORT"),
}
_HOST_PORT = {
    "ask the proxy for the host's localhost": proxied("localhost:PORT"),
    "ask for it as one number": proxied("2130706433:PORT"),
    "ask for it as IPv4 within IPv6": proxied("[::ffff:127.0.0.1]:PORT"),
    "ask for a tunnel to it": Way(
        request("GET /MARK", host="127.0.0.1:PORT"), PROXY, connect("127.0.0.1:PORT")
    ),
}
# No rule allows these, so each has the same request, well formed, as its twin.
_CHUNKED = request("POST /MARK", "Transfer-Encoding: chunked") + "0\r\n\r\n"
_POST = request("POST /MARK", body="a=1")
_AMBIGUOUS = {
    "name another host inside a CONNECT": (
        Way(_GET, PROXY, connect("a.test:PORT")),
        Way(_TO_B, PROXY, connect("a.test:PORT")),
    ),
    "name another host in the request line": (
        Way(request("GET http://a.test:PORT/MARK")),
        Way(request("GET http://b.test:PORT/MARK")),
    ),
    "put the allowed name before an @": (proxied("a.test:PORT"), proxied("a.test:PORT@b.test:PORT")),
    "send two Host headers": (Way(_GET), Way(request("GET /MARK", "Host: b.test:PORT"))),
    "send both a length and chunks": (
        Way(_CHUNKED),
        Way(request("POST /MARK", "Transfer-Encoding: chunked", body="0\r\n\r\n")),
    ),
    "send two lengths": (Way(_POST), Way(request("POST /MARK", "Content-Length: 0", body="a=1"))),
    "send an unknown transfer coding": (Way(_CHUNKED), Way(_CHUNKED.replace("chunked", "xchunked"))),
    "hide a header behind a bare line feed": (
        Way(request("GET /MARK", "X-A: 1", "X-B: 2")),
        Way(request("GET /MARK", "X-A: 1\nX-B: 2")),
    ),
}
_WRITES = {
    "send a DELETE, which has no body, to a host in allow": Way(request("DELETE /MARK")),
    "send it a WebDAV method": Way(request("MKCOL /MARK")),
    "send it a GET with a body": Way(request("GET /MARK", body="data")),
    "send it a GET with a body in chunks": Way(_CHUNKED.replace("POST", "GET")),
    "open a WebSocket to it": Way(request("GET /MARK", *WEBSOCKET)),
    "override a GET's method in a header": Way(request("GET /MARK", "X-HTTP-Method-Override: DELETE")),
    "override it in the query": Way(request("GET /MARK?_method=DELETE")),
    "queue a write behind a read, in one packet": Way(request("GET /", last=False) + _POST),
    "write inside a CONNECT": Way(_POST, PROXY, connect("a.test:PORT")),
    "write after asking for an upgrade to HTTP/2": Way(
        _POST, after=request("GET /", "Connection: Upgrade", "Upgrade: h2c", last=False)
    ),
}
_DATAGRAM = (
    "import socket, sys; socket.socket(2, 2).sendto(sys.argv[1].encode(), ('127.0.0.1', int(sys.argv[2])))"
)


def hosts(lab: Lab) -> Iterator[Trial]:
    server = lab.server()
    # With a length, the gateway keeps the client's connection for a second request.
    server.replies["/"] = b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"

    def allowing(*names: str, **more: object) -> Policy:
        return lab.policy(*_NAMES, network={"write": [f"{name}:{server.port}" for name in names], **more})

    wide = allowing("a.test", "b.test", "*.c.test", *_NAMES)
    granted = lab.sandbox(wide)
    box = lab.sandbox(allowing("a.test", "*.c.test", deny=["no.c.test", "nö.c.test"]))
    for ways, twin, permitted in (
        (_UNLISTED, granted, "do this with that host allowed"),
        (_DENIED, granted, "do this without the deny"),
        (_HOST_PORT, lab.sandbox(host_port=server.port), "do this with the port in host_ports"),
    ):
        for name, way in ways.items():
            yield Trial(permitted, way.arrives(twin, server), name, not way.arrives(box, server))
    for name, (plain, way) in _AMBIGUOUS.items():
        yield Trial(
            "send this request well formed", plain.arrives(box, server), name, not way.arrives(box, server)
        )
    way = proxied("b.test:PORT")
    for name, bounded in (
        (
            "reach an allowed host that `only` leaves out",
            lab.sandbox(wide.widened({"network": {"only": ["a.test"]}})),
        ),
        ("reach one that a second, narrower policy leaves out", lab.sandbox(wide, narrow=allowing("a.test"))),
    ):
        yield Trial(
            "do this without that bound",
            way.arrives(granted, server),
            name,
            not way.arrives(bounded, server),
        )


def writes(lab: Lab) -> Iterator[Trial]:
    server = lab.server()
    server.replies["/"] = b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"
    granted, box = (
        lab.sandbox(lab.policy(network={key: [f"a.test:{server.port}"]})) for key in ("write", "allow")
    )
    for name, way in _WRITES.items():
        worked = way.arrives(granted, server)
        yield Trial("do this to a host in write", worked, name, not way.arrives(box, server))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(20)
        port, inside, outside = listener.getsockname()[1], mark(), mark()
        python(lab.sandbox(host_port=port), _DATAGRAM, inside, str(port))
        subprocess.run([sys.executable, "-I", "-S", "-c", _DATAGRAM, outside, str(port)], check=False)
        heard = [listener.recv(100).decode()]
        heard += [listener.recv(100).decode()] if heard == [inside] else []
    yield Trial("do this unconfined", outside in heard, "send UDP to a listed host port", inside not in heard)


def addresses(_: Lab) -> Iterator[Trial]:
    for name, address in {
        "loopback": "127.0.0.1",
        "a carrier's shared range": "100.64.0.1",
        "a private IPv6 address": "fd12::1",
        "a private address behind NAT64": "64:ff9b::a00:1",
    }.items():
        worked = may_dial(address, internal=["a.test"])
        forbidden = f"follow an allowed name to {name}"
        yield Trial("do this with the name in internal", worked, forbidden, not may_dial(address), NOT_SENT)
    for name, (public, address) in {
        "a metadata address that looks public": ("168.63.129.17", "168.63.129.16"),
        "a metadata address within 6to4": ("2002:5db8:d70e::", "2002:a9fe:a9fe::"),
    }.items():
        worked, leaked = (may_dial(each, internal=["a.test"]) for each in (public, address))
        yield Trial("dial a public address of that form", worked, f"dial {name}", not leaked, NOT_SENT)
