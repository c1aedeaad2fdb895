"""Real servers for the official MCP client, and a bare client."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from fumehood import AsyncSandbox
from fumehood.mcp import http
from fumehood.mcp.bench import OwnersBench
from fumehood.workflows.tools import STANDARD
from support.shell import FUMEHOOD

TOKEN = "dummy-token-0123456789"
REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
both_eras = pytest.mark.parametrize("mode", REVISIONS)


@contextlib.contextmanager
def http_process(*options):
    process = subprocess.Popen([*FUMEHOOD, "mcp", "--http", "0", *options], stderr=subprocess.PIPE, text=True)
    try:
        url, place = re.search(r"at (\S+) with .* in (.+)", process.stderr.readline()).groups()
        with open(place) as file:
            yield url, file.read()
    finally:
        process.send_signal(signal.SIGTERM)
        said = process.communicate()[1]
    assert process.returncode == 0 and "Traceback" not in said, said


@contextlib.asynccontextmanager
async def over_http(url, token=TOKEN, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=120) as web,
        Client(streamable_http_client(url, http_client=web), **options) as client,
    ):
        yield client


def over_stdio(*arguments, **options):
    command = StdioServerParameters(
        command=FUMEHOOD[0], args=[*FUMEHOOD[1:], "mcp", *arguments], env=dict(os.environ)
    )
    return Client(command, **options)


@contextlib.asynccontextmanager
async def running(policy=None, tools=STANDARD, **options):
    """The HTTP server on this loop, which saves starting Python again."""
    bench = OwnersBench(lambda: AsyncSandbox(policy, approver=lambda _: "later"), tools, **options)
    with http.listen(0) as listener:
        serving = asyncio.create_task(http.serve_http(bench, listener, TOKEN))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", bench.toolbox.box
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            await bench.close()


async def use(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.content[0].text


async def until(condition):
    async with asyncio.timeout(60):
        while not (met := await condition()):
            await asyncio.sleep(0.02)
    return met


class Raw(httpx2.AsyncClient):
    """A client whose streams a test can break."""

    def __init__(self, url):
        accept = "application/json, text/event-stream"
        super().__init__(headers={"Authorization": f"Bearer {TOKEN}", "Accept": accept}, timeout=120)
        self.url, self.number, self.envelope = url, 0, {}

    async def begin(self, mode):
        if mode == "legacy":
            hello = {
                "protocolVersion": "2025-11-25",
                "capabilities": {},
                "clientInfo": {"name": "t", "version": "1"},
            }
            return await self.initialize(hello)
        self.headers |= {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call"}
        prefix = "io.modelcontextprotocol/"
        self.envelope = {
            "_meta": {f"{prefix}protocolVersion": "2026-07-28", f"{prefix}clientCapabilities": {}}
        }
        return None

    async def initialize(self, hello):
        result = await self.ask("initialize", hello)
        await self.post(self.url, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        return result

    async def ask(self, method, params):
        self.number += 1
        message = {"jsonrpc": "2.0", "id": self.number, "method": method, "params": params | self.envelope}
        reply = await self.post(self.url, json=message, headers={"Mcp-Name": params.get("name", "")})
        if session := reply.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        return json.loads(reply.text.rpartition("data: ")[2])["result"]

    async def call(self, tool, **arguments):
        return (await self.ask("tools/call", {"name": tool, "arguments": arguments}))["content"][0]["text"]


def person(*answers):
    """Answers each form with the next of these: an action, or a choice."""
    left, seen = list(answers), []

    async def answer(_, form):
        seen.append(form.message)
        if (word := left.pop(0)) in ("decline", "cancel", "accept"):
            return types.ElicitResult(action=word)
        return types.ElicitResult(action="accept", content={"allow": word})

    return answer, seen
