"""Measures a sandbox from outside, for the limits that no cgroup enforces."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence

from fumehood.guest import usage
from fumehood.isolation.backend import Usage

_LEAST_SECONDS_BETWEEN_WALKS = 2
_WALK_SHARE = 50  # walking takes at most a fiftieth of the time


def _is_the_hosts(found: str | int, path: str) -> bool:
    """A compartment that is still starting has the host's mounts, and must not be charged with what they hold."""
    return os.path.exists(path) and os.stat(found).st_dev == os.stat(path).st_dev


@contextlib.contextmanager
def _proc(pid: int) -> Iterator[int]:
    """The launcher's own /proc: it lists a compartment's processes, and the sandbox cannot touch it."""
    fd = os.open(f"/proc/{pid}/root/proc", os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _is_the_hosts(fd, "/proc"):
            raise ProcessLookupError(pid)
        yield fd
    finally:
        os.close(fd)


def _nameless(pid: int) -> Iterator[tuple[bool, int]]:
    """Files that are open but deleted, which no walk finds: whether each is in memory, and its size."""
    seen = set()
    with contextlib.suppress(OSError), _proc(pid) as proc:
        for process in usage.pids(proc):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, fds := os.open(f"{process}/fd", os.O_RDONLY, dir_fd=proc))
                for name in os.listdir(fds):
                    if (path := os.readlink(name, dir_fd=fds)).endswith(" (deleted)"):
                        info = os.stat(name, dir_fd=fds)
                        key = info.st_dev, info.st_ino
                        if (
                            stat.S_ISREG(info.st_mode)
                            and key not in seen
                            and not path.startswith("/dev/shm/")
                        ):
                            seen.add(key)
                            yield path.startswith("/memfd:"), info.st_blocks * 512


def memory_files(pid: int) -> int:
    return sum(size for in_memory, size in _nameless(pid) if in_memory)


def _shared_memory(pid: int) -> int:
    with contextlib.suppress(OSError), _proc(pid) as proc:
        for process in usage.pids(proc)[1:]:
            with contextlib.suppress(OSError):
                folder = f"/proc/{pid}/root/proc/{process}/root/dev/shm"
                if not _is_the_hosts(folder, "/dev/shm"):
                    info = os.statvfs(folder)
                    return (info.f_blocks - info.f_bfree) * info.f_frsize
    return 0


def sample(launchers: Sequence[int], memory_limit: int | None) -> Usage:
    """With no `memory_limit`, memory is not measured."""
    total, files = Usage(), 0
    residents: list[tuple[int, int, int]] = []
    for pid in launchers:
        with contextlib.suppress(OSError), _proc(pid) as proc:
            for process in usage.pids(proc):
                resident, threads, cpu = usage.basics(proc, process)
                residents.append((pid, process, resident))
                total.processes += threads
                total.cpu_seconds += cpu / 1000
        if memory_limit:
            files += _shared_memory(pid) + memory_files(pid)
    if memory_limit:
        total.memory = files + sum(resident for _, _, resident in residents)
        if total.memory > memory_limit:  # resident sizes count shared pages many times; look closer
            total.memory = files + sum(_own_memory(*each) for each in residents)
    return total


def _own_memory(pid: int, process: int, resident: int) -> int:
    with contextlib.suppress(OSError), _proc(pid) as proc:
        return usage.own_memory(proc, process, resident)
    return 0


def confine_to_cpus(pid: int, cpus: set[int]) -> None:
    """Put back each thread that has widened its set of CPUs."""
    waiting = [pid]
    while waiting:
        process = waiting.pop()
        with contextlib.suppress(OSError):
            for thread in map(int, os.listdir(f"/proc/{process}/task")):
                if not os.sched_getaffinity(thread) <= cpus:
                    os.sched_setaffinity(thread, cpus)
                with open(f"/proc/{process}/task/{thread}/children") as children:
                    waiting += map(int, children.read().split())


class DiskMeter:
    """Walking a tree is slow, so between walks a sandbox is charged with each rise in its disks' fill.

    A fall earns nothing, since it may be another's doing. Only one between the same two looks hides a rise.
    """

    def __init__(self, own: str, shared: Sequence[str]) -> None:
        self._folders = [own, *shared]
        self._disks = list({os.stat(folder).st_dev: folder for folder in self._folders}.values())
        self._before = _walk(shared)[0] if shared else 0
        self._lock = threading.Lock()
        self._lowest_fill = self._fill = self._walked_fill = self._filled()
        self._risen = 0  # since the latest walk began
        self._used = 0
        self._next_walk = time.monotonic() + _LEAST_SECONDS_BETWEEN_WALKS

    def _filled(self) -> int:
        return sum((info.f_blocks - info.f_bfree) * info.f_frsize for info in map(os.statvfs, self._disks))

    def bound(self) -> int:
        with self._lock:
            before, self._fill = self._fill, self._filled()
            self._risen += max(self._fill - before, 0)
            self._lowest_fill = min(self._lowest_fill, self._fill)
            return self._used + self._risen

    def used(self, launchers: Sequence[int], at_most: int) -> int:
        bound, fill, risen, started = self.bound(), self._fill, self._risen, time.monotonic()
        # For the rises that were hidden, now and then we walk anyway.
        if bound <= at_most and (started < self._next_walk or fill == self._walked_fill):
            return bound
        size, complete = _walk(self._folders)
        size += sum(size for pid in launchers for in_memory, size in _nameless(pid) if not in_memory)
        with self._lock:
            # A folder that the sandbox made unreadable could hold all that the disk has gained.
            self._used = max(size - self._before, 0 if complete else fill - self._lowest_fill)
            self._risen, self._walked_fill = max(self._risen - risen, 0), fill
        self._next_walk = started + max(
            _LEAST_SECONDS_BETWEEN_WALKS, (time.monotonic() - started) * _WALK_SHARE
        )
        return self._used


def _walk(folders: Sequence[str]) -> tuple[int, bool]:
    """du follows no link, opens no file, counts hard links once and goes to any depth."""
    import subprocess

    result = subprocess.run(
        ["du", "-s", "-B1", "--null", "--", *folders],
        env={"PATH": os.defpath},
        capture_output=True,
        check=False,
    )
    size = sum(int(line.split()[0]) for line in result.stdout.split(b"\0") if line)
    return size, b"Permission denied" not in result.stderr
