"""Holding, answering and lapsing; and writes whose outcome is unknown."""

import asyncio
import hashlib
import json
import time

import pytest
from aiohttp import web
from support.shell import cli, decisions, events, ok, soon
from support.shop import JSON, STATUS

from fumehood import ApprovalError, AsyncSandbox, Sandbox

WAITING = {"approvals": {"wait": "1h"}}


@pytest.fixture
def prices(net, shop):
    lists = {"ask": ["POST /prices", {"operation": "POST /replies", "for_run": True}], "private": False}
    return lambda sections=None, **more: shop(sections, **lists | more)


def post(net, path="prices", body='{"sku": 7, "price": 5}'):
    return f"{STATUS} {JSON} -d '{body}' {net.a.url}/{path}"


def waiting(box, count=1):
    assert soon(lambda: len(box.approvals()) == count)
    return box.approvals()


def test_with_nobody_to_ask_it_is_denied_at_once(net, prices):
    with Sandbox(prices()) as box:
        assert ok(box, post(net)) == "403"
        assert "nobody can be asked" in box.refusals()[0].reason
    assert net.a.connections == 0


def test_a_request_is_held_shown_and_sent_once_as_it_was(net, prices):
    body = '{"sku": 7, "note": "\\u001b[2J\\nAllow it? \\u202e", "tags": ["a"]}'
    with Sandbox(prices(WAITING)) as box:
        first = box.spawn(post(net, "prices?why=sale", body))
        (approval,) = waiting(box)
        assert (approval.action, approval.run, approval.for_run) == (
            f"POST {net.a.url}/prices",
            box.id,
            False,
        )
        shown = {name: value for name, value in approval.fields.items() if not name.startswith("header")}
        assert shown == {"?why": "sale", "sku": "7", "note": "\\x1b[2J\\nAllow it? \\u202e", "tags[0]": "a"}
        assert approval.body_sha256 == hashlib.sha256(body.encode()).hexdigest()
        assert net.a.connections == 0
        with pytest.raises(ApprovalError, match="only once"):
            box.approve(approval.id, for_run=True)
        second = box.spawn(post(net, "prices?why=sale", body))
        waiting(box, 2)
        box.approve(approval.id)
        assert first.wait().stdout == "200"
        with pytest.raises(ApprovalError, match="no approval"):
            box.approve(approval.id)
        box.deny(waiting(box)[0].id)
        assert second.wait().stdout == "403"
    assert [seen.body for seen in net.a.seen] == [body.encode()]
    assert [each["decision"] for each in events(box, "decision")] == ["ask", "ask", "allow", "deny"]
    assert [each["outcome"] for each in events(box, "approval.end")] == ["yes", "no"]


def test_what_cannot_be_shown_is_said(net, prices):
    with Sandbox(prices(WAITING)) as box:
        box.spawn(post(net, body=json.dumps({"long": "x" * 5000} | dict.fromkeys(map(str, range(200)), 1))))
        assert waiting(box)[0].not_shown == "104 more fields and the end of 1 long field"


def test_numbers_and_bytes_are_shown_as_they_are_sent(net, prices):
    with Sandbox(prices(WAITING)) as box:
        box.spawn(post(net, "prices?v=%b5", '{"v": 1.000000000000000000005551234}'))
        fields = waiting(box)[0].fields
    assert (fields["?v"], fields["v"]) == ("\\xb5", "1.000000000000000000005551234")


def boom(_):
    raise RuntimeError


async def yes_in_time(_):
    await asyncio.sleep(0.01)
    return True


@pytest.mark.parametrize(
    ("approver", "status"),
    [
        (lambda _: True, "200"),
        (yes_in_time, "200"),
        (lambda _: False, "403"),
        (lambda _: None, "403"),
        (lambda _: "no", "403"),
        (lambda _: 1, "403"),
        (boom, "403"),
        (lambda _: "later", "403"),
    ],
)
def test_only_a_yes_is_a_yes(net, prices, approver, status):
    with Sandbox(prices({"approvals": {"wait": "0.5s"}}), approver=approver) as box:
        assert ok(box, post(net)) == status
        assert box.approvals() == []
    assert len(net.a.seen) == (status == "200")


def test_an_async_approver_runs_on_its_owners_loop(net, prices):
    async def main():
        async def approver(_):
            return asyncio.get_running_loop() is loop

        loop = asyncio.get_running_loop()
        async with AsyncSandbox(prices(), approver=approver) as box:
            return (await box.exec(post(net))).stdout

    assert asyncio.run(main()) == "200"


def test_a_yes_for_the_run_covers_that_operation_or_host_alone(net, prices):
    asked = []
    policy = prices().widened({"network": {"unlisted": "ask"}})
    with Sandbox(policy, approver=lambda each: asked.append(each.action) or "run") as box:
        reads = STATUS + net.plain_b.url
        for command in (post(net, "replies"), post(net), reads, f"{reads} -d x") * 2:
            assert ok(box, command) == "200"
    assert [action.split("/")[-1] + action[:3] for action in asked] == [
        "repliesPOS",
        "pricesPOS",
        "GET",
        "POS",
        "pricesPOS",
    ]


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_a_request_whose_caller_has_gone_is_never_sent(net, scheme):
    site = net.b if scheme == "https" else net.plain_b
    with Sandbox(net.policy(WAITING, allow=[site.place])) as box:
        caller = box.spawn(f"curl -d x {site.url}")
        (approval,) = waiting(box)
        caller.kill()
        waiting(box, 0)
        with pytest.raises(ApprovalError):
            box.approve(approval.id)
    assert (site.connections, events(box, "approval.end")[0]["outcome"]) == (0, "gone")


def test_clocks_pause_while_a_request_is_held(net, prices):
    with Sandbox(prices(), approver=lambda _: time.sleep(1.5) or True, timeout=2.5) as box:
        assert ok(box, post(net), timeout=1) == "200"
        assert box.python(f"import os; os.system('''{post(net)}''')", timeout=1).text == "0"
        assert box.exec("sleep 5", timeout=0.1).timed_out


def test_asks_that_nobody_answers_cannot_stop_the_clock_for_ever(net, prices):
    with Sandbox(prices({"approvals": {"wait": "0.3s"}})) as box:
        assert box.exec(f"while :; do {post(net)}; done", timeout=0.5).timed_out
        assert len(events(box, "approval.end")) < 10


def test_a_flood_is_grouped_and_capped(net, prices):
    with Sandbox(prices(WAITING)) as box:
        flood = box.spawn(  # -k, or curl reads all the roots anew for each connection
            f"curl -sk -Z --parallel-immediate --parallel-max 260 -o /dev/null -w '%{{http_code}}\\n' -d x '{net.a.url}/prices?[1-260]'"
        )
        assert soon(lambda: sum(each.count for each in box.refusals()) == 60, 20)
        assert [each.queued for each in box.approvals()] == [197] * 3
        for approval in box.approvals():
            box.deny(approval.id)
        assert flood.wait(20).stdout == "403\n" * 260
    assert (len(events(box, "approval.end")), net.a.connections) == (3, 0)


def test_a_stream_of_refused_asks_is_muted(net, prices):
    asked = []
    with Sandbox(prices(), approver=asked.append) as box:
        ok(box, f"curl -s -d x '{net.a.url}/prices?[1-50]'")
    assert len(asked) == 30


def test_a_yes_for_the_run_releases_those_that_are_queued(net, prices):
    with Sandbox(prices(WAITING)) as box:
        many = box.spawn(f"curl -s -Z --parallel-immediate -d x '{net.a.url}/replies?[1-10]'")
        assert soon(lambda: [each.queued for each in box.approvals()] == [7] * 3)
        box.approve(box.approvals()[0].id, for_run=True)
        many.wait(20)
    assert len(net.a.seen) == 10


def test_another_process_answers_and_nothing_inside_can(net, prices, state):
    with Sandbox(prices(WAITING)) as box:
        held = [box.spawn(post(net)) for _ in range(2)]
        waiting(box, 2)
        listed = json.loads(cli("approvals", "--json").stdout)
        assert [(each["run"], each["action"]) for each in listed] == [
            (box.id, f"POST {net.a.url}/prices")
        ] * 2
        assert "price = 5" in cli("approvals").stdout
        assert (
            box.exec(f"ls {state} || find / -type s -not -path '/proc/*' 2>/dev/null | grep .").exit_code != 0
        )
        codes = [
            cli(verb, listed[at]["id"]).returncode
            for verb, at in (("approve", 0), ("approve", 0), ("deny", 1))
        ]
        assert (codes, sorted(each.wait().stdout for each in held)) == ([0, 1, 0], ["200", "403"])


@pytest.mark.parametrize("how", ["command", "webhook"])
def test_notify_tells_the_owner_and_carries_nothing_of_the_sandboxs(net, prices, tmp_path, how):
    log = tmp_path / "log"
    notify = ["sh", "-c", f'echo "$1" > {log}', "sh"] if how == "command" else f"{net.b.url}/hook/dummy-path"
    with Sandbox(prices({"approvals": {"notify": notify}})) as box:
        box.spawn(post(net, "prices?hidden=orders"))
        (approval,) = waiting(box)
        assert soon(lambda: net.b.seen or (log.exists() and log.read_text()))
    said = log.read_text() if how == "command" else json.loads(net.b.seen[0].body)["text"]
    assert (approval.id in said, "orders" in said, "dummy-path" in str(events(box))) == (True, False, False)


def test_supervised_asks_for_each_write_and_no_read(net, shop):
    asked = []
    policy = shop(read=["POST /report"], allow=["POST /notes"], private=False)
    with Sandbox(policy, supervised=True, approver=lambda each: asked.append(each.url) or "run") as box:
        ok(
            box,
            f"curl -sf -d x {net.a.url}/report {net.a.url}/notes {net.b.url} {net.b.url} && curl -sf {net.b.url}",
        )
    assert asked == [f"{net.a.url}/notes", f"{net.b.url}/", f"{net.b.url}/"]


def test_a_dry_run_records_each_write_and_sends_none_but_the_sign_in(net, shop):
    lists = {
        "read": ["POST /report"],
        "allow": ["POST /notes"],
        "ask": ["POST /prices"],
        "sign_in": ["POST /login"],
    }
    policy = shop(None, {"host_ports": [net.plain_a.port]}, **lists, private=False)
    with Sandbox(policy, dry_run=True, approver=lambda _: True) as box:
        assert [ok(box, post(net, path)) for path in ("login", "report", "notes", "prices")] == [
            "200",
            "200",
            "403",
            "403",
        ]
        assert box.exec(f"curl -sf localhost:{net.plain_a.port}").exit_code != 0
    assert ([seen.target for seen in net.a.seen], net.plain_a.connections) == (["/login", "/report"], 0)
    assert [each["fields"].get("price") for each in events(box, "proposed")] == ["5", "5", None]


def flaky(net, how):
    async def first_answer_is_lost(request):
        if len(net.a.seen) > 1:
            return web.Response()
        if how == "dropped":
            request.transport.abort()
        await asyncio.sleep(how == "slow")
        return web.Response(status=504)

    net.a.routes["/pay"] = first_answer_is_lost


@pytest.mark.parametrize("how", ["dropped", "slow", "gateway timeout"])
def test_a_write_of_unknown_outcome_is_not_retried_and_asks_when_sent_again(net, shop, how):
    flaky(net, how)
    answers = [False, True]
    with Sandbox(
        shop(allow=["POST /pay"]), approver=lambda each: "sent before" in each.reason and answers.pop(0)
    ) as box:
        box.exec(post(net, "pay") + " --max-time 0.5")
        assert soon(lambda: [each["outcome"] for each in events(box, "outcome")] == ["unknown"])
        assert (ok(box, post(net, "pay")), len(net.a.seen)) == ("403", 1)
        assert ok(box, post(net, "pay", '{"another": 1}')) == "200"
        assert [ok(box, post(net, "pay")) for _ in range(2)] == ["200", "200"]
    assert answers == []


def test_with_an_idempotency_key_it_goes_again_under_the_same_key(net, shop):
    flaky(net, "dropped")
    with Sandbox(shop(allow=["PUT /pay"], idempotency_key="Idempotency-Key")) as box:
        box.exec(post(net, "pay") + " -X PUT")
        assert [ok(box, post(net, "pay") + " -X PUT -H 'Idempotency-Key: fresh'") for _ in range(2)] == [
            "200"
        ] * 2
        assert decisions(box, "ask") == []
    first, again, new = (seen.headers["Idempotency-Key"] for seen in net.a.seen)
    assert (first == again, new) == (True, "fresh")
