"""A service allows its listed operations, judged as its server would read them, and nothing else."""

import contextlib
from collections.abc import Sequence

from fumehood.policy import hosts
from fumehood.policy.actions import Action, Ask, Decision, Remedy, State, asking
from fumehood.policy.model import Policy
from fumehood.policy.operations import METHODS, Operation, Path, readings
from fumehood.policy.payload import Ambiguous, Payload, media_type
from fumehood.policy.services import Service


def needs_body(service: Service, action: Action) -> bool:
    return action.has_body and (
        service.reads_bodies or (action.method == "POST" and Payload.can_override(action.content_type))
    )


def way_around(policy: Policy, action: Action) -> Decision | None:
    """The service's server by another name. That would get no key, so it matters most where none is needed."""
    address = action.address or action.host
    for name, service in policy.services.items():
        url = service.url
        own = policy.network.pin(url.host) or url.host
        same = address == own or (hosts.is_localhost(address) and hosts.is_localhost(own))
        if (
            same
            and action.port == url.port
            and (
                action.kind != "http"
                or hosts.is_address(action.host)
                or url.is_local
                or not service.has_credentials
            )
        ):
            return Decision("deny", f"services.{name}", f"that is the service {name}; call it at {url}")
    return None


def _type_allowed(kind: str, listed: Sequence[str] | None) -> bool:
    return listed is None or kind in listed or f"{kind.partition('/')[0]}/*" in listed


def _form_problem(service: Service, action: Action) -> str | None:
    if action.kind != "http" or (action.scheme, action.port) != (service.url.scheme, service.url.port):
        return f"it takes only requests to {service.url}"
    if action.overridden:
        return "a header or a field names another method or path; send the request as it is meant"
    if needs_body(service, action) and action.payload is None:
        return "its body is too large to be judged"
    if action.has_body and not _type_allowed(kind := media_type(action.content_type), service.request_types):
        return f"request_types does not list {kind or 'a body with no type'}"
    if action.reply_type is not None and not _type_allowed(action.reply_type, service.content_types):
        return f"it was sent, but content_types does not list the reply's type, {action.reply_type or 'none'}"
    return None


class _Lists:
    def __init__(self, service: Service, state: State, action: Action) -> None:
        self._service = service
        self._vouched = state.vouched
        self._action = action
        self.payload = action.payload or Payload(action.target.partition("?")[2], action.content_type, b"")
        self.doubt = ""

    def _meets(self, operation: Operation) -> bool:
        try:
            if self._service.drop_fields and (
                operation.terms.graphql or "graphql" in self._action.path.lower()
            ):
                dropped = {name for path in self._service.drop_fields for name in path.split(".")}
                if hidden := self.payload.renames() & dropped:
                    raise Ambiguous(f"an alias of {min(hidden)} would get past drop_fields")
            return operation.meets_terms(self.payload, self._vouched)
        except Ambiguous as doubt:
            self.doubt = str(doubt)
            return False

    def granting(self, path: Path) -> list[tuple[str, Operation]]:
        service, method = self._service, self._action.method
        lists = (("sign_in", service.sign_in), ("read", service.read), ("allow", service.allow))
        return [
            (key, each)
            for key, listed in lists
            for each in listed
            if each.matches(method, path) and self._meets(each)
        ]

    def asking(self, path: Path) -> list[Operation]:
        return [
            each
            for each in self._service.ask
            if each.matches(self._action.method, path) and self._meets(each)
        ]

    def restricting(self, path: Path) -> list[Operation]:
        found = []
        for each in self._service.ask:
            try:
                if each.may_match(self._action.method, path) and each.meets_terms(
                    self.payload, self._vouched, loosely=True
                ):
                    found.append(each)
            except Ambiguous:
                found.append(each)
        return found

    def verdict(self, path: Path) -> tuple[str, Operation] | None:
        """`ask` wins, unless the other entry is a narrower exception to it."""
        granting = self.granting(path)
        restricting = self.restricting(path)
        if not granting and not self.asking(path):
            return None
        for key, operation in granting:
            if all(operation.is_narrower_than(each) for each in restricting):
                return key, operation
        wider = [
            each for each in restricting if any(other.is_narrower_than(each) for other in self.asking(path))
        ]
        return "ask", min(
            [each for each in restricting if each not in wider] or restricting,
            key=lambda each: each.terms.for_run,
        )


def operation(name: str, service: Service, state: State, action: Action) -> Decision:
    rule, lists = f"services.{name}", _Lists(service, state, action)
    paths, problem = readings(action.path), _form_problem(service, action)
    try:
        if not problem and lists.payload.overrides_method(in_body=Payload.can_override(action.content_type)):
            problem = "a _method field names another method; send the request as it is meant"
    except Ambiguous as error:
        problem = str(error)
    if problem or not paths:
        return Decision(
            "deny", rule, f"the service {name}: {problem or 'servers read this path in different ways'}"
        )
    verdicts = [lists.verdict(path) for path in sorted(paths)]
    if None in verdicts:
        doubt = f", as {lists.doubt}" if lists.doubt else ""
        remedy = (
            _remedy(rule, service, action, min(paths), lists.payload)
            if len(paths) == 1 and not doubt
            else None
        )
        return Decision("deny", rule, f"the service {name} does not list this operation{doubt}", remedy)
    order = ("sign_in", "read", "allow", "ask")
    key, found = max(
        filter(None, verdicts), key=lambda verdict: (order.index(verdict[0]), not verdict[1].terms.for_run)
    )
    rule, reason = f"{rule}.{key}", f'{key} has "{found}"'
    if key == "ask":
        grant = f"{rule} {service.ask.index(found)}" if found.terms.for_run else None
        return asking(Ask(rule, f"the service {name}: {reason}", None, grant), writes=True)
    # A pattern such as GET /** was not written with WebSockets or bodies in mind.
    if (action.upgrade and (found.has_terms or "*" in found.path)) or (
        action.has_body and found.method == "GET" and key == "allow"
    ):
        return asking(
            Ask(rule, f"the service {name}: {reason}, and this request is more than that"), writes=True
        )
    unread = action.upgrade and not service.model_api  # a model's messages are each decided
    writes = unread or (key != "read" and not action.is_read)
    return Decision("allow", rule, reason, writes=writes, signs_in=key == "sign_in")


def _remedy(rule: str, service: Service, action: Action, path: Path, payload: Payload) -> Remedy | None:
    """Where entries for this path have terms, a bare one would be far wider than the request."""
    line = f"{action.method} {action.path.replace('*', '%2A').replace('{', '%7B').replace('/:', '/%3A')}"
    siblings = [
        each for each in (*service.allow, *service.read, *service.ask) if each.matches(action.method, path)
    ]
    if action.method not in METHODS or not line.isascii():
        return None
    with contextlib.suppress(Ambiguous):
        if any(each.terms.graphql for each in siblings) and len(payload.graphql.types) == 1:
            terms = {
                "type": min(payload.graphql.types),
                "fields": sorted(payload.graphql.fields) or ["__typename"],
            }
            return Remedy(f"{rule}.allow", {"operation": line, "graphql": terms})
        if any(each.terms.jsonrpc for each in siblings) and all(
            each.isascii() and each.isprintable() and each for each in payload.jsonrpc()
        ):
            return Remedy(f"{rule}.allow", {"operation": line, "jsonrpc": sorted(payload.jsonrpc())})
    return None if siblings else Remedy(f"{rule}.allow", line)
