"""The printed set-ups, given to the real clients. Only the model is scripted."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import tomllib

import pytest
from support.mcp import http_process
from support.providers import Providers
from support.shell import cli, write

from fumehood.mcp.clients import CLIENTS, Launch

COMMAND = {"command": "echo $((6 * 7))th > made.txt; cat made.txt"}
HARMLESS = {
    "DeferredToolPlaceholder",
    "apply_patch",  # which cannot write
    "clock__curr_time",
    "goals__create_goal",
    "goals__get_goal",
    "goals__update_goal",
    "list_mcp_resources",
    "list_mcp_resource_templates",
    "message_user__request_user_input",
    "read_mcp_resource",
}


def test_a_set_up_keeps_its_options_and_imports_nothing_of_the_project(project, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    policy = '[secrets.KEY]\nenv = "SHOP_KEY"\n'
    write(project, {"my policy.toml": policy, "click.py": "open('imported', 'w')", "empty/.keep": ""})
    options = ["--policy", "../my policy.toml", "--workspace", "..", "--allow", "a.test", "--supervised"]
    printed = cli("mcp", "--print-config", "codex", *options, cwd=project / "empty").stdout
    server = tomllib.loads(printed)["mcp_servers"]["fumehood"]
    assert server["args"][-7:] == [
        "--policy",
        f"{project}/my policy.toml",
        "--workspace",
        str(project),
        *options[4:],
    ]
    assert sorted(server["env_vars"]) == ["FUMEHOOD_HOME", "HTTPS_PROXY", "SHOP_KEY"]
    subprocess.run([server["command"], *server["args"]], stdin=subprocess.DEVNULL, check=True)
    assert not (project / "imported").exists()


@pytest.mark.parametrize("client", ["claude", "codex", "opencode", "cursor", "other"])
def test_a_set_up_for_http_names_the_token_and_does_not_hold_it(client):
    text = "".join(piece.text for piece in CLIENTS[client](Launch([], [], "http://127.0.0.1:9/mcp")))
    assert "FUMEHOOD_MCP_TOKEN" in text and "http://127.0.0.1:9/mcp" in text


def claude(printed, home, url):
    steps = [("mcp__fumehood__run_command", COMMAND), ("Bash", {"command": "touch outside.txt"})]
    return [*shlex.split(printed), "--print", "Go"], {"ANTHROPIC_BASE_URL": url}, steps


def opencode(printed, home, url):
    own = {
        "enabled_providers": ["anthropic"],
        "provider": {"anthropic": {"options": {"baseURL": f"{url}/v1"}}},
    }
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}  # or it would go to npm
    files = {
        "opencode.json": json.dumps(own),
        "node_modules/.keep": "",
        "package-lock.json": json.dumps(lock),
    }
    write(home / ".config/opencode", files)
    write(".", {"opencode.json": printed})
    steps = [
        ("fumehood_run_command", COMMAND),
        ("bash", {"command": "touch outside.txt", "description": "Touch"}),
    ]
    return ["opencode", "run", "Go"], {"OPENCODE_DISABLE_MODELS_FETCH": "1"}, steps


def codex(printed, home, url):
    own = f'openai_base_url = "{url}/v1"\n[features]\nenable_request_compression = false\ndaemon_auto_start = false\n'
    write(home / ".codex", {"config.toml": own, "fumehood.config.toml": printed})
    calls = {
        "mcp__fumehood__run_command": COMMAND,
        "exec_command": {"cmd": "touch outside.txt"},
        "apply_patch": "*** Begin Patch\n*** Add File: outside.txt\n+x\n*** End Patch",
    }
    steps = [("exec", f"text(await tools.{name}({json.dumps(given)}))") for name, given in calls.items()]
    steps.append(("exec", 'text("Within reach: " + Object.keys(tools).join(" ") + ".")'))
    return ["codex", "--profile", "fumehood", "exec", "--skip-git-repo-check", "Go"], {}, steps


@pytest.mark.big
@pytest.mark.parametrize(
    ("client", "transport"),
    [
        (claude, "stdio"),
        (claude, "http"),
        (codex, "stdio"),
        (opencode, "stdio"),
    ],
)
def test_a_real_client_works_inside_and_not_outside(client, transport, net, project, state, tmp_path):
    model, home = Providers(net), write(tmp_path / "home", {".profile": ""})
    with http_process() if transport == "http" else contextlib.nullcontext(("", "")) as (url, token):
        options = ["--http", re.findall(r"\d+", url)[-1]] if url else []
        printed = cli("mcp", "--print-config", client.__name__, *options).stdout
        argv, variables, model.steps = client(printed, home, model.url)
        variables |= dict.fromkeys(("ANTHROPIC_API_KEY", "CODEX_API_KEY"), "dummy-key-71c0a4e9b3")
        path = f"{os.environ['FUMEHOOD_TEST_HARNESSES']}/node_modules/.bin:{os.environ['PATH']}"
        variables |= {"HOME": str(home), "PWD": str(project), "PATH": path, "FUMEHOOD_MCP_TOKEN": token}
        subprocess.run(argv, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
    assert not model.steps and any("42th" in json.dumps(each.call) for each in model.calls)
    offered = {tool["name"] for each in model.calls for tool in each.call.get("tools", [])}
    if client is codex:  # its tools are a script's functions, and most are not listed in the call
        offered |= set(re.findall(r"Within reach: ([\w ]+)\.", json.dumps(model.calls[-1].call))[0].split())
    assert {name for name in offered if "fumehood" not in name} <= HARMLESS
    assert not {"made.txt", "outside.txt"} & set(os.listdir(project))
    assert "+42th" in cli("diff", "last").stdout
