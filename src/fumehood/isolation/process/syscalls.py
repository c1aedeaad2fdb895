"""The system calls that Python's os module lacks. For the keeper, so it imports nothing heavy."""

import ctypes
import os
import struct

from fumehood.guest.linux import checked

NEW_MOUNTS, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
NO_SUID, NO_DEVICES, NO_EXEC, BIND, RECURSIVE, PRIVATE = 2, 4, 8, 0x1000, 0x4000, 0x40000

_CLONE = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_SIGCHLD = 17
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_IDMAP = 1, 4, 0x100000

# PyDLL keeps the interpreter's lock through a call, so a cloned child finds it held, as after a fork.
_libc = ctypes.PyDLL(None, use_errno=True)


def _syscall(what: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return checked(_libc.syscall(*words), what)


def clone(namespaces: int) -> int:
    """Fork into new namespaces. Only safe in a process with one thread."""
    if os.uname().machine not in _CLONE:
        raise OSError(0, f"the processor {os.uname().machine} is not supported")
    return _syscall("create namespaces", _CLONE[os.uname().machine], namespaces | _SIGCHLD, 0, 0, 0, 0)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
    )
    checked(_libc.mount(*arguments), f"mount {kind or source}")


def join(fd: int, namespaces: int) -> None:
    checked(_libc.setns(fd, namespaces), "join namespaces")


def open_tree(path: str) -> int:
    """A detached mount of `path`."""
    return _syscall(f"open {path}", _OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE | os.O_CLOEXEC)


def mapped_tree(path: str, user_namespace: int) -> int:
    """A detached mount of `path` in which owners are translated through a namespace's map."""
    fd = open_tree(path)
    attributes = struct.pack("QQQQ", _MOUNT_ATTR_IDMAP, 0, PRIVATE, user_namespace)
    try:
        _syscall(
            f"map owners of {path}", _MOUNT_SETATTR, fd, b"", _AT_EMPTY_PATH, attributes, len(attributes)
        )
    except OSError:
        os.close(fd)
        raise
    return fd


def attach_tree(fd: int, target: str) -> None:
    _syscall("attach a mount", _MOVE_MOUNT, fd, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)


def write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        raise OSError(error.errno, f"write {path}: {error.strerror}") from None
    finally:
        os.close(fd)
