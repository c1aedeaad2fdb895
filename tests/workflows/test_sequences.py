"""Sequences in real sandboxes. The other side is a list here; benchmarks/payments.py has a real service."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from support.shell import cli, events, tree

import fumehood
from fumehood import AsyncSandbox, AsyncSequence, FinishedRun, RecordError, Sequence, Step, UsageError

pytestmark = pytest.mark.usefixtures("state")


class Bank:
    def __init__(self, *faults):
        self.paid, self.faults, self.answer = [], list(faults), None

    def pay(self, step):
        fault = self.faults.pop(0) if self.faults else None
        self.paid += [step.key] * (fault != "lost request")
        if fault:
            raise ConnectionError(fault)

    def step(self, name="pay", **more):
        def probe(_):
            return self.answer or ("settled" if self.paid else "absent")

        usual = {"probe": probe, "key": name, "patience": 0.1, "check": lambda _: len(self.paid) == 1}
        return Step(name, self.pay, **usual | more)


def local(name, action="true", check="true", **more):
    return Step(name, action, check, repeatable=True, **more)


def states(outcome, step):
    return [each.state for each in outcome.transitions if each.step == step]


def test_the_record_keeps_the_facts_apart_and_a_completed_sequence_does_nothing_more(project, state):
    bank = Bank()
    steps = [local("edit", "echo two > app.txt", "grep two app.txt"), bank.step()]
    outcome = Sequence("order", steps, workspace=project).run()
    facts = ["submitted", "acknowledged", "took_effect", "settled", "verified"]
    assert (outcome.status, states(outcome, "pay")) == ("completed", facts)
    recorded = [each["type"] for each in events(outcome.run, "sequence") if each.get("step") == "pay"]
    assert recorded == [f"sequence.{each}" for each in facts]
    assert cli("runs", "verify", outcome.run).returncode == 0
    assert "+two" in FinishedRun(outcome.run).changes().patch
    again = Sequence("order", steps, workspace=project)
    assert (again.run().runs, bank.paid, list(state.glob("snapshots/*/*"))) == (outcome.runs, ["pay"], [])
    again.forget()
    assert again.outcome().states == {"edit": "new", "pay": "new"}


def test_a_retry_starts_from_the_last_verified_files(project):
    def flaky(step):
        step.values["tries"] = tries = step.values.get("tries", 0) + 1
        return step.box.exec(f"echo {tries} >> log")

    steps = [local("first", "echo a > log"), local("second", flaky, "test $(tail -1 log) = 2")]
    outcome = Sequence("retry", steps, workspace=project).run()
    assert (outcome.status, outcome.values) == ("completed", {"tries": 2})
    assert FinishedRun(outcome.run).changes().patch.endswith("+a\n+2\n")


@pytest.mark.parametrize(("fault", "submissions"), [("lost reply", 1), ("lost request", 2)])
def test_only_the_probe_allows_a_retry(fault, submissions):
    bank = Bank(fault)
    bank.answer, sequence = "who knows", Sequence("order", [bank.step()])
    for _ in range(2):
        outcome = sequence.run()
        assert (outcome.status, states(outcome, "pay")) == ("handed_over", ["submitted", "unknown"])
    bank.answer = None
    outcome = sequence.run()
    assert (outcome.status, states(outcome, "pay").count("submitted")) == ("completed", submissions)
    assert bank.paid == ["pay"]


@pytest.mark.parametrize("fault", ["lost reply", "lost request"])
def test_with_no_probe_a_person_decides(fault):
    bank = Bank(fault)
    sequence = Sequence("order", [bank.step(probe=None)])
    assert "nobody knows" in sequence.run().reason
    with pytest.raises(UsageError, match="has not settled"):
        sequence.compensate()
    sequence.resolve("pay", took_effect=bool(bank.paid))
    assert (sequence.run().status, bank.paid) == ("completed", ["pay"])
    with pytest.raises(UsageError, match="nothing to resolve"):
        sequence.resolve("pay", took_effect=False)


def test_an_acknowledged_action_that_the_probe_cannot_find_is_not_sent_again():
    bank = Bank()
    bank.answer = "absent"
    assert (Sequence("order", [bank.step()]).run().status, bank.paid) == ("handed_over", ["pay"])


def test_a_lost_reply_that_the_action_hides_is_still_unknown(net):
    async def drop(request):
        request.transport.abort()
        await asyncio.sleep(0.1)
        raise ConnectionResetError

    net.a.routes["/lost"] = drop
    policy = net.policy(write=[net.a.place])
    for path, status in (("lost", "handed_over"), ("fine", "completed")):
        step = Step("post", f"curl -d x {net.a.url}/{path}; true", "true")
        assert Sequence(path, [step], policy).run().status == status


@pytest.mark.parametrize(
    ("on_failure", "can_refund", "status"),
    [
        ("compensate", True, "compensated"),
        ("hand_over", True, "handed_over"),
        ("compensate", False, "handed_over"),
    ],
)
def test_a_failure_is_compensated_only_if_all_can_be(on_failure, can_refund, status):
    bank, refunds = Bank(), Bank()
    steps = [
        local("reserve", compensate=local("release", check="test ! -e half")),
        bank.step(compensate=refunds.step("refund") if can_refund else None),
        local("ship", "touch half; false", attempts=1),
    ]
    outcome = Sequence("order", steps, on_failure=on_failure).run()
    undone = [each.step for each in outcome.transitions if each.state == "verified"][2:]
    assert (outcome.status, undone) == (status, ["refund", "release"] * (status == "compensated"))
    assert "ship failed after 1 attempt" in outcome.reason


def test_a_resumed_sequence_checks_its_last_verified_state_and_the_present_authority(net):
    bank, post = Bank(), f"POST {net.a.url}/ship"
    ship = Step("ship", f"curl -fd x {net.a.url}/ship", "test -e note", needs=post)
    steps, allowed = [local("note", "touch note"), bank.step(), ship], net.policy(write=[net.a.place])
    assert "is denied" in Sequence("order", steps, net.policy()).run().reason
    cli("freeze")
    assert "frozen" in Sequence("order", steps, allowed).run().reason
    cli("freeze", "--lift")
    bank.paid.append("by somebody else")
    assert "the check of pay no longer passes" in Sequence("order", steps, allowed).run().reason
    assert net.a.seen == []
    bank.paid.pop()
    assert (Sequence("order", steps, allowed).run().status, len(net.a.seen)) == ("completed", 1)


def test_budgets_outlive_the_process(net):
    get = f"curl -f {net.a.url}"
    steps = [local("one", get, cost=3), local("two", get, cost=3, needs=f"GET {net.a.url}")]
    one, two = (net.policy(allow=[net.a.place], max_requests=most) for most in (1, 2))
    assert "max_cost is 5" in Sequence("spend", steps, one, max_cost=5).run().reason
    assert "max_requests is 1" in Sequence("spend", steps, one).run().reason
    assert "time was up" in Sequence("spend", steps, two, max_seconds=0).run().reason
    assert Sequence("spend", steps, two).run().status == "completed"


def test_a_stopped_sandbox_is_not_replaced_and_a_vague_check_is_no_pass():
    stopped = Sequence("stop", [local("work", lambda step: step.box.stop())]).run()
    assert (stopped.status, len(stopped.runs)) == ("handed_over", 1)
    assert "neither True nor False" in Sequence("vague", [local("work", check=lambda _: "no")]).run().reason
    assert Sequence("early", [local("work", precondition="false")]).run().states == {"work": "new"}


def test_coroutines_run_on_their_owners_loop_and_one_name_runs_once():
    async def main():
        loop = asyncio.get_running_loop()

        async def action(step):
            with pytest.raises(UsageError, match="running already"):
                await sequence.run()
            step.values["right"] = asyncio.get_running_loop() is loop and isinstance(step.box, AsyncSandbox)

        async def hang(_):
            await asyncio.Future()

        sequence = AsyncSequence(
            "async", [local("work", action), local("hang", hang, timeout=0.05, attempts=1)]
        )
        return await sequence.run()

    outcome = asyncio.run(main())
    assert (outcome.status, outcome.values, "Timeout" in outcome.reason) == ("failed", {"right": True}, True)


def test_mistakes_are_named_and_a_journal_is_never_guessed_at(state):
    Sequence("order", [local("a")], tenant="ada").run()
    with pytest.raises(UsageError, match="other steps or keys"):
        Sequence("order", [local("b")], tenant="ada").run()
    (state / "sequences/ada/order/journal.json").write_text("{")
    with pytest.raises(RecordError, match="damaged"):
        Sequence("order", [local("a")], tenant="ada").run()
    fumehood.erase_tenant("ada")
    assert tree(state / "sequences") == {}
    for make in (
        lambda: Sequence("../up", [local("a")]),
        lambda: Sequence("x", []),
        lambda: Sequence("x", [local("a", key="k"), local("b", key="k")]),
        lambda: local("a", probe="true"),
        lambda: local("a", check=None),
        lambda: local("a", patience="soon"),
    ):
        with pytest.raises(UsageError):
            make()


def test_no_payment_is_made_twice():
    script = Path(__file__).parents[2] / "benchmarks/payments.py"
    said = subprocess.check_output([sys.executable, script, "--short"], text=True)
    assert (
        "clean runs completed: 1 of 1\ninjected failures: 7; recovered: 6; stopped: 1\npayments made twice: 0"
        in said
    )
    assert said.endswith("plain retry after a lost reply: 2\n")
