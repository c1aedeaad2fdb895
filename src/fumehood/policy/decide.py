"""The one decision."""

from collections.abc import Sequence

from msgspec.structs import replace

from fumehood.policy import hosts, packages
from fumehood.policy.actions import Action, Decision, Remedy, State
from fumehood.policy.hosts import HostPattern
from fumehood.policy.model import Policy
from fumehood.policy.presets import AS_LOCKED
from fumehood.policy.rules import browser, job, model, model_api, network, saved_tool, service, tool
from fumehood.policy.services import Service

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


def decide(policies: Sequence[Policy], state: State, action: Action) -> Decision:
    """The strictest of the policies' answers. A check that crashes, or no policy at all, denies."""
    try:
        decisions = [_decide(policy, state, action) for policy in policies]
        strictest = decisions[0] if len(decisions) == 1 else _strictest(decisions)
        return _answered(strictest, state, action) if strictest.verdict == "ask" else strictest
    except Exception as error:  # noqa: BLE001 - fail closed, whatever the fault
        return Decision("deny", "error", f"the check failed with {type(error).__name__}")


def _strictest(decisions: list[Decision]) -> Decision:
    return replace(
        max(decisions, key=lambda each: _STRICTNESS[each.verdict]),
        asks=tuple({ask.reason: ask for each in decisions for ask in each.asks}.values()),
        writes=any(each.writes for each in decisions),
        scrub=min(
            (each.scrub for each in decisions if each.scrub), key=lambda each: len(each.headers), default=None
        ),
    )


def _answered(decision: Decision, state: State, action: Action) -> Decision:
    """Take away the reasons to ask that the owner has answered."""
    asks = tuple(
        ask for ask in decision.asks if ask.reason not in action.approved and ask.grant not in state.grants
    )
    if not asks:
        scope = "this action" if action.approved else "such actions for the rest of the run"
        return replace(
            decision,
            verdict="allow",
            rule="approval",
            reason=f"the owner approved {scope}",
            asks=(),
            remedy=None,
        )
    remedy: Remedy | None = None
    for ask in reversed(asks) if all(ask.remedy for ask in asks) else ():
        remedy = ask.remedy and replace(ask.remedy, also=remedy)
    return replace(
        decision, rule=asks[0].rule, reason="; ".join(ask.reason for ask in asks), remedy=remedy, asks=asks
    )


def _by_rule(policy: Policy, state: State, action: Action, named: tuple[str, Service] | None) -> Decision:
    if action.kind == "tool":
        return tool.call(policy.tools.get(action.host), state, action)
    if action.kind == "browser":
        return browser.permission(policy, state, action)
    if action.secrets and (refusal := browser.leaked_secret(policy, action)):
        return refusal
    if action.kind == "host_port" and not named:
        decision = service.way_around(policy, action) or network.host_port(policy.network, action)
        return browser.at_host_port(state, action, decision) if action.compartment == "browser" else decision
    if refusal := network.barred(policy.network, action):
        return refusal
    if named:
        decision = service.operation(*named, state, action)
    else:
        by_kind = network.tunnel if action.kind == "tunnel" else network.request
        if refusal := service.way_around(policy, action):
            return refusal
        decision = by_kind(policy.network, action)
        if action.compartment == "browser" and action.kind == "http":
            decision = browser.request(policy, state, action, decision)
    if decision.verdict == "deny" or (named and named[1].url.is_local):
        return decision
    return network.private_address(policy.network, action) or decision


def _is_outside(only: Sequence[HostPattern], action: Action) -> bool:
    def covers(pattern: HostPattern) -> bool:
        both_local = hosts.is_localhost(pattern.host) and hosts.is_localhost(action.host)
        return pattern.covers(pattern.host if both_local else action.host, action.port)

    return action.kind != "tool" and not any(map(covers, only))


def _decide(policy: Policy, state: State, action: Action) -> Decision:
    if action.kind == "model":
        return model.call(policy, state, action)
    if action.kind == "saved_tool":
        return saved_tool.start(policy.sections.saved_tools, action)
    if action.own_port:
        reason = f"fumehood itself listens on this machine's port {action.port}, which no rule can allow"
        return Decision("deny", "own-port", reason)
    if (only := policy.network.only) is not None and _is_outside(only, action):
        return Decision("deny", "network.only", f"this run is kept to {', '.join(only) or 'no host'}")
    named = (
        policy.service_at(action.host, action.port)
        if policy.services and action.kind not in ("tool", "browser")
        else None
    )
    decision = _by_rule(policy, state, action, named)
    if decision.verdict == "deny":
        return decision
    if refusal := (
        (named and model_api.refusal(policy.network, *named, state, action))
        or job.over_budget("network", policy.network, state.spent.get(""), action)
        or (
            named
            and job.over_budget(f"services.{named[0]}", named[1], state.spent.get(action.origin), action)
        )
        or job.held_back(state, decision)
    ):
        return refusal
    if action.method == "GET" and (package := packages.file_at(action.path)):
        decision = replace(decision, package=package)
    asks = [*decision.asks, *job.other_asks(policy, state, action, decision, named[1] if named else None)]
    if sources := job.exposed(policy, state, action):
        if job.is_locked(state, action):
            decision = replace(decision, scrub=AS_LOCKED)
        else:
            asks.append(job.flow(action, sources))
    if asks and action.page and action.page.resource == "Ping":
        return Decision("deny", "beacon", "a beacon is dropped where it would have to ask")
    return replace(decision, verdict="ask", asks=tuple(asks)) if asks else decision


def ports_for(policies: Sequence[Policy], host: str) -> set[int]:
    """The ports on which a connection to this host deserves an answer, even if only a refusal."""
    ports = set(hosts.WEB_PORTS.values())
    for policy in policies:
        rules = policy.network
        patterns = (*rules.allow, *rules.write, *rules.deny, *rules.tunnel)
        ports |= {each.port for each in patterns if each.port and each.names(host)}
        ports |= {each.url.port for each in policy.services.values() if each.url.host == host}
    return ports


def is_tunnelled(policies: Sequence[Policy], host: str, port: int) -> bool:
    """Whether connections here are passed on unread. Otherwise each request in them is judged."""
    return all(
        any(each.matches(host, port) for each in policy.network.tunnel) and not policy.service_at(host, port)
        for policy in policies
    )
