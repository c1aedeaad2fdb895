import json
import re
import time

import pexpect
import pytest
from aiohttp import web
from support.shell import FUMEHOOD, cli, decisions, events, record_text

from fumehood import RefusedError, Sandbox, UsageError
from fumehood.errors import RecordError

SESSION, TOKEN = "dummy-session-0123456789", "dummy-token-9876543210"
USER, PASSWORD, CODE = "ada-the-owner", "dummy pass/word", "493817"
SHOW = "<script>document.write('stored: ' + localStorage.theme + ' ' + localStorage.auth)</script>"
ECHO = """
import http.server as h
class Echo(h.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\ncookie: {self.headers.get('Cookie')}".encode())
h.ThreadingHTTPServer(("localhost", 8123), Echo).serve_forever()
"""

pytestmark = pytest.mark.usefixtures("state", "project")


def cookie(domain, name="sid", **more):
    usual = {"path": "/", "expires": -1, "httpOnly": True, "secure": False, "sameSite": "Lax"}
    return {"name": name, "value": SESSION, "domain": domain} | usual | more


def storage(origin):
    items = {"theme": "dark", "auth": json.dumps({"access_token": TOKEN})}
    return {"origin": origin, "localStorage": [{"name": k, "value": v} for k, v in items.items()]}


def sent(site):
    return site.seen[-1].headers.get("Cookie", "")


@pytest.fixture
def save(net, tmp_path):
    def imported(*flags, name="shop", origin=net.a.url, cookies=None):
        both = {
            "cookies": cookies or [cookie("a.test"), cookie("b.test")],
            "origins": [storage(net.a.url), storage(net.b.url)],
        }
        (file := tmp_path / "state.json").write_text(json.dumps(both))
        return cli("profile", "save", name, "--origin", origin, "--import", file, *flags)

    net.a.routes["/"] = net.b.routes["/"] = SHOW
    return imported


@pytest.fixture
def policy_file(net, tmp_path):
    (file := tmp_path / "p.toml").write_text(
        f'[network]\nresolve = {{ "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }}\nca_files = ["{net.ca_file}"]'
    )
    return file


def choose(shell, label):
    shell.expect_exact("`done` to save: ")
    shell.sendline(re.findall(rf"(\d+)\. {label}", shell.before)[-1])


def answer(shell, question, text):
    shell.expect(rf"{question}, at \S+ \(empty skips\): ")
    shell.sendline(text)


def signing_in(net, policy_file, *flags):
    command = ["profile", "save", "shop", "--origin", net.a.url, "--url", f"{net.a.url}/login", *flags]
    return pexpect.spawn(
        FUMEHOOD[0], [*FUMEHOOD[1:], *command, "--policy", str(policy_file)], timeout=40, encoding="utf-8"
    )


def test_the_owner_signs_in_with_a_password_and_then_a_code(net, state, policy_file):
    async def first(request):
        assert net.a.seen[-1].body == b"user=ada-the-owner&pw=dummy+pass%2Fword"
        return web.Response(status=303, headers={"Location": f"/code/{USER}"})

    async def second(request):
        assert request.query["code"] == CODE
        given = f"sid={SESSION}; Secure; HttpOnly"
        return web.Response(status=303, headers={"Location": "/welcome", "Set-Cookie": given})

    net.a.routes |= {
        "/login": '<a href="/help">Help</a><form method=post action=/first><label>User <input name=user></label>'
        "<label>Password <input type=password name=pw></label><button>Sign in</button></form>",
        "/first": first,
        f"/code/{USER}": "<form action=/second><label>Code <input name=code></label></form>",
        "/second": second,
        "/welcome": "<h1>Welcome</h1><script>localStorage.theme = 'dark'</script>",
        "/": SHOW,
    }
    shell = signing_in(net, policy_file)
    answer(shell, "User", USER)
    answer(shell, "Password", PASSWORD)
    choose(shell, "Sign in")
    assert PASSWORD not in shell.before
    answer(shell, "Code", CODE)
    shell.expect_exact("`done` to save: ")
    shell.sendline("done")
    shell.expect_exact("sign in first")
    shell.sendline("")
    shell.expect_exact("look again, or `done` to save: ")
    shell.sendline("enter")
    shell.expect_exact("# Welcome")
    shell.sendline("done")
    shell.expect_exact("saved default/shop")
    assert shell.wait() == 0

    assert "/code/*****" in record_text("last")
    everything = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
    assert [typed for typed in (USER, PASSWORD, "dummy+pass") if typed.encode() in everything] == []
    assert f"code={CODE}" not in record_text("last")
    assert not list(state.rglob("*.png"))
    assert "stored: dark" in cli("read", "--auth", "shop", "--policy", policy_file, net.a.url).stdout
    assert sent(net.a) == f"sid={SESSION}"


@pytest.mark.parametrize("named", [False, True], ids=["refused", "via"])
def test_a_sign_in_posts_only_where_the_owner_has_said(net, policy_file, named):
    net.a.routes["/login"] = f"<form method=post action={net.b.url}/idp><button>Go</button></form>"
    shell = signing_in(net, policy_file, *["--via", net.b.url] * named)
    choose(shell, "Go")
    shell.expect_exact("b.test POST /idp" if named else "--via")
    shell.expect_exact("`done` to save: ")
    shell.sendeof()
    shell.expect(pexpect.EOF)
    assert (shell.wait(), bool(net.b.seen)) == (130, named)
    assert json.loads(cli("profile", "list", "--json").stdout) == []


def test_an_import_keeps_only_its_origins_and_says_so(net, save, state):
    assert f"dropped the entries for b.test, {net.b.url}" in save().stderr
    assert "b.test" not in (state / "logins/default/shop.json").read_text()
    with Sandbox(
        net.policy({"flow": {"share_with": ["b.test"]}}, allow=[net.b.place]), profile="shop"
    ) as box:
        assert "stored: undefined" in box.browser.open(net.b.url).observe().text
        assert (sent(net.b), net.a.connections) == ("", 0)
        assert "stored: dark" in box.browser.open(net.a.url).observe().text
        assert [(each.target, sent(net.a)) for each in net.a.seen] == [("/", f"sid={SESSION}")]
        assert (len(box.browser.pages()), box.refusals()) == (2, [])


def test_a_domains_cookie_goes_only_to_the_listed_host(net, save):
    below = net.site("x.a.test", "https")
    save(cookies=[cookie(".a.test", sameSite="None"), cookie("a.test", "old", expires=1)])
    with Sandbox(
        net.policy({"flow": {"share_with": ["x.a.test"]}}, allow=[below.place]), profile="shop"
    ) as box:
        box.browser.open(net.a.url).goto(below.url)
    assert (sent(net.a), sent(below)) == (f"sid={SESSION}", "")


def test_a_run_without_a_profile_starts_empty(net, save):
    save()
    for profile, theme, cookies in (("shop", "dark", f"sid={SESSION}"), (None, "undefined", "")):
        with Sandbox(net.policy(allow=[net.a.place]), profile=profile) as box:
            assert f"stored: {theme}" in box.browser.open(net.a.url).observe().text
            assert (sent(net.a), box.job.private) == (cookies, [net.a.url] if profile else [])


def test_a_pages_changes_last_for_the_run_and_no_longer(net, save):
    save()
    net.a.routes["/change"] = "<script>localStorage.theme = 'light'</script>"
    for _ in range(2):
        with Sandbox(net.policy(), profile="shop") as box:
            page = box.browser.open(net.a.url)
            assert "stored: dark" in page.observe().text
            page.goto(f"{net.a.url}/change")
            assert "stored: light" in page.goto(net.a.url).text


def test_values_are_masked_and_the_record_names_the_owner(net, save):
    save("--tenant", "acme")
    net.a.routes["/"] = (
        f"<p>{SESSION} and {TOKEN} in dark</p><script>fetch('/note', {{method: 'POST'}})</script>"
    )
    with Sandbox(net.policy(write=[net.a.place]), profile="shop", tenant="acme") as box:
        assert box.browser.open(net.a.url).observe().content == "***** and ***** in dark"
        assert [each["login"] for each in decisions(box, "allow") if each["method"] == "POST"] == [
            "acme/shop"
        ]
    (event,) = events(box, "browser.login")
    assert (event["login"], event["origins"]) == ("acme/shop", [net.a.url])
    assert not re.search(f"{SESSION}|{TOKEN}", record_text(box))


@pytest.mark.parametrize("profile", ["shop", None])
def test_its_origin_is_private_and_takes_no_script(net, save, profile):
    save()
    policy = net.policy({"browser": {"script": [net.a.url]}}, allow=[net.a.place, net.b.place])
    with Sandbox(policy, profile=profile) as box:
        page = box.browser.open(net.a.url)
        if profile:
            with pytest.raises(RefusedError, match="is signed in to"):
                page.evaluate("1 + 1")
            with pytest.raises(RefusedError, match="private data"):
                page.goto(net.b.url)
        else:
            assert page.evaluate("1 + 1") == 2
            page.goto(net.b.url)
    assert bool(net.b.seen) == (not profile)


def test_a_login_expires(net, save):
    save("--expires", "1ms", name="brief")
    save("--expires", "1h")
    listed = json.loads(cli("profile", "list", "--json").stdout)
    assert [(each["name"], each["expired"]) for each in listed] == [("brief", True), ("shop", False)]
    assert listed[1]["expires"] == pytest.approx(time.time() + 3600, abs=60)
    with pytest.raises(UsageError, match="has expired"), Sandbox(net.policy(), profile="brief") as box:
        box.browser.open(net.a.url)
    assert not net.a.seen
    with Sandbox(net.policy(), profile="shop") as box:
        assert box.browser.open(net.a.url).status == 200


def test_a_login_is_one_tenants(net, save, state):
    save("--tenant", "acme")

    def opened(tenant):
        with Sandbox(net.policy(), profile="shop", tenant=tenant) as box:
            return box.browser.open(net.a.url).status

    for tenant, said in (
        (None, "has no saved login"),
        ("rival", "has no saved"),
        ("x/../acme", "cannot name"),
    ):
        with pytest.raises(UsageError, match=said):
            opened(tenant)
    (state / "logins/rival").symlink_to("acme")
    with pytest.raises(RecordError, match="another tenant"):
        opened("rival")
    assert not net.a.seen
    assert opened("acme") == 200


def test_it_is_stored_owner_only_listed_without_values_and_removed(net, save, state):
    save(origin=net.a.url.upper() + "/")
    file = state / "logins/default/shop.json"
    assert [path.stat().st_mode & 0o777 for path in (file, *file.parents[:2])] == [0o600, 0o700, 0o700]
    for flags in ([], ["--json"]):
        listed = cli("profile", "list", *flags).stdout
        assert (net.a.url in listed, SESSION in listed) == (True, False)
    assert cli("profile", "rm", "shop", "--tenant", "other").returncode == 2
    assert (cli("profile", "rm", "shop").returncode, list(file.parent.iterdir())) == (0, [])


@pytest.mark.parametrize(("content", "said"), [('{"format": 2}', "has format 2"), ("{", "is damaged")])
def test_an_unreadable_login_does_not_hide_the_others(save, state, content, said):
    save()
    (state / "logins/default/odd.json").write_text(content)
    result = cli("profile", "list")
    assert (said in result.stderr, "shop" in result.stdout) == (True, True)


def test_bad_input_says_why_and_saves_nothing(net, save, state, tmp_path):
    (tmp_path / "list.json").write_text("[]")
    start = ["profile", "save", "shop", "--origin", net.a.url]
    for result, said in (
        (save(name="../shop"), "cannot name a login"),
        (save(origin="a.test"), "is not an origin"),
        (save(origin=f"{net.a.url}/account"), "not a path"),
        (save(origin="https://c.test"), "no cookie or storage"),
        (save("--expires", "none"), "cannot expire"),
        (cli(*start), "either --url"),
        (cli(*start, "--import", tmp_path / "list.json"), "not a Playwright storage state"),
        (cli(*start, "--url", net.a.url), "needs a terminal"),
    ):
        assert (result.returncode, said in result.stderr) == (2, True), result.stderr
    assert not (state / "logins").exists()
    assert save().returncode == 0


def test_a_login_for_localhost_stays_from_servers_inside(save, net):
    origin = f"http://localhost:{net.plain_a.port}"
    net.plain_a.routes["/"] = "outside"
    assert save(origin=origin, cookies=[cookie("localhost")]).returncode == 0
    with Sandbox(profile="shop") as box, pytest.raises(UsageError, match="--host-port"):
        box.browser.open(origin)
    with Sandbox(profile="shop", host_port=net.plain_a.port) as box:
        box.browser.open(origin)
        assert SESSION in sent(net.plain_a)
        box.files.write("echo.py", ECHO)
        box.spawn("python3 echo.py")
        box.exec(
            "until python3 -c 'import socket; socket.create_connection((\"localhost\", 8123))'; do :; done",
            timeout=30,
        )
        assert "cookie: None" in box.browser.open("http://localhost:8123").observe().text
