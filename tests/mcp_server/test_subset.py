"""A subset of the tools, on a pair of streams, for a client that is not trusted."""

import asyncio
import contextlib
import json

from support.shell import CANARY, write

from fumehood import AsyncSandbox
from fumehood.mcp.streams import serve_streams
from fumehood.workflows.tools import BROWSER

ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
}


class Wire:
    def __init__(self):
        self.up, self.down, self.count = asyncio.Queue(), asyncio.Queue(), 0

    async def ask(self, method, **params):
        self.count += 1
        message = {
            "jsonrpc": "2.0",
            "id": self.count,
            "method": method,
            "params": params | {"_meta": ENVELOPE},
        }
        line = json.dumps(message).encode() + b"\r\n"
        for piece in (line[:9], line[9:]):
            self.up.put_nowait(piece)
        while (reply := json.loads(await self.down.get())).get("id") != message["id"]:
            assert "method" not in reply
        return reply.get("result") or reply["error"]

    async def call(self, name, **arguments):
        return await self.ask("tools/call", name=name, arguments=arguments)


@contextlib.asynccontextmanager
async def served(policy=None, **options):
    async with AsyncSandbox(policy, **options) as box:
        wire = Wire()
        wire.box = box
        wire.serving = asyncio.create_task(serve_streams(box, BROWSER, wire.up.get, wire.down.put))
        yield wire
        wire.up.put_nowait(b"")
        await wire.serving
        assert box.is_open


def test_only_the_chosen_tools_are_there(tmp_path, net):
    outside = write(tmp_path, {"outside.txt": CANARY}) / "outside.txt"
    net.a.routes["/"] = "<h1>Hello</h1>"

    async def main():
        async with served(net.policy(allow=[net.a.place])) as wire:
            tools = (await wire.ask("tools/list"))["tools"]
            assert [each["name"] for each in tools] == [each.name for each in BROWSER]
            assert "# Hello" in (await wire.call("read_page", url=net.a.url))["content"][0]["text"]
            for unknown in (
                await wire.call("run_command", command="touch made"),
                await wire.call("read_file", path=str(outside)),
            ):
                assert unknown["code"] == -32602 and "the tools are read_page" in unknown["message"]
            refused = await wire.call("read_page", url=f"file://{outside}")
            assert refused["isError"] and CANARY not in str(refused)
            assert (await wire.ask("resources/read", uri=f"file://{outside}"))["code"] == -32601
            assert not await wire.box.files.exists("made")

    asyncio.run(main())


def test_its_client_neither_hears_of_an_approval_nor_answers_one(net):
    async def main():
        asked = asyncio.Queue()

        async def approver(approval):
            asked.put_nowait(approval.id)
            return "later"

        async with served(net.policy(unlisted="ask"), approver=approver) as wire:
            await wire.box.spawn(f"curl -s {net.a.url}")
            approval = await asked.get()
            yes = {approval: {"action": "accept", "content": {"allow": "yes, once"}}}
            for state in ({}, {"requestState": approval}):
                reply = await wire.ask("tools/call", name="browser_observe", inputResponses=yes, **state)
                assert reply["isError"] and approval not in str(reply)
            assert [each.id for each in await wire.box.approvals()] == [approval] and not net.a.seen
            await wire.box.approve(approval)
            while not net.a.seen:
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_bad_lines_are_survived_and_an_endless_one_ends_the_service():
    async def main():
        async with served() as wire:
            wire.up.put_nowait(b'\xff\xfe\n\n[]\n{"id": "x", "method": 5}\n' + b"[" * 100_000 + b"\n")
            assert (await wire.ask("tools/list"))["tools"]
            for _ in range(5):
                wire.up.put_nowait(b"x" * (1 << 20))
            await wire.serving

    asyncio.run(main())
