"""QEMU: what it runs on here, its arguments, and its monitor. The monitor's answers are hostile."""

import asyncio
import contextlib
import json
import math
import os
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.errors import HostError
from fumehood.isolation.backend import Resources
from fumehood.isolation.process.host import read_setting
from fumehood.isolation.vm import kit
from fumehood.isolation.vm.plan import KIT

KVM = "/dev/kvm"
OVERHEAD = 1 << 30  # QEMU with its translated code, and the file server
_PROGRAMS = ("/usr/local/bin/qemu-system-x86_64", "/usr/bin/qemu-system-x86_64")
_KERNEL_MEMORY = 160 << 20  # and a thirty-second of the rest, for its tables
_MOST_CPUS = 32
_FIRST_FD = 10  # the monitor, the three ports, and a saved machine
_LONGEST_ANSWER = 1 << 20

# Only a door reaches a compartment, so this takes QEMU's descriptors from it. The console joins the errors.
# Its first argument bounds the one file that QEMU is given to write.
RECEIVE = f"""import _socket, fcntl, os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop(1)),) * 2)
door = _socket.socket(fileno=3)
fds = memoryview(door.recvmsg(1, 64)[1][0][2]).cast("i")
for number, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, 30) for fd in fds], {_FIRST_FD}): os.dup2(fd, number)
os.dup2(2, 1); os.closerange(3, {_FIRST_FD}); os.closerange({_FIRST_FD} + len(fds), 64)
os.execv(sys.argv[1], sys.argv[1:])"""


class Hardware(NamedTuple):
    """A saved machine can be restored only on the same."""

    kvm: bool
    memory: int
    cpus: int


def find() -> str:
    if os.uname().machine != "x86_64":
        raise HostError('the VM tier runs on x86-64 only; use isolation "gvisor"')
    for path in _PROGRAMS:
        if os.access(path, os.X_OK):
            return path
    raise HostError("QEMU is not installed; run `fumehood setup --vm`, or install qemu-system-x86")


def why_no_kvm() -> str:
    if not re.search(r"\b(vmx|svm)\b", read_setting("/proc/cpuinfo")) or not os.path.exists(KVM):
        return "this machine offers no KVM (turn on virtualisation, or nested virtualisation in a VM)"
    if not os.access(KVM, os.R_OK | os.W_OK):
        return f"you may not use {KVM} (run `sudo usermod -aG kvm $USER`, and log in again)"
    return ""


def uses_kvm(guest: Path) -> bool:
    if (problem := why_no_kvm()) and not kit.accepts_emulation(guest):
        raise HostError(
            f"{problem}. To accept emulation, which is many times slower and a weaker wall, "
            "run `fumehood setup --vm --emulate`"
        )
    return not problem


def hardware_for(resources: Resources, *, kvm: bool) -> Hardware:
    memory = (resources.memory + resources.memory // 32 + _KERNEL_MEMORY) >> 21 << 21
    available = min(len(os.sched_getaffinity(0)), _MOST_CPUS)
    return Hardware(kvm, memory, min(math.ceil(resources.cpus or (available if kvm else 1)), available))


def _counter_khz() -> int:
    """An emulated guest reads the host's cycle counter, and mostly hangs if it must time that itself."""
    found = re.search(r"bogomips\s*: ([\d.]+)", read_setting("/proc/cpuinfo"))
    return round(float(found[1]) * 500) if found else 2_000_000


def arguments(hardware: Hardware, *, restoring: bool) -> list[str]:
    """The guest has one device besides its console: three serial ports."""
    kernel = "console=ttyS0 quiet loglevel=2 panic=-1 reboot=t"
    if hardware.kvm:
        argv = ["-accel", "kvm", "-cpu", "host,-vmx,-svm"]
    else:  # the emulator copies strings a byte at a time, so programs must not be told that this is fast
        argv = ["-accel", "tcg,tb-size=256", "-cpu", "max,-la57,-erms,-fsrm,-svm"]
        kernel += f" tsc_early_khz={_counter_khz()} tsc=reliable no_timer_check cryptomgr.notests"
    argv += ["-machine", "microvm,pcie=off,usb=off,rtc=on", "-nodefaults", "-no-user-config", "-no-reboot"]
    argv += [
        "-display",
        "none",
        "-nic",
        "none",
        "-m",
        f"{hardware.memory >> 20}M",
        "-smp",
        str(hardware.cpus),
    ]
    argv += ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]
    argv += ["-kernel", f"{KIT}/kernel", "-initrd", f"{KIT}/initrd", "-append", kernel]
    argv += ["-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"]
    argv += ["-chardev", f"socket,id=monitor,fd={_FIRST_FD}", "-mon", "monitor,mode=control"]
    argv += ["-global", "virtio-mmio.force-legacy=false", "-device", "virtio-serial-device,max_ports=4"]
    for port in (1, 2, 3):
        argv += ["-chardev", f"socket,id=port{port},fd={_FIRST_FD + port}"]
        argv += ["-device", f"virtserialport,chardev=port{port},nr={port}"]
    return argv + ["-incoming", f"fd:{_FIRST_FD + 4}"] * restoring


class Monitor:
    """Each call raises OSError if QEMU refuses, ends or talks nonsense."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._unread = b""
        self._has_greeted = False

    async def call(self, command: str, arguments: dict[str, Any] = {}, fds: tuple[int, ...] = ()) -> Any:  # noqa: B006
        if not self._has_greeted:
            self._has_greeted = True
            await self.call("qmp_capabilities")
        request = json.dumps({"execute": command, "arguments": arguments}).encode()
        socket.send_fds(self._socket, [request], fds) if fds else self._socket.send(request)
        while "return" not in (message := await self._next()):
            if "error" in message:
                raise OSError(0, f"QEMU refused {command}: {str(message['error'])[:300]}")
        return message["return"]

    async def _next(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            await asyncio.sleep(0)  # or a flood of events would keep the time limit from striking
            data = await asyncio.get_running_loop().sock_recv(self._socket, 65536)
            if not data or len(self._unread) > _LONGEST_ANSWER:
                raise OSError(0, "QEMU has ended")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise OSError(0, "QEMU's answer is malformed")

    async def _status(self, query: str, *passing: str) -> object:
        """The first that is not a passing one."""
        while True:
            answer = await self.call(query)
            if (status := answer.get("status") if isinstance(answer, dict) else None) not in passing:
                return status
            await asyncio.sleep(0.01)

    async def save(self, fd: int) -> None:
        """Of a stopped machine."""
        await self.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        await self.call("getfd", {"fdname": "memory"}, (fd,))
        await self.call("migrate", {"uri": "fd:memory"})
        if await self._status("query-migrate", "setup", "active", "device") != "completed":
            raise OSError(0, "QEMU could not write the memory; is the disk full?")

    async def run_on(self) -> None:
        await self._status("query-status", "inmigrate", "finish-migrate")
        await self.call("cont")

    def close(self) -> None:
        self._socket.close()
        self.far_end.close()
