"""The process tier's backend."""

import asyncio
import contextlib
import math
import os
import socket
from collections.abc import Sequence
from typing import Any

from fumehood.errors import HostError
from fumehood.gateway.streams import Stream
from fumehood.guest import linux
from fumehood.isolation.backend import HOME, USER, Backend, BootSpec, Machine, Resources, Usage, Volume
from fumehood.isolation.process import cgroups, foreign, host, meter, summon, toolchains
from fumehood.isolation.process.image import CERTIFICATE_ENVIRONMENT, image_for
from fumehood.isolation.process.launcher import ATTACHED
from fumehood.isolation.process.plan import Plan, host_volumes, with_interpreter
from fumehood.policy.actions import Compartment
from fumehood.record.control import leave_handle
from fumehood.text import harmless

_REMOVAL_TRIES = 200


async def _readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


class Launched:
    """A compartment's first process, as the keeper started it."""

    def __init__(self) -> None:
        self.door, self.far_door = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.errors, self.far_errors = socket.socketpair()
        self.door.setblocking(False)
        self.errors.setblocking(False)
        self.pid = 0
        self.pidfd = -1
        self._launching: asyncio.Task[bool] | None = None
        self._stopping: asyncio.Task[None] | None = None

    async def launch(self, plan: dict[str, Any], beside: int | None = None) -> bool:
        """With `beside`, it joins that launcher's namespaces and has no door."""
        # Once asked, the keeper starts it; so even a cancelled caller must learn what there is to stop.
        self._launching = asyncio.create_task(self._launch(plan, beside))
        return await asyncio.shield(self._launching)

    async def _launch(self, plan: dict[str, Any], beside: int | None) -> bool:
        import json  # not msgspec: a path need not be UTF-8

        reply, far_reply = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with reply:
            with far_reply, self.far_door, self.far_errors, open(linux.memory_file(b"plan"), "w") as file:
                file.write(json.dumps(plan))
                file.flush()
                fds = [each.fileno() for each in (file, self.far_door, self.far_errors, far_reply)]
                fds[1] = fds[1] if beside is None else beside
                socket.send_fds(summon.keeper()[1], [b"."], fds)  # type: ignore[arg-type]
            await _readable(reply.fileno())
            pid, fds = _receive(reply)
        if fds:
            self.pid, self.pidfd = int(pid), fds[0]
        return bool(fds)

    def output(self) -> str:
        try:
            return harmless(self.errors.recv(8192).decode(errors="replace"))
        except OSError:
            return ""

    async def ended(self) -> None:
        await _readable(self.pidfd)

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        if self._launching and not self._launching.done():
            await asyncio.wait([self._launching])
        if self.pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                linux.kill_process(self.pidfd)
            await _readable(self.pidfd)  # the kernel reports it only when all below it have gone
            os.close(self.pidfd)
        self.door.close()
        self.errors.close()


def _receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    """One descriptor at most; the kernel closes any more that a hostile sender adds."""
    data, rights, _, _ = sock.recvmsg(32, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    return data, [memoryview(item).cast("i")[0] for _, kind, item in rights if kind == socket.SCM_RIGHTS]


class ProcessMachine(Machine):
    def __init__(self, spec: BootSpec, *, streams_only: bool) -> None:
        self._spec = spec
        self._bubblewrap = host.find_bubblewrap(spec.workspace)
        self._drop_to = host.user_to_become()
        self._image = image_for(spec.home, spec.root_certificate)
        self._launched: dict[Compartment, Launched] = {}
        self.direct_access = not streams_only
        if spec.system:
            self.python, self.shell = foreign.python(), foreign.shell(spec.system)
            tools = toolchains.Toolchains((), {"PATH": foreign.PATH}, {})
        else:
            self.python, self.shell = (
                [summon.PYTHON],
                "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh",
            )
            tools = toolchains.find(spec.workspace)
        identity = {"HOME": HOME, "USER": USER, "LOGNAME": USER, "SHELL": self.shell, "LANG": "C.UTF-8"}
        self.home_files = tools.home_files
        self.environment = identity | CERTIFICATE_ENVIRONMENT | tools.environment
        self.volumes = host_volumes(
            spec, with_interpreter(tools.mounts), spec.volumes, foreign.HOST * bool(spec.system)
        )
        self._shared = [each.source for each in spec.volumes if each.kind == "shared" and not each.read_only]
        (spec.scratch / "disk").mkdir(exist_ok=True)
        self._disk = meter.DiskMeter(str(spec.scratch / "disk"), self._shared)

        self._parents = cgroups.find_parents(summon.keeper()[0])
        self._cgroups = cgroups.Cgroups(self._parents, self._ceiling())
        self.enforcement = {
            limit: "enforced" if controller in self._cgroups.folders else "watched"
            for controller, limit in cgroups.LIMITS.items()
        }
        self.mechanism = f"cgroup v{self._cgroups.version}" if self._cgroups.folders else "no cgroup"
        self._cpus: set[int] = set()
        if spec.resources.cpus is None:
            self.enforcement["cpus"] = "none"
        elif self.enforcement["cpus"] == "watched":
            import random

            available = sorted(os.sched_getaffinity(0))
            self._cpus = set(random.sample(available, min(math.ceil(spec.resources.cpus), len(available))))

    def _ceiling(self) -> Resources:
        """What the cgroups enforce."""
        return self._spec.resources

    def _arguments(
        self, plan: Plan, compartment: Compartment, volumes: Sequence[Volume], python: list[str], profile: str
    ) -> list[str]:
        """For bubblewrap. `profile` names the filter of system calls."""
        transport = "sockets" if self.direct_access else "streams"
        return plan.arguments(volumes, python, nesting=compartment == "browser", transport=transport)

    def browser_command(self) -> list[str]:
        return [host.find_browser()]

    def _layout(self, compartment: Compartment) -> tuple[Sequence[Volume], list[str], str]:
        """Its volumes, its supervisor's interpreter, and the name of its filter."""
        volumes, python = self.volumes, self.python
        profile = "sharing" if self._shared else "installing" if self._spec.as_root else "code"
        if compartment == "browser":
            folder = os.path.dirname(host.find_browser())
            programs = with_interpreter([] if toolchains.is_within(folder, toolchains.SYSTEM) else [folder])
            fonts = [path for path in ("/var/cache/fontconfig",) if os.path.isdir(path)]
            temp = Volume("own", str(self._spec.scratch / f"disk/browser-{os.urandom(4).hex()}"), "/tmp")
            volumes = host_volumes(self._spec, programs + fonts, [temp])
            profile, python = "browser", [summon.PYTHON]
        return volumes, python, profile

    async def start(self, compartment: Compartment) -> None:
        volumes, python, profile = self._layout(compartment)
        plan = Plan(self._spec, self._image, self._drop_to)
        arguments = self._arguments(plan, compartment, volumes, python, profile)
        launched = self._launched[compartment] = Launched()
        await self._launch(launched, arguments, plan.stage, profile)

    async def _launch(
        self, launched: Launched, arguments: Sequence[str], stage: list[dict[str, Any]], profile: str
    ) -> None:
        started = await launched.launch(
            {
                "argv": [self._bubblewrap, *arguments],
                "stage": stage,
                "seccomp": str(self._image / f"{profile}.bpf"),
                "drop_to": self._drop_to,
                "join": self._cgroups.entrances,
                "cgroup_parents": list(self._parents.folders.values()),
                "cpus": list(self._cpus),
            }
        )
        if not started:
            raise HostError(host.explain_failed_start(launched.output()))
        leave_handle(self._spec.scratch, launched.pid)

    async def attach(self, layer: Volume) -> bool:
        if not self.direct_access or "code" not in self._launched:
            return False
        helper = Launched()
        try:
            plan = Plan(self._spec, self._image, self._drop_to).attachment(layer)
            if await helper.launch(plan, self._launched["code"].pidfd):
                await _readable(helper.pidfd)
            return helper.output() == ATTACHED
        finally:
            await helper.stop()

    async def connect(self, compartment: Compartment) -> Stream:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # a dead compartment shows as the stream's end
            socket.send_fds(self._launched[compartment].door, [b"."], [theirs.fileno()])
        return Stream(ours)

    def take_socket(self, compartment: Compartment) -> Stream:
        _, fds = _receive(self._launched[compartment].door)
        if not fds:
            raise ConnectionResetError
        try:
            sock = socket.socket(fileno=fds[0])
        except OSError:
            os.close(fds[0])
            raise
        if sock.family not in (socket.AF_INET, socket.AF_INET6) or sock.type != socket.SOCK_STREAM:
            sock.close()
            raise ConnectionResetError
        return Stream(sock)

    async def why_ended(self, compartment: Compartment, *, answered: bool) -> str:
        launched = self._launched.get(compartment)
        output = launched.output() if launched else ""
        if not answered:
            return host.explain_failed_start(output)
        said = f": {output.strip().splitlines()[-1][:300]}" if output.strip() else ""
        return f"the {compartment} compartment's supervisor has ended{said}; start a new sandbox"

    def _pids(self) -> list[int]:
        return [launched.pid for launched in list(self._launched.values()) if launched.pid]

    def hits(self) -> dict[str, int]:
        return self._cgroups.hits()

    def _keep_to_cpus(self) -> None:
        for pid in self._pids() if self._cpus else ():
            meter.confine_to_cpus(pid, self._cpus)

    def usage(self) -> Usage:
        self._keep_to_cpus()
        watched = self.enforcement["memory"] == "watched"
        return meter.sample(self._pids(), self._spec.resources.memory if watched else None)

    def disk_bound(self) -> int:
        return self._disk.bound()

    def disk_used(self, *, at_most: int) -> int:
        return self._disk.used(self._pids(), at_most)

    @property
    def file_owner(self) -> int | None:
        return self._drop_to or None

    async def stop(self, compartment: Compartment) -> None:
        if launched := self._launched.get(compartment):
            await launched.stop()
            if self._launched.get(compartment) is launched:
                del self._launched[compartment]

    async def destroy(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._launched)))
        for _ in range(_REMOVAL_TRIES):  # after that, the keeper's last sweep takes them
            if self._cgroups.remove():
                return
            await asyncio.sleep(0.005)


class ProcessBackend(Backend):
    def __init__(self, *, streams_only: bool = False) -> None:
        """`streams_only` gives up handed-over sockets and direct file access, as a VM would have to."""
        self._streams_only = streams_only

    def prepare(self, spec: BootSpec) -> Machine:
        return ProcessMachine(spec, streams_only=self._streams_only)
