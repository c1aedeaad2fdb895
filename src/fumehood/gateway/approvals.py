"""Holds an action until its owner answers.

held, queued behind its like ──► shown ──► yes | run | no
         └───────────────────────┴───────► expired | gone | lapsed
"""

import asyncio
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from fumehood.errors import ApprovalError
from fumehood.gateway.clock import Clock
from fumehood.gateway.fields import fields_of
from fumehood.gateway.job import Job
from fumehood.policy.actions import Action, Decision
from fumehood.record.recorder import Recorder
from fumehood.text import one_line

Answer = Literal["yes", "run", "no"]
Outcome = Literal["yes", "run", "no", "covered", "expired", "gone", "lapsed", "flood"]
_SHOWN_ALIKE, _MOST_SHOWN, _MOST_HELD = 3, 20, 200
_MOST_UNWANTED, _UNWANTED_SECONDS = 30, 60  # asks that were shown and got no yes
_MOST_UNANSWERED = 3  # after so many in a row nobody is there, and holding stops no clock


class Approval(msgspec.Struct, frozen=True):
    """A held action. All its text is masked, and harmless to a terminal."""

    id: str
    run: str
    action: str
    kind: str
    host: str  # or the tool's name
    method: str
    url: str
    reason: str
    fields: dict[str, str]  # the query's, the body's and the headers; or a tool's arguments
    not_shown: str
    body_size: int
    body_sha256: str
    expires: float | None
    for_run: bool  # whether a yes may stand for the rest of the run
    page: str = ""  # the origin of the browser's tab
    screenshot: str = ""  # a path
    queued: int = 0  # more like it, waiting behind


def described(approval: Mapping[str, Any]) -> Iterator[str]:
    """Every line starts with our own words, and the destination comes last, where no long field can push it away."""
    for name, value in approval["fields"].items():
        yield f"  | {name} = {value}"
    if approval["not_shown"]:
        yield (
            f"  NOT SHOWN: {approval['not_shown']}"
            + f"; the body has {approval['body_size']:,} bytes" * bool(approval["body_size"])
        )
    if approval["page"]:
        yield f"  from a page of {approval['page']}" + f", pictured in {approval['screenshot']}" * bool(
            approval["screenshot"]
        )
    yield f"  because {approval['reason']}"
    more = f" (and {approval['queued']} more like it)" if approval["queued"] else ""
    yield f"  approval {approval['id']} of run {approval['run']}: {approval['action']}{more}"


class _Held:
    def __init__(self, action: Action, decision: Decision, expires: float | None) -> None:
        self.id = os.urandom(4).hex()
        self.action = action
        self.decision = decision
        self.expires = expires
        self.group = action.origin, tuple(ask.rule for ask in decision.asks)
        self.grants = {ask.grant for ask in decision.asks}
        self.shown: Approval | None = None
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.by = ""

    def settle(self, outcome: Outcome, by: str = "") -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
            self.by = by


Approver = Callable[[Approval], bool | str | Awaitable[bool | str] | None]


class Desk:
    def __init__(self, job: Job, recorder: Recorder, clock: Clock, wait: float) -> None:
        self.wait = wait
        self.listeners: list[Callable[[Approval], object]] = []
        self.end_listeners: list[Callable[[Approval, Outcome], object]] = []
        self._job = job
        self._recorder = recorder
        self._clock = clock
        self._held: list[_Held] = []
        self._unwanted: deque[float] = deque(maxlen=_MOST_UNWANTED)
        self._unanswered = 0

    def _is_tiresome(self) -> bool:
        return (
            len(self._unwanted) == _MOST_UNWANTED and self._unwanted[0] > time.monotonic() - _UNWANTED_SECONDS
        )

    async def hold(self, action: Action, decision: Decision, gone: asyncio.Future[None]) -> Outcome:
        """The action stays in the caller's hands, so a yes is for those very bytes, once."""
        if self._is_tiresome() or len(self._held) >= _MOST_HELD:
            return "flood"
        seconds = None if self.wait == float("inf") else self.wait
        held = _Held(action, decision, seconds and time.time() + seconds)
        self._held.append(held)
        try:
            if not gone.done():
                self._show_more()
                either: list[asyncio.Future[Any]] = [held.outcome, gone]
                await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            held.settle("gone" if gone.done() else "expired")
            return "gone" if gone.done() else held.outcome.result()
        finally:
            held.settle("gone")
            self._retire(held)

    def _retire(self, held: _Held) -> None:
        self._held.remove(held)
        outcome = held.outcome.result()
        if held.shown:
            self._recorder.note("approval.end", id=held.id, outcome=outcome, by=held.by)
            for listener in self.end_listeners:
                listener(held.shown, outcome)
            self._unanswered = self._unanswered + 1 if outcome in ("expired", "gone") else 0
            if outcome in ("no", "expired", "gone"):
                self._unwanted.append(time.monotonic())
        self._show_more()

    def _show_more(self) -> None:
        for held in self._held if self._is_tiresome() else ():
            if not held.shown:
                held.settle("flood")
        waiting = [held for held in self._held if not held.outcome.done()]
        self._clock.pause(bool(waiting) and self._unanswered < _MOST_UNANSWERED)
        shown = Counter(held.group for held in waiting if held.shown)
        for held in waiting:
            if not held.shown and shown[held.group] < _SHOWN_ALIKE and shown.total() < _MOST_SHOWN:
                shown[held.group] += 1
                held.shown = self._describe(held)
                content = {"fields": held.shown.fields} if self._recorder.content else {}
                self._recorder.note(
                    "approval",
                    id=held.id,
                    action=held.shown.action,
                    body_sha256=held.shown.body_sha256,
                    **content,
                )
                for listener in self.listeners:
                    listener(held.shown)

    def _describe(self, held: _Held) -> Approval:
        action, masker, payload = held.action, self._job.masker, held.action.payload
        fields, not_shown = fields_of(action, masker)
        unseen = (
            action.kind in ("tunnel", "host_port") or action.upgrade or (action.under_way and not payload)
        )
        more = " (already open)" * action.under_way + " (a WebSocket)" * action.upgrade
        return Approval(
            held.id,
            self._recorder.log.run.id,
            one_line(masker.text(str(action)), 4000) + more,
            action.kind,
            action.host,
            action.method,
            one_line(masker.text(action.origin + action.target), 4000) if action.method else "",
            one_line(masker.text(held.decision.reason), 1000),
            fields,
            " and ".join(
                filter(
                    None,
                    (
                        not_shown,
                        "all that it sends from now on" * unseen,
                        "the end of its path" * (len(str(action)) > 4000),
                    ),
                )
            ),
            len(payload.body) if payload else 0,
            payload.digest if payload else "",
            held.expires,
            None not in held.grants,
            one_line(action.page.origin) if action.page else "",
            action.page.screenshot if action.page else "",
        )

    def pending(self) -> list[Approval]:
        waiting = [held for held in self._held if not held.outcome.done()]
        queued = Counter(held.group for held in waiting if not held.shown)
        return [
            msgspec.structs.replace(held.shown, queued=queued[held.group]) for held in waiting if held.shown
        ]

    def answer(self, name: str, answer: Answer, by: str) -> Approval:
        held = next((each for each in self._held if each.id == name and not each.outcome.done()), None)
        if held is None or held.shown is None:
            raise ApprovalError(
                f"no approval {one_line(str(name))!r} is waiting; it was answered, or has lapsed"
            )
        if answer == "run" and not held.shown.for_run:
            raise ApprovalError(
                "this action can be approved only once at a time; approve it without that option"
            )
        held.settle(answer, by)
        grants = self._job.state.grants
        grants |= {grant for grant in held.grants if grant and answer == "run"}
        for other in self._held:
            if other.grants <= grants:
                other.settle("covered", by)
            elif answer == "no" and other.group == held.group and not other.shown:
                other.settle("no", by)
        return held.shown

    def close(self) -> None:
        for held in self._held:
            held.settle("lapsed")
