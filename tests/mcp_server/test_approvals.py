"""Approvals, by the client's forms and by the command line."""

import asyncio
import re

import pytest
from support.mcp import (
    Raw,
    both_eras,
    over_http,
    person,
    running,
    use,
)
from support.shell import cli, events

from fumehood.mcp import attendance


@both_eras
def test_approvals_by_elicitation(net, mode):
    answer, seen = person("yes, once", "no", "decline", "yes, for the rest of the run")

    async def main():
        async with (
            running(net.policy(allow=[net.a.place])) as (url, box),
            over_http(url, mode=mode, elicitation_callback=answer) as client,
        ):
            for sent in (1, 1, 1, 2, 3):
                await use(client, "run_command", command=f"echo >> count; curl -s -d price=7 {net.a.url}/set")
                assert len(net.a.seen) == sent
            assert await box.files.read_text("count") == "\n" * 5
        return box

    ends = events(asyncio.run(main()), "approval.end")
    assert [each["outcome"] for each in ends] == ["yes", "no", "no", "run"] and ends[0]["by"] == "MCP client"
    assert len(seen) == 4 and "price = 7" in seen[0] and f"POST {net.a.url}/set" in seen[0]


@both_eras
def test_a_background_commands_approval_comes_with_the_next_call(net, mode):
    async def main():
        async with (
            running(net.policy(allow=[net.a.place])) as (url, _),
            over_http(url, mode=mode, elicitation_callback=person("yes, once")[0]) as client,
        ):
            await use(client, "run_command", command=f"read go; curl -s -d x {net.a.url}", background=True)
            assert "a.test POST" in await use(client, "check_command", id=1, input="\n", wait=60)

    asyncio.run(main())
    assert len(net.a.seen) == 1


@pytest.mark.parametrize("form", [None, "cancel", "accept", "turned off"])
def test_with_no_answer_from_the_client_the_command_line_answers(net, form, monkeypatch):
    monkeypatch.setattr(attendance, "PATIENCE_SECONDS", 0.2)
    answer = form and person("yes, once" if form == "turned off" else form)[0]
    post = {"command": f"curl -s -d x {net.a.url}"}

    async def main():
        async with (
            running(net.policy(allow=[net.a.place]), elicits=form != "turned off") as (url, _),
            over_http(url, elicitation_callback=answer) as client,
        ):
            (approval,) = re.findall(r"fumehood approve (\w+)", await use(client, "run_command", **post))
            assert not net.a.seen
            assert (await asyncio.to_thread(cli, "approve", approval)).returncode == 0
            assert "a.test POST" in await use(client, "run_command", **post)

    asyncio.run(main())
    assert len(net.a.seen) == 1


def test_an_answer_is_used_once_and_only_for_the_call_that_asked(net):
    async def main():
        async with running(net.policy(allow=[net.a.place])) as (url, box), Raw(url) as raw:
            await raw.begin("auto")
            raw.envelope["_meta"]["io.modelcontextprotocol/clientCapabilities"] = {"elicitation": {}}
            post = {"name": "run_command", "arguments": {"command": f"curl -s -d x {net.a.url}"}}
            asked = await raw.ask("tools/call", post)
            yes = {"action": "accept", "content": {"allow": "yes, once"}}
            answers = {"inputResponses": dict.fromkeys(asked["inputRequests"], yes)}
            state = {"requestState": asked["requestState"]}
            assert (await raw.ask("tools/call", post | answers | {"requestState": "made up"}))["isError"]
            assert (await raw.ask("tools/call", {"name": "list_files"} | answers | state))["isError"]
            await raw.ask("tools/call", {"name": "list_files"} | answers)
            assert await box.approvals() and not net.a.seen
            for _ in range(2):
                assert "a.test POST" in str(await raw.ask("tools/call", post | answers | state))
            assert "inputRequests" in await raw.ask("tools/call", post | answers)

    asyncio.run(main())
    assert len(net.a.seen) == 1
