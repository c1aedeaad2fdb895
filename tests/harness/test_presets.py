"""Presets, with small shell scripts in the place of the agents."""

import json
import os
import tomllib
from pathlib import Path

import pytest
from support.shell import CANARY, cli, ok, write

from fumehood import HostError, Policy, PolicyError, Sandbox, SecretError, UsageError
from fumehood.harness import Harness, channel

KEY = "dummy-key-3be1a7"
PRESETS = ".config/fumehood/harnesses"
EXAMPLE = Path(__file__).parents[2] / "examples/harnesses/claude.preset"
ECHO = '#!/bin/sh\necho "$@"; cat\n'


def install(folder, files):
    for path in write(folder, files).rglob("*"):
        path.chmod(0o755)


@pytest.fixture(autouse=True)
def programs(home, monkeypatch):
    install(home / ".local/bin", dict.fromkeys(("claude", "codex", "opencode"), ECHO))
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{os.environ['PATH']}")
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CURSOR_API_KEY"):
        monkeypatch.setenv(name, KEY)
    return home / ".local/bin"


@pytest.mark.parametrize("name", ["claude", "codex", "opencode"])
def test_the_manual_names_the_version_that_is_tested(name):
    preset = Harness(name)._core.preset
    assert f"| {preset.title} {preset.tested} |" in (EXAMPLE.parents[2] / "docs/harnesses.md").read_text()


def test_a_preset_grants_its_model_and_nothing_else(net, providers):
    harness = Harness("claude", net.policy())
    with Sandbox(harness.policy) as box:
        places = (
            "api.anthropic.com/v1/messages",
            "api.anthropic.com/v1/files",
            "api.openai.com/v1/responses",
        )
        codes = [
            ok(box, f"curl -so /dev/null -w '%{{http_code}}' --json {{}} https://{each}") for each in places
        ]
    assert codes == ["200", "403", "403"]
    assert [each.headers["x-api-key"] for each in providers.heard] == [KEY]
    assert harness.policy.network.max_tokens == 20_000_000


def test_the_model_may_see_private_data_unless_its_provider_can_pass_it_on(net, providers, project):
    searching = {
        "services": {
            "mine": {"url": "https://api.anthropic.com", "model_api": True, "provider_may": ["web_search"]}
        }
    }
    for sections, answer in (({}, "message_stop"), (searching, "holds private data")):
        with Sandbox(Harness("claude", net.policy(sections, allow=["*"]), project).policy, project) as box:
            assert answer in ok(box, "curl -s --json {} https://api.anthropic.com/v1/messages")


def test_a_policy_chooses_the_cap_and_the_keys_source_but_cannot_move_the_key(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    own = Policy(
        secrets={"ANTHROPIC_API_KEY": {"command": ["pass", "show", "key"]}},
        services={"anthropic": {"url": "https://a.test", "allow": ["POST /v1/files"]}},
        network={"max_tokens": 5},
    )
    policy = Harness("claude", own).policy
    assert (policy.network.max_tokens, policy.secrets["ANTHROPIC_API_KEY"].env) == (5, None)
    assert [each.url for each in policy.services.values() if each.has_credentials] == [
        "https://api.anthropic.com"
    ]
    assert policy.service_at("api.anthropic.com", 443)[1].allow == ()
    assert Harness("claude", own, max_tokens=9).policy.network.max_tokens == 9


def test_a_credential_file_is_used_only_when_asked_for(home, monkeypatch):
    with pytest.raises(SecretError, match=r"no sign-in at ~/\.claude/\.credentials\.json"):
        Harness("claude", subscription=True)
    write(home, {".claude/.credentials.json": json.dumps({"claudeAiOauth": {"accessToken": CANARY}})})
    assert list(Harness("claude").policy.secrets) == ["ANTHROPIC_API_KEY"]
    assert list(Harness("claude", subscription=True).policy.secrets) == ["CLAUDE_CODE_OAUTH_TOKEN"]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(SecretError, match=r"export .*ANTHROPIC_API_KEY.*--subscription"):
        Harness("claude")


@pytest.mark.parametrize("url", [f"https://me:{CANARY}@a.test", f"https://a.test/v2?key={CANARY}"])
def test_an_address_that_holds_a_key_is_refused_and_not_shown(url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    with pytest.raises(PolicyError, match="ANTHROPIC_BASE_URL") as refusal:
        Harness("claude")
    assert CANARY not in str(refusal.value)


def test_command_lines_and_files(tmp_path):
    project = write(tmp_path / 'it\'s "$browser" é', {"a": ""})
    harness = Harness("codex", workspace=project)
    with Sandbox(harness.policy, project) as box:
        assert harness.command(box, resume=True)[2:] == []  # there is nothing to go on with
        ok(box, "mkdir ~/.codex/sessions")
        assert harness.command(box, ["codex", "exec", "hi"], resume=True)[2:] == [
            "exec",
            "resume",
            "--last",
            "hi",
        ]
        assert harness.run(box, "--not a flag").stdout.endswith("sandbox exec\n--not a flag")
        assert list(tomllib.loads(ok(box, "cat ~/.codex/config.toml"))["projects"]) == [str(project)]
    with Sandbox() as box, pytest.raises(UsageError, match=r"start it with harness\.policy"):
        harness.run(box, "hi")


def test_the_command_line(project):
    done = cli("exec", "--harness", "claude", "--prompt", "fix it", "--", "--model", "x", stdin="not this")
    assert (done.returncode, done.stdout) == (0, "--dangerously-skip-permissions --print --model x\nfix it")
    assert cli("exec", "--harness", "opencode", stdin="piped").stdout == "run\npiped"
    for arguments, message in (
        (["--harness", "../claude"], "there are claude, codex, cursor, opencode"),
        (["--harness", "cursor"], "cursor-agent is not on your PATH"),
        (["--subscription"], "name one with --harness"),
    ):
        failed = cli("exec", *arguments)
        assert failed.returncode == 125 and message in failed.stderr


def test_cursors_preset_keeps_the_traded_token_outside(net, providers, home, programs):
    post = "curl -s --json {} https://api2.cursor.sh"
    script = f'#!/bin/sh\ncat "$(dirname "$0")/beside"; {post}/auth/exchange_user_api_key | rev; {post}/agent.v1.AgentService/RunSSE'
    install(home / "versions/1", {"cursor-agent": script, "beside": "its own file\n"})
    (programs / "cursor-agent").symlink_to(home / "versions/1/cursor-agent")
    providers.routes["/auth/exchange_user_api_key"] = "application/json", '{"accessToken": "dummy-traded"}'
    harness = Harness("cursor", net.policy())
    with Sandbox(harness.policy) as box:
        said = harness.run(box, "hi").stdout
    assert "its own file" in said and "placeholder" in said[::-1] and "dummy" not in said[::-1]
    assert [each.headers["authorization"] for each in providers.heard] == [
        f"Bearer {KEY}",
        "Bearer dummy-traded",
    ]
    assert "not been tested" in harness.caveats[0] and "neither counts tokens" in harness.caveats[1]
    assert Harness("claude").caveats == []
    with pytest.raises(SecretError, match="no subscription sign-in"):
        Harness("cursor", subscription=True)


def test_a_users_preset_counts_and_a_projects_does_not(home, project, monkeypatch):
    write(
        project,
        {f"{PRESETS}/claude.toml": EXAMPLE.read_text(), f"{PRESETS}/theirs.toml": 'extends = "claude"'},
    )
    assert Harness("claude", workspace=project).policy.services["anthropic"].provider_may == ()
    write(home, {f"{PRESETS}/claude.toml": "\ufeff" + EXAMPLE.read_text().replace("\n", "\r\n")})
    assert Harness("claude", workspace=project).policy.services["anthropic"].provider_may == ("web_search",)
    (home / PRESETS / "theirs.toml").symlink_to(project / PRESETS / "theirs.toml")
    with pytest.raises(PolicyError, match="part of the project"):
        Harness("theirs", workspace=project)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / ".config"))
    with pytest.raises(PolicyError, match="part of the project"):
        Harness("claude", workspace=project)


@pytest.mark.parametrize(("text", "message"), [
    ("extends = ", "not valid TOML"),
    ('extends = "nothing"', "extends must be one of"),
    ('extends = "claude"\nprogram = "x"', "unknown field `program`"),
    ('extends = "claude"\nfiles."../x" = ""', "not a path below HOME"),
    ('extends = "claude"\nservices.anthropic.url = "nowhere"', "not a URL"),
    ('extends = "claude"\nservices.anthropic.read = ["FETCH /x"]', r"mine\.toml.*not an operation"),
])  # fmt: skip
def test_a_bad_preset_is_explained(home, text, message):
    write(home, {f"{PRESETS}/mine.toml": text})
    with pytest.raises(PolicyError, match=message):
        Harness("mine")


def test_a_program_in_the_project_mounts_nothing(project, tmp_path, programs, monkeypatch):
    install(tmp_path / "other/node_modules", {"pkg/claude": ECHO})
    for folder, mounts in (
        (tmp_path / "tools", [str(tmp_path / "other/node_modules")]),
        (project / "tools", []),
    ):
        folder.mkdir()
        (folder / "claude").symlink_to(tmp_path / "other/node_modules/pkg/claude")
        monkeypatch.setenv("PATH", str(folder))
        assert [
            each.source for each in Harness("claude", workspace=project).policy.workspace.mounts
        ] == mounts
    monkeypatch.setenv("PATH", "tools")
    with pytest.raises(HostError, match="npm install"):
        Harness("claude", workspace=project)


def test_the_channel_offers_the_browser_alone_and_under_the_policy(net):
    harness = Harness("claude", net.policy(allow=[net.a.place]))
    with Sandbox(harness.policy) as box:
        assert box.exec(channel.SCRIPT, stdin="{}\n").stdout == ""  # not before the harness is set up
        harness.command(box)
        client = box.spawn(channel.SCRIPT)

        def ask(method, **params):
            client.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}) + "\n")
            return client.stdout.readline()

        ask(
            "initialize",
            protocolVersion="2025-06-18",
            capabilities={},
            clientInfo={"name": "t", "version": "1"},
        )
        names = {each["name"] for each in json.loads(ask("tools/list"))["result"]["tools"]}
        assert {name for name in names if not name.startswith("browser_")} == {"read_page"}
        assert "a.test GET" in ask("tools/call", name="read_page", arguments={"url": net.a.url})
        for url in (net.b.url, f"http://{channel.HOST}/"):
            assert "no rule allows" in ask("tools/call", name="read_page", arguments={"url": url})
        ask("tools/call", name="run_command", arguments={"command": "touch ran"})
        assert not box.files.exists("ran") and net.b.seen == []
        client.close_stdin()
        client.wait(20)
