"""Starts and checkpoints runsc for the host. It runs outside gVisor, as the first process within bubblewrap.

Each order comes through the door and is answered there. It outlasts a pause, and so do the mounts.
"""

import _socket
import os
import select
import struct

from fumehood.guest import linux

DOOR_FD = 3
_SIGKILL = 9


class Driver:
    """An order is runsc's arguments. With a socket, which becomes the sandbox's stdin, it starts one."""

    def __init__(self, runsc: list[bytes]) -> None:
        self._runsc = runsc
        self._door = _socket.socket(fileno=DOOR_FD)
        self._starts = 0
        self._watched: list[int] = []

    def run(self) -> None:
        """If runsc ends unasked, so do we, and the whole compartment with us."""
        while select.select([DOOR_FD, *self._watched], [], [])[0] == [DOOR_FD]:
            order, rights, _, _ = self._door.recvmsg(1 << 16, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC)
            if not order:
                return
            arguments, stream = order.split(b"\0"), struct.unpack("i", rights[0][2])[0] if rights else 0
            self._starts += bool(rights)
            pid = self._spawn(arguments, stream)
            if rights:
                os.close(stream)
            if arguments[0] in (b"run", b"wait"):
                self._watched = [linux.open_process(pid)]
                continue
            status = os.waitpid(pid, 0)[1]
            if arguments[0] == b"checkpoint" and not status:
                self._clear_up()
            self._door.send(b"%d" % status)

    def _spawn(self, arguments: list[bytes], stdin: int) -> int:
        argv = [*self._runsc, b"--root=/tmp/runsc%d" % self._starts, *arguments]
        return linux.spawn_session(argv[0], argv, [], [(stdin, 0), (2, 1)])

    def _clear_up(self) -> None:
        """This process namespace holds only runsc, which has nothing more to do."""
        os.close(self._watched.pop())
        try:
            os.kill(-1, _SIGKILL)
            while True:
                os.wait()
        except ChildProcessError, ProcessLookupError:
            pass


def main(*runsc: str) -> None:
    os.closerange(DOOR_FD + 1, 10)  # what the launcher leaves for a supervisor
    os.set_inheritable(DOOR_FD, False)
    Driver([*map(os.fsencode, runsc)]).run()
