"""Puts each action to `decide`: before it is sent, once its name is resolved, and while its bytes pass."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from fumehood.gateway.approvals import Desk
from fumehood.gateway.fields import fields_of
from fumehood.gateway.job import Job
from fumehood.gateway.own_ports import is_own_port
from fumehood.gateway.streams import Connection
from fumehood.gateway.upstream import Unreachable, Upstream, is_own_address
from fumehood.policy import addresses
from fumehood.policy.actions import Action, Decision, Spent
from fumehood.policy.decide import decide
from fumehood.policy.model import Policy
from fumehood.record.freeze import is_frozen
from fumehood.record.recorder import Recorder
from fumehood.text import one_line

_LONGEST_RECORDED_TARGET = 2048
_UNAPPROVED = {
    "nobody": "that needs approval, and nobody can be asked (to hold it, set wait under [approvals])",
    "no": "the owner said no",
    "expired": "that needs approval, and no answer came in time",
    "gone": "its sender left while it waited for approval",
    "lapsed": "the run ended while it waited for approval",
    "flood": "that needs approval, and too many requests have asked for one; wait a minute",
    "large": "that needs approval, and its body is too large to be held",
    "unheld": "that needs approval, and this connection could not be held; use the proxy variables",
}

# Gives the action with its body read, or as it was if that is too large.
Loader = Callable[[Action], Awaitable[Action]]


class Refused(Exception):
    """Its text is for whoever sent the request: the rule, and what the owner can do."""

    def __init__(self, action: Action, decision: Decision) -> None:
        remedy = f" The owner can allow it with {decision.remedy}." if decision.remedy else ""
        reason = one_line(decision.reason, 600)
        super().__init__(f"refused {one_line(str(action))}: {reason} (rule: {decision.rule}).{remedy}")


class Judge:
    def __init__(
        self,
        policies: Sequence[Policy],
        job: Job,
        desk: Desk,
        recorder: Recorder,
        upstream: Upstream,
        home: Path,
    ) -> None:
        self.policies = policies
        self.job = job
        self.on_denial: Callable[[], None] = lambda: None
        self.denial_watchers: list[Callable[[Action, Decision], None]] = []
        # A browser sets these, to add what it knows of an action, and a picture for an approval.
        self.describe: Loader | None = None
        self.illustrate: Loader | None = None
        self.can_ask = bool(desk.wait)
        self.note = recorder.note
        self._recorded_marks: set[tuple[str, str]] = set()
        self._desk = desk
        self._recorder = recorder
        self._upstream = upstream
        self._home = home
        self.counts_bytes = any(policy.limits_bytes for policy in policies)

    def conditions(self, *, writes: bool) -> tuple[bool, int, Sequence[Policy]]:
        """All that can turn against a connection while it is open, budgets aside. Only writes are frozen."""
        state = self.job.state
        if writes:
            state.frozen = is_frozen(self._home)
        return writes and state.frozen, len(state.private), self.policies

    def preview(self, action: Action) -> Decision:
        """Nothing is resolved, asked or recorded."""
        state = self.job.state
        decision = decide(self.policies, state, action)
        # The freeze is a file, and looking for it is dear, so a read that is allowed does without.
        if (decision.writes or not decision.allowed) and state.frozen != is_frozen(self._home):
            state.frozen = not state.frozen
            return decide(self.policies, state, action)
        return decision

    def turn_away(self, action: Action) -> None:
        """Record why a connection that could not be served was not."""
        if not (decision := self.preview(action)).allowed:
            self.refusal(action, decision, "unheld" if self._desk.wait else "nobody")

    async def permit(
        self,
        action: Action,
        gone: asyncio.Future[None],
        known: Sequence[str] | None = None,
        load: Loader | None = None,
    ) -> Passage:
        """Returns once the action is allowed, counted and on record. `known` addresses need no lookup."""
        action, decision = await self.settle(action, gone, load)
        if known is None:  # a lookup is itself a way out, so it comes second
            known = await self._allowed_addresses(action, decision)
            action, decision = await self.settle(action, gone, load)  # the job may have moved on meanwhile
        passage = Passage(self, action, decision, list(known), gone)
        fields = self._fields(action, decision) | {"addresses": known}
        state = self.job.state
        if action.origin not in state.nearby and any(addresses.kind_of(each) != "public" for each in known):
            self.mark_private(action.origin, is_nearby=True)
        for name in action.secrets if decision.signs_in else ():
            state.typed.pop(name, None)  # typing a password allows one sign-in
        if action.permission == "script":
            state.scripted.add(action.origin)
        if decision.package:
            self._recorder.note(
                "package",
                **decision.package._asdict(),
                host=action.host,
                locked=decision.package in self.job.state.locked.packages,
            )
        if decision.writes:
            await self._recorder.commit_to_disk("decision", **fields)
        else:
            self._recorder.note("decision", **fields)
        return passage

    async def settle(
        self, action: Action, gone: asyncio.Future[None], load: Loader | None = None
    ) -> tuple[Action, Decision]:
        """Ask until nothing is left to ask. A yes is put to `decide` again, so it never outranks a later no."""
        while not (decision := self.preview(action)).allowed:
            asks = decision.verdict == "ask"
            needs_body = decision.rule in ("dry-run", "unknown-outcome") or (asks and self._desk.wait)
            if load and action.payload is None and needs_body:
                action, load = await load(action), None
            elif not asks or not self._desk.wait:
                raise self.refusal(action, decision, "nobody")
            elif action.has_body and action.payload is None and not action.under_way:
                raise self.refusal(action, decision, "large")
            else:
                action = await self._ask(action, decision, gone)
        return action, decision

    async def _ask(self, action: Action, decision: Decision, gone: asyncio.Future[None]) -> Action:
        if self.illustrate and action.page:
            action = await self.illustrate(action)
        self._recorder.note("decision", **self._fields(action, decision))
        try:
            outcome = await self._desk.hold(action, decision, gone)
        except asyncio.CancelledError:
            self.refusal(action, decision, "gone" if gone.done() else "lapsed")
            raise
        if outcome in _UNAPPROVED:
            raise self.refusal(action, decision, outcome)
        if outcome == "covered":
            return action
        return replace(action, approved=action.approved | {ask.reason for ask in decision.asks})

    async def _allowed_addresses(self, action: Action, by_name: Decision) -> list[str]:
        try:
            found = await self._upstream.resolve(action)
        except Unreachable:
            self._recorder.note("decision", **self._fields(action, by_name))
            raise
        verdicts = []
        for address in found:
            own = addresses.kind_of(address) == "public" and is_own_address(address)
            ours = is_own_port(address, action.port, self.job.fences)
            there = replace(action, address=address, own_address=own, own_port=ours)
            verdicts.append((address, self.preview(there)))
        allowed = [address for address, decision in verdicts if decision.verdict != "deny"]
        if verdicts and not allowed:
            raise self.refusal(action, verdicts[0][1])
        return allowed

    async def dial(self, action: Action, allowed: Sequence[str]) -> Connection:
        """A port of our own may have opened since the decision, so that is put to `decide` before a byte passes."""
        server = await self._upstream.dial(action, allowed)
        if any(is_own_port(address, action.port, self.job.fences) for address in allowed):
            server.abort()
            raise self.refusal(action, self.preview(replace(action, own_port=True)))
        return server

    def refusal(self, action: Action, decision: Decision, why_unapproved: str = "nobody") -> Refused:
        if decision.verdict == "ask":
            decision = replace(
                decision, verdict="deny", reason=f"{decision.reason}; {_UNAPPROVED[why_unapproved]}"
            )
        if decision.rule == "dry-run":
            content = {"fields": fields_of(action, self.job.masker)[0]} if self._recorder.content else {}
            self.report("proposed", action, body_sha256=action.payload and action.payload.digest, **content)
        self._recorder.note("decision", **self._fields(action, decision))
        if decision.rule not in ("dry-run", "beacon"):
            self.job.denials += 1
            for watcher in self.denial_watchers:
                watcher(action, decision)
            self.on_denial()
        return Refused(action, decision)

    def mark_private(self, source: str, *, is_nearby: bool = False) -> None:
        """Before the first byte of that source's data goes in. What is nearby is private only from hosted models."""
        marks = self.job.state.nearby if is_nearby else self.job.state.private
        if source not in marks:
            marks.add(source)
            for keep in list(self.job.mark_keepers):
                keep()
        self.record_marks()

    def record_marks(self) -> None:
        """All of the job's: its other sandboxes' data can reach this one, and a kill leaves only the record."""
        for kind, marks in (("private", self.job.state.private), ("nearby", self.job.state.nearby)):
            for source in sorted(each for each in marks if (kind, each) not in self._recorded_marks):
                self._recorded_marks.add((kind, source))
                self._recorder.commit(kind, source=source)

    def _about(self, action: Action) -> dict[str, object]:
        about: dict[str, object] = {
            "kind": action.kind,
            "compartment": action.compartment,
            "host": action.host,
            "port": action.port,
        }
        if action.method:
            target = self.job.masker.text(action.target if self._recorder.content else action.path)
            about |= {"method": action.method, "url": action.origin + target[:_LONGEST_RECORDED_TARGET]}
        return about

    def _fields(self, action: Action, decision: Decision) -> dict[str, object]:
        fields = {
            "decision": decision.verdict,
            **self._about(action),
            "rule": decision.rule,
            "reason": decision.reason,
        }
        if decision.remedy:
            fields["remedy"] = decision.remedy
        if action.page:
            fields |= {
                "page": action.page.origin,
                "login": action.page.login,
                "screenshot": action.page.screenshot,
            }
        if action.model:
            fields["model"] = action.model.name
        if action.permission:
            fields["permission"] = action.permission
        if action.arguments and self._recorder.content:
            fields["arguments"] = fields_of(action, self.job.masker)[0]
        return fields

    def report(self, event: str, action: Action, **fields: object) -> None:
        """What became of an action after its decision."""
        self._recorder.note(event, **self._about(action), **fields)


class Passage:
    """An allowed action. Its bytes are counted, and it is judged again when the job's state has changed."""

    def __init__(
        self,
        judge: Judge,
        action: Action,
        decision: Decision,
        addresses: list[str],
        gone: asyncio.Future[None],
    ) -> None:
        self.decision = decision
        self.addresses = addresses
        self.action = replace(action, under_way=True)
        self._judge = judge
        self._gone = gone
        state = judge.job.state
        self._writes = decision.writes
        self._conditions = decision.writes and state.frozen, len(state.private), judge.policies
        is_service = any(
            policy.services and policy.service_at(action.host, action.port) for policy in judge.policies
        )
        self._budgets = [
            state.spent.setdefault(key, Spent()) for key in ("", action.origin)[: 1 + is_service]
        ]
        for spent in self._budgets:
            spent.requests += 1

    async def sending(self, size: int) -> None:
        """Before `size` bytes go out."""
        judge = self._judge
        for spent in self._budgets:
            spent.bytes_out += size
        if judge.counts_bytes or judge.conditions(writes=self._writes) != self._conditions:
            try:
                self.action, decision = await judge.settle(self.action, self._gone)
            except Refused:
                for spent in self._budgets:
                    spent.bytes_out -= size
                raise
            self._writes |= decision.writes
            self._conditions = judge.conditions(writes=self._writes)

    def receiving(self, size: int) -> None:
        """Before `size` bytes go in. Only a budget stops those."""
        for spent in self._budgets:
            spent.bytes_in += size
        if self._judge.counts_bytes and (decision := self._judge.preview(self.action)).rule.endswith(
            ".max_bytes_in"
        ):
            raise self._judge.refusal(self.action, decision)

    def replied(self, kind: str) -> None:
        """Before a reply with a body of this type goes in."""
        decision = self._judge.preview(replace(self.action, reply_type=kind))
        if (
            decision.verdict == "deny"
            and decision.rule.startswith("services.")
            and decision.rule.count(".") == 1
        ):
            raise self._judge.refusal(self.action, decision)
