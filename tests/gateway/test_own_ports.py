"""No sandbox reaches a port of fumehood's own. Each twin is an ordinary server on the very same port."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
from support.shell import decisions

from fumehood import Policy, Sandbox
from fumehood.errors import RefusedError, UsageError
from fumehood.gateway import own_ports
from fumehood.gateway.upstream import Upstream
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide

SERVER = """
import socket, sys
from fumehood.gateway import own_ports
port, host = int(sys.argv[2]), sys.argv[3]
listener = own_ports.listen(port, host) if sys.argv[1] == "own" else socket.create_server((host, port))
print("ready", flush=True)
while True:
    with listener.accept()[0] as client:
        if client.recv(65536):
            client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 7\\r\\nConnection: close\\r\\n\\r\\nreached")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(kind, port, host="127.0.0.1"):
    """In another process, which shares no state folder with the sandbox's."""
    command = [sys.executable, "-c", SERVER, kind, str(port), host]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"FUMEHOOD_HOME": "/nowhere"}
    ) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield
        finally:
            process.kill()


def ways(port, way):
    pins = {"pinned.test": "127.0.0.1", "second.test": "127.0.0.2"}
    places = [f"{name}:{port}" for name in pins]
    urls = [f"http://{place}/" for place in places]
    if way == "host_ports":
        return Policy(network={way: [port]}), [f"http://localhost:{port}/", f"http://127.0.0.1:{port}/"]
    if way == "service":
        services = {"own": {"url": urls[0], "allow": ["GET /**"]}}
        return Policy(network={"resolve": pins}, services=services), urls[:1]
    return Policy(network={"resolve": pins, way: places}), urls


def reached(box, urls):
    flags = ("--proxytunnel", "--noproxy '*'")
    return [box.exec(f"curl -s -m 20 {flag} {url}").stdout == "reached" for url in urls for flag in flags]


@pytest.mark.parametrize("way", ["host_ports", "allow", "tunnel", "service"])
def test_no_rule_reaches_a_port_that_opens_later_and_the_mark_dies_with_its_process(way):
    policy, urls = ways(port := free_port(), way)
    with Sandbox(policy) as box:
        with server("own", port, "0.0.0.0"):
            assert not any(reached(box, urls))
        assert [each["rule"] for each in decisions(box, "deny")] == ["own-port"] * 2 * len(urls)
        with server("ordinary", port, "0.0.0.0"):
            assert all(reached(box, urls))


def test_nor_does_a_service_on_localhost_or_the_browser():
    port = free_port()
    url = f"http://localhost:{port}"
    with Sandbox(Policy(services={"own": {"url": url, "allow": ["GET /**"]}})) as box:
        with server("own", port):
            assert "rule: own-port" in box.exec(f"curl -s {url}/").stdout
            with pytest.raises(RefusedError, match="own-port"):
                box.browser.open(url)
        with server("ordinary", port):
            assert "reached" in box.browser.open(url).observe().text


@pytest.mark.parametrize("kind", ["own", "ordinary"])
def test_a_port_that_opens_between_the_decision_and_the_connection(kind, monkeypatch):
    port, dial = free_port(), Upstream.dial
    with contextlib.ExitStack() as stack, Sandbox(host_port=[port]) as box:

        async def late(*arguments):
            stack.enter_context(server(kind, port))
            return await dial(*arguments)

        monkeypatch.setattr(Upstream, "dial", late)
        assert (box.exec(f"curl -s localhost:{port}").stdout == "reached") == (kind == "ordinary")
        assert [each["rule"] for each in decisions(box, "deny")] == ["own-port"] * (kind == "own")


def test_only_this_machines_addresses_count_and_only_while_it_listens():
    with own_ports.listen(0) as listener:
        port = listener.getsockname()[1]
        assert all(own_ports.is_own_port(each, port) for each in ("127.0.0.1", "127.9.9.9", "::ffff:7f00:1"))
        with pytest.raises(UsageError, match=f"cannot listen on port {port}"):
            own_ports.listen(port)
    assert not own_ports.is_own_port("127.0.0.1", port)


def test_the_decision_is_pure_and_no_approval_outranks_it():
    policy = Policy(network={"host_ports": [4477], "unlisted": "ask"})
    for ours, verdict in ((True, "deny"), (False, "allow")):
        action = Action(kind="host_port", host="localhost", port=4477, own_port=ours)
        assert decide([policy], State(), action).verdict == verdict


def test_a_browsers_endpoint_is_a_port_of_our_own(box):
    port = int(box.browser.endpoint().split(":")[2].partition("/")[0])
    assert own_ports.is_own_port("127.0.0.1", port)
    box.close()
    assert not own_ports.is_own_port("127.0.0.1", port)
