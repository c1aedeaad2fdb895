"""`fumehood mcp` in a process of its own, driven by the official client."""

import asyncio
import json
import os
import subprocess

import pytest
from support.devserver import APP, ref
from support.mcp import (
    REVISIONS,
    TOKEN,
    Raw,
    both_eras,
    http_process,
    over_http,
    over_stdio,
    running,
    use,
)
from support.shell import FUMEHOOD, cli, write


async def click_through(client, mode):
    assert client.protocol_version == REVISIONS[mode]
    await use(client, "write_file", path="app.py", content=APP)
    await use(client, "run_command", command="python3 app.py", background=True, port=8000)
    page = await use(client, "browser_open", url="http://localhost:8000")
    page = await use(client, "browser_act", action="click", ref=ref(page, "Guest book"))
    await use(client, "browser_act", action="fill", ref=ref(page, "Name"), text="Ada")
    assert "Thank you, Ada" in await use(client, "browser_act", action="click", ref=ref(page, "Sign"))
    assert (await client.call_tool("browser_screenshot", {})).content[1].mime_type == "image/png"
    assert "+Ada" in await use(client, "changes")


@both_eras
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_client_starts_a_dev_server_and_clicks_through_it(project, state, transport, mode):
    async def main(connection):
        async with connection as client:
            await click_through(client, mode)

    if transport == "stdio":
        asyncio.run(main(over_stdio(mode=mode)))
    else:
        with http_process() as (url, token):
            asyncio.run(main(over_http(url, token, mode=mode)))
    assert not (project / "names.txt").exists()
    assert cli("apply", "last").returncode == 0 and (project / "names.txt").read_text() == "Ada\n"


@pytest.mark.parametrize("revision", ["2024-11-05", "2025-03-26", "2025-06-18"])
def test_the_oldest_revisions(revision):
    async def main():
        async with running() as (url, _), Raw(url) as raw:
            hello = {
                "protocolVersion": revision,
                "capabilities": {},
                "clientInfo": {"name": "t", "version": "1"},
            }
            assert (await raw.initialize(hello))["protocolVersion"] == revision
            assert "42" in await raw.call("run_python", code="6 * 7")

    asyncio.run(main())


def test_http_needs_the_token_and_this_machines_name():
    async def main():
        async with running() as (url, _), Raw(url) as raw:
            await raw.begin("auto")
            message = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": raw.envelope}
            for headers, status in (
                ({}, 200),
                ({"Authorization": ""}, 401),
                ({"Authorization": "Bearer"}, 401),
                ({"Authorization": f"Bearer {TOKEN}x"}, 401),
                ({"Authorization": "Bearer é".encode()}, 401),
                ({"Authorization": f"Basic {TOKEN}"}, 401),
                ({"Origin": "https://b.test"}, 403),
                ({"Host": "b.test"}, 421),
            ):
                reply = await raw.post(url, json=message, headers={"Mcp-Method": "tools/list"} | headers)
                assert reply.status_code == status

    asyncio.run(main())


def test_a_stopped_sandbox_is_not_replaced(project):
    async def main():
        async with running() as (url, box), over_http(url) as client:
            await use(client, "run_command", command="true")
            await box.stop()
            result = await client.call_tool("run_command", {"command": "true"})
            assert result.is_error and "restart this server" in result.content[0].text

    asyncio.run(main())


def test_a_start_that_fails_is_told_and_tried_again(tmp_path, state):
    async def main():
        async with over_stdio("--workspace", str(tmp_path / "late"), "--tools", "files,run_python") as client:
            names = {each.name for each in (await client.list_tools()).tools}
            assert {"read_file", "run_python"} < names and "run_command" not in names
            assert "could not start" in (await client.call_tool("list_files", {})).content[0].text
            assert cli("runs", "list", "--json").stdout.strip() == "[]"
            write(tmp_path, {"late/a.txt": ""})
            assert "a.txt" in await use(client, "list_files")

    asyncio.run(main())


def test_bad_options_are_refused_before_serving(project):
    assert "choose from" in cli("mcp", "--tools", "shell").stderr
    assert "16 to 512" in cli("mcp", "--http", "0", env=os.environ | {"FUMEHOOD_MCP_TOKEN": ""}).stderr
    write(project, {"fumehood.toml": "[browser]\ncontrols = true\n"})
    refused = cli("mcp")
    assert refused.returncode == 2 and "raw browser controls" in refused.stderr and not refused.stdout


def test_a_signal_keeps_the_work_and_the_next_server_can_resume_it(project, state):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    call = {"name": "run_command", "arguments": {"command": "echo kept > new.txt; echo begun; sleep 100"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call | {"_meta": {"progressToken": 1}}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FUMEHOOD, "mcp"], text=True, **pipes) as server:
        print(
            *(json.dumps({"jsonrpc": "2.0"} | each) for each in messages),
            sep="\n",
            file=server.stdin,
            flush=True,
        )
        assert any(json.loads(line).get("params", {}).get("message") == "begun" for line in server.stdout)
        server.terminate()
        assert server.wait() == 0 and "1 file changed" in server.stderr.read()

    async def main():
        async with over_stdio("--resume", "last") as client:
            assert "kept" in await use(client, "read_file", path="new.txt")

    asyncio.run(main())
