"""Puts each action to `decide`, before and after its name is resolved, and records the outcome."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fumehood.gateway.upstream import Unreachable, Upstream, is_own_address
from fumehood.policy import addresses
from fumehood.policy.actions import Action, Decision, State
from fumehood.policy.decide import decide
from fumehood.policy.model import Policy
from fumehood.record.recorder import Recorder
from fumehood.text import one_line

_LONGEST_RECORDED_TARGET = 2048


class Refused(Exception):
    """Its text is for whoever sent the request: the rule, and what the owner can do."""

    def __init__(self, action: Action, decision: Decision) -> None:
        remedy = f" The owner can allow it with {decision.remedy}." if decision.remedy else ""
        super().__init__(
            f"refused {one_line(str(action))}: {one_line(decision.reason, 400)} (rule: {decision.rule}).{remedy}"
        )


class Permit(NamedTuple):
    decision: Decision
    addresses: list[str]  # the ones that may be dialled


class Judge:
    def __init__(
        self, policies: Sequence[Policy], state: State, recorder: Recorder, upstream: Upstream
    ) -> None:
        self.policies = policies
        self.state = state
        self._recorder = recorder
        self._upstream = upstream

    def preview(self, action: Action) -> Decision:
        """The decision by name alone. Nothing is resolved or recorded."""
        return decide(self.policies, self.state, action)

    def check(self, action: Action) -> Decision:
        """Like `preview`, but a refusal is recorded and raised."""
        decision = self.preview(action)
        if not decision.allowed:
            raise self._refusal(action, decision)
        return decision

    async def permit(self, action: Action, known: Sequence[str] | None = None) -> Permit:
        """Record the decision, on disk if the action has consequences. `known` addresses need no lookup."""
        decision = self.check(action)  # a lookup is itself a way out, so it comes second
        if known is None:
            known = await self._allowed_addresses(action, decision)
        fields = self._fields(action, decision) | {"addresses": known}
        if action.is_read:
            self._recorder.note("decision", **fields)
        else:
            await self._recorder.commit_to_disk("decision", **fields)
        return Permit(decision, list(known))

    async def _allowed_addresses(self, action: Action, by_name: Decision) -> list[str]:
        try:
            found = await self._upstream.resolve(action)
        except Unreachable:
            self._recorder.note("decision", **self._fields(action, by_name))
            raise
        verdicts = []
        for address in found:
            own = addresses.kind_of(address) == "public" and is_own_address(address)
            resolved = msgspec.structs.replace(action, address=address, own_address=own)
            verdicts.append((address, self.preview(resolved)))
        allowed = [address for address, decision in verdicts if decision.allowed]
        if verdicts and not allowed:
            raise self._refusal(action, verdicts[0][1])
        return allowed

    def _refusal(self, action: Action, decision: Decision) -> Refused:
        if decision.verdict == "ask":
            reason = f"{decision.reason}; that needs approval, and nobody can be asked"
            decision = msgspec.structs.replace(decision, verdict="deny", reason=reason)
        self._recorder.note("decision", **self._fields(action, decision))
        return Refused(action, decision)

    def _about(self, action: Action) -> dict[str, object]:
        about: dict[str, object] = {
            "kind": action.kind,
            "compartment": action.compartment,
            "host": action.host,
            "port": action.port,
        }
        if action.method:
            target = action.target if self._recorder.content else action.path
            about |= {"method": action.method, "url": action.origin + target[:_LONGEST_RECORDED_TARGET]}
        return about

    def _fields(self, action: Action, decision: Decision) -> dict[str, object]:
        fields = {"decision": decision.verdict, **self._about(action)}
        fields |= {"rule": decision.rule, "reason": decision.reason}
        if decision.remedy:
            fields["remedy"] = decision.remedy
        return fields

    def report(self, event: str, action: Action, **fields: object) -> None:
        """What became of an action after its decision."""
        self._recorder.note(event, **self._about(action), **fields)
