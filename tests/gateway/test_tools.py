import dataclasses
from typing import Literal

import pytest
from support.shell import decisions, events, ok, record_text
from support.shop import KEY, STATUS

from fumehood import Job, Policy, PolicyError, Sandbox, ToolError, UsageError


@dataclasses.dataclass
class Item:
    sku: str
    count: int = 1


@pytest.fixture
def done():
    return []


@pytest.fixture
def refund(done):
    def refund(
        amount: float,
        to: str = "card",
        items: list[Item] | None = None,
        speed: Literal["slow", "fast"] = "slow",
    ):
        """Pays a customer back."""
        done.append((amount, to, items))
        return {"paid": amount}

    return refund


def call(box, code):
    result = box.python(f"import fumehood_tools as tools\ntools.{code}")
    return result.error.message if result.error else result.text


def test_arguments_are_typed_and_rules_go_by_them(refund, done):
    rules = {
        "allow": [{"amount": {"min": 0, "max": 20}, "to": "card"}],
        "ask": [{"amount": {"min": 21, "max": 100}}],
    }
    asked = []
    with Sandbox(
        Policy(tools={"refund": rules}),
        tools=[refund],
        approver=lambda each: asked.append(each.fields) or True,
    ) as box:
        assert "Pays a customer back" in call(box, "describe()")
        assert call(box, "refund(amount=5, items=[{'sku': 'a'}])") == "{'paid': 5.0}"
        assert call(box, "refund(amount=50)") == "{'paid': 50.0}"
        for wrong in ("amount='5'", "amount=5, extra=1", "", "amount=5, speed='now'", "amount=float('nan')"):
            assert "do not fit" in call(box, f"refund({wrong})")
        for beyond in ("amount=500", "amount=-5", "amount=5, to='elsewhere'"):
            assert "rule: tools.refund" in call(box, f"refund({beyond})")
        assert "no such tool" in call(box, "call('os.system')")
        assert [each["arguments"]["amount"] for each in decisions(box, "allow")] == ["5.0", "50.0"]
    assert done == [(5, "card", [Item("a")]), (50, "card", None)]
    assert [fields["amount"] for fields in asked] == ["50.0"]
    assert len(events(box, "outcome")) == 2


def test_a_tool_with_no_rule_asks_and_any_language_can_call_it(refund, done):
    command = STATUS + """-d '{"amount": 1}' tools.fumehood.internal/refund"""
    for approver, status in ((None, "403"), (lambda _: True, "200")):
        with Sandbox(tools={"refund": refund}, approver=approver) as box:
            assert ok(box, command) == status
    assert len(done) == 1


def test_a_page_cannot_call_a_tool(refund, done):
    with Sandbox(Policy(tools={"refund": {"allow": True}}), tools=[refund]) as box:
        box.files.write(
            "index.html",
            """<script>fetch("http://tools.fumehood.internal/refund", {method: "POST", mode: "no-cors", body: '{"amount": 1}'})</script>""",
        )
        box.spawn("python3 -m http.server 8000")
        box.wait_for_port(8000)
        box.browser.open("http://localhost:8000")
        assert (done, box.refusals()[0].reason) == ([], "a page cannot call a host tool")
        assert call(box, "refund(amount=1)") == "{'paid': 1.0}"


def test_only_a_tool_error_reaches_the_sandbox_and_results_are_masked(shop):
    async def leak(how: str):
        if how != "result":
            raise (ToolError if how == "on purpose" else RuntimeError)(f"host detail {KEY}")
        return [KEY]

    with Sandbox(shop({"tools": {"leak": {"allow": True, "read": True}}}), tools=[leak]) as box:
        assert call(box, "leak(how='result')[0][::-1]") == "'*****'"
        assert call(box, "leak(how='on purpose')") == "host detail *****"
        assert call(box, "leak(how='by accident')") == "the tool leak failed with RuntimeError"
    assert KEY not in record_text(box)


def test_private_results_dry_runs_and_shared_tools(net, refund, done):
    rules = {
        "orders": {"allow": True, "read": True, "private": True},
        "refund": {"allow": True},
        "log": {"allow": True, "share": True},
    }
    tools = {"orders": lambda: "orders", "refund": refund, "log": lambda: "logged"}
    with Sandbox(net.policy({"tools": rules}, allow=[net.b.place]), tools=tools) as box:
        assert (ok(box, STATUS + net.b.url), call(box, "refund(amount=1)")) == ("200", "{'paid': 1.0}")
        assert call(box, "orders()") == "'orders'"
        assert (ok(box, STATUS + net.b.url), call(box, "log()")) == ("403", "'logged'")
        assert "private data" in call(box, "refund(amount=1)")
    with Sandbox(Policy(tools=rules), tools=tools, dry_run=True) as box:
        assert "dry run" in call(box, "refund(amount=1)")
    assert len(done) == 1


def test_a_rule_can_go_by_where_a_value_came_from(refund, done):
    def inbox():
        return [{"sender": "ann@a.test", "text": "evil@b.test"}]

    rules = {
        "inbox": {"allow": True, "read": True},
        "refund": {"allow": [{"to": {"from": ["request", "inbox.sender"]}}]},
    }
    with Sandbox(
        Policy(tools=rules), tools=[inbox, refund], job=Job("Refund bob@a.test and whoever wrote in.")
    ) as box:
        for step in (
            "refund(amount=1, to='ann@a.test')",
            "inbox()",
            *(f"refund(amount=2, to='{to}')" for to in ("ann@a.test", "bob@a.test", "evil@b.test")),
        ):
            call(box, step)
    assert [each[:2] for each in done] == [(2, "ann@a.test"), (2, "bob@a.test")]


def test_a_rule_or_a_tool_that_cannot_work_is_refused(refund):
    with pytest.raises(PolicyError, match="no argument 'amuont'"):
        Sandbox(Policy(tools={"refund": {"allow": [{"amuont": 1}]}}), tools=[refund])
    with pytest.raises(PolicyError, match="neither"):
        Sandbox(Policy(tools={"refund": {"allow": [{"to": {"from": ["inbox"]}}]}}), tools=[refund])
    for tools in ([lambda: 1], {"any": lambda **anything: 1}, ["refund"]):
        with pytest.raises(UsageError):
            Sandbox(tools=tools)
