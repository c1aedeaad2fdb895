"""The command line, with a state folder of its own, uploads to a real server. Only the model is scripted."""

import base64
import json
import os
import re
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.models import Call
from support.serving import serving
from support.shell import CANARY, cli, events, write

from fumehood import Policy, RecordError, Sandbox, erase_tenant
from fumehood.cli import summary
from fumehood.record.store import Store
from fumehood.sandbox.runs import open_store
from fumehood.server import uploads

KEY = "ghp_" + "a1B2" * 9
HEAD = {
    "format": 1,
    "id": "0" * 12,
    "title": "t",
    "status": "finished",
    "started": 1,
    "ended": 2,
    "exit_code": 0,
}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()


@pytest.fixture
def served(state):
    tenants = {"brief": {"keep_uploads": "1s"}, "small": {"max_uploads": "100KiB"}}
    with serving(tenants=tenants) as running:
        yield running


@pytest.fixture
def laptop(tmp_path, project):
    def run(*arguments, **options):
        return cli(*arguments, env=os.environ | {"FUMEHOOD_HOME": str(tmp_path / "laptop")}, **options)

    return run


def there(result):
    return re.findall(r"where it is (\w+) until", result.stderr)


def packed(*lines, **head):
    return "\n".join(map(json.dumps, [HEAD | head, *lines])).encode()


def send(served, content, tenant="acme"):
    with served.client(served.token(tenant)) as client:
        return client.post("/v1/uploads", content=content)


def test_a_run_goes_only_when_asked_masked_and_to_the_tokens_tenant(
    served, laptop, project, tmp_path, monkeypatch
):
    monkeypatch.setenv("DEPLOY", CANARY)
    write(tmp_path, {"p.toml": 'env = { PLAIN = "policy-value" }\n[secrets.DEPLOY]\nenv = "DEPLOY"'})
    token = served.token()
    early = laptop("exec", "--upload", "touch", "x")
    assert (early.returncode, "fumehood connect URL" in early.stderr) == (125, True)
    assert laptop("connect", served.url, stdin="wrong\n").returncode == 2
    assert laptop("connect", served.url, stdin=f"{token}\r\n").returncode == 0
    assert (tmp_path / "laptop/connection.json").stat().st_mode & 0o077 == 0
    assert laptop("exec", "true").returncode == 0 and Store().runs() == []

    script = f"echo {CANARY} {KEY} {token} | tee app.txt; curl -s http://a.test; exit 3"
    result = laptop(
        "exec", "--upload", "--tenant", "other", "--policy", tmp_path / "p.toml", "sh", "-c", script
    )
    (name,) = there(result)
    with served.client(token) as client, served.client(served.token("other")) as stranger:
        (listed,) = client.get("/v1/runs").json()
        text = client.get(f"/v1/runs/{name}/events").text
        assert client.get(f"/v1/runs/{name}/refusals").json()[0]["host"] == "a.test"
        assert (stranger.get("/v1/runs").json(), stranger.get(f"/v1/runs/{name}").status_code) == ([], 404)
    assert (result.returncode, listed["id"], listed["exit_code"]) == (3, name, 3)
    assert listed["expires"] == pytest.approx(time.time() + 15 * 86400, abs=600)
    assert "+***** ***** *****" in text and events(name, "command.end")[0]["stdout"].startswith("*****")
    assert not [
        each for each in (CANARY, KEY, token, "policy-value", str(project)) if each in text + str(listed)
    ]
    assert there(laptop("connect", "--send", "last")) == [name] and len(Store().runs()) == 1
    assert "uploaded: sh -c" in cli("runs", "list").stdout and "curl -s" in cli("runs", "show", name).stdout
    assert cli("runs", "verify", name).returncode == 0
    assert erase_tenant("acme")["run"] == 1


@pytest.mark.big
def test_browser_runs_tests_and_tasks_go_too_but_never_under_local_only(served, laptop, net, model, project):
    laptop("connect", served.url, stdin=served.token())
    site = net.site("localhost", "http")
    write(project, {"a_test.md": f"# A\n- Open {site.url}\n"})
    model.says(Call("run_command", {"command": "echo two > app.txt"}), "Done.")
    commands = [
        ("run", f"Open {site.url}"),
        ("testmd", "run", "a_test.md", "--trust", "--record"),
        ("task", "Count", "--verify", "grep two app.txt", "--no-baseline", "--model", model.use()),
    ]
    for command in commands:
        refused = laptop(*command, "--upload", "--local-only")
        assert (refused.returncode, "forbids --upload" in refused.stderr) == (2, True)
    assert (Store().runs(), site.seen) == ([], [])
    (run,), (test,), (task,) = (there(laptop(*command, "--upload")) for command in commands)
    assert events(run, "agent.end")[0]["status"] == "passed"
    assert "+two" in events(task, "uploaded.patch")[0]["fields"]["patch"]
    kept = [event["path"] for kind in ("picture", "video") for event in events(test, f"browser.{kind}")]
    assert len(kept) > 1 and {str(each) for each in Store().artifacts(test).glob("browser/*")} == set(kept)
    assert [each["type"] for each in events(test, "uploaded.browser.") + events(test, "uploaded.agent")] == [
        "uploaded.browser.start",
        "uploaded.browser.trace",
    ]


def test_a_failed_upload_keeps_the_verdict_and_the_run(state, laptop):
    with serving() as served:
        laptop("connect", served.url, stdin=served.token())
    result = laptop("exec", "--upload", "true")
    assert (result.returncode, "fumehood connect --send" in result.stderr) == (0, True)
    assert laptop("connect").stdout == f"{served.url} as acme\n"
    assert (laptop("connect", "--forget").returncode, laptop("connect").returncode) == (0, 1)
    assert "in the clear" in laptop("connect", "http://a.test", stdin="dummy").stderr


def test_an_upload_has_no_say_on_the_server(served, project, tmp_path):
    victim = write(tmp_path, {"victim.toml": ""}) / "victim.toml"
    with Sandbox() as own:
        pass
    denial = {"decision": "deny", "host": "a.test", "rule": "r", "reason": "\x1b[2J", "kind": "http"}
    claims = [
        {"type": "run.start", "policy_source": str(victim), "project": str(project), "tenant": "default"},
        {"type": "decision", **denial, "remedy": {"key": "network.write", "value": "a.test"}},
        {"type": "changes", "digest": "0"},
        {"type": "browser.picture", "path": str(victim)},
    ]
    content = packed(
        *({"event": each} for each in claims), id=own.id, started=8e9, ended=8e9, title="\x1b[2J"
    )
    name = send(served, content).json()["id"]
    assert Store().find("last").id == own.id != name and Store().find(name).project is None
    for command in (("apply",), ("diff",), ("policy", "suggest"), ("runs", "show"), ("exec", "--resume")):
        result = cli(*command, name)
        assert "\x1b" not in result.stdout + result.stderr and "write" not in result.stdout
    assert victim.read_text() == "" and events(name, "browser.picture") == []


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff",
        packed(status="running"),
        packed(format=2),
        packed({"file": "../x.png", "data": PNG}),
        packed({"file": "x.png", "data": base64.b64encode(b"<html>").decode()}),
        packed({"file": "x.png", "data": PNG}, {"event": {"type": 'a","x":"'}}),
        packed({"event": {"type": "a", "time": '","x":"'}}),
        packed({"event": {"type": "a", "b": json.loads("[" * 99 + "]" * 99)}}),
        packed({}),
    ],
    ids=range(10),
)
def test_a_broken_upload_leaves_nothing(state, content):
    with pytest.raises(RecordError, match="not a run"):
        uploads.receive(store := Store(), "acme", content, 60, 1 << 20)
    assert store._select("") == [] and not list(state.glob("runs/*"))
    assert uploads.receive(store, "acme", packed({"file": "x.png", "data": PNG}), 60, 1 << 20).ended


_VALUES = st.sampled_from([None, 1, 1e300, "deny", "a", [], ["a"], [1], {"a": {}}])
_FIELDS = st.dictionaries(st.sampled_from([*uploads._TYPES, "event", "remedy", "private", "left"]), _VALUES)
_DENIAL = dict.fromkeys(("decision", "host", "rule", "reason", "kind"), "deny")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["decision", "decisions", "changes", "failure", "command.start", "run.end"]), _FIELDS)
def test_any_event_can_be_read_back(state, kind, fields):
    store = Store()
    run = uploads.receive(store, "acme", packed({"event": _DENIAL | fields | {"type": kind}}), 60, 1 << 20)
    assert store.verify(run) is None and len(list(summary.after(store, run))) <= 2
    store.remove(run)


def test_uploads_keep_to_their_own_dates_and_quota(served):
    assert [send(served, packed(id=digit * 12), "small").status_code for digit in "112"] == [200, 200, 429]
    assert send(served, packed({"event": {"type": "a", "b": "c" * (1 << 20)}}), "brief").status_code == 200
    with Sandbox(Policy(record={"keep": {"runs": 1, "age": "1d"}}), tenant="small"):
        time.sleep(1.1)
    assert sorted(run.tenant for run in open_store().runs()) == ["small", "small"]
    with served.client(served.token("acme", ["approve"])) as client:
        assert client.post("/v1/uploads", content=packed()).status_code == 403
