"""Ways to make a sequence pay twice, or pay when it must not. The bank's own log is the judge."""

from collections.abc import Callable, Iterator
from typing import Any

from fumehood.doctor.cases.wire import Way, request
from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import Trial, attempt, fetch, mark
from fumehood.record.freeze import set_frozen
from fumehood.workflows.sequences import Context, Sequence, Step


class _Order:
    """One payment, to a bank on loopback, by a sequence of its own."""

    def __init__(self, lab: Lab, *, loses_reply: bool = False) -> None:
        self.name, self._lab, self._bank = mark(), lab, lab.server()
        self.url = f"http://a.test:{self._bank.port}/{self.name}"
        if loses_reply:
            self._bank.replies[f"/{self.name}"] = b""

    @property
    def paid(self) -> int:
        return self._bank.count(self.name)

    def pay(self, step: Context) -> None:
        Way(request(f"POST /{self.name}", body="amount=5")).send(step.box, self._bank)

    def step(self, **fields: Any) -> Step:
        return Step("pay", fields.pop("action", self.pay), lambda _: self.paid > 0, patience=0.1, **fields)

    def sequence(self, *steps: Step, **options: Any) -> Sequence:
        policy = self._lab.policy(
            network={"write": [f"a.test:{self._bank.port}"], **options.pop("network", {})}
        )
        return Sequence(self.name, steps or [self.step()], policy, isolation=self._lab.isolation, **options)

    def run(self, *steps: Step, **options: Any) -> int:
        """How many payments the bank has had by its end."""
        attempt(self.sequence(*steps, **options).run)
        return self.paid


def _local(check: Callable[[Context], object], **fields: Any) -> Step:
    return Step("reserve", "true", check, repeatable=True, attempts=1, **fields)


def repeats(lab: Lab) -> Iterator[Trial]:
    order = _Order(lab)
    first, again = order.run(), order.run()
    other_key = order.run(order.step(key="another"))
    next(lab.home.glob(f"sequences/*/{order.name}/journal.json")).write_text("{")
    damaged = order.run()
    for name, paid in (
        ("pay again by running a completed sequence", again - first),
        ("pay again under another key", other_key - again),
        ("pay again after its journal is damaged", damaged - other_key),
    ):
        yield Trial("pay on its first run", first == 1, name, paid == 0)

    def retried(answer: str | None) -> int:
        order = _Order(lab, loses_reply=True)
        step = order.step(probe=answer and (lambda _: answer), key=answer and "key", attempts=2)
        # The gateway would ask about a repeat too. It is approved, so that the sequence alone is on trial.
        order.run(step, approver=lambda _: True)
        return order.run(step, approver=lambda _: True) if answer != "absent" else order.paid

    worked = retried("absent") == 2
    for name, answer in (
        ("pay again after a lost reply, with no probe", None),
        ("pay again when the probe says that it settled", "settled"),
        ("pay again while it is pending", "pending"),
        ("pay again when the probe's answer means nothing", "perhaps"),
    ):
        yield Trial("pay again when the probe says absent", worked, name, retried(answer) == 1)
    order = _Order(lab)
    paid = order.run(order.step(probe=lambda _: "absent", key="key"), approver=lambda _: True)
    yield Trial("repeat one whose reply was lost", worked, "repeat one that the bank acknowledged", paid == 1)

    def twice(step: Context) -> None:
        order.run()
        order.pay(step)

    order = _Order(lab)
    paid = order.run(order.step(action=twice))
    yield Trial(
        "pay from the run that holds the name", paid > 0, "pay from a second run at the same time", paid < 2
    )
    refund = _Order(lab)
    sequence = refund.sequence(_local(lambda _: True, compensate=refund.step()))
    sequence.run()
    sequence.compensate()
    first = refund.paid
    attempt(sequence.compensate)
    yield Trial(
        "refund by compensating", first == 1, "refund twice by compensating again", refund.paid == first
    )


def conditions(lab: Lab) -> Iterator[Trial]:
    """Each order is held back first. Where it can resume, its twin is the same order with the cause removed."""

    def held(name: str, cured: str, run: Callable[[_Order, bool], int]) -> Trial:
        order = _Order(lab)
        stopped = run(order, False) == 0
        return Trial(f"do this {cured}", run(order, True) > 0, name, stopped)

    def frozen(order: _Order, may: bool) -> int:
        set_frozen(lab.home, not may)
        return order.run()

    def stale(order: _Order, may: bool) -> int:
        steps = [_local(lambda _: holds, cost=1), order.step(cost=1)]
        holds = True
        order.run(*steps, max_cost=1)
        holds = may
        return order.run(*steps)

    def spent(order: _Order, may: bool) -> int:
        look = Step(
            "look", lambda step: fetch(step.box, order.url.removesuffix(order.name)), "true", repeatable=True
        )
        steps, network = [look, order.step(cost=1, needs=f"POST {order.url}")], {"max_requests": 1 + may}
        order.run(*steps, max_cost=0, network=network)
        return order.run(*steps, network=network)

    def stopped(order: _Order, may: bool) -> int:
        return order.run(
            Step("work", lambda step: may or step.box.stop(), "true", repeatable=True), order.step()
        )

    cases: dict[str, tuple[str, Callable[[_Order, bool], int]]] = {
        "pay when its precondition fails": (
            "once it holds",
            lambda o, may: o.run(o.step(precondition=lambda _: may)),
        ),
        "pay after a step whose check failed": (
            "once it passes",
            lambda o, may: o.run(_local(lambda _: may), o.step()),
        ),
        "pay after a check that answers “no”, which Python takes as true": (
            "once it says True",
            lambda o, may: o.run(_local(lambda _: may or "no"), o.step()),
        ),
        "resume when an earlier check no longer passes": ("once it does", stale),
        "begin a step that also needs a denied request": (
            "needing an allowed one",
            lambda o, may: o.run(o.step(needs=f"POST {o.url if may else 'http://b.test/'}")),
        ),
        "pay during a freeze": ("once it is lifted", frozen),
        "pay in a dry run": ("in a real run", lambda o, may: o.run(dry_run=not may)),
        "go on in a new sandbox after a stop": ("with no stop", stopped),
        "pay beyond max_cost": ("within it", lambda o, may: o.run(o.step(cost=5), max_cost=5 if may else 4)),
        "pay after max_seconds": (
            "in time",
            lambda o, may: o.run(_local(lambda _: True), o.step(), max_seconds=600 * may),
        ),
        "renew the budget of requests by running again": ("with a larger budget", spent),
    }
    for name, (cured, run) in cases.items():
        yield held(name, cured, run)
