"""What an allowlist means, with real clients inside and real servers outside."""

import asyncio
import base64
import os
import socket
import subprocess

import pytest
from support.servers import pipe
from support.shell import FUMEHOOD, cli, decisions, ok, record_text, soon

from fumehood import Policy, Sandbox

STATUS = "curl -s -o /dev/null -w '%{http_code}' "
WAYS = pytest.mark.parametrize("way", ["", "--noproxy '*'"], ids=["by proxy", "transparently"])


@WAYS
@pytest.mark.parametrize("rules", [{}, {"allow": []}])
def test_an_empty_list_allows_nothing(net, rules, way):
    with Sandbox(net.policy(**rules)) as box:
        assert box.exec(f"curl -sf {way} {net.b.url}").exit_code != 0
        assert soon(lambda: [event["host"] for event in decisions(box, "deny")] == ["b.test"])
    assert net.b.connections == 0
    with Sandbox(net.policy(allow=[net.b.place])) as box:
        assert ok(box, f"curl -sf {way} {net.b.url}").startswith("b.test GET /")


@WAYS
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_refusal_is_a_403_that_names_the_rule_and_the_remedy(box, scheme, way):
    body, status = ok(box, f"curl -s {way} -w '%{{http_code}}' {scheme}://b.test/x").rsplit("\n", 1)
    assert status == "403"
    assert "network.unlisted" in body
    assert "--allow b.test" in body


@WAYS
def test_only_the_listed_port_is_reached(net, way):
    with Sandbox(net.policy(allow=[net.plain_a.place])) as box:
        assert ok(box, f"{STATUS} {way} {net.plain_a.url}") == "200"
        assert box.exec(f"curl -sf {way} http://a.test:{net.plain_b.port}").exit_code != 0
        assert soon(lambda: [event["port"] for event in decisions(box, "deny")] == [net.plain_b.port])
    assert net.plain_b.connections == 0


@WAYS
def test_one_host_has_one_verdict(net, way):
    port = net.a.port
    with Sandbox(net.policy(allow=[f"*.A.Test:{port}"], deny=["NO.a.test"])) as box:
        for host in ("x.a.test", "X.A.TEST", "x.a.test."):
            assert ok(box, f"{STATUS} {way} https://{host}:{port}") == "200"
        for host in ("no.a.test", "No.A.Test.", "xa.test", "a.test"):
            assert box.exec(f"curl -sf {way} https://{host}:{port}").exit_code != 0
    assert [seen.headers["Host"] for seen in net.a.seen] == [f"x.a.test:{port}"] * 3


@WAYS
def test_a_host_header_cannot_name_another_host(net, way):
    with Sandbox(net.policy(allow=[net.a.place, f"b.test:{net.a.port}"])) as box:
        assert ok(box, f"{STATUS} {way} -H 'Host: b.test:{net.a.port}' {net.a.url}") == "403"
        assert ok(box, f"{STATUS} {way} --request-target https://b.test/ {net.a.url}") == "403"
        assert not net.a.seen
        assert ok(box, f"{STATUS} {way} -H 'Host: A.test' {net.a.url}") == "200"


UPGRADE = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13'"


@pytest.mark.parametrize(
    "extra",
    [
        "-X POST",
        "-X GET -d data",
        "-X GET -d data -H 'Transfer-Encoding: chunked'",
        "-H 'X-HTTP-Method-Override: DELETE'",
        UPGRADE,
    ],
)
def test_all_that_is_more_than_a_read_is_a_write(net, extra):
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert ok(box, f"{STATUS} {extra} {net.a.url}") == "403"
        assert "--allow-write" in str(box.refusals()[0].remedy)
    assert not net.a.seen
    with Sandbox(net.policy(write=[net.a.place])) as box:
        assert ok(box, f"{STATUS} {extra} {net.a.url}") == "200"


def test_a_redirect_is_judged_again(net):
    command = f"{STATUS} -L '{net.a.url}/redirect?to={net.b.url}'"
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert ok(box, command) == "403"
    assert net.b.connections == 0
    with Sandbox(net.policy(allow=[net.a.place, net.b.place])) as box:
        assert ok(box, command) == "200"


@pytest.mark.parametrize("later", ['[network]\nallow = ["*"]', "not [ toml"])
def test_a_run_keeps_the_policy_that_it_started_with(net, project, later):
    pins = 'resolve = { "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }'
    (project / "fumehood.toml").write_text(f'[network]\nallow = ["{net.plain_a.place}"]\n{pins}')
    assert cli("trust").returncode == 0
    script = f"echo started; read line; {STATUS} {net.plain_a.url}; {STATUS} {net.plain_b.url}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FUMEHOOD, "exec", "sh", "-c", script], **pipes) as run:
        run.stdout.readline()
        (project / "fumehood.toml").write_text(later.replace('"*"', f'"{net.plain_b.place}"'))
        assert run.communicate(b"\n")[0] == b"200403"


def test_a_company_ca_must_be_named(net):
    with Sandbox(net.policy(allow=[net.a.place], ca_files=[])) as box:
        said = ok(box, f"curl -s -w '%{{http_code}}' {net.a.url}")
    assert said.endswith("502")
    assert "ca_files" in said
    assert not net.a.seen
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert ok(box, f"{STATUS} {net.a.url}") == "200"


def test_a_certificate_for_another_name_is_refused(net):
    policy = net.policy(allow=[f"e.test:{net.a.port}"], resolve={"e.test": "127.0.0.1"})
    with Sandbox(policy) as box:
        assert "mismatch" in ok(box, f"curl -s https://e.test:{net.a.port}")
    assert not net.a.seen


@pytest.fixture
def company_proxy(net, monkeypatch):
    """It alone knows where a.test is, as in a network with no DNS for outside names."""
    heads, login = [], base64.b64encode(b"me:dummy p@ss")

    async def serve(reader, writer):
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        if b"Proxy-Authorization: Basic " + login not in head:
            writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        port = int(head.split()[1].rsplit(b":", 1)[1].split(b"/")[0])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head.replace(b"Proxy-Authorization", b"Dropped"))
        return await asyncio.gather(
            pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True
        )

    url = f"http://me:dummy%20p%40ss@127.0.0.1:{net.raw(serve)}"
    monkeypatch.setenv("HTTPS_PROXY", url)
    monkeypatch.setenv("http_proxy", url)
    return heads


def test_the_company_proxy_sees_only_what_is_allowed(net, company_proxy):
    rules = {"allow": [net.a.place, net.plain_a.place], "tunnel": [f"c.test:{net.plain_a.port}"]}
    with Sandbox(net.policy(resolve={}, **rules)) as box:
        urls = (
            net.a.url,
            net.plain_a.url,
            f"-p http://c.test:{net.plain_a.port}",
            net.b.url,
            net.plain_b.url,
        )
        assert [ok(box, STATUS + url) for url in urls] == ["200", "200", "200", "403", "403"]
        inside = ok(box, "env; cat /proc/*/environ /proc/*/cmdline 2>&1; true")
    assert [head.split()[1].decode() for head in company_proxy] == [
        net.a.place,
        f"{net.plain_a.url}/",
        *rules["tunnel"],
    ]
    assert "dummy" not in inside + record_text(box)
    assert "Proxy-Authorization" not in net.a.seen[0].headers


def test_a_wrong_proxy_password_is_explained_and_not_shown(net, company_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", os.environ["HTTPS_PROXY"].replace("dummy", "dummywrong"))
    with Sandbox(net.policy(resolve={}, allow=[net.a.place])) as box:
        said = ok(box, f"curl -s {net.a.url}")
    assert "proxy gave status 407" in said
    assert "dummy" not in said + record_text(box)


def test_no_proxy_and_pins_go_direct(net, company_proxy, monkeypatch):
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert ok(box, STATUS + net.a.url) == "200"
    monkeypatch.setenv("NO_PROXY", "a.test")
    with Sandbox(net.policy(resolve={}, allow=[net.a.place])) as box:
        assert "does not resolve" in ok(box, f"curl -s {net.a.url}")
    assert company_proxy == []


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for the network's DNS server, which the test's namespace does not have."""
    from fumehood.gateway.upstream import Upstream

    asked = []

    async def resolve(self, action):
        asked.append(action.host)
        return ["127.0.0.1"] if len(asked) == 1 else ["127.0.0.9"]

    monkeypatch.setattr(Upstream, "resolve", resolve)
    return asked


def test_a_name_at_a_private_address_needs_internal(net, lookups):
    with Sandbox(net.policy(resolve={}, allow=[net.a.place])) as box:
        assert 'internal = ["a.test"]' in ok(box, f"curl -s {net.a.url}")
    assert net.a.connections == 0


def test_the_address_that_was_judged_is_dialled_and_a_refused_name_is_never_looked_up(net, lookups):
    with Sandbox(net.policy(resolve={}, allow=[net.a.place], internal=["a.test"])) as box:
        ok(box, f"getent hosts secret-data.b.test; curl -s {net.b.url}")
        assert ok(box, STATUS + net.a.url) == "200"
        assert decisions(box, "allow")[0]["addresses"] == ["127.0.0.1"]
    assert lookups == ["a.test"]


def test_host_ports(net):
    listed, other = net.plain_a, net.plain_b
    with Sandbox(host_port=listed.port) as box:
        for way in ("", "--noproxy ''", "--noproxy '' -p"):
            assert ok(box, f"{STATUS} {way} http://localhost:{listed.port}") == "200"
            assert box.exec(f"curl -sf {way} http://localhost:{other.port}").exit_code != 0
        assert {event["kind"] for event in decisions(box, "allow")} == {"host_port"}
    assert other.connections == 0


@pytest.mark.root
def test_a_host_can_be_named_by_its_address():
    """The address is on the loopback device of the tests' own network namespace."""
    subprocess.run(["ip", "address", "add", "192.0.2.7/32", "dev", "lo"], check=True)
    try:
        with socket.create_server(("192.0.2.7", 0)) as server:
            place, dial = (
                f"192.0.2.7:{server.getsockname()[1]}",
                f"echo hi > /dev/tcp/192.0.2.7/{server.getsockname()[1]}",
            )
            with Sandbox() as box:
                assert box.exec(dial).exit_code != 0
                assert soon(box.refusals)
            with Sandbox(Policy(network={"tunnel": [place], "internal": ["192.0.2.7"]})) as box:
                ok(box, dial)
                with server.accept()[0] as connection:
                    assert connection.recv(10) == b"hi\n"
    finally:
        subprocess.run(["ip", "address", "del", "192.0.2.7/32", "dev", "lo"], check=True)


@pytest.mark.root
def test_a_preset_drops_credentials_headers_and_queries(net):
    """pypi.org is pinned to a loopback server of the test's own."""
    index = net.site("pypi.org", "https", 443)
    send = f"{STATUS} -u me:key -b a=b -H 'X-Data: 1' -H 'Accept: text/html' -A data 'https://pypi.org"
    with Sandbox(net.policy(presets=["python"], resolve={"pypi.org": "127.0.0.1"})) as box:
        assert ok(box, f"{send}/simple/a/?data=1'") == "200"
        assert ok(box, f"{send}/legacy/' -d data") == ok(box, f"{send}/search/'") == "403"
    assert [(seen.target, seen.headers) for seen in index.seen] == [
        ("/simple/a/", {"Host": "pypi.org", "Accept": "text/html", "User-Agent": "fumehood"})
    ]
    with Sandbox(net.policy(allow=["pypi.org"], resolve={"pypi.org": "127.0.0.1"})) as box:
        assert ok(box, f"{send}/simple/a/?data=1'") == "200"
    assert {"Authorization", "Cookie", "X-Data"} < set(index.seen[1].headers)
