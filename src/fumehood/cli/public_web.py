"""The policy of a sandbox that holds no data, and only browses."""

from collections.abc import Sequence

from fumehood.policy import hosts
from fumehood.policy.base import plain
from fumehood.policy.model import Policy


def public_web(policy: Policy, places: Sequence[tuple[str, int]]) -> Policy:
    """The public web and the places that the owner has typed. A page gets none of the project's other grants."""
    network, named = policy.network, [place for place in places if not hosts.is_localhost(place[0])]
    inner = [place for place in named if any(each.covers(*place) for each in network.internal)]
    reach = {key: plain(network)[key] for key in ("deny", "ca_files", "resolve")} | {
        "allow": ["*", *(hosts.authority(*place) for place in named)],
        "internal": [hosts.authority(*place) for place in inner],
        "host_ports": [port for host, port in places if hosts.is_localhost(host)],
    }
    return policy.only("isolation", "limits", "record").widened({"network": reach})
