"""Progress, cancelling, and calls that are sent again."""

import asyncio
import contextlib

import pytest
from support.mcp import (
    Raw,
    both_eras,
    over_http,
    over_stdio,
    running,
    until,
    use,
)

from fumehood.mcp import server

COUNTED = "echo ran >> count; until [ -e go ]; do sleep 0.02; done; wc -l < count; touch ended"


async def break_midway(raw, box):
    first = asyncio.create_task(raw.call("run_command", command=COUNTED))
    await box.start()
    await until(lambda: box.files.exists("count"))
    first.cancel()
    await asyncio.wait([first])


@both_eras
@pytest.mark.parametrize("ends_first", [False, True])
def test_a_call_sent_again_after_a_broken_stream_runs_once(mode, ends_first, monkeypatch):
    monkeypatch.setattr(server, "GRACE_SECONDS", 100)

    async def main():
        async with running() as (url, box), Raw(url) as raw:
            await raw.begin(mode)
            await break_midway(raw, box)
            if ends_first:
                await box.exec("touch go; until [ -e ended ]; do sleep 0.02; done; sleep 0.2")
            again = asyncio.create_task(raw.call("run_command", command=COUNTED))
            await box.exec("sleep 0.2; touch go")
            assert "\n1\n" in await again and "did not run again" in again.result()
            assert "\n2\n" in await raw.call("run_command", command=COUNTED)

    asyncio.run(main())


def test_a_broken_call_that_does_not_come_again_in_time_is_stopped_and_not_repeated(monkeypatch):
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.05)

    async def main():
        async with running() as (url, box), Raw(url) as raw:
            await raw.begin("auto")
            await break_midway(raw, box)
            await until(lambda: has_no_shell(box))
            assert "was stopped" in await raw.call("run_command", command=COUNTED)
            assert await box.files.read_text("count") == "ran\n"

    asyncio.run(main())


async def has_no_shell(box):
    return (
        "sh\n"
        not in (
            await box.exec(["find", "/proc", "-maxdepth", "2", "-name", "comm", "-exec", "cat", "{}", "+"])
        ).stdout
    )


def test_a_reply_lost_unnoticed_is_known_by_its_key_or_its_id():
    async def main():
        async with running() as (url, _), Raw(url) as modern, Raw(url) as legacy:
            count = {"command": "echo >> count; wc -l < count"}
            await modern.begin("auto")
            for key, runs in (("a", 1), ("a", 1), ("b", 2)):
                modern.headers["Idempotency-Key"] = key
                assert f"\n{runs}\n" in await modern.call("run_command", **count)
            await legacy.begin("legacy")
            for legacy.number, runs in ((5, 3), (5, 3), (6, 4)):
                assert f"\n{runs}\n" in await legacy.call("run_command", **count)

    asyncio.run(main())


@both_eras
@pytest.mark.parametrize("transport", [pytest.param("stdio", marks=pytest.mark.big), "http"])
def test_a_long_call_reports_progress_and_can_be_cancelled(mode, transport, project, monkeypatch):
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.05)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            if transport == "http":
                url, _ = await stack.enter_async_context(running())
            connection = over_http(url, mode=mode) if transport == "http" else over_stdio(mode=mode)
            client, heard = await stack.enter_async_context(connection), asyncio.Event()

            async def progress(_, total, message):
                if message == "compiling":
                    heard.set()

            async def sleeps():
                return "sleep" in await use(client, "run_command", command="cat /proc/*/comm")

            command = {"command": "echo compiling; sleep 100"}
            call = asyncio.create_task(client.call_tool("run_command", command, progress_callback=progress))
            await heard.wait()
            assert await sleeps()
            call.cancel()
            async with asyncio.timeout(60):
                while await sleeps():
                    await asyncio.sleep(0.02)

    asyncio.run(main())
