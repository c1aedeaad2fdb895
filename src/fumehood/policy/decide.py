"""The one decision."""

from collections.abc import Sequence

import msgspec

from fumehood.policy import addresses, hosts
from fumehood.policy.actions import Action, Decision, Remedy, State
from fumehood.policy.hosts import HostPattern
from fumehood.policy.model import Policy
from fumehood.policy.presets import ENDPOINTS, Endpoint
from fumehood.policy.sections import Network

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


def decide(policies: Sequence[Policy], state: State, action: Action) -> Decision:
    """The strictest of the policies' answers. A check that crashes, or no policy at all, denies."""
    try:
        decisions = [_decide(policy, state, action) for policy in policies]
        return max(decisions, key=lambda each: (_STRICTNESS[each.verdict], each.scrub is not None))
    except Exception as error:  # noqa: BLE001 - fail closed, whatever the fault
        return Decision("deny", "error", f"the check failed with {type(error).__name__}")


def _decide(policy: Policy, state: State, action: Action) -> Decision:
    network = policy.network
    if action.kind == "host_port":
        return _host_port(network, action)
    if refusal := _misdirected(action) or _forbidden(action) or _denied(network, action):
        return refusal
    decision = _tunnel(network, action) if action.kind == "tunnel" else _request(network, action)
    if decision.verdict == "deny":
        return decision
    return _private_address(network, action) or _private_files(policy, state, decision) or decision


def _find(patterns: Sequence[HostPattern], action: Action) -> HostPattern | None:
    """The entry that matches, by name if there is one."""
    matching = [pattern for pattern in patterns if pattern.matches(action.host, action.port)]
    return max(matching, key=lambda pattern: len(pattern.host), default=None)


def _granted(key: str, pattern: HostPattern) -> Decision:
    if pattern.host == "*":
        return Decision("allow", f"network.{key}.*", f'{key} has "{pattern}", the whole public web')
    return Decision("allow", f"network.{key}", f'{key} has "{pattern}"')


def _host_port(network: Network, action: Action) -> Decision:
    if action.port in network.host_ports:
        return Decision("allow", "network.host_ports", f"host_ports has {action.port}")
    remedy = Remedy("network.host_ports", action.port)
    return Decision("deny", "network.host_ports", f"this machine's port {action.port} is not listed", remedy)


def _misdirected(action: Action) -> Decision | None:
    if action.other_name is None:
        return None
    reason = f"the connection is to {action.origin}, but the request names {action.other_name}"
    return Decision("deny", "one-name", reason)


def _address(action: Action) -> str | None:
    return action.address or (action.host if hosts.is_address(action.host) else None)


def _forbidden(action: Action) -> Decision | None:
    address = _address(action)
    if address is None or addresses.kind_of(address) != "forbidden":
        return None
    reason = f"{address} is a link-local, metadata or reserved address, which no rule can allow"
    return Decision("deny", "forbidden-address", reason)


def _denied(network: Network, action: Action) -> Decision | None:
    for pattern in network.deny:
        if pattern.covers(action.host, action.port) or pattern.covers(action.address or "", action.port):
            return Decision("deny", "network.deny", f'deny has "{pattern}"')
    return None


def _unlisted(network: Network, place: str, remedy: Remedy) -> Decision:
    return Decision(network.unlisted, "network.unlisted", f"no rule allows {place}", remedy)


def _tunnel(network: Network, action: Action) -> Decision:
    if pattern := _find(network.tunnel, action):
        return _granted("tunnel", pattern)
    place = hosts.authority(action.host, action.port)
    return _unlisted(network, f"a raw connection to {place}", Remedy("network.tunnel", place))


def _endpoint(action: Action) -> Endpoint | None:
    endpoint = ENDPOINTS.get(action.host)
    if endpoint is None or (action.scheme, action.port) != ("https", 443):
        return None
    plain = action.is_read or action.method == "POST"
    return endpoint if plain and endpoint.covers(action.method, action.path) else None


def _request(network: Network, action: Action) -> Decision:
    writable, readable = _find(network.write, action), _find(network.allow, action)
    grants = [("write", writable), ("allow", readable if action.is_read else None)]
    best = max(((key, each) for key, each in grants if each), key=lambda g: len(g[1].host), default=None)
    if best and best[1].host != "*":
        return _granted(*best)
    endpoint = _endpoint(action)
    if endpoint and endpoint.preset in network.presets:
        return Decision("allow", "network.presets", f'presets has "{endpoint.preset}"', scrub=endpoint)
    if best:
        return _granted(*best)
    place = hosts.short_authority(action.host, action.port)
    remedy = Remedy("network.allow" if action.is_read else "network.write", place)
    if endpoint:
        remedy = Remedy("network.presets", endpoint.preset)
    if readable:
        return Decision("ask", "network.write", f"{place} may be read, and this request is a write", remedy)
    return _unlisted(network, place, remedy)


def _private_address(network: Network, action: Action) -> Decision | None:
    address = _address(action)
    if address is None or (addresses.kind_of(address) == "public" and not action.own_address):
        return None
    pinned = next((pin for name, pin in network.resolve.items() if name == action.host), None)
    if address == pinned or any(entry.covers(action.host, action.port) for entry in network.internal):
        return None
    reason = f"{action.host} is at {address}, a private address or this machine's own"
    return Decision("deny", "network.internal", reason, Remedy("network.internal", action.host))


def _private_files(policy: Policy, state: State, decision: Decision) -> Decision | None:
    """Even a read can carry data out in its URL, so a host that nobody named must not get one."""
    private = policy.workspace.private
    if not decision.allowed or not state.holds_files or private is False:
        return None
    if not private and not decision.rule.endswith("*"):
        return None
    reason = "the workspace is private" + ("" if private else ', as it is by default when "*" is allowed')
    remedy = Remedy("workspace.private", False)
    return msgspec.structs.replace(decision, verdict="ask", rule=remedy.key, reason=reason, remedy=remedy)


def ports_for(policies: Sequence[Policy], host: str) -> set[int]:
    """The ports on which a connection to this host deserves an answer, even if only a refusal."""
    ports = set(hosts.WEB_PORTS.values())
    for policy in policies:
        network = policy.network
        web = (*network.allow, *network.write, *network.deny)
        ports |= {each.port for each in (*web, *network.tunnel) if each.port and each.names(host)}
    return ports


def is_tunnelled(policies: Sequence[Policy], host: str, port: int) -> bool:
    """Whether connections here are passed on unread. Otherwise each request in them is judged."""
    return all(any(each.matches(host, port) for each in policy.network.tunnel) for policy in policies)
