"""Reaches a live run from another process, through a socket in its scratch folder. Quick to import."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fumehood.errors import SandboxError
from fumehood.guest import linux

_ANSWER_SECONDS = 2
_WATCHED_SECONDS = 90  # a browser lets a tab in the background ask only once a minute


@contextlib.contextmanager
def address_in(scratch: Path) -> Iterator[str]:
    """A socket's path can have only 107 bytes, and the state folder's may be longer."""
    fd = os.open(scratch, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/control"
    finally:
        os.close(fd)


def peer_of(sock: Any) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, uid, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def stop_all_marker(home: Path) -> Path:
    """Touched by `stop --all`, for the runs that are starting and do not listen yet."""
    return home / "stopped"


def mark_watched(home: Path) -> None:
    """A dashboard's page is open, so a person can be reached."""
    (home / "watched").touch()


def is_watched(home: Path) -> bool:
    try:
        return time.time() - (home / "watched").stat().st_mtime < _WATCHED_SECONDS
    except FileNotFoundError:
        return False


def _birth(pid: int) -> str:
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[19]


def leave_handle(scratch: Path, pid: int) -> None:
    """Name a process whose end ends a compartment, for when the run's owner does not answer."""
    with contextlib.suppress(OSError), open(scratch / "handles", "a") as file:
        file.write(f"{pid} {_birth(pid)}\n")


def end_by_force(home: Path, run: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for pid, birth in map(str.split, (home / "live" / run / "handles").read_text().splitlines()):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, handle := linux.open_process(int(pid)))
                if _birth(int(pid)) == birth:  # or the number has gone to another process
                    linux.kill_process(handle)


def live_runs(home: Path) -> list[str]:
    return sorted(path.parent.name for path in home.glob("live/*/control"))


class Call:
    """Sent on creation, so that many runs can be told before any is waited for."""

    def __init__(self, home: Path, run: str, **request: object) -> None:
        self.run = run
        self._replies: BinaryIO | None = None
        self._sock = sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(_ANSWER_SECONDS)
        try:
            with address_in(home / "live" / run) as address:
                sock.connect(address)
            sock.sendall(json.dumps(request).encode() + b"\n")
        except FileNotFoundError, ConnectionError:
            return  # its owner has died, and it with them
        self._owner = peer_of(sock)[0]
        self._replies = sock.makefile("rb")

    def wake_owner(self) -> None:
        """An owner that was suspended with Ctrl-Z has left its sandbox running."""
        if self._replies and self._owner:
            with contextlib.suppress(OSError):
                os.kill(self._owner, signal.SIGCONT)

    def is_answered(self, seconds: float) -> bool:
        """Whether `reply` would return at once. It can be asked again."""
        if not self._replies:
            return True
        (waiting := select.poll()).register(self._sock, select.POLLIN)
        return bool(waiting.poll(max(seconds, 0) * 1000))

    def close(self) -> None:
        if self._replies:
            self._replies.close()
        self._sock.close()

    def reply(self, *, patiently: bool = False) -> dict[str, Any] | None:
        """None if the run has ended."""
        self._sock.settimeout(None if patiently else _ANSWER_SECONDS)
        try:
            line = self._replies.readline() if self._replies else b""
        except ConnectionError:
            return None
        except TimeoutError:
            raise SandboxError(
                f"the owner of run {self.run}, process {self._owner}, does not answer"
            ) from None
        return dict(json.loads(line)) if line else None
