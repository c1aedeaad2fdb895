"""Lists, sends and replaces whole trees, for snapshots. A command of its own, so that the supervisor stays free.

It sees the files as commands do, whatever they are mounted from, so it is the same on every tier.
"""

import contextlib
import errno
import os
import signal
import stat
import sys
import time
from collections.abc import Iterator

from fumehood.wire import trees
from fumehood.wire.trees import Entry

_LATEST_NS = (1 << 63) - 1
_MOST_WAITS = 5000

_requests = open(0, "rb", trees.CHUNK, closefd=False)  # noqa: SIM115
_answers = open(1, "wb", trees.CHUNK, closefd=False)  # noqa: SIM115


def _list(left_out: set[bytes]) -> Iterator[Entry]:
    folders = [b""]
    for folder in folders:
        for found in os.scandir(b"./" + folder):
            if (path := folder + found.name) in left_out:
                continue
            info = found.stat(follow_symlinks=False)
            mode, size, target = info.st_mode, 0, b""
            if stat.S_ISDIR(mode):
                folders.append(path + b"/")
                mode = _opened_up(path, mode, 0o500)
            elif stat.S_ISREG(mode):
                mode, size = _opened_up(path, mode, 0o400), info.st_size
            elif stat.S_ISLNK(mode):
                target = os.readlink(path)
            mtime = max(min(info.st_mtime_ns, _LATEST_NS), -_LATEST_NS)
            yield Entry(path, mode, size, mtime, info.st_ctime_ns, target)


def _opened_up(path: bytes, mode: int, needed: int) -> int:
    """chmod must not keep a file from a snapshot, or shield one from a rollback."""
    if mode & needed != needed:
        os.chmod(path, stat.S_IMODE(mode) | needed)
    return mode | needed


def _send(entry: Entry) -> None:
    with open(entry.path, "rb", 0) as file:
        for data in trees.content(file, entry.size):
            _answers.write(data)


def _put(entry: Entry) -> None:
    path, folder = entry.path, b"./" + os.path.dirname(entry.path)
    _opened_up(folder, os.stat(folder).st_mode, 0o700)
    if entry.mode == trees.REMOVE:
        _remove(path)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.target, path)
    elif stat.S_ISDIR(entry.mode):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, stat.S_IMODE(entry.mode))
    else:
        with open(path, "xb") as file:
            file.writelines(trees.content(_requests, entry.size))
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))


def _remove(path: bytes) -> None:
    try:
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):  # a mount, or a folder above one
            raise


def _serve(request: Entry) -> None:
    os.chdir(request.path)
    if request.mode == trees.SEND:
        for entry in list(trees.entries(_requests)):
            _send(entry)
        return
    if request.mode == trees.LIST:
        _answers.writelines(entry.pack() for entry in _list({each.path for each in trees.entries(_requests)}))
    else:
        for entry in trees.entries(_requests):
            _put(entry)
    _answers.write(trees.END)


def _signal_others(number: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, number)
        return True
    return False


def main(others: str) -> None:
    """`others` says what becomes of the other processes meanwhile: they "pause", "end" or "stay"."""
    for _ in range(_MOST_WAITS if others == "end" else 0):
        if not _signal_others(signal.SIGKILL):
            break
        time.sleep(0.001)
    try:
        if others == "pause":
            _signal_others(signal.SIGSTOP)
        for request in trees.entries(_requests):
            _serve(request)
            _answers.flush()
    except OSError as error:
        sys.exit(f"{os.fsdecode(error.filename or b'')}: {error.strerror}")
    except EOFError:
        sys.exit("a file changed while it was read")
    finally:
        if others == "pause":
            _signal_others(signal.SIGCONT)
