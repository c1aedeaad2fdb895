"""Which kind of place an IP address is."""

from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

Kind = Literal["public", "private", "forbidden"]

# Cloud metadata services hand out the machine's credentials. Most are link-local; these are not.
_METADATA = (
    "100.100.100.200/32",
    "168.63.129.16/32",
    "192.0.0.192/32",
    "fd00:ec2::/32",
    "fd20:ce::254/128",
    "fd00:c1::a9fe:a9fe/128",
    "fd00:42::42/128",
)
_NO_HOST = ("0.0.0.0/8", "240.0.0.0/4")  # 0.0.0.0 dials this machine
_CARRY_IPV4 = ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96", "64:ff9b:1::/48")

Address = IPv4Address | IPv6Address


def _within(address: Address, networks: tuple[str, ...]) -> bool:
    return any(address in ip_network(network) for network in networks)


def _carried(address: Address) -> list[IPv4Address]:
    """The IPv4 addresses that a kernel or a translating router would deliver this one to."""
    if isinstance(address, IPv4Address) or int(address) == 1:
        return []
    if _within(address, _CARRY_IPV4):
        return [IPv4Address(int(address) & 0xFFFFFFFF)]
    return [address.sixtofour] if address.sixtofour else list(address.teredo or ())


def _is_forbidden(address: Address) -> bool:
    return address.is_link_local or address.is_multicast or _within(address, _METADATA + _NO_HOST)


def _is_private(address: Address) -> bool:
    return not address.is_global or (isinstance(address, IPv6Address) and address.is_site_local)


@lru_cache(maxsize=4096)
def kind_of(text: str) -> Kind:
    address = ip_address(text)
    places: list[Address] = [*_carried(address)] or [address]
    if any(map(_is_forbidden, places)):
        return "forbidden"
    return "private" if any(map(_is_private, places)) else "public"
