"""Cgroups for a sandbox: beneath the one that fumehood is in, or in a scope that systemd delegates."""

import contextlib
import fcntl
import functools
import itertools
import os
import struct
import time
from typing import NamedTuple

from fumehood.isolation.backend import Resources
from fumehood.isolation.process.host import read_setting
from fumehood.isolation.process.keeper import CGROUP_PREFIX, cgroup_prefix
from fumehood.isolation.process.syscalls import write

LIMITS = {"memory": "memory", "pids": "processes", "cpu": "cpus"}  # controller -> the limit it enforces
_PERIOD_MICROSECONDS = 100_000
_LEAF = "fumehood.owner"
_SCOPE_SECONDS = 2
_SYSTEMD = "org.freedesktop.systemd1"
_PID_BITS = 22
_numbers = itertools.count()


class Parents(NamedTuple):
    version: int
    folders: dict[str, str]  # by controller


def _memberships(pid: int) -> dict[str, str]:
    """Where a process is, by v1 controller; v2 has the empty name."""
    places: dict[str, str] = {}
    for line in read_setting(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        places |= dict.fromkeys(controllers.split(","), path)
    folders = {}
    for line in read_setting("/proc/self/mountinfo").splitlines():
        if " - cgroup" in line:
            fields = line.split()
            root, mounted = fields[3].rstrip("/"), fields[4]
            for name in [""] if fields[-3] == "cgroup2" else fields[-1].split(","):
                if name in places and f"{places[name]}/".startswith(f"{root}/"):
                    folders[name] = os.path.normpath(mounted + places[name].removeprefix(root))
    return folders


def _ask_systemd(verb: str, path: str, interface: str, *arguments: str) -> bytes | None:
    import subprocess

    busctl = ["busctl", "--user" if os.geteuid() else "--system", verb, _SYSTEMD]
    command = [*busctl, f"/org/freedesktop/systemd1{path}", f"{_SYSTEMD}.{interface}", *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=_SCOPE_SECONDS).stdout.strip()
    except OSError, subprocess.SubprocessError:
        return None


def _may_divide(own: str) -> bool:
    """Root, or a user under their own manager, can also write to a unit that systemd has not delegated.

    But systemd stops such a unit as a whole when the kernel kills one command in it for its memory.
    """
    kind = own.rpartition(".")[2]
    if kind not in ("service", "scope"):
        return True
    with contextlib.suppress(OSError):  # only the system's manager leaves this mark, since version 251
        return os.getxattr(own, "user.delegate") == b"1"
    return _ask_systemd("get-property", "/unit/self", kind.title(), "Delegate") == b"b true"


def _claim(folder: str, ours: set[int], *, delegated: bool = False) -> dict[str, str]:
    """Turn on a v2 cgroup's controllers for its children. That needs it to hold no process itself."""
    if os.path.basename(folder) == _LEAF:  # we, or the process that started us, did this before
        folder = os.path.dirname(folder)
    wanted = set(LIMITS) & set(read_setting(f"{folder}/cgroup.controllers").split())
    if not wanted or not os.access(folder, os.W_OK) or not os.access(f"{folder}/cgroup.procs", os.W_OK):
        return {}
    enabled = wanted & set(read_setting(f"{folder}/cgroup.subtree_control").split())
    alone = set(map(int, read_setting(f"{folder}/cgroup.procs").split())) <= ours
    if not enabled and alone and (delegated or _may_divide(folder)):
        with contextlib.suppress(OSError):
            os.makedirs(f"{folder}/{_LEAF}", exist_ok=True)
            for pid in ours:
                write(f"{folder}/{_LEAF}/cgroup.procs", str(pid))
            # One write would be all or nothing, and cpu can be refused where real-time processes run.
            for name in wanted:
                with contextlib.suppress(OSError):
                    write(f"{folder}/cgroup.subtree_control", f"+{name}")
                    enabled.add(name)
    return dict.fromkeys(enabled, folder)


def _delegated_scope(keeper: int) -> str | None:
    """Ask systemd for a scope that holds the keeper. It goes when the keeper does."""
    if not os.path.isdir("/run/systemd/system"):
        return None
    unit = f"fumehood{keeper}.scope"
    properties = [
        "PIDs",
        "au",
        "1",
        str(keeper),
        "Delegate",
        "b",
        "true",
        "CollectMode",
        "s",
        "inactive-or-failed",
    ]
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", "3", *properties, "0"]
    if _ask_systemd("call", "", "Manager", *call) is None:
        return None
    deadline = time.monotonic() + _SCOPE_SECONDS
    while time.monotonic() < deadline:
        if (folder := _memberships(keeper).get("", "")).endswith(unit):
            return folder
        time.sleep(0.002)
    return None


def _sign_of_life(name: str, kind: int) -> bytes:
    """A lock on the one byte of the parent folder that stands for the owner in a cgroup's name."""
    _, pid, namespace, *_ = name.split("-")
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, int(namespace) << _PID_BITS | int(pid), 1, 0)


@functools.cache
def _show_life(parent: str, prefix: str) -> int:
    """The lock lasts as long as this process. Unlike a pid, it means the same in every namespace."""
    fd = os.open(parent, os.O_RDONLY)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _sign_of_life(prefix, fcntl.F_RDLCK))
    return fd


def _sweep(parent: str) -> None:
    """Remove the cgroups of owners that died with their keepers. One that holds a process stays."""
    fd = _show_life(parent, ours := cgroup_prefix(os.getpid()))
    for name in os.listdir(parent):
        if name.startswith(CGROUP_PREFIX) and name.count("-") == 4 and not name.startswith(ours):
            with contextlib.suppress(OSError, ValueError, struct.error):
                holder = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _sign_of_life(name, fcntl.F_WRLCK))
                if struct.unpack_from("h", holder)[0] == fcntl.F_UNLCK:
                    os.rmdir(f"{parent}/{name}")


@functools.lru_cache(maxsize=1)
def find_parents(keeper: int) -> Parents:
    """Where this process may create cgroups. There may be nowhere."""
    own = _memberships(os.getpid())
    parents = Parents(
        1, {name: own[name] for name in LIMITS if name in own and os.access(own[name], os.W_OK)}
    )
    if "" in own and "memory" not in own:
        folders = _claim(own[""], {os.getpid(), keeper})
        if not folders and (scope := _delegated_scope(keeper)):
            folders = _claim(scope, {keeper}, delegated=True)
        parents = Parents(2, folders)
    for folder in set(parents.folders.values()):
        with contextlib.suppress(OSError):
            _sweep(folder)
    return parents


def settings(version: int, controller: str, resources: Resources) -> dict[str, object]:
    """The first file must take its value. The others do not exist on every kernel."""
    if controller == "pids":
        return {"pids.max": resources.processes}
    if controller == "cpu":
        quota = int((resources.cpus or 0) * _PERIOD_MICROSECONDS)
        return {"cpu.cfs_quota_us": quota} if version == 1 else {"cpu.max": f"{quota} {_PERIOD_MICROSECONDS}"}
    if version == 2:
        return {"memory.max": resources.memory, "memory.swap.max": 0}
    return {
        "memory.limit_in_bytes": resources.memory,
        "memory.memsw.limit_in_bytes": resources.memory,
        "memory.swappiness": 0,
        "memory.oom_control": 0,  # a parent's 1 is inherited, and would make a command hang at the limit
    }


class Cgroups:
    def __init__(self, parents: Parents, resources: Resources) -> None:
        self.version = parents.version
        self.folders: dict[str, str] = {}  # by controller; those that took their limit
        self._made: set[str] = set()
        name = f"{cgroup_prefix(os.getpid())}{next(_numbers)}-{os.urandom(2).hex()}"
        for controller, parent in parents.folders.items():
            if controller != "cpu" or resources.cpus:
                with contextlib.suppress(OSError):  # then that limit is watched, and the record says so
                    self._limit(controller, f"{parent}/{name}", resources)

    def _limit(self, controller: str, folder: str, resources: Resources) -> None:
        if folder not in self._made:
            os.mkdir(folder)
            self._made.add(folder)
        (file, value), *others = settings(self.version, controller, resources).items()
        write(f"{folder}/{file}", str(value))
        self.folders[controller] = folder
        for file, value in others:
            with contextlib.suppress(OSError):
                write(f"{folder}/{file}", str(value))

    @property
    def entrances(self) -> list[str]:
        """In v1, a lone thread that writes itself to `tasks` skips a global lock worth 10 ms."""
        return [f"{folder}/{'tasks' if self.version == 1 else 'cgroup.procs'}" for folder in self._made]

    def hits(self) -> dict[str, int]:
        counters = {
            "memory": ("memory.oom_control" if self.version == 1 else "memory.events", "oom_kill"),
            "pids": ("pids.events", "max"),
        }
        found = {}
        for controller, (file, key) in counters.items():
            if controller in self.folders:
                words = read_setting(f"{self.folders[controller]}/{file}").split()
                found[LIMITS[controller]] = int(words[words.index(key) + 1]) if key in words else 0
        return found

    def remove(self) -> bool:
        """False while the kernel still counts a process that has ended."""
        for folder in list(self._made):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
            if not os.path.exists(folder):
                self._made.discard(folder)
        return not self._made
