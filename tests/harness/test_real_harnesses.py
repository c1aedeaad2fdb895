"""The real Claude Code, Codex and Opencode, with dummy keys. Only the model is scripted."""

import contextlib
import io
import json
import os
import signal
import tarfile
import zipfile

import pexpect
import pytest
from support.shell import FUMEHOOD, cli, events, record_text, write

from fumehood import Policy, Sandbox
from fumehood.harness import Harness

pytestmark = [pytest.mark.big, pytest.mark.timeout(400)]
every = pytest.mark.parametrize("name", ["claude", "codex", "opencode"])

KEY = "dummy-key-71c0a4e9b3"
VARIABLES = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY", "opencode": "ANTHROPIC_API_KEY"}
# The key is spelt backwards, so that the search does not find itself. The same search must find the placeholder.
SEARCH = f"""count() {{ (cat /proc/*/environ /proc/*/cmdline; find ~ /tmp/claude* /etc . -type f -size -2048k -exec cat {{}} +) 2>/dev/null |
grep -caFf <(echo $1 | rev); }}
echo "key: $(count {KEY[::-1]}), placeholder: $(count {"fumehood-placeholder"[::-1]} | sed 's/^[1-9].*/yes/')" > search.txt"""
FOUND = "+key: 0, placeholder: yes"
INSTALL = """npm install --prefix ~/js tiny && python3 -m pip install -q --break-system-packages --target ~/py tiny &&
(node -p 'require(process.env.HOME + "/js/node_modules/tiny")'; PYTHONPATH=~/py python3 -c 'import tiny') > installed.txt"""


def shell(name, command):
    if name == "codex":
        return (
            "exec",
            f"text(await tools.exec_command({json.dumps({'cmd': command, 'yield_time_ms': 30000})}))",
        )
    return "Bash" if name == "claude" else "bash", {"command": command, "description": "Run it"}


def edit(name, path):
    if name == "codex":
        patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-one\n+two\n*** End Patch"
        return [("exec", f"text(await tools.apply_patch({json.dumps(patch)}))")]
    if name == "claude":
        return [
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "one", "new_string": "two"}),
        ]
    return [
        ("read", {"filePath": path}),
        ("edit", {"filePath": path, "oldString": "one", "newString": "two"}),
    ]


def browse(name, url):
    if name == "codex":
        return "exec", f"text(await tools.mcp__browser__browser_open({json.dumps({'url': url})}))"
    return "mcp__browser__browser_open" if name == "claude" else "browser_browser_open", {"url": url}


def packages():
    tarball, wheel = io.BytesIO(), io.BytesIO()
    manifest = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(manifest),
            "index.js": "module.exports = 'from npm'",
        }.items():
            (member := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "print('from PyPI')")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    version = manifest | {"dist": {"tarball": "https://registry.npmjs.org/tiny/-/tiny-1.0.0.tgz"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    return {
        "/tiny": ("application/json", json.dumps(listing)),
        "/tiny/-/tiny-1.0.0.tgz": ("application/gzip", tarball.getvalue()),
        "/simple/tiny/": ("text/html", '<a href="tiny-1-py3-none-any.whl">tiny</a>'),
        "/simple/tiny/tiny-1-py3-none-any.whl": ("application/zip", wheel.getvalue()),
    }


@pytest.fixture(autouse=True)
def installed(monkeypatch, home):
    programs = os.environ["FUMEHOOD_TEST_HARNESSES"] + "/node_modules/.bin"
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")


@pytest.fixture
def key(name, monkeypatch):
    monkeypatch.setenv(VARIABLES[name], KEY)


@pytest.fixture
def start(name, net, project, tmp_path):
    write(tmp_path, {"company.toml": f'[network]\nca_files = ["{net.ca_file}"]\n'})
    return ["exec", "--policy", str(tmp_path / "company.toml"), "--harness", name]


def credentials(providers):
    return {
        each.headers.get("x-api-key") or each.headers["authorization"].removeprefix("Bearer ")
        for each in providers.calls
    }


def not_allowed():
    return [
        event.get("url", event["host"])
        for event in events("last", "decision")
        if event["decision"] != "allow"
    ]


READY = {"claude": "bypass", "codex": "YOLO", "opencode": "MCP"}


@contextlib.contextmanager
def at_a_terminal(*arguments):
    terminal = os.environ | {"TERM": "xterm-256color"}
    child = pexpect.spawn(
        FUMEHOOD[0], [*FUMEHOOD[1:], *arguments], dimensions=(40, 120), timeout=60, env=terminal
    )
    try:
        yield child
    finally:
        child.kill(signal.SIGTERM)
        child.expect(pexpect.EOF)
        child.close()


def talk_at_a_terminal(name, start, providers):
    providers.steps = [shell(name, "echo typed > note.txt"), "Finished-here."]
    with at_a_terminal(*start) as child:
        child.expect(READY[name])
        child.send("\x1b[200~Remember the walrus\x1b[201~")  # pasted
        child.expect("walrus")
        while child.expect([pexpect.TIMEOUT, "Finished-here"], timeout=1) == 0:
            child.send("\r")
        for _ in range(30):  # it saves the conversation on its way out
            child.sendintr()
            if child.expect([pexpect.TIMEOUT, "the model used"], timeout=0.3):
                break
        child.expect("1 file changed")
    assert "+typed" in cli("diff", "last").stdout
    assert [url for url in not_allowed() if "announcement_tip" not in url] == []
    providers.heard.clear()


@every
def test_after_a_talk_at_its_terminal_it_resumes_edits_installs_and_browses_with_no_key_or_approval(
    name, key, start, providers, project, state
):
    talk_at_a_terminal(name, start, providers)
    serve = "echo '<h1>Served inside</h1>' > ~/index.html; setsid python3 -m http.server -d ~ 8000 >/dev/null 2>&1 &"
    providers.routes = packages()
    providers.steps = [
        *edit(name, f"{project}/app.txt"),
        shell(name, f"{serve} {INSTALL}"),
        browse(name, "http://localhost:8000"),
        shell(name, SEARCH),
        "All done.",
    ]
    done = cli(*start, "--preset", "node", "--preset", "python", "--resume", "last", "--prompt", "-Go on")
    assert (done.returncode, providers.steps) == (0, []), done.stderr
    assert "All done." in done.stdout
    assert (project / "app.txt").read_text() == "one\n"
    patch, told = cli("diff", "last").stdout, json.dumps([each.call for each in providers.calls])
    assert all(line in patch for line in ("-one\n+two", "+from npm\n+from PyPI", FOUND)), done.stderr + patch
    assert "# Served inside" in told and "Remember the walrus" in told
    assert credentials(providers) == {KEY}
    assert KEY not in done.stdout + done.stderr + record_text("last") + told
    assert not_allowed() == []
    assert sum(event["tokens"] for event in events("last", "tokens")) == 1050 * len(providers.calls)
    assert any(each.method == "GET" for each in providers.calls) == (name == "codex")  # by WebSocket


SIGN_INS = {
    "claude": (".claude/.credentials.json", {"claudeAiOauth": {"accessToken": KEY, "refreshToken": "dummy-refresh"}}),
    "codex": (".codex/auth.json", {"tokens": {"access_token": KEY, "refresh_token": "dummy-refresh", "account_id": "dummy-account"}}),
    "opencode": (".local/share/opencode/auth.json", {"openai": {"access": KEY, "refresh": "dummy-refresh", "accountId": "dummy-account"}}),
}  # fmt: skip


@every
def test_a_subscriptions_token_stays_outside(name, start, providers, home, state):
    path, content = SIGN_INS[name]
    write(home, {path: json.dumps(content, indent=2)})
    account = {
        "id": "dummy-account",
        "workspace_backend_origin": "https://chatgpt.com",
        "account_routing_override": "NO_CONSTRAINT",
    }
    providers.routes["/backend-api/wham/accounts/check"] = (
        "application/json",
        json.dumps({"accounts": [account]}),
    )
    providers.steps = [shell(name, SEARCH), "All done."]
    done = cli(*start, "--subscription", "--prompt", "look")
    assert (done.returncode, providers.steps) == (0, []), done.stderr
    assert FOUND in cli("diff", "last").stdout
    assert credentials(providers) == {KEY}
    assert {each.headers.get("chatgpt-account-id") for each in providers.calls} == {
        None if name == "claude" else "dummy-account"
    }
    assert "dummy-refresh" not in str(providers.heard)
    assert not_allowed() == []


@pytest.mark.parametrize("name", ["claude", "codex"])  # by HTTP, and by WebSocket
def test_the_cap_ends_it_at_a_base_url_of_the_users(name, providers, project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN" if name == "claude" else "OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{providers.url}/company")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{providers.url}/company/v1")
    providers.steps = [shell(name, "true")] * 9
    harness = Harness(name, Policy(), project, max_tokens=3000)
    with Sandbox(harness.policy, project) as box:
        result = harness.run(box, "go on for ever", timeout=60)
    assert result.exit_code == 1
    assert "max_tokens is 3,000" in result.stdout + result.stderr
    assert {each.path.rpartition("/")[0] for each in providers.calls} == {"/company/v1"}
    assert 1 <= len(providers.calls) <= 4
    assert credentials(providers) == {KEY}


@pytest.mark.parametrize("name", ["claude"])
def test_its_web_search_is_refused_and_it_carries_on_also_at_a_terminal(name, key, start, providers, state):
    providers.steps = [
        ("ToolSearch", {"query": "select:WebSearch"}),
        ("WebSearch", {"query": "a secret"}),
        "Without it.",
    ]
    done = cli(*start, "--prompt", "search")
    assert (done.returncode, done.stdout) == (0, "Without it.\n"), done.stderr
    assert 'provider_may = ["web_search"]' in done.stderr
    assert "web_search_20" not in json.dumps([each.call.get("tools") for each in providers.calls])
    with at_a_terminal(*start, "--resume", "last") as child:
        child.expect("Without")
