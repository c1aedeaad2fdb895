"""Quotas, the queue, idle sandboxes and what the metrics say of them."""

import concurrent.futures

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.serving import serving
from support.shell import ok, soon

from fumehood import QuotaError, Sandbox
from fumehood.sandbox.remote import wire

SMALL = {"max_sandboxes": 1, "max_snapshots": 1, "max_workspaces": 1}


@pytest.fixture(scope="module")
def served():
    with serving(
        max_sandboxes=2, queue=1, queue_wait="2m", tenants={"small": SMALL, "hasty": {"max_requests": 1}}
    ) as running:
        yield running


def metrics(served):
    with served.client(served.token("monitor", ["metrics"])) as client:
        families = text_string_to_metric_families(client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_tenants_quotas(served):
    small = served.options("small")
    with Sandbox(**small, named_workspace="one") as box, served.client(small["token"]) as client:
        reply = client.post("/v1/sandboxes")
        assert (reply.status_code, reply.headers["Retry-After"], reply.json()["error"]) == (429, "1", "quota")
        assert "quota of 1 sandboxes" in reply.json()["message"]
        Sandbox(**served.options()).close()
        first = box.snapshot()
        with pytest.raises(QuotaError, match="1 snapshots"):
            box.snapshot()
        first.remove()
        assert box.snapshot().id
    with pytest.raises(QuotaError, match="1 named workspaces"):
        Sandbox(**small, named_workspace="two")
    Sandbox(**small, named_workspace="one").close()


def test_snapshots_taken_at_once_keep_to_the_quota(served):
    served.service.settings.file.tenants["eager"] = served.service.settings.tenant("small")
    with Sandbox(**served.options("eager")) as box, concurrent.futures.ThreadPoolExecutor() as pool:
        errors = [each.exception() for each in [pool.submit(box.snapshot) for _ in range(4)]]
    assert sorted(type(each).__name__ for each in errors) == ["NoneType", *["QuotaError"] * 3]


def test_requests_under_way_are_counted(served):
    with served.client(served.token("hasty")) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        name = client.post("/v1/sandboxes").json()["id"]
        slow = pool.submit(client.post, f"/v1/sandboxes/{name}/exec", json={"command": "sleep 600"})
        assert soon(lambda: served.service.requests["hasty"], 60)
        assert client.get("/v1/sandboxes").status_code == 429
        assert client.post(f"/v1/runs/{name}/stop").status_code == 204
        slow.result(60)
        assert client.get("/v1/sandboxes").json() == []


def test_a_full_server_queues_and_a_full_queue_refuses(served):
    with (
        Sandbox(**served.options()) as first,
        Sandbox(**served.options()),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(Sandbox, **served.options("late"))
        assert soon(lambda: metrics(served)["fumehood_queued",] == 1, 60)
        with pytest.raises(QuotaError, match="queue is full"):
            Sandbox(**served.options("later"))
        now = metrics(served)
        assert (now["fumehood_sandboxes", "acme"], now["fumehood_capacity",], waiting.done()) == (2, 2, False)
        assert now["fumehood_requests_total", "create_sandbox", "429"] >= 1
        first.close()
        with waiting.result(60) as late:
            assert ok(late, "echo in") == "in\n"
    now = metrics(served)
    assert (now["fumehood_sandboxes", "acme"], now["fumehood_sandboxes_started_total", "late"]) == (0, 1)
    with served.client(served.token()) as client:
        assert client.get("/metrics").status_code == 403


def test_a_wait_in_the_queue_ends_and_an_idle_sandbox_frees_its_place():
    with serving(max_sandboxes=1, queue_wait=0.05) as served, served.client() as client:
        with Sandbox(**served.options()), pytest.raises(QuotaError, match="none ended within"):
            Sandbox(**served.options())
        name = client.post("/v1/sandboxes", json={"idle": 1}).json()["id"]
        assert soon(lambda: not served.service.registry.places.total(), 60)
        assert "without a request" in client.get(f"/v1/sandboxes/{name}").json()["ended"]["message"]
        Sandbox(**served.options()).close()


def test_a_body_is_bounded(served, monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_BODY", 1000)
    with Sandbox(**(options := served.options())) as box, served.client(options["token"]) as client:
        address = f"/v1/sandboxes/{box.id}/exec"
        assert client.post(address, json={"command": "#" * 900}).status_code == 200
        assert client.post(address, json={"command": "#" * 1000}).status_code == 413
        for body in (b"[" * 999, b"\xff", b'{"command": "true", "more": 1}'):
            assert client.post(address, content=body).status_code == 400
        box.files.write("streamed", bytes(5000))


def test_long_output_comes_in_pieces_and_whole(served):
    assert max(map(len, wire.pieces({"a": bytes(9 << 20)}))) <= 1 << 20
    with Sandbox(**served.options()) as box:
        result = box.exec("seq 300000; seq 200001 >&2")
    assert result.stdout.split() == [str(each) for each in range(1, 300_001)]
    assert result.stderr.split() == [str(each) for each in range(1, 200_002)]
