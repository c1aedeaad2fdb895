"""Services that are a model's API, and services that trade a key for a token."""

import asyncio
import base64
import json
import os
import shlex

import pytest
import websockets
from aiohttp import web
from support.providers import Providers
from support.shell import events, ok, record_text, soon, write

from fumehood import Policy, Sandbox, SecretError
from fumehood.gateway.tokens import counted

KEY = "dummy-key-0d41c7"
SEARCH = {"tools": [{"type": "web_search"}]}
# A real WebSocket client, which sends each argument in two fragments and prints the type of the last answer.
CLIENT = """
import json, sys
sys.path.append("/library")
from websockets.sync.client import connect
with connect(sys.argv[1], max_size=None) as socket:
    for call in sys.argv[2:]:
        socket.ping().wait()
        socket.send([call[:9], call[9:]] if call != "binary" else b"{}")
        while (event := json.loads(socket.recv()))["type"] not in ("error", "response.completed"):
            pass
        print(event.get("error", {}).get("message", "done"))
"""


@pytest.fixture
def providers(net):
    return Providers(net)


@pytest.fixture
def sandbox(providers, monkeypatch):
    def start(dry_run=False, **more):
        monkeypatch.setenv("KEY", KEY)
        service = {"url": providers.url, "headers": {"Authorization": "Bearer {{KEY}}"}, "model_api": True}
        service["read"] = ["POST /*", "GET /responses"]
        library = {"source": os.path.dirname(websockets.__file__), "target": "/library/websockets"}
        sections = {"secrets": {"KEY": {"env": "KEY"}}, "workspace": {"mounts": [library]}}
        return Sandbox(Policy(**sections, services={"model": service | more}), dry_run=dry_run)

    return start


def post(box, url, body, options=""):
    return box.exec(f"curl -s {options} --json @- {url}", stdin=json.dumps(body)).stdout


def talk(box, providers, *calls):
    url = providers.url.replace("http", "ws") + "/responses"
    texts = [each if isinstance(each, str) else json.dumps(each) for each in calls]
    return ok(box, shlex.join(["python3", "-c", CLIENT, url, *texts])).splitlines()


def tokens(box):
    return box.job.state.spent[""].tokens


def test_a_provider_side_tool_is_refused_in_a_body_and_in_a_message(sandbox, providers):
    long = {"input": "x" * 70_000}
    with sandbox(dry_run=True) as box:
        assert 'provider_may = ["web_search"]' in post(box, f"{providers.url}/responses", SEARCH)
        done, refusal = talk(box, providers, long, SEARCH)
        assert done == "done" and "use its own web_search" in refusal
        assert "not marked as JSON" in talk(box, providers, "binary")[0]
    assert [each.call for each in providers.calls] == [long]
    assert [each["decision"] for each in events(box, "decision")].count("deny") == 3
    with sandbox(provider_may=["web_search"]) as box:
        assert "response.completed" in post(box, f"{providers.url}/responses", SEARCH)
        assert talk(box, providers, SEARCH) == ["done"]
    assert [each.call for each in providers.calls] == [long, SEARCH, SEARCH]


def test_one_cap_counts_streams_documents_and_messages(sandbox, providers):
    usage = {"prompt_tokens": 1000, "completion_tokens": 50}
    providers.routes["/chat"] = "application/json", json.dumps({"usage": usage}, indent=1)
    providers.routes["/count"] = "application/json", '{"input_tokens": 7}'
    call = {"input": "x" * 400}
    with sandbox(max_tokens=4000) as box:
        for path in ("messages", "responses", "chat", "count", "missing"):
            post(box, f"{providers.url}/{path}", call)
        assert tokens(box) == 3150
        done, refusal = talk(box, providers, call, call)
        assert done == "done" and "max_tokens is 4,000" in refusal
        assert "max_tokens is 4,000" in post(box, f"{providers.url}/messages", call)
    assert [each["tokens"] for each in events(box, "tokens")] == [1050] * 4
    assert len(providers.calls) == 6


def test_hanging_up_does_not_make_a_call_free(sandbox, providers):
    async def slow(request):
        await asyncio.sleep(3)
        return web.Response()

    providers.routes["/slow"] = slow
    with sandbox() as box:
        post(box, f"{providers.url}/slow", {"input": "x" * 40_000}, "--max-time 0.5")
        assert soon(lambda: box.job.state.spent[""].calls == 0, 20)
        assert tokens(box) > 10_010


def test_cached_input_counts_for_a_tenth():
    assert (
        counted({"input_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 5})
        == 115
    )
    assert counted({"input_tokens": 1010, "input_tokens_details": {"cached_tokens": 1000}}) == 110
    assert counted({"input_tokens": 1, "iterations": [{"input_tokens": 1}, {"output_tokens": 90}]}) == 91
    assert counted({"input_tokens": -5, "output_tokens": "many"}) == 0


def test_traded_tokens_stay_outside(sandbox, providers):
    claims = base64.urlsafe_b64encode(b'{"exp": 4102444800, "sub": "someone"}').decode().rstrip("=")
    token, refresh = f"e30.{claims}.dummy-signature", "dummy-refresh"
    reply = {
        "accessToken": token,
        "more": [{"refreshToken": refresh, "id": "dummy-other-credential"}],
        "kind": "Bearer",
    }
    providers.routes["/trade"] = "application/json", json.dumps(reply)
    providers.routes["/echo"] = "text/plain", f"{token} {refresh}"
    with sandbox(
        model_api=False, trade={"operation": "POST /trade", "field": "accessToken"}, sign_in=["POST /trade"]
    ) as box:
        ok(box, " && ".join(f"curl -s --json {{}} {providers.url}/{path} -o {path}{n}" for n, path in enumerate(("trade", "echo", "tr%61de"))))  # fmt: skip
        inside = ok(box, "cat * | rev")[::-1]  # backwards, so that no mask helps
        got = json.loads(box.files.read_text("trade0"))
        providers.routes["/trade"] = "text/plain", "dummy-token-as-text"
        assert "was withheld" in post(box, f"{providers.url}/trade", {})
    assert "dummy" not in inside + record_text(box)
    assert got["kind"] == "Bearer"
    assert json.loads(base64.urlsafe_b64decode(got["accessToken"].split(".")[1] + "==")) == {
        "exp": 4102444800
    }
    assert [each.headers["authorization"][7:] for each in providers.heard] == [KEY, token, KEY, KEY]


def test_a_secret_in_a_json_file_follows_the_file(providers, tmp_path):
    def save(token):
        write(
            tmp_path,
            {"auth.json": "\ufeff" + json.dumps({"pad": "x" * 20_000, "a": {"token": token}}, indent=2)},
        )

    secret = {"file": str(tmp_path / "auth.json"), "json": "a.token", "ttl": 0.001}
    service = {"url": providers.url, "headers": {"X-Key": "{{T}}"}, "allow": ["GET /"]}
    policy = Policy(secrets={"T": secret}, services={"s": service})
    save("dummy-first")
    with Sandbox(policy) as box:
        ok(box, f"curl -s {providers.url}")
        save("dummy-second")
        ok(box, f"curl -s {providers.url}")
    assert [each.headers["x-key"] for each in providers.heard] == ["dummy-first", "dummy-second"]
    save(None)
    with pytest.raises(SecretError, match=r"not JSON with text at a\.token"):
        Sandbox(policy)
