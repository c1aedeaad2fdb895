"""The file server's process: serves the guest's two mounts, and saves or takes up their open files.

It does what the host says at its door, and answers there with one of the words below or an error.
"""

import fcntl
import json
import os
import resource
import select
import socket
import stat
import struct
import termios
import threading
import zlib
from typing import IO, Any

from fumehood.isolation.vm.ninep import HEADER, LARGEST_MESSAGE, Handle, Share

LOAD, SERVE, REST, SAVE = b"load", b"serve", b"rest", b"save"
DONE, BUSY, STALE = b"done", b"busy", b"stale"
_DOOR_FD = 3
_MOST_MEMORY = 512 << 20  # a guest chooses how many handles and listings we hold, and there may be no cgroup
_MOST_SAVED = 256 << 20
_SPARE_FOLDER = b"/view/tmp"  # the sandbox's own, so what grows there counts against its disk limit
_MADE_BY_US = (b"/run/", b"/etc/")  # each state folder has its own copy of these, with its own times


class Connection:
    def __init__(self, fd: int, share: Share) -> None:
        self._share = share
        self._socket = socket.socket(fileno=fd)
        self._working = threading.Lock()

    def serve(self) -> None:
        try:
            while select.select([self._socket], [], [])[0]:
                with self._working:
                    size, kind, tag = HEADER.unpack(self._socket.recv(HEADER.size, socket.MSG_WAITALL))
                    if not HEADER.size <= size <= LARGEST_MESSAGE:
                        return
                    body = self._socket.recv(size - HEADER.size, socket.MSG_WAITALL)
                    self._socket.sendall(self._share.answer(kind, tag, body))
        finally:
            os._exit(1)

    def is_at_rest(self) -> bool:
        """Bytes on their way would be in neither the guest's memory nor our table."""
        if not self._working.acquire(blocking=False):
            return False
        queues = [fcntl.ioctl(self._socket, ask, bytes(4)) for ask in (termios.FIONREAD, termios.TIOCOUTQ)]
        self._working.release()
        return not any(struct.unpack("i", queue)[0] for queue in queues)


def _stamp(path: bytes) -> list[int] | None:
    try:
        info = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISREG(info.st_mode):
        return []
    if path.startswith(_MADE_BY_US):
        with open(path, "rb") as file:
            return [info.st_size, zlib.crc32(file.read())]
    return [info.st_size, info.st_mtime_ns]


def save(shares: list[Share], table: IO[bytes]) -> None:
    """A line for each handle. A file that has no name is in no snapshot, so its bytes follow its line."""
    stored: dict[tuple[int, int], int] = {}
    room = _MOST_SAVED
    for place, share in enumerate(shares):
        # A handle that can read comes first, since it supplies the bytes.
        for number, handle in sorted(share.handles.items(), key=lambda item: item[1].flags & os.O_WRONLY):
            row: dict[str, Any] = {"share": place, "number": number, "path": os.fsdecode(handle.path)}
            row |= {"entries": list(map(os.fsdecode, handle.entries)), "size": 0}
            if share.cached:
                row["stamp"] = _stamp(handle.path)
            if handle.fd >= 0:
                row["flags"] = handle.flags
            if handle.fd >= 0 and not handle.path and stat.S_ISREG((info := handle.stat()).st_mode):
                is_new = (key := (info.st_dev, info.st_ino)) not in stored
                row["nameless"] = stored.setdefault(key, len(stored))
                row["size"] = info.st_size if is_new and not handle.flags & os.O_WRONLY else 0
            line = json.dumps(row).encode() + b"\n"
            if (room := room - len(line) - row["size"]) < 0:
                raise OSError(
                    0, f"open folders and deleted files hold over {_MOST_SAVED >> 20}MiB; close them"
                )
            table.write(line)
            for offset in range(0, row["size"], LARGEST_MESSAGE):
                table.write(os.pread(handle.fd, LARGEST_MESSAGE, offset))


def _nameless_file() -> int:
    """Not every file system has O_TMPFILE."""
    path = _SPARE_FOLDER + b"/." + os.urandom(16).hex().encode()
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return fd


def take_up(shares: list[Share], table: IO[bytes]) -> bytes:
    """STALE if the guest must drop what it has cached."""
    nameless: dict[int, int] = {}
    outcome = DONE
    while line := table.readline():
        row = json.loads(line)
        handle = shares[row["share"]].handles[row["number"]] = Handle(os.fsencode(row["path"]))
        handle.entries = list(map(os.fsencode, row["entries"]))
        if "stamp" in row and row["stamp"] != _stamp(handle.path):
            outcome = STALE
            if "flags" in row:
                raise OSError(0, f"{row['path']} was in use, and has changed on the host since")
        if "nameless" in row:
            if row["nameless"] not in nameless:
                nameless[row["nameless"]] = _nameless_file()
            handle.fd, handle.flags = os.dup(nameless[row["nameless"]]), row["flags"]
            for offset in range(0, row["size"], LARGEST_MESSAGE):
                os.pwrite(handle.fd, table.read(min(LARGEST_MESSAGE, row["size"] - offset)), offset)
        elif "flags" in row and handle.path:
            _reopen(handle, row["flags"])
    for fd in nameless.values():
        os.close(fd)
    return outcome


def _reopen(handle: Handle, flags: int) -> None:
    try:
        handle.open(flags)
    except PermissionError:  # it was opened before it lost the right, as git's objects are
        mode = stat.S_IMODE(handle.stat().st_mode)
        os.chmod(handle.path, mode | 0o600)
        handle.open(flags)
        os.chmod(handle.path, mode)


class Server:
    def __init__(self) -> None:
        self._shares = [Share(cached=True), Share(cached=False)]
        self._connections: list[Connection] = []

    def obey(self, order: bytes, fds: list[int]) -> bytes:
        if order == REST:
            return DONE if all(each.is_at_rest() for each in self._connections) else BUSY
        if order == LOAD:
            return self._load(fds[0])
        if order == SAVE:
            with open(fds[0], "wb") as table:
                save(self._shares, table)
            return DONE
        self._connections = list(map(Connection, fds, self._shares, strict=True))
        for each in self._connections:
            threading.Thread(target=each.serve, daemon=True).start()
        return DONE

    def _load(self, fd: int) -> bytes:
        try:
            with open(fd, "rb") as table:
                return take_up(self._shares, table)
        except (OSError, ValueError, LookupError, TypeError) as error:
            for share in self._shares:
                while share.handles:
                    share.handles.popitem()[1].close()
            if isinstance(error, OSError):
                raise
            raise OSError(0, "the saved table of open files is damaged") from None


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    most_memory = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if most_memory == resource.RLIM_INFINITY or most_memory > _MOST_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    os.umask(0)  # the guest has applied its own
    door, server = socket.socket(fileno=_DOOR_FD), Server()
    while (message := socket.recv_fds(door, 16, 3))[0]:
        try:
            door.send(server.obey(*message[:2]))
        except MemoryError:
            door.send(b"too many files and folders are open; close some")
        except OSError as error:
            place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
            door.send(os.fsencode(f"{place}{error.strerror}")[-1000:])
