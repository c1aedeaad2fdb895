"""E2B's own Python SDKs, unmodified, against a real server and real sandboxes."""

import asyncio
import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest
from support.shell import CANARY, events, soon
from websockets.sync.client import connect

pytestmark = pytest.mark.big
ECHO = """
import http.server, json
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(json.dumps([self.path, len(body), dict(self.headers)]).encode())
server = http.server.HTTPServer(("127.0.0.1", 8000), Echo)
print("ready", flush=True)
server.serve_forever()
"""
SOCKET = r"""
import base64, hashlib, re, socket
server = socket.create_server(("127.0.0.1", 8001))
print("ready", flush=True)
peer = server.accept()[0]
key = re.search(rb"(?i)websocket-key: (\S+)", peer.recv(9999))[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
accept = base64.b64encode(hashlib.sha1(key).digest())
peer.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept)
frame = peer.recv(99)
text = bytes(byte ^ frame[2 + at % 4] for at, byte in enumerate(frame[6:]))
peer.sendall(bytes([0x81, len(text)]) + text.upper())
peer.recv(99)
"""


@pytest.fixture
def sandbox(e2b):
    with e2b.Sandbox.create(envs={"GREETING": "hello"}) as made:
        yield made


def serve(sandbox, script):
    sandbox.files.write("server.py", script)
    next(iter(sandbox.commands.run("python3 server.py", background=True, timeout=0)))


def test_the_example_runs(pointed):
    example = Path(__file__).parents[3] / "examples/e2b/hello.py"
    env = os.environ | {"PYTHONPATH": f"{os.environ['FUMEHOOD_TEST_E2B']}/python"}
    assert subprocess.check_output([sys.executable, example], env=env, text=True) == "2\n7\n"


def test_a_sandbox_is_listed_found_and_killed(e2b):
    one, two = (e2b.Sandbox.create(metadata={"who": name}, memory_mb=512) for name in ("a b&%", "c"))
    info = one.get_info()
    assert (info.sandbox_id, info.metadata, info.memory_mb) == (one.sandbox_id, {"who": "a b&%"}, 512)
    found = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"who": "a b&%"})).next_items()
    assert [each.sandbox_id for each in found] == [one.sandbox_id]
    pages = e2b.Sandbox.list(limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [two.sandbox_id, one.sandbox_id]
    assert not pages.has_next
    one.files.write("kept", "yes")
    assert e2b.Sandbox.connect(one.sandbox_id).files.read("kept") == "yes"
    assert one.is_running() and one.kill() and two.kill()
    assert not one.is_running() and not one.kill()
    with pytest.raises(e2b.SandboxNotRunningException):
        one.commands.run("true")
    assert events(one.sandbox_id, "run.start")[0]["tenant"] == "acme"


def test_the_timeout_can_be_moved_and_ends_the_sandbox_under_a_command(e2b):
    sandbox = e2b.Sandbox.create(timeout=600)
    running = sandbox.commands.run("sleep 600", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(e2b.SandboxNotRunningException, match="reached the timeout"):
        running.wait()


def test_a_repeated_creation_gives_the_same_sandbox(e2b):
    first, second, other = (e2b.Sandbox.create(idempotency_key=key) for key in ("one", "one", "two"))
    assert first.sandbox_id == second.sandbox_id != other.sandbox_id
    assert first.kill() and other.kill()


def test_tokens_tenants_and_quotas_hold(e2b, served, sandbox):
    with pytest.raises(e2b.AuthenticationException):
        e2b.Sandbox.create(api_key="e2b_0123")
    small = served.token("small")
    with pytest.raises(e2b.SandboxNotFoundException):
        e2b.Sandbox.connect(sandbox.sandbox_id, api_key=small)
    with e2b.Sandbox.create(api_key=small) as own:
        assert [each.sandbox_id for each in e2b.Sandbox.list(api_key=small).next_items()] == [own.sandbox_id]
        with pytest.raises(e2b.RateLimitException, match="quota of 1"):
            e2b.Sandbox.create(api_key=small, retries=0)


def test_commands(e2b, sandbox):
    seen = []
    result = sandbox.commands.run(
        "echo $GREETING $MORE é; pwd; echo oops >&2", envs={"MORE": "you"}, on_stdout=seen.append
    )
    assert (result.stdout, result.stderr) == ("hello you é\n/home/user\n", "oops\n")
    assert "".join(seen) == result.stdout
    assert sandbox.commands.run("pwd; cat", cwd="/tmp").stdout == "/tmp\n"
    assert len(sandbox.commands.run("head -c 20000000 /dev/zero").stdout) == 20_000_000
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.5)
    assert soon(lambda: not sandbox.commands.list(), 30)


def test_a_command_in_the_background(e2b, sandbox):
    handle = sandbox.commands.run("cat", background=True, stdin=True)
    handle.disconnect()
    assert [(each.pid, each.args[-1]) for each in sandbox.commands.list()] == [(handle.pid, "cat")]
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "one ")
    sandbox.commands.stream_input(handle.pid, ["two ", b"three"])
    sandbox.commands.close_stdin(handle.pid)
    assert again.wait().stdout == "one two three"
    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)
    sandbox.commands.run("head -c 50000000 /dev/zero; touch done", background=True).disconnect()
    assert soon(lambda: sandbox.files.exists("done"), 60)


def test_a_terminal(e2b, sandbox):
    terminal, shown = sandbox.pty.create(e2b.PtySize(rows=20, cols=70)), []
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"33 99" in b"".join(shown)


def test_files(e2b, sandbox):
    files, blob = sandbox.files, os.urandom(3 << 20)
    assert files.write("a/b/é.txt", "héllo").path == "/home/user/a/b/é.txt"
    assert sandbox.commands.run("cat ~/a/b/é.txt /home/user/a/b/é.txt").stdout == "héllohéllo"
    for data, options in ((blob, {}), (io.BytesIO(blob), {}), (blob, {"gzip": True}), (b"", {})):
        files.write("/tmp/blob", data, **options)
        assert b"".join(files.read("/tmp/blob", format="stream")) == (data and blob)
    files.write_files([{"path": 'a/"q" \\ é', "data": "1"}, {"path": "/home/user/a/two", "data": "22"}])
    sandbox.commands.run("ln -s b a/link")
    listed = {each.path.removeprefix("/home/user/a/"): each.type.value for each in files.list("a", depth=2)}
    assert listed == {'"q" \\ é': "file", "b": "dir", "b/é.txt": "file", "link": "symlink", "two": "file"}
    info = files.rename("a/two", "new/three")
    assert (info.name, info.size, info.permissions) == ("three", 2, "-rw-r--r--")
    assert abs(info.modified_time.timestamp() - time.time()) < 600
    assert files.make_dir("made/deep") and not files.make_dir("made") and not files.make_dir("/home/user")
    files.remove("a")
    assert not files.exists("a") and files.exists("new/three")
    for missing in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            missing("a")
    with pytest.raises(e2b.SandboxException, match="Read-only"):
        files.write("/usr/x", "no")


def test_a_signed_address_opens_one_file_one_way_for_a_time(sandbox):
    assert httpx2.post(sandbox.upload_url("up.html"), files={"file": ("x", b"<b>hi")}).status_code == 200
    got = httpx2.get(address := sandbox.download_url("up.html", use_signature_expiration=600))
    assert (got.text, got.headers["content-type"]) == ("<b>hi", "application/octet-stream")
    assert httpx2.get(address.replace("up.html", ".bashrc")).status_code == 401
    assert httpx2.post(address, content=b"over").status_code == 401
    assert httpx2.get(sandbox.download_url("up.html", use_signature_expiration=-5)).status_code == 401


def test_a_watched_folder(sandbox):
    sandbox.files.make_dir("w")
    watch = sandbox.files.watch_dir("w", recursive=True)
    sandbox.commands.run("cd w; echo 1 > a; mkdir d; touch d/b; rm a")
    seen = {(each.name, each.type.value) for each in watch.get_new_events()}
    assert seen >= {("a", "create"), ("a", "write"), ("d/b", "create"), ("a", "remove")}
    assert watch.get_new_events() == []
    sandbox.files.write("w/c", "1")
    assert [(each.name, each.type.value) for each in watch.get_new_events()] == [
        ("c", "create"),
        ("c", "write"),
    ]
    watch.stop()


def test_run_code(e2b, sandbox):
    assert sandbox.run_code("x = 20").text is None
    done = sandbox.run_code("import os, sys; print('a'); print('b', end='', file=sys.stderr); x + 1")
    assert (done.text, "".join(done.logs.stdout), done.logs.stderr) == ("21", "a\n", ["b"])
    assert done.execution_count == 2
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert sandbox.run_code("os.getenv('GREETING')", envs={"GREETING": "once"}).text == "'once'"
    assert sandbox.run_code("os.getenv('GREETING')").text == "'hello'"
    picture = "class P:\n    def _repr_png_(self): return b'PNG'\nP()"
    assert sandbox.run_code(picture).results[0].png == "UE5H"
    waits = "import time\nprint('now')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    assert not sandbox.run_code(waits, on_stdout=lambda _: sandbox.files.write("go", "")).error
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=0.5)
    assert sandbox.run_code("x").text == "20"


def test_contexts_keep_apart(sandbox):
    sandbox.run_code("x = 1")
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "'/tmp'"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    assert context in sandbox.list_code_contexts()
    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts() and sandbox.run_code("x").text == "1"


def test_a_port_opens_to_its_host_name_and_to_no_other(served, sandbox):
    serve(sandbox, ECHO)
    host = sandbox.get_host(8000)
    assert host.endswith(f".localhost:{served.port}")

    def post(host):
        return httpx2.post(f"{served.url}/v1/a%2Fb?c=d", content=b"x" * 500_000, headers={"Host": host})

    reply = post(host)
    assert (reply.status_code, reply.json()[:2]) == (201, ["/v1/a%2Fb?c=d", 500_000])
    assert post(host.replace(host.split(".")[1], "0" * 32)).status_code == 401
    assert post(sandbox.get_host(49983)).status_code == 401
    assert "port is not open" in post(sandbox.get_host(8002)).text
    serve(sandbox, SOCKET)
    with (
        socket.create_connection(("127.0.0.1", served.port)) as sock,
        connect(f"ws://{sandbox.get_host(8001)}/", sock=sock) as talk,
    ):
        talk.send("hi")
        assert talk.recv(60) == "HI"
    store = served.service.store
    recorded = store.events(store.find(sandbox.sandbox_id), "port.request")
    assert [(each["port"], each["method"], each["target"]) for each in recorded] == [
        (8000, "POST", "/v1/a%2Fb?c=d"),
        (8002, "POST", "/v1/a%2Fb?c=d"),
        (8001, "WebSocket", "/"),
    ]


def test_a_private_port_wants_the_token_which_stays_outside(e2b, served):
    with e2b.Sandbox.create(network={"allow_public_traffic": False}) as sandbox:
        serve(sandbox, ECHO)
        headers, token = {"Host": sandbox.get_host(8000)}, sandbox.traffic_access_token
        assert httpx2.post(served.url, content=b"x", headers=headers).status_code == 401
        reply = httpx2.post(served.url, content=b"x", headers=headers | {"E2B-Traffic-Access-Token": token})
        assert reply.status_code == 201 and token not in reply.text


def test_network_rules_only_narrow(e2b, served, net):
    def reached(sandbox):
        net.forget()
        sandbox.commands.run(f"curl -s {net.plain_a.url}/{CANARY} {net.plain_b.url}/{CANARY}; true")
        return [site.name for site in (net.plain_a, net.plain_b) if site.seen]

    for options in ({}, {"allow_internet_access": True, "network": {"allow_out": ["a.test", "0.0.0.0/0"]}}):
        with e2b.Sandbox.create(**options) as offline:
            assert reached(offline) == []
            offline.update_network({"allow_out": ["a.test"]})
            assert reached(offline) == []
    with e2b.Sandbox.create(api_key=served.token("online"), allow_internet_access=False) as online:
        assert reached(online) == []
        for rules, expected in (
            ({}, ["a.test", "b.test"]),
            ({"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]}, ["a.test"]),
            ({"deny_out": ["a.test"]}, ["b.test"]),
            ({"deny_out": ["0.0.0.0/0"]}, []),
        ):
            online.update_network(rules)
            assert reached(online) == expected


def test_what_cannot_be_done_is_refused_in_words(e2b, sandbox):
    for attempt, words in (
        (sandbox.pause, "cannot pause"),
        (sandbox.fork, "cannot copy"),
        (sandbox.create_snapshot, "cannot copy"),
        (sandbox.get_metrics, "read the run's record"),
        (lambda: e2b.Sandbox.create(lifecycle={"on_timeout": "pause"}), "cannot pause"),
        (lambda: e2b.Sandbox.create("other"), "no template 'other'"),
        (lambda: e2b.Sandbox.create(network={"deny_out": ["192.0.2.0/24"]}), "cannot filter by the range"),
        (lambda: e2b.Sandbox.create(network={"expose_localhost_ports": False}), "cannot hide"),
        (lambda: e2b.Sandbox.create(lifecycle={"paused_retention": 3600}), "stays paused"),
        (lambda: sandbox.commands.run("id", user="root"), "has one user"),
        (lambda: sandbox.run_code("1", language="r"), "use commands.run"),
    ):
        with pytest.raises(e2b.SandboxException, match=words):
            attempt()
    assert sandbox.commands.run("echo still", user="user").stdout == "still\n"
    assert sandbox.connect().is_running() and sandbox.get_info().lifecycle["on_timeout"] == "kill"


def test_the_async_sdk(e2b):
    async def work():
        async with await e2b.AsyncSandbox.create() as sandbox:
            seen = asyncio.Queue()
            watch = await sandbox.files.watch_dir("/tmp", seen.put_nowait)
            results = await asyncio.gather(
                *(sandbox.commands.run(f"echo {n} | tee /tmp/f") for n in range(8))
            )
            name = (await seen.get()).name
            await watch.stop()
            return [int(each.stdout) for each in results], name, (await sandbox.run_code("6 * 7")).text

    assert asyncio.run(work()) == (list(range(8)), "f", "42")
