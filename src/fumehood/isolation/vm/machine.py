"""The VM tier's backend. On the host it has two confined processes: QEMU and the file server."""

import asyncio
import contextlib
import dataclasses
import json
import os
import shlex
import socket
import stat
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import BinaryIO

from fumehood.errors import FumehoodError, HostError, SandboxError
from fumehood.gateway.streams import Stream
from fumehood.isolation.backend import Backend, BootSpec, Machine, Resources, Usage, Volume
from fumehood.isolation.process import cgroups, host, meter, summon, toolchains
from fumehood.isolation.process.machine import Launched, ProcessMachine
from fumehood.isolation.process.plan import with_interpreter
from fumehood.isolation.vm import files, kit, plan, qemu, steward
from fumehood.isolation.vm.line import Line
from fumehood.policy.actions import Compartment
from fumehood.record.home import building, remove_tree
from fumehood.text import one_line

_HOST_THREADS = 128  # of QEMU and the file server
_BOOT_SECONDS, _STOP_SECONDS = 600, 10
_EMULATED_SLOWNESS = 10
_LAST_WRITES_SECONDS = 3


class VmMachine(ProcessMachine):
    stores_memory = True

    def __init__(self, spec: BootSpec) -> None:
        self._qemu, self._kit = qemu.find(), kit.find()
        self._hardware = qemu.hardware_for(spec.resources, kvm=qemu.uses_kvm(self._kit))
        # The guest mounted these at its boot. Layers are the host's business.
        self._mounts = sorted([each.target, each.read_only] for each in spec.volumes if _is_mounted(each))
        if spec.memory:
            self._hardware = self._saved_hardware(spec.memory, spec.resources)
        super().__init__(spec, streams_only=False)
        self._code = plan.code_for(spec.home)
        self.enforcement |= {"memory": "enforced", "processes": "enforced"}
        self.mechanism = f"a VM {'on KVM' if self._hardware.kvm else 'under emulation'} with cgroup v2"
        self.slowness = 1 if self._hardware.kvm else _EMULATED_SLOWNESS
        self._line = Line()
        self._ports: list[socket.socket] = []  # QEMU's ends, which outlive a pause
        self._server = self._running = self._monitor = None
        self._cpu_seconds = 0.0  # of the QEMUs before this one, less each one's start
        self._is_counting = False

    _server: Launched | None
    _running: Launched | None
    _monitor: qemu.Monitor | None

    def _ceiling(self) -> Resources:
        memory = self._hardware.memory + qemu.OVERHEAD
        return dataclasses.replace(self._spec.resources, memory=memory, processes=_HOST_THREADS)

    def _saved_hardware(self, folder: Path, resources: Resources) -> qemu.Hardware:
        about = json.loads((folder / "machine.json").read_bytes())
        saved, wanted = qemu.Hardware(*about["hardware"]), self._hardware
        if saved.kvm != wanted.kvm:
            raise HostError(
                f"this memory was saved {'on' if saved.kvm else 'without'} KVM; start a new sandbox"
            )
        if saved.memory < wanted.memory or about["mounts"] != self._mounts:
            raise SandboxError("a restored VM cannot have more memory or other mounts than it had when saved")
        return saved

    async def start(self, compartment: Compartment) -> None:
        volumes, python, profile = self._layout(compartment)
        layout = plan.GuestPlan(self._spec, self._image, self._drop_to)
        arguments = layout.arguments(volumes, python, nesting=compartment == "browser", transport="streams")
        if compartment == "code":
            async with self._explained("the VM could not start, and nothing ran", HostError):
                await self._boot()
            if self._spec.memory:
                return
        words = (compartment, f"{plan.IMAGE}/{profile}.bpf", plan.BUBBLEWRAP, *arguments)
        async with self._explained(f"the {compartment} compartment could not start", HostError):
            await self._line.request(steward.START, *map(os.fsencode, words))

    @contextlib.asynccontextmanager
    async def _explained(self, what: str, kind: type[FumehoodError] = SandboxError) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_BOOT_SECONDS):
                yield
        except (OSError, SandboxError) as error:
            cause = self._last_words() or getattr(error, "strerror", None) or str(error) or "it took too long"
            raise kind(f"{what}: {one_line(cause, 400)}") from None

    def _last_words(self) -> str:
        output = "\n".join(each.output() for each in (self._running, self._server) if each)
        lines = [line for line in output.splitlines() if line.strip()]
        return next(reversed([line for line in lines if not line.startswith("[")] or lines), "")

    def _first_command(self) -> list[str]:
        return plan.python_running("steward")

    async def _confine(self, layout: plan.HostPlan, arguments: Sequence[str], profile: str) -> Launched:
        launched = Launched()
        self._line.watch(launched)  # before the launch, so that a cancelled start leaves nothing running
        await self._launch(launched, arguments, layout.stage, profile)
        self._line.end_with(launched)
        return launched

    async def _boot(self) -> None:
        spec, start = self._spec, self._spec.scratch / "vm-start"
        start.write_bytes(os.fsencode(f"set -- {shlex.join(self._first_command())}\n"))
        start.chmod(0o644)
        programs = [each.source for each in self.volumes if _is_program(each, spec)]
        with contextlib.suppress(HostError):  # there is no browser
            programs += [each.source for each in self._layout("browser")[0] if _is_program(each, spec)]
        shown = {plan.CODE: self._code, plan.IMAGE: self._image, plan.START: start}
        shown[plan.BUBBLEWRAP] = Path(self._bubblewrap)
        # It has no /proc, through which a guest could ask it to write to its own memory.
        empty = [word for path in ("/proc", "/sys", "/dev", "/tmp", plan.DIRECT) for word in ("--dir", path)]
        layout = plan.HostPlan(spec, self._image, self._drop_to)
        arguments = layout.confined(sorted(set(programs)), shown, spec.volumes, empty)
        profile = "sharing" if self._shared else "code"
        self._server = await self._confine(layout, [*arguments, *plan.python_running("files")], profile)

        ours, self._ports = map(list, zip(*(socket.socketpair() for _ in range(3)), strict=True))
        await self._line.attach(Stream(ours[0]))
        with ours[1], ours[2], contextlib.ExitStack() as stack:
            booted = kit.booted(self._kit, self._hardware, self._code.name, self._qemu, summon.PYTHON)
            try:
                memory, is_stale = await self._load(spec.memory or booted, stack)
            except OSError:
                if spec.memory:
                    raise
                remove_tree(booted)  # there is none yet, or the host's programs have changed
                memory, is_stale = None, False
            await self._tell_server(files.SERVE, ours[1].fileno(), ours[2].fileno())
            try:
                await self._run(memory, is_stale=is_stale)
            except OSError, SandboxError:
                if memory and not spec.memory:  # if it is damaged, every later start would fail too
                    remove_tree(booted)
                raise
        if not memory and os.access(self._kit, os.W_OK):
            # Nothing of this sandbox's has been read or run yet, so the next may start from here.
            with contextlib.suppress(SandboxError, OSError), building(booted) as folder:
                folder.parent.chmod(0o700)  # whatever the umask; it also keeps root's QEMUs out
                await self.save(folder)
            kit.prune(self._kit)

    async def _load(self, folder: Path, stack: contextlib.ExitStack) -> tuple[BinaryIO, bool]:
        """The saved memory, and whether files that the guest has cached are stale."""
        memory, table = (stack.enter_context((folder / name).open("rb")) for name in ("memory", "files"))
        return memory, await self._tell_server(files.LOAD, table.fileno()) == files.STALE

    async def _tell_server(self, order: bytes, *fds: int) -> bytes:
        assert self._server
        socket.send_fds(self._server.door, [order], fds)
        answer = await asyncio.get_running_loop().sock_recv(self._server.door, 1024)
        if answer not in (files.DONE, files.BUSY, files.STALE):
            raise OSError(0, answer.decode(errors="replace") or "the file server has ended")
        return answer

    def _kvm_device(self) -> list[str]:
        if not self._hardware.kvm:
            return []
        node = self._spec.scratch / "kvm"
        if self._drop_to and not node.exists():  # root's QEMU runs as a user who may not open the host's
            os.mknod(node, stat.S_IFCHR | 0o600, os.stat(qemu.KVM).st_rdev)
            os.chown(node, self._drop_to, self._drop_to)
        return [str(node) if self._drop_to else qemu.KVM]

    async def _run(self, memory: BinaryIO | None, *, is_stale: bool = False) -> None:
        layout = plan.HostPlan(self._spec, self._image, self._drop_to)
        devices = ["--dev", "/dev", "--remount-ro", "/dev"]
        for node in self._kvm_device():
            devices[2:2] = layout.device(node, qemu.KVM)
        arguments = layout.confined(with_interpreter([]), {plan.KIT: self._kit}, (), devices)
        arguments += [summon.PYTHON, "-I", "-S", "-c", qemu.RECEIVE, str(self._ceiling().memory), self._qemu]
        arguments += qemu.arguments(self._hardware, restoring=memory is not None)
        self._running = await self._confine(layout, arguments, "code")
        self._monitor = monitor = qemu.Monitor()
        with monitor.far_end:
            fds = [each.fileno() for each in (monitor.far_end, *self._ports)]
            fds += [memory.fileno()] if memory else []
            socket.send_fds(self._running.door, [b"."], fds)
        await monitor.run_on()
        await self._wake(is_stale=is_stale)
        if not memory:  # the first request waited for the boot, so its time was old
            await self._wake()

    async def _wake(self, *, is_stale: bool = False) -> None:
        limits = [cgroups.settings(2, controller, self._spec.resources) for controller in ("memory", "pids")]
        settings = [f"{name}={value}".encode() for each in limits for name, value in each.items()]
        seed = os.urandom(64).hex().encode()
        await self._line.request(steward.WAKE, time.time_ns(), seed, int(is_stale), *settings)

    async def attach(self, layer: Volume) -> bool:
        return False

    async def connect(self, compartment: Compartment) -> Stream:
        return await self._line.join(compartment, self._start_counting)

    def take_socket(self, compartment: Compartment) -> Stream:
        raise ConnectionResetError

    async def why_ended(self, compartment: Compartment, *, answered: bool) -> str:
        said = await self._line.stop(compartment, _LAST_WRITES_SECONDS) or self._last_words()
        cause = f": {one_line(said.strip().rpartition('\n')[2], 300)}" if said.strip() else ""
        if not answered:
            return f"the sandbox could not start in its VM, and nothing ran{cause}; run `fumehood doctor`"
        ended = "the VM" if self._line.error else f"the {compartment} compartment's supervisor"
        return f"{ended} has ended{cause}; start a new sandbox"

    @contextlib.asynccontextmanager
    async def _stopped(self, memory: Path) -> AsyncIterator[None]:
        """With the memory written. If anything fails, the machine runs on."""
        assert self._monitor
        async with self._explained("the VM's memory could not be stored"):
            try:
                await self._line.quieten()
                await self._monitor.call("stop")
                while await self._tell_server(files.REST) == files.BUSY:
                    await self._monitor.call("cont")
                    await asyncio.sleep(0.02)
                    await self._monitor.call("stop")
                with open(memory, "wb") as file:
                    await self._monitor.save(file.fileno())
                yield
            except OSError:
                memory.unlink(missing_ok=True)
                await self._monitor.run_on()
                await self._wake()
                raise

    async def flush(self) -> None:
        async with self._explained("the VM's files could not be written out"):
            await self._line.request(steward.SYNC)

    async def pause(self) -> None:
        await self.flush()  # it may never be resumed, and a write to a mapped file would be lost
        async with self._stopped(self._spec.scratch / "vm-memory"):
            assert self._running and self._monitor
            self._cpu_seconds, self._is_counting = self.usage().cpu_seconds, False
            running, self._running = self._running, None
            await self._line.release(running)
            self._monitor.close()

    async def resume(self) -> None:
        async with self._explained("the VM could not be restored"):
            with (path := self._spec.scratch / "vm-memory").open("rb") as memory:
                path.unlink()
                await self._run(memory)

    async def save(self, folder: Path) -> None:
        async with self._stopped(folder / "memory"):
            assert self._monitor
            with open(folder / "files", "wb") as table:
                await self._tell_server(files.SAVE, table.fileno())
            about = {"hardware": self._hardware, "mounts": self._mounts}
            (folder / "machine.json").write_text(json.dumps(about))
            await self._monitor.run_on()
            await self._wake()

    def _pids(self) -> list[int]:
        return [each.pid for each in (self._server, self._running) if each and each.pid]

    def _qemu_seconds(self) -> float:
        running = self._running
        return meter.sample([running.pid], None).cpu_seconds if running else 0

    def _start_counting(self) -> None:
        """The boot is not the sandbox's doing."""
        if not self._is_counting:
            self._cpu_seconds -= self._qemu_seconds()
            self._is_counting = True

    def hits(self) -> dict[str, int]:
        return self._line.hits

    def usage(self) -> Usage:
        for pid in self._pids() if self._cpus else ():
            meter.confine_to_cpus(pid, self._cpus)
        spent = self._cpu_seconds + (self._qemu_seconds() if self._is_counting else 0)
        return Usage(0, min(self._line.processes, self._spec.resources.processes), spent)

    async def stop(self, compartment: Compartment) -> None:
        if self._running:
            await self._line.stop(compartment, _STOP_SECONDS * self.slowness)

    async def destroy(self) -> None:
        if self._running and self._is_counting:  # a process that ends writes out the files that it has mapped
            await self._line.stop("code", _LAST_WRITES_SECONDS)
        await self._line.end()
        self._running = self._server = None
        for each in (*self._ports, self._monitor):
            if each:
                each.close()
        await super().destroy()


def _is_mounted(volume: Volume) -> bool:
    return volume.kind in ("own", "shared") or volume.target == "/"


def _is_program(volume: Volume, spec: BootSpec) -> bool:
    is_usual = toolchains.is_within(volume.source, [*toolchains.SYSTEM, "/sys"])
    return volume.kind == "shared" and volume not in spec.volumes and not is_usual


class VmBackend(Backend):
    most_default_memory = 2 << 30  # a guest fills what it has with cached files, and a snapshot reads it all

    def prepare(self, spec: BootSpec) -> Machine:
        return VmMachine(spec)

    def describe(self, home: Path) -> list[str]:
        program, guest = qemu.find(), kit.find()
        host.find_bubblewrap()
        if qemu.uses_kvm(guest):
            return [f"{program} on KVM, with Linux {kit.release(guest)}"]
        return [
            f"{program} under emulation, with Linux {kit.release(guest)}",
            f"it is slow, and a weaker wall, because {qemu.why_no_kvm()}",
        ]
