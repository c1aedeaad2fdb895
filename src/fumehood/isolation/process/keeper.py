"""One small process beside each owner. It clones the compartments, and ends them when the owner dies.

The owner cannot do either itself: cloning needs a process with one thread, and the kernel's own "die
with parent" fires when the launching thread ends.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import json
import os
import select
import struct

from fumehood.guest import linux
from fumehood.isolation.process import launcher, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAMESPACES = syscalls.NEW_USERS | syscalls.NEW_MOUNTS | syscalls.NEW_PIDS | syscalls.NEW_NETWORK
CGROUP_PREFIX = "fumehood-"
INSIDE_ID = 1000


def cgroup_prefix(owner: int) -> str:
    """Owners in different PID namespaces can have one number, and share one parent cgroup."""
    return f"{CGROUP_PREFIX}{owner}-{os.stat('/proc/self/ns/pid').st_ino}-"


def sweep_cgroups(parent: str, dead_owner: int) -> None:
    """One that still holds a process cannot be removed."""
    prefix = cgroup_prefix(dead_owner)
    for name in os.listdir(parent):
        if name.startswith(prefix):
            try:
                os.rmdir(f"{parent}/{name}")
            except OSError:
                continue


def _map_users(pid: int, users: str, groups: str, *, privileged: bool) -> None:
    if not privileged:
        syscalls.write(f"/proc/{pid}/setgroups", "deny")
    syscalls.write(f"/proc/{pid}/uid_map", users)
    syscalls.write(f"/proc/{pid}/gid_map", groups)


def _identity(kind: str) -> str:
    with open(f"/proc/self/{kind}_map") as ranges:
        return "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, ranges))


class Keeper:
    def __init__(self, owner: int) -> None:
        self._owner = owner
        self._requests = _socket.socket(fileno=os.dup(0))
        os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
        self._children: dict[int, int] = {}  # pidfd -> pid
        self._cgroup_parents: set[str] = set()
        self._mappings: dict[tuple[int, int], int] = {}
        self._poller = select.poll()

    def run(self) -> None:
        try:
            # Not just the socket's end: a forked child of the owner could hold that open.
            self._poller.register(linux.open_process(self._owner), select.POLLIN)
            self._poller.register(self._requests, select.POLLIN)
            while os.getppid() == self._owner and all(self._ready(fd) for fd, _ in self._poller.poll()):
                pass
        finally:
            for pid in self._children.values():
                os.kill(pid, _signal.SIGKILL)
            for pid in self._children.values():
                os.waitpid(pid, 0)
            for parent in self._cgroup_parents:
                sweep_cgroups(parent, self._owner)

    def _ready(self, fd: int) -> bool:
        if fd in self._children:
            os.waitpid(self._children.pop(fd), 0)
            self._poller.unregister(fd)
            os.close(fd)
            return True
        return fd == self._requests.fileno() and self._serve()

    def _serve(self) -> bool:
        _, rights, _, _ = self._requests.recvmsg(1, _socket.CMSG_LEN(16), _socket.MSG_CMSG_CLOEXEC)
        if not rights:
            return False
        fds = plan_fd, door, errors, reply_fd = struct.unpack("4i", rights[0][2])
        plan = json.loads(os.pread(plan_fd, os.fstat(plan_fd).st_size, 0))
        self._cgroup_parents.update(plan["cgroup_parents"])
        reply = _socket.socket(fileno=reply_fd)
        try:
            pid, pidfd = self._start(plan, door, errors)
            reply.sendmsg([b"%d" % pid], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", pidfd))])
        except OSError as error:
            _complain(errors, error)
        reply.detach()
        for fd in fds:
            os.close(fd)
        return True

    def _start(self, plan: dict[str, Any], door: int, errors: int) -> tuple[int, int]:
        trees: dict[int, int] = {}
        mapped, go = os.pipe()
        try:
            self._map_trees(plan, trees)
            attaching = "attach_at" in plan
            pid = syscalls.clone(0 if attaching else _NAMESPACES)
            if pid == 0:
                try:
                    os.close(go)
                    if os.read(mapped, 1):
                        (launcher.attach if attaching else launcher.launch)(plan, door, errors, trees)
                except OSError as error:
                    _complain(errors, error)
                finally:
                    os._exit(1)
            pidfd = linux.open_process(pid)
            self._children[pidfd] = pid
            self._poller.register(pidfd, select.POLLIN)
            if plan["drop_to"] and not attaching:
                _map_users(pid, _identity("uid"), _identity("gid"), privileged=True)
            elif not attaching:
                _map_users(
                    pid, f"{INSIDE_ID} {os.geteuid()} 1", f"{INSIDE_ID} {os.getegid()} 1", privileged=False
                )
            os.write(go, b".")
            return pid, pidfd
        finally:
            for fd in (mapped, go, *trees.values()):
                os.close(fd)

    def _map_trees(self, plan: dict[str, Any], trees: dict[int, int]) -> None:
        """Started by root, the sandbox runs as another user. These sources must look like its own."""
        for number, step in enumerate(plan["stage"]):
            if step.get("map_owner"):
                try:
                    trees[number] = syscalls.mapped_tree(step["source"], self._mapping(step["source"], plan))
                except OSError:
                    if not step.get("upper"):  # a layer can be copied instead
                        raise

    def _mapping(self, source: str, plan: dict[str, Any]) -> int:
        info = os.stat(source)
        owner = info.st_uid, info.st_gid
        if owner not in self._mappings:
            pid = syscalls.clone(syscalls.NEW_USERS)
            if pid == 0:
                select.select([], [], [], 10)
                os._exit(0)
            try:
                _map_users(pid, *(f"{each} {plan['drop_to']} 1" for each in owner), privileged=True)
                self._mappings[owner] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
            finally:
                os.kill(pid, _signal.SIGKILL)
                os.waitpid(pid, 0)
        return self._mappings[owner]


def _complain(errors: int, error: OSError) -> None:
    text = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
    try:
        os.write(errors, os.fsencode(f"cannot {text}\n"))
    except OSError:
        return  # the owner no longer listens


def main(owner: str) -> None:
    os.setsid()
    # A service manager signals every process of a unit; the owner must be the one to wind things down.
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
        _signal.signal(number, lambda *_: None)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    os.chdir("/")
    os.umask(0o022)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # whatever the owner inherited must not reach a sandbox
    Keeper(int(owner)).run()
    os._exit(0)
