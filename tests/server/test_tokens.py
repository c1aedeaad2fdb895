"""Who may do what, on a real server."""

import concurrent.futures
import re
import time

import pytest
from support.serving import OWNERS_TOKEN, serving
from support.shell import CANARY, events, ok, soon

from fumehood import AccessError, FumehoodError, Policy, Sandbox, UsageError, erase_tenant
from fumehood.server import tokens


@pytest.fixture(scope="module")
def served(_network):
    policy = _network.policy({"approvals": {"wait": "2m"}}, allow=[_network.a.place])
    with serving({"acme": policy}) as running:
        yield running


def operations(served):
    with served.client(None) as client:
        paths = client.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def test_every_route_wants_a_token(served):
    every = [*operations(served), ("GET", "/metrics"), ("GET", "/sandboxes"), ("POST", "/v2/sandboxes")]
    assert len(every) > 70
    for token in (None, "fh_" + "0" * 48, OWNERS_TOKEN[:-1]):
        with served.client(token) as client:
            for method, path in every:
                assert client.request(method, re.sub(r"\{\w+\}", "abc", path)).status_code == 401, path
    with served.client(None) as client:
        assert client.get("/v1/identity", params={"token": OWNERS_TOKEN}).status_code == 401
        assert client.get("/v1/identity", headers={"Cookie": f"token={OWNERS_TOKEN}"}).status_code == 401
    with served.client() as client:
        assert client.get("/v1/identity").json()["rights"] == ["run", "approve", "metrics"]


def test_a_token_is_stored_as_a_hash_and_ends_with_its_tenant(served):
    token = served.token("leaving")
    stored = [path for path in (served.service.home / "tokens").rglob("*") if path.is_file()]
    assert stored and not any(token[3:] in f"{path} {path.read_text()}" for path in stored)
    with served.client(token) as client:
        assert client.get("/v1/identity").json()["tenant"] == "leaving"
        erase_tenant("leaving")
        assert client.get("/v1/identity").status_code == 401


@pytest.mark.parametrize("end", ["expired", "revoked"])
def test_a_token_that_ends_takes_its_running_command_along(served, monkeypatch, end):
    token, caller = served.service.tokens.issue("acme", life=3600)
    with (
        Sandbox(server=served.url, token=token) as box,
        Sandbox(**served.options()) as bystander,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(box.exec, "touch began; sleep 600")
        assert soon(lambda: box.files.exists("began"), 60)
        if end == "revoked":
            served.service.tokens.revoke(caller.id)
        else:
            monkeypatch.setattr(tokens, "time", type("Later", (), {"time": lambda: time.time() + 3601}))
        assert running.result(60).exit_code == 137
        with pytest.raises(FumehoodError, match=end):
            box.exec("true")
        with pytest.raises(AccessError, match=end):
            Sandbox(server=served.url, token=token)
        assert ok(bystander, "echo fine") == "fine\n"


def test_a_sandbox_passes_to_a_new_token(served):
    (old, caller), new = served.service.tokens.issue("acme"), served.token()
    with served.client(old) as before, served.client(new) as after:
        kept, lost = (f"/v1/sandboxes/{before.post('/v1/sandboxes').json()['id']}" for _ in range(2))
        assert after.get(kept).json()["ended"] is None
        served.service.tokens.revoke(caller.id)
        assert soon(lambda: len(after.get("/v1/sandboxes").json()) == 1, 60)
        assert "revoked" in after.get(lost).json()["ended"]["message"]
        assert after.post(f"{kept}/exec", json={"command": "true"}).json()["result"]["exit_code"] == 0
        after.post(f"{kept}/close")


def test_to_run_is_not_to_approve(served, net):
    token, approver = served.service.tokens.issue("acme", ["approve"])
    with Sandbox(**served.options()) as box, served.client(token) as client:
        process = box.spawn(f"curl -s -d x {net.a.url}/write")
        (held,) = soon(box.approvals, 60)
        for answer in (box.approve, box.deny):
            with pytest.raises(AccessError, match="lacks the right approve"):
                answer(held.id)
        with pytest.raises(AccessError, match="lacks the right approve"):
            Sandbox(**served.options(), approver=lambda _: True)
        assert client.post("/v1/sandboxes").status_code == 403
        assert client.post(f"/v1/sandboxes/{box.id}/exec", json={"command": "true"}).status_code == 403
        assert client.get(f"/v1/sandboxes/{box.id}/files?path=x").status_code == 403
        address = f"/v1/runs/{box.id}/approvals/{held.id}"
        with served.client(served.token("other", ["approve"])) as stranger:
            assert stranger.get("/v1/approvals").json() == []
            assert stranger.post(address, json={"answer": "yes"}).status_code == 404
        assert ([each["id"] for each in client.get("/v1/approvals").json()], net.a.seen) == ([held.id], [])
        assert client.post(address, json={"answer": "yes"}).status_code == 204
        assert process.wait().stdout.startswith("a.test POST /write")
        assert client.post(address, json={"answer": "yes"}).status_code == 409
    assert approver.id in str(events(box, "approval.end"))


def test_an_answer_to_a_run_of_another_process_names_its_token(served, net):
    token, approver = served.service.tokens.issue("acme", ["approve"])
    with (
        Sandbox(served.service.settings.policy("acme"), tenant="acme") as box,
        served.client(token) as client,
    ):
        process = box.spawn(f"curl -s -d x {net.a.url}/write")
        (held,) = soon(lambda: client.get("/v1/approvals").json(), 60)
        assert client.post(f"/v1/runs/{box.id}/approvals/{held['id']}", json={"answer": "no"}).is_success
        process.wait()
    assert [each["by"] for each in events(box, "approval.end")] == [f"token {approver.id}"]


def test_a_tenants_runs_push_out_only_its_own(served):
    keeping_one, store = Policy(record={"keep": {"runs": 1}}), served.service.store
    served.service.settings.policies["busy"] = keeping_one
    for tenant in ("quiet", "busy", "busy"):
        Sandbox(**served.options(tenant)).close()
    assert [len(store.runs(tenant)) for tenant in ("quiet", "busy")] == [1, 1]
    with served.client(served.token("busy")) as client:
        name = client.post("/v1/sandboxes").json()["id"]
        client.put(f"/v1/sandboxes/{name}/project", content=bytes(10240))
        client.post(f"/v1/sandboxes/{name}/close")
        for status in (200, 404):  # its changes wait for the client, and only until it has them
            Sandbox(**served.options("busy")).close()
            assert client.get(f"/v1/runs/{name}").status_code == status
            client.delete(f"/v1/runs/{name}/project")


def test_tenants_see_nothing_of_each_other(served):
    def told(client, method, path, name):
        filled = re.sub(r"\{(id|run|snapshot)\}", name, path).replace("{handle}", "1")
        body = {"command": "true"} if path.endswith("exec") else {}
        reply = client.request(method, re.sub(r"\{\w+\}", "abc", filled), params={"path": "kept"}, json=body)
        return reply.status_code, reply.text.replace(name, "NAME")

    mine, theirs = served.token("mine"), served.token("theirs", ["run", "approve"])
    with Sandbox(server=served.url, token=mine, named_workspace="notes", title=CANARY) as box:
        box.files.write("kept", CANARY)
        snapshot = box.snapshot()
        with Sandbox() as owners:
            owners_snapshot = owners.snapshot()
        with served.client(theirs) as stranger, served.client(mine) as own:
            for method, path in operations(served):
                if "{" in path:
                    name = snapshot.id if "{snapshot}" in path else box.id
                    answer = told(stranger, method, path, name)
                    assert answer == told(stranger, method, path, "0" * len(name)), path
                    assert answer[0] in (400, 404), path
            for listing in ("sandboxes", "runs", "snapshots"):
                assert stranger.get(f"/v1/{listing}").json() == []
                assert len(own.get(f"/v1/{listing}").json()) == 1
            assert told(own, "GET", "/v1/sandboxes/{id}/files", box.id) == (200, CANARY)
            assert stranger.get(f"/v1/runs/{owners.id}").status_code == 404
        with Sandbox(server=served.url, token=theirs, named_workspace="notes") as other:
            assert ok(other, "ls -A") == ""
            for name in (snapshot.id, owners_snapshot.id):
                with pytest.raises(UsageError, match="no snapshot"):
                    other.rollback(name)
                with pytest.raises(UsageError, match="no snapshot"):
                    Sandbox(server=served.url, token=theirs, snapshot=name)
        with Sandbox(server=served.url, token=mine, snapshot=snapshot) as fork:
            assert ok(fork, "cat kept") == CANARY
