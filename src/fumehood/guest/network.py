"""Sockets inside the private network, each served by the host.

The host asks for the next connection, query or refusal when it is ready for one, so a flood waits
in the kernel's queues.
"""

import _socket
import errno
import os
import struct

from fumehood.guest.link import Link, SocketChannel
from fumehood.wire import frames

_BACKLOG = 1024


def _family(address: str) -> int:
    return _socket.AF_INET6 if ":" in address else _socket.AF_INET


def _is_reset(packet: bytes) -> bool:
    """What the filter in loopback.py keeps. gVisor ignores filters."""
    tcp = packet[(packet[0] & 15) * 4 :]
    return packet[12:14] != b"\x7f\0" and tcp[13:14] == b"\x14" and tcp[4:8] == bytes(4)


class Network:
    def __init__(self, link: Link, door: _socket.socket | None, resets: int) -> None:
        """With a `door`, sockets are handed to the host whole; otherwise their bytes are relayed."""
        self._link = link
        self._loop = link.loop
        self._door = door
        self._resets = resets
        self._listeners: dict[bytes, dict[int, _socket.socket]] = {}
        self._ready: list[_socket.socket] = []
        self._connecting: set[_socket.socket] = set()
        self._accepting: int | None = None
        self._dns = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
        self._dns.bind((frames.GATEWAY_ADDRESS.encode(), 53))

    def listen(self, ident: int, address: bytes, *ports: bytes) -> None:
        listeners = self._listeners.setdefault(address, {})
        for port in set(map(int, ports)) - set(listeners):
            try:
                listener = _socket.socket(_family(address.decode()))
                listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
                listener.bind((address, port))
            except OSError:
                continue  # no IPv6 here, or a server inside has this port on every address
            listener.listen(_BACKLOG)
            listener.setblocking(False)
            listeners[port] = listener
            self._watch(listener)
        self._link.done(ident)

    def forget_host(self) -> None:
        """Nothing that the host before has asked for is answered."""
        self._accepting = None
        for fd in (self._dns.fileno(), self._resets):
            self._loop.forget(fd)
        while self._connecting:
            self._loop.forget((sock := self._connecting.pop()).fileno())
            sock.close()
        for address in list(self._listeners):
            self._unlisten(address)

    def unlisten(self, ident: int, address: bytes) -> None:
        self._unlisten(address)
        self._link.done(ident)

    def _unlisten(self, address: bytes) -> None:
        for listener in self._listeners.pop(address, {}).values():
            self._loop.forget(listener.fileno())
            if listener in self._ready:
                self._ready.remove(listener)
            listener.close()

    def _watch(self, listener: _socket.socket) -> None:
        def ready() -> None:
            self._loop.forget(listener.fileno())
            self._ready.append(listener)
            self._serve()

        self._loop.watch(listener.fileno(), ready)

    def accept(self, ident: int) -> None:
        self._accepting = ident
        self._serve()

    def _serve(self) -> None:
        while self._ready and self._accepting is not None:
            listener = self._ready.pop(0)
            self._watch(listener)
            try:
                fd, _ = listener._accept()  # type: ignore[attr-defined]
            except OSError:
                continue  # the client gave up
            ident, self._accepting = self._accepting, None
            address, port = listener.getsockname()[:2]
            self._hand_over(ident, _socket.socket(fileno=fd), address.encode(), port)

    def connect(self, ident: int, port: bytes, address: bytes = b"127.0.0.1") -> None:
        sock = _socket.socket(_family(address.decode()), _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        at_once = sock.connect_ex((address, int(port)))

        def settled() -> None:
            self._loop.forget(sock.fileno())
            self._connecting.remove(sock)
            problem = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
            if not problem and at_once in (0, errno.EINPROGRESS):
                self._hand_over(ident, sock)
                return
            sock.close()
            # Servers that ask for "localhost" often listen on ::1 alone.
            if address != b"::1" and os.path.exists("/proc/net/if_inet6"):
                self.connect(ident, port, b"::1")
            else:
                self._link.fail(ident, OSError(errno.ECONNREFUSED, "refused"))

        self._connecting.add(sock)
        self._loop.watch(sock.fileno(), settled, write=True)

    def _hand_over(self, ident: int, sock: _socket.socket, *fields: bytes | int) -> None:
        sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._link.done(ident, *fields, int(self._door is not None))
        if self._door is None:
            SocketChannel(self._link, ident, sock.detach())
            return
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", sock.fileno()))
        self._door.sendmsg([b"."], [rights])
        sock.close()
        self._link.flush()  # the door holds few sockets, and the host takes each only once told

    def query(self, ident: int) -> None:
        def ready() -> None:
            try:
                packet, (address, port) = self._dns.recvfrom(1500)
            except OSError:
                return
            self._loop.forget(self._dns.fileno())
            self._link.done(ident, f"{address} {port}".encode(), packet.hex().encode())

        self._loop.watch(self._dns.fileno(), ready)

    def answer(self, ident: int, asker: bytes, packet: bytes) -> None:
        address, port = asker.split()
        self._dns.sendto(bytes.fromhex(packet.decode()), (address, int(port)))
        self._link.done(ident)

    def refused(self, ident: int) -> None:
        def ready() -> None:
            packet = os.read(self._resets, 128)
            if not _is_reset(packet):
                return
            self._loop.forget(self._resets)
            (port,) = struct.unpack_from(">H", packet, (packet[0] & 15) * 4)
            self._link.done(ident, _socket.inet_ntoa(packet[12:16]).encode(), port)

        self._loop.watch(self._resets, ready)
