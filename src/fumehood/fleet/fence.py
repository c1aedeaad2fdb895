"""What no sandbox of a node may reach, whatever its policy says.

Ray's processes listen on ports that they choose themselves, so whole machines are closed, and not single ports.
"""

import re
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address

from fumehood.errors import UsageError
from fumehood.gateway.own_ports import is_here

VARIABLE = "FUMEHOOD_FLEET_OPEN_PORTS"
LABEL = "fumehood-open-ports"  # the same, on the machine's node of Ray's, for the owners there
LOOK_SECONDS = 5  # between two readings of the fleet's machines
RAY_PORTS = range(10001, 11000)  # where `fleet start` keeps Ray, beside the head's port


def port_range(text: str) -> range:
    if not text:
        return range(0)
    match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text, re.ASCII)
    ports = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not ports or ports[0] < 1 or ports[-1] > 65535:
        raise UsageError("open ports are one port or one range, such as 3128 or 5432-5439")
    if ports[0] <= RAY_PORTS[-1] and ports[-1] >= RAY_PORTS[0]:
        raise UsageError(f"Ray has the ports {RAY_PORTS[0]}-{RAY_PORTS[-1]}; open others")
    return ports


def _plain(address: str) -> IPv4Address | IPv6Address:
    parsed = ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


class Fence:
    def __init__(self, open_ports: range, is_local: Callable[[str], bool] = is_here) -> None:
        self._open = open_ports  # of this machine's loopback
        self._is_local = is_local
        self._machines: set[IPv4Address | IPv6Address] = set()

    def enclose(self, addresses: Iterable[str]) -> None:
        self._machines = set(map(_plain, addresses))

    def __call__(self, address: str, port: int) -> bool:
        """No packet is sent."""
        if (parsed := _plain(address)).is_loopback:
            return port not in self._open
        return parsed in self._machines or parsed.is_unspecified or self._is_local(address)
