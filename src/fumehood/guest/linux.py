"""Calls that some builds of Python lack, such as conda's, which are compiled against an old C library.

`ctypes` itself loads `sysconfig` and `threading`, which would add a seventh to each sandbox's start.
"""

import _ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_Simple: Any = _ctypes._SimpleCData
_Int, _Long, _Text = (type(_Simple)(code, (_Simple,), {"_type_": code}) for code in "ilz")


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


class _Library:
    _handle = _ctypes.dlopen(None)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, function := _Function((name, self)))  # type: ignore[arg-type]
        return function


_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on every processor
_SIGKILL = 9
_MFD_CLOEXEC = 1
_SPAWN_SETSIGDEF, _SPAWN_SETSID = 0x04, 0x80
_OPAQUE = _Long * 64  # larger than any C library's spawn attributes, file actions or signal set

libc = _Library()
_attributes = _OPAQUE()
libc.posix_spawnattr_init(_attributes)
libc.sigfillset(_every_signal := _OPAQUE())
libc.posix_spawnattr_setsigdefault(_attributes, _every_signal)
libc.posix_spawnattr_setflags(_attributes, _SPAWN_SETSIGDEF | _SPAWN_SETSID)


def checked(result: int, what: str = "") -> int:
    if result < 0:
        cause = os.strerror(number := _ctypes.get_errno())
        raise OSError(number, f"{what}: {cause}" if what else cause)
    return result


def memory_file(name: bytes) -> int:
    return checked(libc.memfd_create(name, _MFD_CLOEXEC))


def open_process(pid: int) -> int:
    """A descriptor that stays with this process when its id is given out again."""
    return checked(libc.syscall(*map(_Long, (_PIDFD_OPEN, pid, 0))))


def kill_process(pidfd: int) -> None:
    checked(libc.syscall(*map(_Long, (_PIDFD_SEND_SIGNAL, pidfd, _SIGKILL, 0, 0))))


def _strings(values: list[bytes]) -> object:
    if b"\0" in b"".join(values):
        raise ValueError("embedded null byte")
    return (_Text * (len(values) + 1))(*values)


def spawn_session(
    program: bytes, argv: list[bytes], environment: list[bytes], fds: list[tuple[int | bytes, int]]
) -> int:
    """Start a program in a session of its own, with default signals. `fds` pairs a descriptor, or a path
    to open, with the number that it gets there."""
    arguments, variables = _strings(argv), _strings(environment)
    libc.posix_spawn_file_actions_init(actions := _OPAQUE())
    for source, number in fds:
        if isinstance(source, int):
            libc.posix_spawn_file_actions_adddup2(actions, source, number)
        else:
            libc.posix_spawn_file_actions_addopen(actions, number, source, os.O_RDWR, 0)
    pid = _Int()
    error = libc.posix_spawn(_ctypes.byref(pid), program, actions, _attributes, arguments, variables)
    libc.posix_spawn_file_actions_destroy(actions)
    if error:
        raise OSError(error, os.strerror(error), program)
    return int(pid.value)
