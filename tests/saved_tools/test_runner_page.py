"""Runs on a page in the owner's browser, whose tab may close at any moment."""

import asyncio
import collections
import json
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest
from aiohttp import web
from playwright.sync_api import expect
from support.shell import events, record_text, soon
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fumehood import Sandbox, UsageError
from fumehood.dashboard.app import Dashboard

RUNS = int(os.environ.get("FUMEHOOD_TEST_TOOL_RUNS", "30"))  # the long form is 200
PAGE = {"runner": "page"}
FOR_EVER = "await new Promise(() => {})"


@pytest.fixture
def pool(opened):
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)  # the sandbox's end ends what is left


def test_the_page_takes_runs_and_says_how_it_stands(opened, open_runner, net, pool):
    box, tools, run = opened(PAGE)
    queued = pool.submit(run, "return (await api.call('shop', 'GET /')).status")
    assert soon(lambda: events(box, "saved_tool.queued"), 60)
    tab = open_runner(tools)
    assert (queued.result(60).value, queued.result().runner) == (200, "page")
    expect(tab.get_by_role("listitem")).to_contain_text("trial@1ended")
    spinning = pool.submit(run, "await api.call('shop', 'GET /spin'); for (;;);")
    assert soon(lambda: len(net.a.seen) == 2, 60)
    tools.stop()
    assert spinning.result(60).status == "stopped" and run("return 1").ok
    expect(tab.locator("iframe")).to_have_count(0)
    token = urlsplit(tools.runner_url()).fragment
    box.close()
    expect(tab.get_by_role("status")).to_contain_text("The run has ended")
    assert not events(box, "browser.start") and token not in record_text(box)


def test_only_its_own_page_with_the_token_is_given_runs_and_it_cannot_approve(opened, open_runner, pool):
    box, tools, run = opened(PAGE, approver=lambda _: "later")
    url = urlsplit(tools.runner_url())
    here, ours = f"http://127.0.0.1:{url.port}", {"Host": url.netloc}
    assert [httpx2.get(here, headers=each).status_code for each in ({}, ours)] == [403, 200]
    assert httpx2.get(f"{here}/api/overview", headers=ours).status_code == 403
    with pytest.raises(InvalidStatus), socket.create_connection(("127.0.0.1", url.port)) as sock:
        connect(f"ws://{url.netloc}/socket", sock=sock, origin=here).close()
    with Sandbox(host_port=[url.port]) as other:
        assert other.exec(["curl", "-s", here]).exit_code
        assert "fumehood itself listens" in other.refusals()[0].reason
    tab = open_runner(tools)
    held = pool.submit(run, "await api.call('shop', 'POST /prices')")
    assert soon(box.approvals, 60)
    with Dashboard() as dashboard:
        answer = f"{dashboard.address}/api/runs/{box.id}/approvals/{box.approvals()[0].id}"
        assert (
            tab.evaluate("(url) => fetch(url, {mode: 'no-cors'}).catch(() => 'blocked')", answer) == "blocked"
        )
        statuses = [
            httpx2.post(
                answer, json={"answer": "yes"}, headers={"Authorization": f"Bearer {each}"}
            ).status_code
            for each in (url.fragment, dashboard.token)
        ]
    assert statuses == [401, 200] and held.result(60).ok
    tab.goto(f"http://{url.netloc}/#wrong")
    tab.reload()
    expect(tab.get_by_role("status")).to_contain_text("The token is wrong")


@pytest.mark.parametrize("fallback", [True, False])
def test_a_run_that_has_not_written_falls_back_only_if_the_policy_lets_it(
    opened, open_runner, net, pool, fallback
):
    box, tools, run = opened(PAGE | {"fallback": fallback, "wait": 0.1}, approver=lambda _: "later")
    tab = open_runner(tools)
    running = pool.submit(run, "await api.call('shop', 'POST /prices')")
    first = soon(box.approvals, 60) and box.approvals()[0].id
    tab.close()
    if fallback:
        assert soon(lambda: [each for each in box.approvals() if each.id != first], 60)
        (second,) = box.approvals()
        box.approve(second.id)
    result = running.result(60)
    assert (result.status, result.runner) == (("done", "sandbox") if fallback else ("unclaimed", "page"))
    assert len(net.a.seen) == len(events(box, "browser.start")) == fallback
    assert soon(lambda: not box.approvals())


def test_a_run_that_has_written_is_reported_and_not_repeated(opened, open_runner, net, pool):
    _, tools, run = opened(PAGE | {"fallback": True})
    tab = open_runner(tools)
    running = pool.submit(run, f"await api.call('shop', 'POST /notes'); {FOR_EVER}")
    assert soon(lambda: net.a.seen, 60)
    tab.close()
    result = running.result(60)
    assert (result.status, result.attempts, len(net.a.seen)) == ("interrupted", 1, 1)
    assert [str(each) for each in result.writes] == [f"POST {net.a.url}/notes (answered 200)"]


def test_there_is_no_page_unless_the_policy_chooses_it(opened):
    with pytest.raises(UsageError, match='runner = "page"'):
        opened()[1].runner_url()


def test_with_tabs_closed_at_random_no_run_is_lost_and_no_write_repeated(opened, open_runner, net, pool):
    async def slowly(_):
        await asyncio.sleep(delays.uniform(0, 0.1))
        return web.Response()

    chance, delays = random.Random(9), random.Random(4)
    net.a.routes |= {"/before": slowly, "/notes": slowly, "/after": slowly}
    _, tools, _ = opened(PAGE)
    tools.save(
        "note",
        """await api.call("shop", "GET /before");
        if (args.writes) await api.call("shop", "POST /notes", { json: args.number });
        await api.call("shop", "GET /after");
        return args.number;""",
    )
    writes = [chance.random() < 0.7 for _ in range(RUNS)]
    runs = [pool.submit(tools.run, "note", {"number": at, "writes": each}) for at, each in enumerate(writes)]
    tabs, closed = [], 0
    while not all(each.done() for each in runs):
        tabs += [open_runner(tools) for _ in range(chance.randint(1, 2) - len(tabs))]
        # By the server's count and not by the clock, so that a slow machine still makes progress.
        goal = len(net.a.seen) + chance.randint(1, 24)
        assert soon(lambda goal=goal: len(net.a.seen) >= goal or all(each.done() for each in runs), 60)
        tabs.pop(chance.randrange(len(tabs))).close()
        closed += 1
    results = [each.result() for each in runs]
    written = collections.Counter(json.loads(each.body) for each in net.a.seen if each.method == "POST")
    for number, result in enumerate(results):
        assert written[number] == len(result.writes) == writes[number], result
        assert result.value == number if result.ok else result.status == "interrupted" and writes[number], (
            result
        )
    interrupted, again = sum(not each.ok for each in results), sum(each.attempts > 1 for each in results)
    print(
        f"{RUNS} runs, {closed} tabs closed, {again} run again, {interrupted} interrupted, {written.total()} writes"
    )
    assert interrupted or again
