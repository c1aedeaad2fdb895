"""Secrets go out to their service alone, and never come in."""

import asyncio
import base64
import gzip
import hashlib
import json
import os
import struct
import sys
import zlib
from urllib.parse import quote

import pytest
from aiohttp import web
from support.shell import cli, events, ok, record_text, sh, tree, write
from support.shop import JSON, KEY, STATUS

from fumehood import Policy, PolicyError, Sandbox, SecretError
from fumehood.record.masker import forms

EVERYWHERE = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rhs Dummy . ~ /tmp /etc /run; true"


def holds_key(data):
    return any(form in (data.encode() if isinstance(data, str) else data) for form in forms(KEY))


def reply(*arguments, **options):
    async def handler(request):
        return web.Response(*arguments, **options)

    return handler


def test_the_service_sees_only_the_owners_key_and_the_body_is_untouched(net, shop):
    own = "-u me:mine -b session=mine -H 'X-Api-Key: mine' -H 'X_Auth_Token: mine' -H 'X-Trace: kept'"
    with Sandbox(shop(allow=["POST /notes"], query={"key": "{{SHOP_KEY}}"})) as box:
        assert ok(box, "echo $SHOP_KEY") == "fumehood-placeholder-SHOP_KEY\n"
        ok(
            box,
            f"""curl -sf {own} -d "a=$SHOP_KEY&b={{{{SHOP_KEY}}}}" '{net.a.url}/notes?KEY=mine&access_token=mine&page=2'""",
        )
    (seen,) = net.a.seen
    assert (seen.headers["Authorization"], seen.headers["X-Trace"]) == (f"Bearer {KEY}", "kept")
    assert seen.target == f"/notes?page=2&key={quote(KEY, safe='')}"
    assert "mine" not in str(seen)
    assert seen.body == b"a=fumehood-placeholder-SHOP_KEY&b={{SHOP_KEY}}"


def test_git_clone_with_basic_auth(net, shop, tmp_path, state):
    sh("git init -q r; cd r; echo hi > a; git add a; git commit -qm a; git update-server-info", tmp_path)
    wanted = "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()

    async def guarded(request):
        return (
            web.FileResponse(file)
            if request.headers.get("Authorization") == wanted
            and (file := tmp_path / "r/.git" / request.path[1:])
            else web.Response(status=401)
        )

    net.a.routes |= {f"/{name}": guarded for name in tree(tmp_path / "r/.git")}
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert box.exec(f"git clone {net.a.url} r").exit_code != 0
    with Sandbox(shop(headers={}, basic={"username": "me", "password": "{{SHOP_KEY}}"})) as box:
        assert ok(box, f"git clone -q {net.a.url} r && cat r/a") == "hi\n"
        # Hex, so that the masker on the way out cannot hide a leak from this test.
        assert not holds_key(bytes.fromhex(ok(box, f"({EVERYWHERE}) 2>/dev/null | od -An -v -tx1")))
        assert not any(
            holds_key(path.read_bytes())
            for path in state.rglob("*")
            if path.is_file() and os.access(path, os.R_OK)
        )


def test_a_key_never_follows_a_redirect_or_goes_to_another_port(net, shop):
    with Sandbox(shop(None, {"write": [net.b.place, net.plain_a.place]}, private=False)) as box:
        for other in (net.b, net.plain_a):
            ok(
                box,
                f"curl -sfL --location-trusted -H \"Authorization: Bearer $SHOP_KEY\" '{net.a.url}/redirect?to={other.url}'",
            )
            assert other.seen[0].headers["Authorization"] == "Bearer fumehood-placeholder-SHOP_KEY"
        assert ok(box, f"{STATUS} http://{net.a.place}/") == "403"
    assert all(KEY in seen.headers["Authorization"] for seen in net.a.seen)


def test_a_key_goes_only_over_verified_tls(net, shop):
    with Sandbox(shop(None, {"ca_files": []})) as box:
        assert ok(box, STATUS + net.a.url) == "502"
    assert not net.a.seen


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_service_on_the_hosts_loopback(net, shop, host):
    port = net.plain_a.port
    with Sandbox(shop(url=f"http://{host}:{port}", allow=["GET /a"])) as box:
        for way in ("localhost", "127.0.0.1", "--noproxy '' localhost", "--noproxy '' -p localhost"):
            assert [ok(box, f"{STATUS} {way}:{port}/{path}") for path in "ab"] == ["200", "403"]
    assert [seen.headers["Authorization"] for seen in net.plain_a.seen] == [f"Bearer {KEY}"] * 4


ECHO = json.dumps(
    {"key": KEY, "url": quote(KEY), "basic": base64.b64encode(f"me:{KEY}".encode()).decode()}
).encode()


def received(box, url, flags=""):
    """The bytes as they are inside."""
    return bytes.fromhex(ok(box, f"curl -si {flags} {url} | od -An -v -tx1"))


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("identity", ECHO),
        ("gzip", gzip.compress(ECHO[:9]) + gzip.compress(ECHO[9:])),
        ("deflate", zlib.compress(ECHO)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_echo_is_masked_inside(net, shop, coding, body):
    headers = {"X-Echo": f"Bearer {KEY}", "Content-Encoding": coding, "Set-Cookie": "session=opened"}
    net.a.routes["/"] = reply(body=body, headers=headers, reason=KEY)
    with Sandbox(shop()) as box:
        inside = received(box, net.a.url, "--compressed -r 0-12")
        assert json.loads(ok(box, f"curl -s {net.a.url}"))["key"] == "*" * len(KEY)
    assert b"X-Echo: Bearer *****" in inside
    assert not holds_key(inside)
    assert b"session" not in inside
    assert "Range" not in net.a.seen[0].headers


def test_a_reply_that_cannot_be_searched_is_withheld(net, shop):
    net.a.routes["/"] = reply(body=b"opaque", headers={"Content-Encoding": "br"})
    with Sandbox(shop()) as box:
        assert "withheld" in ok(box, f"curl -s {net.a.url}")


def test_a_stream_is_masked_across_its_chunks_and_arrives_on_time(net, shop):
    go_on = asyncio.Event()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(f"first\n{KEY[:7]}".encode())
        await go_on.wait()
        await response.write(f"{KEY[7:]}\n".encode())
        return response

    net.a.routes["/"] = stream
    with Sandbox(shop()) as box:
        process = box.spawn(f"curl -sN {net.a.url} | stdbuf -oL rev", timeout=20)
        assert process.stdout.readline() == "tsrif\n"
        net.loop.call_soon_threadsafe(go_on.set)
        assert process.stdout.readline() == "*" * len(KEY) + "\n"


def test_uploads_downloads_and_encoded_paths_arrive_unchanged(net, shop):
    blob = os.urandom(40 << 20)
    net.a.routes["/blob"] = reply(body=blob)
    digest, target = hashlib.sha256(blob).hexdigest(), "/files/a%20b/%C3%A9?q=%2F+&r="
    with Sandbox(shop(allow=["GET /blob", "PUT /files/**"])) as box:
        assert ok(box, f"curl -s {net.a.url}/blob | tee blob | sha256sum").startswith(digest)
        assert ok(box, f"curl -s -T blob '{net.a.url}{target}'").endswith(f"{target} {digest}")


WEBSOCKET = """
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession() as s, s.ws_connect(sys.argv[1], compress=15) as ws:
        await ws.send_str("x" * 70000)
        print((await ws.receive_str())[::-1][:40])
asyncio.run(main())"""


def test_a_websocket_works_and_is_masked_across_fragments(net, shop, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")

    async def fragments(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.receive()
        for first, part in ((0x01, KEY[:5]), (0x89, ""), (0x80, KEY[5:] + "!")):
            request.transport.write(struct.pack("BB", first, len(part)) + part.encode())
        await socket.receive()
        return socket

    net.a.routes["/echo"] = fragments
    with Sandbox(shop(allow=["GET /echo", "GET /socket"])) as box:
        assert ok(box, ["python", "-c", WEBSOCKET, f"{net.a.url}/socket"]) == "x" * 40 + "\n"
        assert ok(box, ["python", "-c", WEBSOCKET, f"{net.a.url}/echo"]) == "!" + "*" * len(KEY) + "\n"


def test_every_output_and_artifact_is_masked_if_a_secret_gets_in_all_the_same(net, shop, project, tmp_path):
    write(project, {"settings": f"{KEY}\n"})
    with Sandbox(shop(), project, title=KEY) as box:
        slowly = (
            "head -c 5 settings; sleep 0.1; tail -c +6 settings; base64 settings >&2; echo more >> settings"
        )
        result = box.exec(f"{slowly}; curl -sG --data-urlencode k@settings {net.b.url}; : '{KEY}'")
        box.spawn("python3 -m http.server 8000; cp settings index.html")
        box.wait_for_port(8000)
        box.exec("cp settings page.txt")
        cell = box.python("key = open('settings').read(); print(key); key")
        page = box.browser.open("http://localhost:8000/page.txt").observe().text
        shown = [
            result.stdout,
            result.stderr,
            cell.text,
            cell.stdout,
            page,
            box.files.read_text("settings"),
            box.changes().patch,
        ]
    shown += [record_text(box), cli("diff", box.id).stdout, cli("runs", "list").stdout]
    assert all("*****" in text and not holds_key(text) for text in shown)
    box.apply(skip=["page.txt"])  # a new copy of the secret would be held
    assert (project / "settings").read_text() == f"{KEY}\nmore\n"


def test_short_and_overlapping_secrets(monkeypatch):
    for name, value in (("A", "e2"), ("B", "secret"), ("C", "secret-long")):
        monkeypatch.setenv(name, value)
    with pytest.raises(SecretError, match="too few to mask"):
        Sandbox(Policy(secrets={"A": {"env": "A"}}))
    with Sandbox(Policy(secrets={name: {"env": name} for name in "BC"})) as box:
        assert json.loads(ok(box, """echo '{"e2": "secret-long", "b": "secret"}'""")) == {
            "e2": "*****",
            "b": "*****",
        }
    assert cli("runs", "verify", box.id).returncode == 0
    assert events(box, "run.end")


def test_a_secret_cannot_be_passed_in_by_another_way(shop, project, monkeypatch):
    with Sandbox(shop(), env=["SHOP_KEY"]) as box:
        assert "placeholder" in ok(box, "echo $SHOP_KEY", env=["SHOP_KEY"])
        with pytest.raises(SecretError, match="must stay outside"):
            box.exec("true", env={"URL": f"https://me:{KEY}@a.test"})
    monkeypatch.delenv("SHOP_KEY")
    with pytest.raises(SecretError, match="SHOP_KEY is not set"):
        Sandbox(shop())


@pytest.mark.parametrize("mode", ["copy", "direct"])
def test_a_secrets_file_stays_out_of_the_project(net, shop, project, mode):
    write(project, {"token.txt": f"\ufeff{KEY}\r\n"})
    secrets = {"SHOP_KEY": {"file": "token.txt"}}
    with Sandbox(shop({"secrets": secrets, "workspace": {"mode": mode}}), project) as box:
        assert ok(box, f"cat token.txt 2>/dev/null | wc -c; curl -sf {net.a.url} >/dev/null") == "0\n"
    assert (net.a.seen[0].headers["Authorization"], box.changes().files) == (f"Bearer {KEY}", [])
    with pytest.raises(PolicyError, match="secret's file"):
        Sandbox(shop({"secrets": secrets, "workspace": {"mounts": [{"source": ".", "target": "/all"}]}}))


@pytest.mark.parametrize(("ttl", "distinct"), [("1h", 1), ("1ms", 3)])
def test_a_commands_secret_is_renewed_after_its_lifetime(net, shop, ttl, distinct):
    with Sandbox(shop({"secrets": {"SHOP_KEY": {"command": ["date", "+dummy-%N"], "ttl": ttl}}})) as box:
        for _ in range(3):
            ok(box, f"curl -s {net.a.url}")
        keys = {seen.headers["Authorization"] for seen in net.a.seen}
        assert (len(keys), ok(box, ["echo", *keys]).count("*****")) == (distinct, distinct)


def test_a_script_that_a_policy_names_is_bound_to_its_content(net, shop, project, state):
    write(project, {"key.sh": "echo dummy-one", "fumehood.toml": '[secrets.K]\ncommand = ["sh", "key.sh"]'})
    assert "`sh key.sh` run on this machine" in cli("exec", "true").stderr
    cli("trust")
    assert cli("exec", "true").returncode == 0
    secrets = {"SHOP_KEY": {"command": ["sh", "key.sh"], "ttl": "1ms"}}
    with Sandbox(shop({"secrets": secrets}), project) as box:
        assert ok(box, STATUS + net.a.url) == "200"
        write(project, {"key.sh": f"touch {project}/ran"})
        assert "has changed" in ok(box, f"curl -s {net.a.url}")
    assert cli("exec", "true").returncode == 125
    with pytest.raises(PolicyError, match="could rewrite it"):
        Sandbox(shop({"secrets": secrets, "workspace": {"mode": "direct"}}), project)
    assert not (project / "ran").exists()


def test_oauth2_client_credentials(net, shop):
    tokens = iter(("dummy-token-one", "dummy-token-two"))

    async def issue(request):
        return web.json_response({"access_token": next(tokens), "expires_in": "3600"})

    net.b.routes["/token"], net.a.routes["/expired"] = issue, reply(status=401, text="dummy-token-one")
    oauth2 = {
        "token_url": f"{net.b.url}/token",
        "client_id": "me",
        "client_secret": "{{SHOP_KEY}}",
        "scope": "read",
    }
    with Sandbox(shop(None, {"write": []}, headers={}, oauth2=oauth2)) as box:
        said = ok(box, f"curl -s {net.a.url}/a {net.a.url}/expired {net.a.url}/b | rev")
        assert ok(box, f"{STATUS} -d x {net.b.url}/token") == "403"
    assert [seen.headers["Authorization"][-3:] for seen in net.a.seen] == ["one", "one", "two"]
    assert "nekot" not in said
    assert net.b.seen[0].body == b"grant_type=client_credentials&scope=read"
    assert base64.b64decode(net.b.seen[0].headers["Authorization"][6:]) == b"me:Dummy+p%40ss%2F42%2Bkey"


ENV = f"""\ufeff# old key: dummy-old\r
export PORT=8000\r
SHOP_KEY=stale-dummy\r
ALIAS="{KEY}"\r
DATABASE_URL=postgres://me:dummy-password@db.test/app # production\r
GREETING='hello there'\r
PEM="dummy-a\r
dummy-b"\r
RETRIES=17\r
EMPTY=\r
"""


@pytest.mark.parametrize("start", ["true", "git init -q; git add -A; git commit -qm a"])
@pytest.mark.parametrize("mode", ["copy", "direct"])
def test_env_files(shop, project, start, mode):
    write(project, {".env": ENV})
    sh(start)
    with Sandbox(
        shop({"workspace": {"env_files": {".env": ["PORT", "GREETING"]}, "mode": mode}}), project
    ) as box:
        assert box.files.read_text(".env").splitlines() == [
            "export PORT=8000",
            "SHOP_KEY=fumehood-placeholder-SHOP_KEY",
            "ALIAS=fumehood-placeholder-SHOP_KEY",
            "DATABASE_URL=postgres://dummy.invalid/dummy",
            "GREETING='hello there'",
            "PEM=dummy",
            "RETRIES=1",
            "EMPTY=",
        ]
        assert ok(box, "echo MORE=1 >> .env; git status --short 2>/dev/null; true") == ""
        assert (box.withheld.get(".env") == "tracked credential") == (start != "true")
    assert (box.changes().files, box.changes().ignored) == ([], [])
    assert (project / ".env").read_bytes() == ENV.encode()


def test_an_env_file_that_cannot_be_read_names_the_cause(project, tmp_path):
    write(project, {"p.toml": '[workspace]\nenv_files = { ".env" = [] }'})
    assert "missing" in cli("exec", "--policy", "p.toml", "true").stderr
    write(project, {".env": "A=1\n\nthis is dummy-secret"})
    said = cli("exec", "--policy", "p.toml", "true").stderr
    assert ("line 3" in said, "dummy-secret" in said) == (True, False)


def test_operations_through_the_real_gateway(net, shop):
    reads = {"operation": "POST /graphql", "graphql": {"type": "query"}}
    with Sandbox(shop(None, {"write": ["*", net.a.place]}, allow=["GET /orders/*"], read=[reads])) as box:
        query, url = """-d '{"query": "{ orders }"}' """, f"{net.a.url}/graphql"
        for framing in ("", "-H 'Transfer-Encoding: chunked'", "-H 'Expect: 100-continue'"):
            assert ok(box, f"{STATUS} {JSON} {framing} {query} {url}") == "200"
        box.exec("head -c 40M /dev/zero > big")
        for refused in (
            f"{JSON} {query.replace('{ ', 'mutation { ')} {url}",
            f"{JSON} -H 'Content-Encoding: gzip' {query} {url}",
            f"{JSON} --data-binary @big {url}",
            f"--path-as-is {net.a.url}/orders/../admin",
            f"-H 'X-HTTP-Method-Override: DELETE' {net.a.url}/orders/1",
            f"-H 'X-Original-URL: /admin' {net.a.url}/orders/1",
        ):
            assert ok(box, f"{STATUS} {refused}") == "403"
    assert [seen.body for seen in net.a.seen] == [b'{"query": "{ orders }"}'] * 3


def test_the_server_gets_the_content_type_that_was_judged(net, shop):
    with Sandbox(shop(allow=[{"operation": "POST /", "json": {"n": 1}}])) as box:
        send = f"""{STATUS} {JSON} -d '{{"n": 1, "x": "&n=9&"}}' {net.a.url}"""
        assert ok(box, f"{send} -H 'Content-Type: application/x-www-form-urlencoded'") == "400"
        assert ok(box, f"{send} -H 'Connection: content-type'") == "200"
    assert [seen.headers["Content-Type"] for seen in net.a.seen] == ["application/json"]


def test_a_prompt_without_a_line_break_still_arrives(shop):
    with Sandbox(shop()) as box:
        assert box.spawn("printf 'Name: '; read name", timeout=20).stdout.read() == b"Name: "


ORDERS = '{"orders": [{"total": 0.10, "id": 123456789012345678901, "customer": {"name": "A", "phone": "555"}}], "phone": "shop"}'


def test_drop_fields_and_content_types(net, shop):
    packed = {"body": gzip.compress(ORDERS.encode()), "headers": {"Content-Encoding": "gzip"}}
    net.a.routes |= {
        "/json": reply(**packed, content_type="application/json"),
        "/csv": reply(text="A,555", content_type="text/csv"),
    }
    with Sandbox(shop(drop_fields=["customer.phone"])) as box:
        assert ok(box, f"curl -s {net.a.url}/json") == ORDERS.replace(', "phone": "555"', "").replace(" ", "")
        assert "555" not in ok(box, f"curl -s {net.a.url}/csv")
    for listed, status in ((["application/json"], "403"), (["text/*"], "200")):
        with Sandbox(shop(content_types=listed, request_types=listed, allow=["GET /csv", "PUT /csv"])) as box:
            assert ok(box, f"{STATUS} {net.a.url}/csv") == status
            assert ok(box, f"{STATUS} -X PUT -d a -H 'Content-Type: text/csv' {net.a.url}/csv") == status
