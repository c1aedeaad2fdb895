"""The browser's policy alone holds a Worker: here no global is deleted, and the gateway would allow the server."""

import asyncio
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aiohttp import web
from support.shell import decisions, soon

from fumehood.workflows.saved_tools import workers

WALK = Path(__file__).with_name("walk.js").read_text()
IN_A_PLAIN_WORKER = """([code, args]) => new Promise((done) => {
  const source = `(async (args, api) => { ${code} })(${JSON.stringify(args)}, { call() {} }).then(postMessage)`;
  const worker = new Worker(URL.createObjectURL(new Blob([source])));
  (window.kept ??= []).push(worker);
  worker.onmessage = ({ data }) => typeof data === "object" && done(data);
})"""


@pytest.fixture
def udp():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        yield listener


@pytest.fixture
def aim(net, udp):
    return {
        "http": f"http://127.0.0.1:{net.plain_b.port}",
        "udp": f"https://127.0.0.1:{udp.getsockname()[1]}/",
        "patience": 1000,
    }


def heard(udp):
    return bool(select.select([udp], [], [], 0)[0])


def test_in_a_plain_worker_each_way_out_works(chromium, net, udp, aim):
    net.plain_b.routes["/"] = "<p>"
    with chromium.new_context() as context:
        (tab := context.new_page()).goto(aim["http"])
        report = tab.evaluate(IN_A_PLAIN_WORKER, [WALK, aim | {"do": "leave"}])
        wanted = {
            f"/{name}" for name in {*report["network"], "walk/fetch", "walk/EventSource"} - {"WebTransport"}
        }
        soon(lambda: wanted <= {each.target for each in net.plain_b.seen}, 60)
        assert wanted - {each.target for each in net.plain_b.seen} == set()
        assert soon(lambda: heard(udp), 60)
        assert (
            tab.evaluate(IN_A_PLAIN_WORKER, [WALK, aim | {"do": "look", "patience": 60_000}])
            == report["storage"]
        )


@pytest.mark.parametrize("runner", ["sandbox", "page"])
def test_in_a_tools_worker_none_does(opened, open_runner, net, udp, aim, monkeypatch, runner):
    async def hold(_):
        await released.wait()
        return web.Response()

    monkeypatch.setattr(workers, "DELETING", False)
    net.a.routes["/hold"], released = hold, asyncio.Event()
    box, tools, run = opened({"runner": runner, "timeout": 150}, host_port=[net.plain_b.port])
    if runner == "page":
        open_runner(tools)
    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(run, WALK, aim | {"do": "leave"})
        try:
            assert soon(lambda: net.a.seen or leaving.done(), 120)
            meanwhile = run(WALK, aim | {"do": "look"})
        finally:
            net.loop.call_soon_threadsafe(released.set)
    left = leaving.result()
    assert (left.status, left.runner) == ("done", runner), left.error
    # An opaque origin is no secure context, so it lacks these altogether.
    assert left.value["origin"] == "null" and set(left.value["missing"]) <= {
        "WebTransport",
        "Cache",
        "caches",
    }
    assert {"fetch", "WebSocket", "importScripts", "indexedDB.open", "Worker"} < set(left.value["walked"])
    assert meanwhile.value == run(WALK, aim | {"do": "look"}).value == []
    assert (net.plain_b.connections, heard(udp), box.refusals()) == (0, False, [])
    assert [each["url"] for each in decisions(box, "allow") if "url" in each] == [f"{net.a.url}/hold"]
