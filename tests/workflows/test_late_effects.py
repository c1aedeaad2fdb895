"""A request that was given up for lost can still arrive. Here it does so after some number of probes."""

import pytest
from support.shell import record_text

from fumehood import Policy, Sequence, Step, UsageError

pytestmark = pytest.mark.usefixtures("state")


class SlowBank:
    def __init__(self, *delays, answer="absent"):
        self.delays, self.answer, self.sent, self.paid, self.due = list(delays), answer, 0, 0, None

    def pay(self, _):
        self.sent += 1
        self.due = self.delays.pop(0) if self.delays else 0
        raise ConnectionError

    def probe(self, _):
        if self.due is not None:
            self.paid, self.due = (self.paid, self.due - 1) if self.due else (self.paid + 1, None)
        return "settled" if self.paid else self.answer

    def step(self, **more):
        usual = {"probe": self.probe, "patience": 0.2, "sandbox": False}
        return Step("pay", self.pay, lambda _: self.paid == 1, **usual | more)


def done(name, **more):
    return Step(name, lambda _: None, lambda _: True, sandbox=False, **more)


@pytest.mark.parametrize("giving_up", ["attempts", "precondition"])
@pytest.mark.parametrize(("delay", "patience", "status"), [(2, 60, "completed"), (None, 0.1, "compensated")])
def test_a_key_allows_a_quick_retry_but_not_a_quick_turning_back(giving_up, delay, patience, status):
    bank = SlowBank(delay)
    limit = {"attempts": 1} if giving_up == "attempts" else {"precondition": lambda _: not bank.sent}
    steps = [done("reserve", compensate=done("release")), bank.step(key="k", patience=patience, **limit)]
    assert (Sequence("order", steps).run().status, bank.sent) == (status, 1)


@pytest.mark.parametrize("has_arrived", [True, False])
def test_the_probe_is_asked_again_before_a_later_run_submits(has_arrived):
    bank = SlowBank(None)
    sequence = Sequence("order", [bank.step(attempts=1)])
    assert sequence.run().states == {"pay": "absent"}
    bank.paid += has_arrived
    assert (sequence.run().status, bank.paid, bank.sent) == ("completed", 1, 2 - has_arrived)


@pytest.mark.parametrize("has_arrived", [True, False])
def test_and_before_the_owner_compensates(has_arrived):
    bank = SlowBank(None)
    sequence = Sequence("order", [bank.step(attempts=1, compensate=done("refund"))])
    sequence.run()
    bank.paid += has_arrived
    outcome = sequence.compensate()
    assert (outcome.status, outcome.states["refund"]) == ("compensated", "verified" if has_arrived else "new")


def test_with_no_answer_nothing_is_sent_again_until_the_owner_says_so():
    bank = SlowBank(None)
    sequence = Sequence("order", [bank.step(attempts=1)])
    sequence.run()
    bank.answer = "the service is down"
    assert (sequence.run().status, bank.sent) == ("handed_over", 1)
    with pytest.raises(UsageError, match="has not settled"):
        sequence.compensate()
    sequence.resolve("pay", took_effect=False)
    assert (sequence.run().status, bank.sent) == ("completed", 2)


def test_an_earlier_rejection_says_nothing_about_the_next_attempt():
    bank = SlowBank(None, 2, answer="rejected")
    sequence = Sequence("order", [bank.step(patience=60)])
    assert sequence.run().states == {"pay": "rejected"}
    assert (sequence.run().status, bank.paid, bank.sent) == ("completed", 1, 2)


@pytest.mark.parametrize("content", [True, False])
def test_an_actions_output_is_recorded_only_with_content(content):
    step = Step("say", "echo $((6000 * 7))nd >&2; false", "true", repeatable=True, attempts=1)
    outcome = Sequence("order", [step], Policy(record={"content": content})).run()
    assert ("42000nd" in record_text(outcome.run)) == content
