"""The ports on which fumehood itself listens, which no sandbox may reach.

Each is marked by an abstract socket. Those have the very scope of a port, one network namespace, whatever the
user or the state folder; the kernel drops one with its process; and no sandbox can see or take one.
"""

import contextlib
import errno
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv6Address, ip_address

from fumehood.errors import UsageError

_BACKLOG = 1024
type Closed = Callable[[str, int], bool]  # of an address and a port
fences: list[Closed] = []  # more that counts as ours, such as a fleet's machines


def _mark(port: int) -> str:
    return f"\0fumehood-own-port-1:{port}"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class _Listener(socket.socket):
    mark: socket.socket | None = None

    def close(self) -> None:
        super().close()
        if self.mark:
            self.mark.close()


def listen(port: int, host: str = "127.0.0.1", remedy: str = "choose another with --port") -> socket.socket:
    """The socket for any server of ours, marked until it is closed. Port 0 takes a free one."""
    with contextlib.ExitStack() as on_failure:
        try:
            # asyncio turns off Nagle's delay only on sockets that name their protocol.
            listener = _Listener(_family(host), socket.SOCK_STREAM, socket.IPPROTO_TCP)
            on_failure.enter_context(listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            listener.mark.bind(_mark(listener.getsockname()[1]))
            listener.listen(_BACKLOG)  # last, so that whoever gets through finds the mark
        except (OSError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or "it is not a port"
            raise UsageError(f"cannot listen on port {port} of {host}: {cause}; {remedy}") from None
        on_failure.pop_all()
    return listener


def _is_marked(port: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_mark(port)) != errno.ECONNREFUSED


def is_here(address: str) -> bool:
    """Only this machine's addresses can be bound. The routing table would miss 127.0.0.2 and second addresses."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address) and parsed.ipv4_mapped:
        address = str(parsed.ipv4_mapped)
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def is_own_port(address: str, port: int, more: Sequence[Closed] = ()) -> bool:
    """No packet is sent. In doubt, it is ours. `more` are one sandbox's own fences."""
    return (_is_marked(port) and is_here(address)) or any(fence(address, port) for fence in (*fences, *more))
