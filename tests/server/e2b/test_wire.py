"""The adapter's wire and its guards, with a plain HTTP client."""

import asyncio
import gzip
import json
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shell import soon

from fumehood import Policy
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide
from fumehood.policy.units import Size
from fumehood.server.e2b import files, wire
from fumehood.server.e2b.network import Rules
from fumehood.server.narrowing import narrowed
from fumehood.server.settings import Tenant

ECHO = """
import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(bytes(self.headers))
http.server.HTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""
HOSTS = ["a.test", "x.a.test", "b.test", "c.test"]
ENTRIES = st.none() | st.lists(st.sampled_from([*HOSTS, "*.a.test", "*", "0.0.0.0/0", "192.0.2.1/32"]))


def parsed(chunks):
    async def source():
        for chunk in chunks:
            yield chunk

    async def collect():
        return [each async for each in wire.messages(types.SimpleNamespace(stream=source, scope={}), dict)]

    return asyncio.run(collect())


@given(st.lists(st.dictionaries(st.text("ab"), st.text('é\0"x'), max_size=3), max_size=4), st.integers(1, 40))
def test_messages_survive_any_cutting(values, size):
    data = b"".join(map(wire.frame, values))
    assert parsed(data[at : at + size] for at in range(0, len(data), size)) == values


@pytest.mark.parametrize("data", [b"\0\0", b"\0\xff\xff\xff\xff", b"\1\0\0\0\2{}", b"\0\0\0\0\1["])
def test_a_broken_frame_is_refused(data):
    with pytest.raises(wire.Refusal):
        parsed([data])


@given(ENTRIES, ENTRIES, st.none() | st.booleans(), st.sampled_from(HOSTS))
def test_no_rules_allow_more_than_the_tenant_has(allow, deny, internet, host):
    tenants = Policy(network={"allow": ["a.test", "*.a.test", "b.test"], "deny": ["x.a.test"]})
    policy, narrow = narrowed(tenants, {"network": Rules(allow, deny, internet).network()})
    action = Action(kind="http", compartment="code", scheme="https", host=host, port=443, method="GET")
    allowed = decide([policy, *narrow], State(), action).allowed
    if host in ("x.a.test", "c.test") or host in (deny or []) or (internet is False and not allow):
        assert not allowed
    elif not deny and (host in (allow or []) or (not allow and internet is not False)):
        assert allowed or (internet is False and "0.0.0.0/0" in allow and host not in allow)


@pytest.fixture
def opened(served):
    """A client of a sandbox's daemon, and the id of the token that made the sandbox."""
    token, caller = served.service.tokens.issue("acme")
    with served.client(None) as client:
        made = client.post("/v2/sandboxes", json={}, headers={"X-API-Key": token}).json()
        client.headers.update(
            {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
        )
        yield client, caller.id
    with served.client(None) as client:
        path = f"/sandboxes/{made['sandboxID']}"
        assert client.delete(path, headers={"X-API-Key": served.token()}).status_code == 204


def test_a_command_runs(opened):
    start = wire.frame({"process": {"cmd": "echo", "args": ["hi"]}})
    reply = opened[0].post(
        "/process.Process/Start", content=start, headers={"Content-Type": "application/connect+json"}
    )
    assert wire.frame({"event": {"data": {"stdout": b"hi\n"}}}) in reply.content
    assert reply.content.endswith(wire.frame({}, 2))


def test_a_sandboxs_token_is_needed_and_ends_with_the_tenants(served, opened):
    client, token_id = opened
    assert client.get("/health").status_code == 204
    for wrong in ("", "0" * 48, served.token()):
        assert client.get("/health", headers={"X-Access-Token": wrong}).status_code == 401
    served.service.tokens.revoke(token_id)
    assert client.get("/health").status_code == 401


def test_a_server_inside_gets_its_own_keys_and_no_token_of_the_servers(served, opened):
    client, token = opened[0], served.token()
    box = served.service.registry.find("acme", client.headers["E2b-Sandbox-Id"]).box
    with served.client(token) as own:
        own.post(f"/v1/sandboxes/{box.id}/spawn", json={"command": ["python3", "-c", ECHO]})
        own.post(f"/v1/sandboxes/{box.id}/wait_for_port", json={"port": 8000, "timeout": 60})
    for key, times in (("the-apps-own", 2), (token, 0)):
        headers = {"E2b-Sandbox-Port": "8000", "Authorization": f"Bearer {key}", "X-API-Key": key}
        reply = client.get("/", headers=headers)
        assert (reply.status_code, reply.text.count(key)) == (200, times)


def test_new_rules_leave_private_ports_private(served):
    with served.client(None) as client:
        client.headers["X-API-Key"] = served.token()
        made = client.post("/sandboxes", json={}).json()
        path, host = f"/sandboxes/{made['sandboxID']}", {"Host": f"8000-{made['sandboxID']}.{made['domain']}"}
        assert "port is not open" in client.get("/", headers=host).text
        for rules in ({"allowPublicTraffic": False}, {"denyOut": ["a.test"]}):
            assert client.put(f"{path}/network", json=rules).status_code == 204
            assert client.get(path).json()["network"]["allowPublicTraffic"] is False
            assert client.get("/", headers=host).status_code == 401
        client.delete(path)


def test_a_tenant_cannot_fill_the_servers_memory(served, opened, monkeypatch):
    client, service, data = opened[0], served.service, bytes(2 << 20)
    calls = [
        lambda: client.post(
            "/files?path=f", content=gzip.compress(data), headers={"Content-Encoding": "gzip"}
        ),
        lambda: client.get("/files?path=f"),
        lambda: client.post("/contexts", content=b"{}".ljust(len(data))),
    ]
    assert [call().status_code for call in calls] == [200] * 3
    monkeypatch.setitem(service.settings.file.tenants, "acme", Tenant(max_buffered=Size(1 << 20)))
    assert [call().status_code for call in calls] == [429] * 3
    assert soon(lambda: not service.buffered["acme"])


def test_making_a_sandbox_wants_the_right_to_run(served):
    with served.client(None) as client:
        for token, status in (("", 401), (served.token("acme", ["approve"]), 403), (served.token(), 200)):
            assert client.get("/v2/sandboxes", headers={"X-API-Key": token}).status_code == status


@pytest.mark.parametrize(
    "order",
    [
        {"timeout": -1},
        {"templateID": "../x"},
        {"memoryMB": 1 << 30},
        {"cpuCount": 1 << 30},
        {"envVars": {"A=": "1"}},
        {"network": {"allowOut": ["http://a b"]}},
        {"network": {"maskRequestHost": "a\r\nb: c"}},
        {"network": {"egressProxy": {"address": "a.test:1080"}}},
        [],
    ],
)
def test_a_bad_order_is_refused_in_e2bs_form(served, order):
    with served.client(None) as client:
        reply = client.post("/v2/sandboxes", json=order, headers={"X-API-Key": served.token()})
    assert reply.status_code in (400, 403, 501) and reply.json()["code"] == reply.status_code


def test_bad_calls_are_refused_and_lose_nothing(opened, monkeypatch):
    client, zipped = opened[0], {"Content-Encoding": "gzip"}
    monkeypatch.setattr(files, "LARGEST_FILE", 4 << 20)
    assert (
        client.post("/files?path=f", content=gzip.compress(b"k" * (3 << 20)), headers=zipped).status_code
        == 200
    )
    for content, status in (
        (gzip.compress(bytes(5 << 20)), 413),
        (gzip.compress(b"x")[:-4], 400),
        (b"no", 400),
    ):
        assert client.post("/files?path=f", content=content, headers=zipped).status_code == status
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\ncut sh'
    for content in (b"junk", part):
        assert client.post("/files?path=f", content=content, headers=form).status_code == 400
    assert client.get("/files?path=f").content == b"k" * (3 << 20)
    for call, message in (
        ("filesystem.Filesystem/Stat", {"path": "a\0"}),
        ("filesystem.Filesystem/Move", {}),
        ("filesystem.Filesystem/Remove", {}),
        ("filesystem.Filesystem/CreateWatcher", {"path": "f"}),
        ("process.Process/SendInput", {"input": {"stdin": 5}}),
    ):
        reply = client.post(
            f"/{call}", content=json.dumps(message), headers={"Content-Type": "application/json"}
        )
        assert reply.json()["code"] == "invalid_argument", call
