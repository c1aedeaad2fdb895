"""Answers the guest kernel's file requests, in 9P2000.L.

QEMU has such a server, but refuses to save a machine that uses it. This one's state is a table of paths,
which another process can take up over a copy of the files. It checks no path: it runs confined, and
sees only what the sandbox may.
"""

import errno
import hashlib
import os
import stat
import struct
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LARGEST_MESSAGE = 256 << 10
HEADER = struct.Struct("<IBH")
_MOST_DATA = LARGEST_MESSAGE - HEADER.size - 4  # a reply has its header and a count too
_MOST_HANDLES = 1 << 20
_MOST_STEPS = 16
_ERROR = 7
_BASIC_ATTRIBUTES = 0x7FF
_9P_MAGIC = 0x01021997
_OPEN_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_MODE, _UID, _GID, _SIZE, _ATIME, _MTIME, _ATIME_GIVEN, _MTIME_GIVEN = 1, 2, 4, 8, 16, 32, 128, 256
_QID_KINDS = {stat.S_IFDIR: 0x80, stat.S_IFLNK: 0x02}
_BILLION = 10**9


class Handle:
    """What the protocol calls a fid. Its path is empty once the file has lost that name."""

    __slots__ = ("entries", "fd", "flags", "path")

    def __init__(self, path: bytes) -> None:
        self.path = path
        self.fd = -1
        self.flags = 0
        self.entries: list[bytes] = []

    def open(self, flags: int, mode: int = 0) -> None:
        self.close()
        # Without O_NONBLOCK, a pipe would hold the server up.
        self.fd = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        self.flags = flags & (os.O_ACCMODE | os.O_APPEND)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def stat(self) -> os.stat_result:
        return os.fstat(self.fd) if self.fd >= 0 else os.lstat(self.path)

    def child(self, name: bytes) -> bytes:
        if not self.path:
            raise OSError(errno.ENOENT, "")
        if b"/" in name or name in (b"", b".", b".."):
            raise OSError(errno.EINVAL, "")
        return self.path.rstrip(b"/") + b"/" + name


class _Request:
    def __init__(self, body: bytes) -> None:
        self._body = body
        self._at = 0

    def take(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(layout, self._body, self._at)
        self._at += struct.calcsize(layout)
        return values

    def number(self) -> int:
        return self.take("<I")[0]

    def data(self, size: int) -> bytes:
        self._at += size
        return self._body[self._at - size : self._at]

    def text(self) -> bytes:
        return self.data(self.take("<H")[0])


def _text(value: bytes) -> bytes:
    return struct.pack("<H", len(value)) + value


def _time(nanoseconds: int) -> tuple[int, int]:
    return divmod(nanoseconds, _BILLION)


def _chosen(wanted: int, changes: int, is_given: int, given: list[int], before: int) -> int:
    if not wanted & changes:
        return before
    return given[0] * _BILLION + given[1] if wanted & is_given else time.time_ns()


class Share:
    """One mount's requests."""

    def __init__(self, *, cached: bool) -> None:
        self.handles: dict[int, Handle] = {}
        self.cached = cached
        self._answers: dict[int, Callable[[_Request], bytes | None]] = {
            8: self._statfs,
            12: self._open,
            14: self._create,
            16: self._symlink,
            18: self._mknod,
            22: lambda request: _text(os.readlink(self._handle(request).path)),
            24: self._getattr,
            26: self._setattr,
            40: self._readdir,
            50: lambda request: os.fsync(self._handle(request).fd),
            52: lambda _: b"\0",  # a lock is granted, since the guest's kernel has settled it already
            54: lambda _: struct.pack("<BQQIH", 2, 0, 0, 0, 0),  # and none is held elsewhere
            70: self._link,
            72: self._mkdir,
            74: self._rename,
            76: self._unlink,
            100: lambda request: (
                struct.pack("<I", min(request.number(), LARGEST_MESSAGE)) + _text(b"9P2000.L")
            ),
            104: self._attach,
            108: lambda _: None,  # requests are answered in order, so there is none to withdraw
            110: self._walk,
            116: self._read,
            118: self._write,
            120: lambda request: self.handles.pop(request.number()).close(),
        }

    def answer(self, kind: int, tag: int, body: bytes) -> bytes:
        try:
            if kind not in self._answers:
                raise OSError(errno.EOPNOTSUPP, "")
            kind, reply = kind + 1, self._answers[kind](_Request(body)) or b""
        except OSError as error:
            kind, reply = _ERROR, struct.pack("<I", error.errno or errno.EIO)
        except MemoryError:  # the server's memory is bounded, and the guest's handles have filled it
            kind, reply = _ERROR, struct.pack("<I", errno.ENOMEM)
        except KeyError, ValueError, OverflowError, struct.error:
            kind, reply = _ERROR, struct.pack("<I", errno.EINVAL)
        return HEADER.pack(HEADER.size + len(reply), kind, tag) + reply

    def _handle(self, request: _Request) -> Handle:
        return self.handles[request.number()]

    def _place(self, request: _Request) -> bytes:
        return self._handle(request).child(request.text())

    def _qid(self, path: bytes, info: os.stat_result | None = None) -> bytes:
        """The guest finds what it has cached by this number, so there it must be the same after a fork."""
        info = info or os.lstat(path)
        if self.cached:
            number = int.from_bytes(hashlib.blake2b(path, digest_size=8).digest()) >> 1
        else:
            number = (info.st_ino ^ info.st_dev << 44) % (1 << 63)
        return struct.pack("<BIQ", _QID_KINDS.get(stat.S_IFMT(info.st_mode), 0), 0, number)

    def _keep(self, number: int, path: bytes) -> None:
        if number in self.handles:
            self.handles[number].close()
        elif len(self.handles) >= _MOST_HANDLES:
            raise OSError(errno.ENFILE, "")
        self.handles[number] = Handle(path)

    def _attach(self, request: _Request) -> bytes:
        self._keep(request.number(), b"/")
        return self._qid(b"/")

    def _walk(self, request: _Request) -> bytes:
        at = self._handle(request)
        number, steps = request.take("<IH")
        if steps > _MOST_STEPS:
            raise OSError(errno.EINVAL, "")
        qids = b""
        for _ in range(steps):
            at = Handle(at.child(request.text()))
            qids += self._qid(at.path)
        self._keep(number, at.path)
        return struct.pack("<H", steps) + qids

    def _open(self, request: _Request) -> bytes:
        handle = self._handle(request)
        handle.open(request.number() & _OPEN_FLAGS & ~os.O_EXCL)
        return self._qid(handle.path, handle.stat()) + bytes(4)

    def _create(self, request: _Request) -> bytes:
        number = request.number()
        handle = Handle(self.handles[number].child(request.text()))
        flags, mode = request.take("<II")
        handle.open(flags & _OPEN_FLAGS | os.O_CREAT, mode & 0o7777)
        self.handles[number].close()
        self.handles[number] = handle
        return self._qid(handle.path, handle.stat()) + bytes(4)

    def _symlink(self, request: _Request) -> bytes:
        path = self._place(request)
        os.symlink(request.text(), path)
        return self._qid(path)

    def _mknod(self, request: _Request) -> bytes:
        os.mknod(path := self._place(request), request.number())
        return self._qid(path)

    def _mkdir(self, request: _Request) -> bytes:
        os.mkdir(path := self._place(request), request.number() & 0o7777)
        return self._qid(path)

    def _link(self, request: _Request) -> None:
        folder, source = self._handle(request), self._handle(request)
        os.link(source.path, folder.child(request.text()), follow_symlinks=False)

    def _rename(self, request: _Request) -> None:
        old, new = self._place(request), self._place(request)
        os.rename(old, new)
        for handle in self.handles.values():
            if handle.path == old or handle.path.startswith(old + b"/"):
                handle.path = new + handle.path[len(old) :]
            elif handle.path == new:
                handle.path = b""

    def _unlink(self, request: _Request) -> None:
        path = self._place(request)
        (os.rmdir if request.number() else os.unlink)(path)
        for handle in self.handles.values():
            if handle.path == path:
                handle.path = b""

    def _read(self, request: _Request) -> bytes:
        handle = self._handle(request)
        offset, size = request.take("<QI")
        data = os.pread(handle.fd, min(size, _MOST_DATA), offset)
        return struct.pack("<I", len(data)) + data

    def _write(self, request: _Request) -> bytes:
        handle = self._handle(request)
        offset, size = request.take("<QI")
        return struct.pack("<I", os.pwrite(handle.fd, request.data(size), offset))

    def _readdir(self, request: _Request) -> bytes:
        handle = self._handle(request)
        offset, room = request.take("<QI")
        if not offset:
            handle.entries = [b".", b"..", *os.listdir(handle.path)]
        listed = bytearray()
        for at in range(offset, len(handle.entries)):
            name = handle.entries[at]
            try:
                info = os.lstat(path := os.path.join(handle.path, name))
            except FileNotFoundError:
                continue
            entry = self._qid(path, info) + struct.pack("<QB", at + 1, info.st_mode >> 12) + _text(name)
            if len(listed) + len(entry) > min(room, _MOST_DATA):
                break
            listed += entry
        return struct.pack("<I", len(listed)) + listed

    def _getattr(self, request: _Request) -> bytes:
        handle = self._handle(request)
        info = handle.stat()
        sizes = (info.st_nlink, info.st_rdev, info.st_size, info.st_blksize, info.st_blocks)
        times = (*_time(info.st_atime_ns), *_time(info.st_mtime_ns), *_time(info.st_ctime_ns))
        facts = struct.pack("<3I5Q6q32x", info.st_mode, info.st_uid, info.st_gid, *sizes, *times)
        return struct.pack("<Q", _BASIC_ATTRIBUTES) + self._qid(handle.path, info) + facts

    def _setattr(self, request: _Request) -> None:
        handle = self._handle(request)
        wanted, mode, uid, gid, size, *times = request.take("<4IQ4q")
        file = handle.fd if handle.fd >= 0 else handle.path
        follow = handle.fd >= 0  # Python's word for "this is no path"
        if wanted & _MODE:
            os.chmod(file, mode & 0o7777)
        if wanted & (_UID | _GID):
            os.chown(file, uid if wanted & _UID else -1, gid if wanted & _GID else -1, follow_symlinks=follow)
        if wanted & _SIZE:
            os.truncate(file if handle.flags & os.O_ACCMODE else handle.path, size)
        if wanted & (_ATIME | _MTIME | _ATIME_GIVEN | _MTIME_GIVEN) == _ATIME | _MTIME:
            os.utime(file, follow_symlinks=follow)
        elif wanted & (_ATIME | _MTIME):
            before = handle.stat()
            accessed = _chosen(wanted, _ATIME, _ATIME_GIVEN, times[:2], before.st_atime_ns)
            modified = _chosen(wanted, _MTIME, _MTIME_GIVEN, times[2:], before.st_mtime_ns)
            os.utime(file, ns=(accessed, modified), follow_symlinks=follow)

    def _statfs(self, request: _Request) -> bytes:
        handle = self._handle(request)
        info = os.statvfs(handle.fd if handle.fd >= 0 else handle.path)
        counts = (info.f_blocks, info.f_bfree, info.f_bavail, info.f_files, info.f_ffree)
        return struct.pack("<II6QI", _9P_MAGIC, info.f_frsize, *counts, 0, info.f_namemax)
