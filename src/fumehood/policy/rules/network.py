"""Hosts, ports, tunnels, presets and addresses."""

from collections.abc import Sequence

from fumehood.policy import addresses, hosts
from fumehood.policy.actions import Action, Ask, Decision, Remedy, asking
from fumehood.policy.hosts import HostPattern
from fumehood.policy.presets import ENDPOINTS, Endpoint
from fumehood.policy.sections import Network


def _find(patterns: Sequence[HostPattern], action: Action) -> HostPattern | None:
    """The entry that matches, by name if there is one."""
    best = None
    for pattern in patterns:
        if pattern.matches(action.host, action.port) and (best is None or best.host == "*"):
            best = pattern
    return best


def _granted(key: str, pattern: HostPattern, *, writes: bool) -> Decision:
    return Decision("allow", f"network.{key}", f'{key} has "{pattern}"', writes=writes)


def host_port(network: Network, action: Action) -> Decision:
    if action.port in network.host_ports:
        return Decision("allow", "network.host_ports", f"host_ports has {action.port}", writes=True)
    remedy = Remedy("network.host_ports", action.port)
    return Decision("deny", "network.host_ports", f"this machine's port {action.port} is not listed", remedy)


def _address(action: Action) -> str | None:
    return action.address or (action.host if hosts.is_address(action.host) else None)


def barred(network: Network, action: Action) -> Decision | None:
    """What no other rule can allow."""
    if action.other_name is not None:
        reason = f"the connection is to {action.origin}, but the request names {action.other_name}"
        return Decision("deny", "one-name", reason)
    if (address := _address(action)) and addresses.kind_of(address) == "forbidden":
        reason = f"{address} is a link-local, metadata or reserved address, which no rule can allow"
        return Decision("deny", "forbidden-address", reason)
    for pattern in network.deny:
        if pattern.covers(action.host, action.port) or pattern.covers(action.address or "", action.port):
            return Decision("deny", "network.deny", f'deny has "{pattern}"')
    return None


def _unlisted(network: Network, what: str, remedy: Remedy, *, writes: bool) -> Decision:
    ask = Ask("network.unlisted", f"no rule allows {what}", remedy, f"{remedy.key} {what}")
    return (
        asking(ask, writes=writes)
        if network.unlisted == "ask"
        else Decision("deny", ask.rule, ask.reason, remedy)
    )


def tunnel(network: Network, action: Action) -> Decision:
    if pattern := _find(network.tunnel, action):
        return _granted("tunnel", pattern, writes=True)
    place = hosts.authority(action.host, action.port)
    return _unlisted(network, f"a raw connection to {place}", Remedy("network.tunnel", place), writes=True)


def endpoint_for(action: Action) -> Endpoint | None:
    endpoint = ENDPOINTS.get(action.host)
    if endpoint is None or (action.scheme, action.port) != ("https", 443):
        return None
    plain = action.is_read or (action.method == "POST" and not action.upgrade)
    return endpoint if plain and endpoint.covers(action.method, action.path) else None


def request(network: Network, action: Action) -> Decision:
    writes = not action.is_read
    writable, readable = _find(network.write, action), _find(network.allow, action)
    grants = [
        (key, each) for key, each in (("allow", None if writes else readable), ("write", writable)) if each
    ]
    for key, pattern in grants:
        if pattern.host != "*":
            return _granted(key, pattern, writes=writes)
    endpoint = endpoint_for(action)
    if endpoint and endpoint.preset in network.presets:
        return Decision("allow", "network.presets", f'presets has "{endpoint.preset}"', scrub=endpoint)
    if grants:
        return _granted(*grants[0], writes=writes)
    place = hosts.short_authority(action.host, action.port)
    remedy = Remedy("network.write" if writes else "network.allow", place)
    if endpoint:
        remedy = Remedy("network.presets", endpoint.preset)
    if readable:
        reason = f"{place} may be read, and this request is a write"
        return asking(Ask("network.write", reason, remedy, f"network.write {place}"), writes=True)
    return _unlisted(network, place, remedy, writes=writes)


def private_address(network: Network, action: Action) -> Decision | None:
    address = _address(action)
    if address is None or (addresses.kind_of(address) == "public" and not action.own_address):
        return None
    if address == network.pin(action.host) or any(
        each.covers(action.host, action.port) for each in network.internal
    ):
        return None
    reason = f"{action.host} is at {address}, a private address or this machine's own"
    return Decision("deny", "network.internal", reason, Remedy("network.internal", action.host))
