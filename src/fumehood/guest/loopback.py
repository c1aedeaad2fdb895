"""Sets up a compartment's network, which has loopback and nothing else. Runs before the supervisor, with rights."""

import _socket
import ctypes
import fcntl
import os
import struct

_SIOCSIFFLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_RTM_NEWADDR, _RTM_NEWROUTE = 20, 24
_REQUEST_ACK_CREATE = 0x405
_LOOPBACK_INDEX = 1
_SO_ATTACH_FILTER = 26

# Classic BPF over an IP packet: keep the reset that answers a connection to a closed port.
_RESETS = (
    (0x28, 0, 0, 12),  # the source's first two bytes
    (0x15, 6, 0, 0x7F00),  # 127.0.x.x is the sandbox's own business
    (0xB1, 0, 0, 0),  # skip the IP header
    (0x50, 0, 0, 13),  # TCP's flags
    (0x15, 0, 3, 0x14),  # RST and ACK
    (0x40, 0, 0, 4),  # the sequence number
    (0x15, 0, 1, 0),  # zero: there never was a connection
    (0x06, 0, 0, 128),  # keep
    (0x06, 0, 0, 0),  # drop
)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value


def _ask(netlink: _socket.socket, kind: int, body: bytes) -> None:
    netlink.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_ACK_CREATE, 0, 0) + body)
    if code := -struct.unpack_from("i", netlink.recv(1024), 16)[0]:
        raise OSError(code, f"configure loopback: {os.strerror(code)}")


def configure() -> int:
    """Returns a socket that hears of every connection refused for want of a listener."""
    netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
    try:
        fcntl.ioctl(netlink.fileno(), _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _UP_AND_RUNNING))
    except OSError as error:
        raise OSError(error.errno, f"configure loopback: {error.strerror}") from None
    # glibc gives no IPv4 answers to AI_ADDRCONFIG lookups while 127.0.0.1 is the only address.
    second = struct.pack("BBBBI", _socket.AF_INET, 32, 0, 254, _LOOPBACK_INDEX)
    _ask(netlink, _RTM_NEWADDR, second + _attribute(2, _socket.inet_aton("127.0.0.2")))
    # Every IPv4 address is local, so a connection by address meets the gateway or is refused at once.
    route = struct.pack("8BI", _socket.AF_INET, 0, 0, 0, 255, 3, 254, 2, 0)
    device, source = struct.pack("I", _LOOPBACK_INDEX), _socket.inet_aton("127.0.0.1")
    _ask(netlink, _RTM_NEWROUTE, route + _attribute(4, device) + _attribute(7, source))
    netlink.close()
    # The supervisor has no capabilities, and binds ports 53, 80 and 443.
    with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "wb", 0) as setting:
        setting.write(b"0")
    return hear_resets()


def claim_every_address() -> None:
    """For gVisor, which has no local routes, but whose loopback answers for the whole of a subnet."""
    netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
    for address in ("127.0.0.2", "192.0.0.8"):
        half = struct.pack("BBBBI", _socket.AF_INET, 1, 0, 254, _LOOPBACK_INDEX)
        try:
            _ask(netlink, _RTM_NEWADDR, half + _attribute(2, _socket.inet_aton(address)))
        except FileExistsError:
            pass  # a build that restores addresses
    netlink.close()


def hear_resets() -> int:
    resets = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _RESETS))
    resets.setsockopt(
        _socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_RESETS), ctypes.addressof(program))
    )
    return resets.detach()


def main() -> None:
    """Run inside gVisor after a restore, which forgets the addresses."""
    claim_every_address()
