"""The guest's first process. It starts the compartments as the keeper does on a host, and carries their
control streams over one serial port. The host trusts it no more than what it starts."""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import resource
import struct
import time

from fumehood.guest.link import Link, SocketChannel
from fumehood.guest.loop import Loop
from fumehood.isolation.process import launcher, syscalls
from fumehood.wire import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

COUNTS = 64  # unasked: memory kills, refused forks, processes
WAKE = 65  # the time in ns, a seed in hex, whether cached files are stale, FILE=VALUE for the cgroup...
START = 66  # compartment, the filter of system calls, bubblewrap's arguments...
JOIN = 67  # compartment; the channel is its control stream
STOP = 68  # compartment -> its last words
FREEZE = 69
SYNC = 70

CGROUP = "/sys/fs/cgroup/sandbox"
BOOT_ID = "/tmp/boot_id"  # covers the kernel's, which every fork would share
_USER = 1000  # the file server's, so that the files are its own
_COUNTERS = (("memory.events", b"oom_kill"), ("pids.events", b"max"))
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_SETTINGS = {
    "/sys/fs/cgroup/cgroup.subtree_control": "+memory +pids",
    # Writes go straight to the host, except those to a mapped file. These follow within two seconds.
    "/proc/sys/vm/dirty_expire_centisecs": "100",
    "/proc/sys/vm/dirty_writeback_centisecs": "100",
    # Or a program that asks for more than the guest has would fail, and nobody would name the limit.
    "/proc/sys/vm/overcommit_memory": "1",
    "/proc/sys/kernel/modules_disabled": "1",
}


class _CountingLink(Link):
    """The host must know that a limit has struck before it hears that a command has ended."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._counters = [(os.open(f"{CGROUP}/{name}", os.O_RDONLY), key) for name, key in _COUNTERS]
        self._processes = os.open(f"{CGROUP}/pids.current", os.O_RDONLY)
        self.told = b""

    def send(self, kind: int, ident: int, payload: bytes = b"") -> None:
        if kind in (frames.DATA, frames.EOF):
            fields = []
            for fd, key in self._counters:
                words = os.pread(fd, 256, 0).split()
                fields.append(words[words.index(key) + 1])
            if (counts := frames.join(*fields, os.pread(self._processes, 32, 0).strip())) != self.told:
                self.told = counts
                super().send(COUNTS, 0, counts)
        super().send(kind, ident, payload)


class Steward:
    def __init__(self, port: int) -> None:
        self._port = port
        self._loop = Loop()
        self._link = _CountingLink(self._loop)
        self._decoder = frames.Decoder()
        self._started: dict[bytes, tuple[int, _socket.socket, int]] = {}  # pid, door, errors
        self._requests: dict[int, Callable[..., bytes | None]] = {
            WAKE: self._wake,
            START: self._start,
            JOIN: self._join,
            STOP: self._stop,
            FREEZE: self._freeze,
            SYNC: lambda *_: os.sync(),
        }

    def run(self) -> None:
        self._link.attach(self._port)
        self._loop.watch(self._port, self._receive)
        while True:
            self._loop.turn()
            self._link.flush()

    def _receive(self) -> None:
        data = bytearray()
        try:
            while len(data) < frames.CHUNK and (page := os.read(self._port, frames.CHUNK)):
                data += page
        except BlockingIOError:
            pass
        for kind, ident, payload in self._decoder.feed(bytes(data)):
            if kind not in self._requests:
                self._link.carry(kind, ident, payload)
                continue
            try:
                self._link.done(ident, self._requests[kind](ident, *payload.split(b"\0")) or b"")
            except OSError as error:
                self._link.fail(ident, error)

    def _wake(self, _: int, now: bytes, seed: bytes, stale: bytes, *settings: bytes) -> None:
        time.clock_settime_ns(time.CLOCK_REALTIME, int(now))
        entropy = bytes.fromhex(seed.decode())
        with open("/dev/urandom", "wb") as pool:
            fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
            fcntl.ioctl(pool, _RNDRESEEDCRNG)
        with open("/proc/sys/kernel/random/uuid", "rb") as fresh, open(BOOT_ID, "wb") as identity:
            identity.write(fresh.read())
        self._link.told = b""  # this may be another host
        if int(stale):
            syscalls.write("/proc/sys/vm/drop_caches", "3")
        for setting in (*settings, b"cgroup.freeze=0"):
            name, value = setting.decode().split("=")
            syscalls.write(f"{CGROUP}/{name}", value)

    def _start(self, _: int, compartment: bytes, seccomp: bytes, *argv: bytes) -> None:
        join = [f"{CGROUP}/cgroup.procs"]
        plan = {"argv": argv, "seccomp": seccomp, "join": join, "stage": [], "cpus": [], "drop_to": _USER}
        door, far_door = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        errors, far_errors = os.pipe()
        pid = syscalls.clone(syscalls.NEW_MOUNTS | syscalls.NEW_PIDS | syscalls.NEW_NETWORK)
        if pid == 0:
            try:
                for standard in (0, 1):  # the console is not the sandbox's
                    os.dup2(os.open("/dev/null", os.O_RDWR), standard)
                launcher.launch(plan, far_door.fileno(), far_errors, {})
            except OSError as error:
                os.write(far_errors, f"{error}\n".encode())
            finally:
                os._exit(1)
        far_door.close()
        os.close(far_errors)
        self._started[compartment] = pid, door, errors

    def _join(self, ident: int, compartment: bytes) -> None:
        ours, theirs = _socket.socketpair()
        try:
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
            self._started[compartment][1].sendmsg([b"."], [rights])
        except OSError, KeyError:
            pass  # a dead compartment shows as the stream's end
        theirs.close()
        SocketChannel(self._link, ident, ours.detach())

    def _stop(self, _: int, compartment: bytes) -> bytes:
        if compartment not in self._started:
            return b""
        pid, door, errors = self._started.pop(compartment)
        os.kill(pid, _signal.SIGKILL)
        os.waitpid(pid, 0)
        door.close()
        with open(errors, "rb") as output:
            return output.read(8192).replace(b"\0", b"")

    def _freeze(self, *_: object) -> None:
        """Nothing may run in a restored machine before it has a new seed and the time."""
        syscalls.write(f"{CGROUP}/cgroup.freeze", "1")
        while True:
            with open(f"{CGROUP}/cgroup.events", "rb") as events:
                if b"frozen 1" in events.read():
                    return
            time.sleep(0.005)


def main() -> None:
    for path, value in _SETTINGS.items():
        syscalls.write(path, value)
    os.mkdir(CGROUP)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 65536))
    port = next(name for name in os.listdir("/dev") if name.startswith("vport") and name.endswith("p1"))
    Steward(os.open(f"/dev/{port}", os.O_RDWR | os.O_NONBLOCK)).run()
