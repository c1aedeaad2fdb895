"""The first process of a compartment: it does what the host asks, until the host has gone.

It is handed a door, a socket on which each control stream arrives. The host can end one control
stream and send another; commands and channels carry on. Where no socket can be passed, the door is
itself the one stream.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import resource
import struct

from fumehood.guest import linux
from fumehood.guest.commands import RLIMIT_LOCKS, Commands
from fumehood.guest.files import Files
from fumehood.guest.link import Link
from fumehood.guest.loop import Loop
from fumehood.guest.network import Network
from fumehood.wire import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DOOR_FD = 3
RESETS_FD = 4  # a raw socket that sees refused connections
_PR_SET_DUMPABLE = 4


class Supervisor:
    def __init__(self, *, hand_over: bool, one_stream: bool = False, mark: int = RLIMIT_LOCKS) -> None:
        self._one_stream = one_stream
        self._loop = Loop()
        self._link = Link(self._loop)
        self._door = _socket.socket(fileno=DOOR_FD)
        self._decoder = frames.Decoder()
        self._commands = commands = Commands(self._link, mark)
        files = Files(self._link)
        self._network = network = Network(self._link, self._door if hand_over else None, RESETS_FD)
        self._requests: dict[int, Callable[..., None]] = {
            frames.BIND: commands.bind,
            frames.SPAWN: commands.spawn,
            frames.SIGNAL: commands.signal,
            frames.KILL: commands.kill,
            frames.RESIZE: commands.resize,
            frames.USAGE: commands.usage,
            frames.READ: files.read,
            frames.WRITE: files.write,
            frames.LIST: files.list,
            frames.STAT: files.stat,
            frames.MKDIR: files.mkdir,
            frames.REMOVE: files.remove,
            frames.LISTEN: network.listen,
            frames.UNLISTEN: network.unlisten,
            frames.ACCEPT: network.accept,
            frames.CONNECT: network.connect,
            frames.QUERY: network.query,
            frames.ANSWER: network.answer,
            frames.REFUSED: network.refused,
            frames.SIGNAL_ALL: commands.signal_all,
            frames.FORKED: self._forked,
        }

    def run(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)

        def child_ended() -> None:
            os.read(woken, 4096)
            self._commands.reap()

        self._loop.watch(woken, child_ended)
        if self._one_stream:
            self._loop.watch(DOOR_FD, lambda: self._receive(DOOR_FD))
        else:
            self._loop.watch(DOOR_FD, self._open_door)
        while True:
            self._loop.turn()
            self._link.flush()

    def _open_door(self) -> None:
        _, rights, _, _ = self._door.recvmsg(1, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC)
        if not rights:
            os._exit(0)
        (fd,) = struct.unpack("i", rights[0][2])
        os.set_blocking(fd, False)
        self._loop.watch(fd, lambda: self._receive(fd))

    def _receive(self, fd: int) -> None:
        try:
            data = os.read(fd, frames.CHUNK)
        except BlockingIOError:
            return
        self._link.attach(fd)
        if not data and self._one_stream:
            os._exit(0)
        if not data:
            self._loop.forget(fd)
            self._link.detach()
            os.close(fd)
        for kind, ident, payload in self._decoder.feed(data):
            if kind in self._requests:
                self._serve(kind, ident, payload)
            elif kind == frames.GOODBYE:
                self._link.send(frames.GOODBYE, 0)
                self._link.detach()
            else:
                self._carry(kind, ident, payload)

    def _forked(self, ident: int, *commands: bytes) -> None:
        kept = set(map(int, commands))
        self._network.forget_host()
        self._link.forget_host({command + offset for command in kept for offset in range(frames.COMMAND_IDS)})
        self._commands.keep_only(kept)
        self._link.done(ident)

    def _serve(self, kind: int, ident: int, payload: bytes) -> None:
        try:
            self._requests[kind](ident, *(payload.split(b"\0") if payload else ()))
        except OSError as error:
            self._link.fail(ident, error)
        except ValueError, OverflowError, RecursionError, struct.error:
            self._link.fail(ident, OSError(errno.EINVAL, "bad request"))

    def _carry(self, kind: int, ident: int, payload: bytes) -> None:
        is_closing = kind == frames.CLOSE and ident in self._link.channels
        self._link.carry(kind, ident, payload)
        if is_closing:
            self._commands.release(ident)


def main(transport: str, mark: int = RLIMIT_LOCKS) -> None:
    # Commands run as the same user. This keeps them from tracing us or taking our descriptors.
    linux.libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    # The kernel drops a signal sent to a namespace's first process from inside, unless it has a handler.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # One byte, unlike none, also stops the kernel from piping a core dump to a program on the host.
    core = min(resource.getrlimit(resource.RLIMIT_CORE)[1] % (1 << 64), 1)
    resource.setrlimit(resource.RLIMIT_CORE, (core, core))
    os.umask(0o022)
    for fd in (DOOR_FD, RESETS_FD):
        os.set_inheritable(fd, False)
    Supervisor(hand_over=transport == "sockets", one_stream=transport == "one stream", mark=mark).run()
