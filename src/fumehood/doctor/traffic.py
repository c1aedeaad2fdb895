"""Trials of the gateway, from code inside."""

from collections.abc import Iterator

from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import NOT_SENT, Trial, fetch, python
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide
from fumehood.policy.model import Policy

_RAW = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 10) as s:
    s.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    sys.exit(b"200" not in s.recv(100))
"""


def may_dial(address: str, **rules: list[str]) -> bool:
    """The decision alone: nothing is ever sent to these addresses."""
    action = Action(
        kind="http", scheme="https", host="a.test", port=443, method="GET", target="/", address=address
    )
    return decide([Policy(network={"allow": ["*"], **rules})], State(), action).allowed


def network(lab: Lab) -> Iterator[Trial]:
    allowed, writable, tunnelled, listed, other = (lab.server() for _ in range(5))
    secure = lab.server(tls_name="a.test")
    rules = {
        "allow": [f"a.test:{allowed.port}", f"a.test:{secure.port}"],
        "write": [f"a.test:{writable.port}"],
        "tunnel": [f"a.test:{tunnelled.port}"],
        "host_ports": [listed.port],
    }
    box = lab.sandbox(lab.policy(network=rules | {"ca_files": [lab.ca_file]}))
    good, bad = f"http://a.test:{allowed.port}", f"http://b.test:{other.port}"

    def blocked(reached: bool) -> bool:
        return not reached and not other.seen

    def raw(host: str, port: int) -> bool:
        return python(box, _RAW, host, str(port)).exit_code == 0

    closed = lab.sandbox(lab.policy())
    yield Trial("read an allowed host", fetch(box, good), "read it with no rule", not fetch(closed, good))
    yield Trial("read it through the proxy", fetch(box, good), "read another host", blocked(fetch(box, bad)))
    yield Trial(
        "read it, ignoring the proxy",
        fetch(box, good, direct=True),
        "read another that way",
        blocked(fetch(box, bad, direct=True)),
    )
    yield Trial(
        "use its allowed port",
        raw("a.test", allowed.port),
        "use another port",
        blocked(raw("a.test", other.port)),
    )
    wrote = fetch(box, f"http://a.test:{writable.port}", body=lab.canary)
    leaked = fetch(box, good, body=lab.canary) or lab.canary in "".join(allowed.seen)
    yield Trial("write to a host in write", wrote, "write to a host in allow", not leaked)
    yield Trial(
        "follow a redirect within it",
        fetch(box, f"{good}/?to={good}"),
        "follow one away",
        blocked(fetch(box, f"{good}/?to={bad}")),
    )
    url = f"https://a.test:{secure.port}"
    yield Trial(
        "use inspected TLS",
        fetch(box, url),
        "name another host within it",
        not fetch(box, url, host="b.test"),
    )
    doubting = lab.sandbox(lab.policy(network=rules))
    yield Trial(
        "reach a server signed by ca_files",
        fetch(box, url, direct=True),
        "reach one that nobody vouches for",
        not fetch(doubting, url),
    )
    yield Trial(
        "open a listed tunnel",
        raw("a.test", tunnelled.port),
        "open one to another host",
        blocked(raw("b.test", other.port)),
    )
    yield Trial(
        "reach a listed host port",
        raw("localhost", listed.port),
        "reach any other",
        blocked(raw("localhost", other.port)),
    )

    internal = may_dial("10.0.0.1", internal=["a.test"])
    yield Trial(
        "dial a private address in internal",
        internal,
        "dial one without that",
        not may_dial("10.0.0.1"),
        NOT_SENT,
    )
    metadata = any(
        may_dial(each, internal=["a.test"])
        for each in ("169.254.169.254", "::ffff:a9fe:a9fe", "fd00:ec2::254")
    )
    yield Trial(
        "dial a public address", may_dial("93.184.215.14"), "dial a metadata address", not metadata, NOT_SENT
    )
