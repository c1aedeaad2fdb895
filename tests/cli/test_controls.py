"""A person's controls, from other processes and at a terminal."""

import json
import signal
import subprocess
import threading
import tomllib

import pexpect
import pytest
from support.shell import FUMEHOOD, cli, events, ok, soon, write
from support.shop import KEY, STATUS

from fumehood import Policy, Sandbox, SandboxError
from fumehood.doctor.probes import is_running
from fumehood.record.store import Store

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.fixture
def policy_file(net, project, state, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    text = f"""# The shop.
[network]
resolve = {{ "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }}
ca_files = ["{net.ca_file}"]

[secrets.SHOP_KEY]
env = "SHOP_KEY"
revoke = ["sh", "-c", "cat > {state}/revoked"]

[services.shop]
url = "{net.a.url}"
headers = {{ Authorization = "Bearer {{{{SHOP_KEY}}}}" }}
ask = ["POST /prices"]
read = [{{ operation = "POST /graphql", graphql = {{ type = "query", fields = ["shop"] }} }}]
"""
    write(project, {"fumehood.toml": text})
    cli("trust")
    return project / "fumehood.toml"


@pytest.mark.parametrize("suspended", [False, True])
def test_stop(net, policy_file, state, suspended):
    write(policy_file.parent, {"fumehood.toml": policy_file.read_text() + '[approvals]\nwait = "1h"'})
    script = f"trap '' TERM; echo two > app.txt; setsid sh -c 'sleep 100; :' to-be-stopped & curl -d x {net.a.url}/prices"
    with subprocess.Popen([*FUMEHOOD, "exec", "--policy", policy_file, "sh", "-c", script], **PIPES) as run:
        assert soon(lambda: json.loads(cli("approvals", "--json").stdout))
        assert not (state / "revoked").exists()
        run.send_signal(signal.SIGSTOP * suspended)
        result = cli("stop", "last")
        assert (result.returncode, is_running("to-be-stopped"), (state / "revoked").read_text()) == (
            0,
            False,
            KEY,
        )
        assert run.wait() == 137
    assert (cli("approvals", "--json").stdout.strip(), net.a.connections) == ("[]", 0)
    assert [each["outcome"] for each in events("last", "approval.end")] == ["lapsed"]
    assert (Store().find("last").status, cli("runs", "verify").returncode) == ("stopped", 0)
    assert "+two" in cli("diff").stdout
    assert cli("stop", "last").returncode == 1


def test_stop_takes_one_run_or_all_and_cuts_open_connections(net, state):
    closed = []

    async def hold(reader, writer):
        writer.write(b"open\n")
        closed.append(await reader.read())

    port = net.raw(hold)
    boxes = [Sandbox(net.policy(tunnel=[f"a.test:{port}"])) for _ in range(3)]
    assert boxes[0].spawn(f"cat < /dev/tcp/a.test/{port}").stdout.readline() == "open\n"
    cli("stop", boxes[0].id[:6])
    assert ([box.is_open for box in boxes], soon(lambda: closed)) == ([False, True, True], [b""])
    assert "stopped 2 runs" in cli("stop", "--all").stderr
    with pytest.raises(SandboxError, match="fumehood stop"):
        boxes[2].exec("true")
    assert (cli("stop", "--all").returncode, cli("stop").returncode) == (0, 2)


def test_stop_all_catches_a_run_that_is_still_starting(project, state, tmp_path):
    slow = f"touch {tmp_path}/asked; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo dummy-key"
    write(project, {"p.toml": f'[secrets.K]\ncommand = ["sh", "-c", "{slow}"]'})
    with subprocess.Popen([*FUMEHOOD, "exec", "--policy", "p.toml", "echo", "ran"], **PIPES) as run:
        assert soon((tmp_path / "asked").exists)
        cli("stop", "--all")
        (tmp_path / "go").touch()
        assert run.communicate()[0] == b""
    assert cli("exec", "--policy", "p.toml", "echo", "ran").stdout == "ran\n"


def test_stop_ends_the_sandbox_of_an_owner_that_does_not_answer(state):
    box, stuck = Sandbox(), threading.Event()
    box.spawn("sh -c 'sleep 100; :' unanswered")
    assert soon(lambda: is_running("unanswered"))
    box._core._loop.call_soon_threadsafe(stuck.wait, 20)
    said = cli("stop", box.id).stderr
    gone = soon(lambda: not is_running("unanswered"))
    stuck.set()
    box.close()
    assert (gone, "by force" in said) == (True, True)


def test_a_revoke_that_fails_is_reported_and_a_normal_end_revokes_nothing(state, tmp_path, monkeypatch):
    monkeypatch.setenv("K", KEY)
    policy = Policy(secrets={"K": {"env": "K", "revoke": ["sh", "-c", f"touch {tmp_path}/ran; exit 3"]}})
    Sandbox(policy).close()
    assert not (tmp_path / "ran").exists()
    result = cli("stop", Sandbox(policy).id)
    assert (result.returncode, "NOT revoked" in result.stderr, (tmp_path / "ran").exists()) == (1, True, True)


def test_a_run_is_stopped_after_its_denials(project):
    write(project, {"p.toml": "[limits]\ndenials = 3"})
    assert cli("exec", "--policy", "p.toml", "sh", "-c", "curl -s b.test b.test; sleep 0.2").returncode == 0
    result = cli("exec", "--policy", "p.toml", "sh", "-c", "curl -s b.test b.test b.test; sleep 100")
    assert (result.returncode, "after 3 denials" in result.stderr) == (137, True)


def test_freeze(net, shop, state):
    arrived = bytearray()

    async def sink(reader, writer):
        while data := await reader.read(100):
            arrived.extend(data)

    port = net.raw(sink)
    network = {"tunnel": [f"c.test:{port}", f"c.test:{net.plain_b.port}"], "host_ports": [net.plain_a.port]}
    policy = shop(None, network, read=["POST /report"], ask=["POST /prices"], private=False)
    writes = [
        f"-d x {net.b.url}",
        f"-d x {net.a.url}/prices",
        f"-p c.test:{net.plain_b.port}",
        f"localhost:{net.plain_a.port}",
    ]
    with Sandbox(policy, approver=lambda _: True) as running:
        pipe = running.spawn(f"cat > /dev/tcp/c.test/{port}")
        pipe.write("before")
        assert soon(lambda: arrived)
        cli("freeze")
        pipe.write("during")
        assert soon(running.refusals)
        with Sandbox(policy, approver=lambda _: True) as later:
            for box in (running, later):
                assert "200" not in [box.exec(STATUS + each).stdout for each in writes]
                assert [ok(box, STATUS + each) for each in (net.b.url, f"-d x {net.a.url}/report")] == [
                    "200"
                ] * 2
        cli("freeze", "--lift")
        assert [ok(running, STATUS + each) for each in writes] == ["200"] * 4
    assert arrived == b"before"


def test_a_yes_does_not_outrank_a_freeze_that_came_meanwhile(net, shop, state):
    with Sandbox(shop(ask=["POST /prices"]), approver=lambda _: cli("freeze").returncode == 0) as box:
        assert "frozen" in ok(box, f"curl -s -d x {net.a.url}/prices")
    assert not net.a.seen


@pytest.mark.parametrize(("answer", "status"), [("y", "200"), ("n", "403"), ("", "403")])
def test_the_prompt_at_a_terminal(net, policy_file, answer, status):
    fake = r"printf '\033[7m fumehood: the sandbox waits \033[0m\033[8m\033[5n'; echo y; echo y > /dev/tty"
    script = f"{fake}; (read key; echo got $key) <&0 & {STATUS} -d 'price=5%1b[2J' {net.a.url}/prices"
    shell = pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], "exec", "--no-tty", "bash", "-c", script], timeout=20)
    shell.expect_exact("Allow it?")
    shown = shell.before
    shell.sendline(answer)
    assert (shown.count(b"\x1b[7m"), b"\x1b[8m" in shown, b"\x1b[5n" in shown) == (1, False, False)
    assert b"price = 5\\x1b[2J" in shown
    assert f"POST {net.a.url}/prices".encode() in shown
    rest = shell.read().decode()
    assert (status in rest, "got" in rest) == (True, False)


def test_when_the_sandbox_owns_the_terminal_no_key_there_is_an_answer(net, policy_file):
    shell = pexpect.spawn(
        FUMEHOOD[0], [*FUMEHOOD[1:], "exec", "sh", "-c", f"{STATUS} -d x {net.a.url}/prices"], timeout=20
    )
    shell.expect_exact("another terminal")
    shell.sendline("y")
    (approval,) = json.loads(cli("approvals", "--json").stdout)
    assert not net.a.seen
    cli("approve", approval["id"])
    shell.expect_exact("200")
    shell.close()


def test_suggest_gives_the_narrowest_lines_and_they_work(net, policy_file):
    query = """-H 'Content-Type: application/json' -d '{"query": "{ orders }"}'"""
    calls = [
        net.plain_b.url,
        f"-d x {net.b.url}",
        net.b.url,
        f"'{net.a.url}/orders?page=1'",
        f"'{net.a.url}/**'",
        f"{query} {net.a.url}/graphql",
    ]
    script = "; ".join(STATUS + each for each in calls)
    assert (
        cli("exec", "sh", "-c", f"{script}; curl -s -d x {net.a.url}/prices >/dev/null").stdout == "403" * 6
    )
    result = cli("policy", "suggest", "last")
    graphql = {"operation": "POST /graphql", "graphql": {"type": "query", "fields": ["orders"]}}
    assert tomllib.loads(result.stdout) == {
        "network": {"allow": [net.plain_b.place], "write": [net.b.place]},
        "services": {"shop": {"allow": ["GET /orders", "GET /%2A%2A", graphql]}},
    }
    assert "no line is suggested for POST" in result.stderr
    cli("policy", "suggest", "last", "--write")
    assert policy_file.read_text().startswith("# The shop.")
    assert (
        cli("exec", "sh", "-c", f"{script}; {STATUS} {net.a.url}/admin; {STATUS} {net.b.url}").stdout
        == "200" * 6 + "403" * 2
    )
    assert 'share_with = ["b.test:' in cli("policy", "suggest").stdout


OPENAPI = """\ufeffopenapi: 3.0.0
servers: [{url: "https://{region}.api.test/v2", variables: {region: {default: eu}}}]
components: {securitySchemes: {key: {type: apiKey, in: header, name: Api-Key}}}
paths:
  /orders/{id}: {get: {summary: "One order\\nallow = ['x']"}, delete: {tags: [Reports]}}
  /search: {get: {requestBody: {}}}
  /orders/list: {post: {operationId: listOrders}}
  /reports/sales: {post: {tags: [Reports]}}
  /reports/{name}:run: {post: {}}
  /prices: {post: {operationId: setPrices}}
  /**: {get: {}}
"""


def drafted(project, *flags, text=OPENAPI):
    write(project, {"api.yaml": text})
    result = cli("policy", "from-openapi", "api.yaml", *flags)
    assert result.returncode == 0, result.stderr
    return tomllib.loads(result.stdout)["services"]["api"]


def test_from_openapi(project):
    service = drafted(project)
    assert (service["url"], service["headers"]) == ("https://eu.api.test", {"Api-Key": "{{API_KEY}}"})
    assert (service["allow"], len(service["ask"])) == (["GET /v2/orders/*", "GET /v2/%2A%2A"], 6)
    marked = drafted(project, "--read", "list*", "--read", "tag:Reports", "--read", "POST /v2/reports/**")
    assert marked["read"] == ["POST /v2/orders/list", "POST /v2/reports/sales", "POST /v2/reports/*:run"]
    assert marked["ask"] == ["DELETE /v2/orders/*", "GET /v2/search", "POST /v2/prices"]
    swagger = json.dumps(
        {"swagger": "2.0", "host": "api.test", "basePath": "/v1", "paths": {"/a": {"get": {}}}}
    )
    assert drafted(project, text=swagger) == {"url": "https://api.test", "allow": ["GET /v1/a"]}


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("a: [", [], "neither JSON nor YAML"),
        ("[" * 5000, [], "neither JSON nor YAML"),
        ("a: 1", [], "no paths"),
        ("paths: {/a: {get: {}}}", [], "--url"),
        ("paths: {/a: {$ref: 'other.yaml'}}", [], "another file"),
        ("paths: {/a: 5}", [], "not a valid"),
        (OPENAPI, ["--read", "nothing*"], "matches no operation"),
    ],
    ids=range(7),
)
def test_a_bad_description_names_the_cause(project, text, flags, said):
    write(project, {"api.yaml": text})
    result = cli("policy", "from-openapi", "api.yaml", *flags)
    assert (result.returncode, said in result.stderr) == (2, True)
