"""The gVisor tier's backend."""

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
import stat
import uuid
from collections.abc import Sequence
from pathlib import Path

from fumehood.errors import SandboxError, UsageError
from fumehood.gateway.streams import Stream
from fumehood.isolation.backend import Backend, BootSpec, Machine, Resources, Usage, Volume
from fumehood.isolation.guest import Guest
from fumehood.isolation.gvisor import bundle, program
from fumehood.isolation.process import meter
from fumehood.isolation.process.keeper import INSIDE_ID
from fumehood.isolation.process.machine import ProcessMachine
from fumehood.isolation.process.plan import Plan, guest_command
from fumehood.policy.actions import Compartment
from fumehood.record.home import remove_tree
from fumehood.text import one_line
from fumehood.threads import offload

_OWN_MEMORY, _OWN_THREADS = 384 << 20, 512  # runsc's, for two compartments
_THREADS_FOR_EACH = 4  # on the host, for one inside
_BUILD = "runsc-version"
_NAME, _BUNDLE = "sandbox", f"--bundle={bundle.STATE}"
_PATIENCE_SECONDS = 600


def link_checkpoint(source: Path, folder: Path) -> None:
    """Code that has broken gVisor could write `source`, so no link there is followed, and nothing is replaced."""
    place = os.open(source, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for name in os.listdir(place):
            os.link(name, folder / name, src_dir_fd=place, follow_symlinks=False)
            if not stat.S_ISREG((folder / name).lstat().st_mode):
                raise OSError("the checkpoint holds something that is not a file")
    finally:
        os.close(place)


class GvisorMachine(ProcessMachine):
    has_one_stream = True
    counts_processes = False

    def __init__(self, spec: BootSpec) -> None:
        self._program = program.find(spec.workspace)
        self.stores_memory = not self._program.is_old
        if spec.memory and (build := (spec.memory / _BUILD).read_text()) != self._program.version:
            raise UsageError(
                f"this memory was stored by runsc {build}, and only that build can restore it; "
                "start from the snapshot's files alone, with files_only=True"
            )
        super().__init__(spec, streams_only=False)
        self._streams: dict[Compartment, socket.socket] = {}
        # The kernel could strike only gVisor as a whole, so the watchdog goes first, and ends one command.
        self.enforcement |= {"memory": "watched", "processes": "watched"}
        self.mechanism = f"runsc {self._program.version}, {self.mechanism}"

    def _ceiling(self) -> Resources:
        wanted = self._spec.resources
        return dataclasses.replace(
            wanted,
            memory=wanted.memory * 5 // 4 + _OWN_MEMORY,
            processes=min(wanted.processes * _THREADS_FOR_EACH + _OWN_THREADS, 1 << 22),
        )

    def _state(self, compartment: Compartment) -> Path:
        return self._spec.scratch / f"gvisor-{compartment}"

    def _arguments(
        self, plan: Plan, compartment: Compartment, volumes: Sequence[Volume], python: list[str], profile: str
    ) -> list[str]:
        spec, state, is_code = self._spec, self._state(compartment), compartment == "code"
        argv = bundle.surroundings(
            plan, spec, self._program, self._image, state, spec.memory if is_code else None
        )
        user = 0 if is_code and spec.system and spec.as_root else INSIDE_ID
        own_boot_id = is_code and self.stores_memory
        (config := state / "config.json").unlink(missing_ok=True)
        with config.open("x") as file:
            json.dump(bundle.configuration(spec, python, user, profile, own_boot_id=own_boot_id), file)
            os.fchmod(file.fileno(), 0o644)
        if not (is_code and spec.system):
            argv += ["--size", str(1 << 20), "--tmpfs", bundle.ROOT]
        kernel = [word for name in ("proc", "dev", "sys") for word in ("--dir", f"{bundle.ROOT}/{name}")]
        if own_boot_id:
            (identity := spec.scratch / "boot_id").write_text(f"{uuid.uuid4()}\n")
            identity.chmod(0o644)
            kernel += ["--size", "4096", "--tmpfs", f"{bundle.ROOT}/proc"]  # an image's own could hold links
            kernel += plan.mount(
                Volume("shared", str(identity), bundle.ROOT + bundle.BOOT_ID, read_only=True), []
            )
        argv += plan.tree(volumes, kernel, nesting=not is_code, under=bundle.ROOT)
        return [*argv, "--remount-ro", "/", "--chdir", "/", "--", *bundle.driver_command(self._program)]

    async def start(self, compartment: Compartment) -> None:
        await super().start(compartment)
        if self._spec.memory and compartment == "code":
            await self._restore(bundle.SAVED)
        else:
            self._order(compartment, "run", _BUNDLE, _NAME, boots=True)

    def _order(self, compartment: Compartment, *arguments: str, boots: bool = False) -> None:
        # A dead compartment shows as the end of its stream, or of its door.
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            fds = []
            if boots:
                self._drop_stream(compartment)
                self._streams[compartment], theirs = socket.socketpair()
                fds.append(stack.enter_context(theirs).fileno())
            door, order = self._launched[compartment].door, b"\0".join(map(os.fsencode, arguments))
            socket.send_fds(door, [order], fds) if fds else door.send(order)

    async def _ask(self, aim: str, *arguments: str, boots: bool = False) -> None:
        launched, answer = self._launched["code"], b""
        self._order("code", *arguments, boots=boots)
        with contextlib.suppress(OSError), launched.door.dup() as door:  # `stop` may close the original
            async with asyncio.timeout(_PATIENCE_SECONDS):
                answer = await asyncio.get_running_loop().sock_recv(door, 32)
        if answer != b"0":
            said = launched.output().strip().partition("\n")[0][:400] or "it did not answer"
            raise SandboxError(f"gVisor could not {aim} the sandbox's memory: {said}")

    async def _restore(self, image: str) -> None:
        await self._ask("restore", "restore", "--detach", _BUNDLE, f"--image-path={image}", _NAME, boots=True)
        self._order("code", "wait", _NAME)
        await self._ask("restore", "exec", _NAME, *guest_command(self.python, "loopback"))

    def _drop_stream(self, compartment: Compartment) -> None:
        if stream := self._streams.pop(compartment, None):
            stream.close()

    async def connect(self, compartment: Compartment) -> Stream:
        if compartment not in self._streams:
            raise SandboxError(f"the {compartment} compartment has ended; start a new sandbox")
        return Stream(self._streams[compartment].dup())

    def take_socket(self, compartment: Compartment) -> Stream:
        raise ConnectionResetError

    async def attach(self, layer: Volume) -> bool:
        return False

    async def check_storable(self, guest: Guest) -> None:
        search = await guest.spawn(guest_command(self.python, "deleted"), lambda _: None, cwd="/")
        found = one_line((await search.stdio.read()).decode(errors="replace"), 300)
        for channel in filter(None, search[1:]):
            channel.close()
        if found:
            raise SandboxError(f"gVisor cannot store memory while {found}; have it close the file, or end it")

    async def why_ended(self, compartment: Compartment, *, answered: bool) -> str:
        if struck := [name for name, count in self.hits().items() if count]:
            return f"gVisor as a whole was ended by the {struck[0]} limit; to raise it, set {struck[0]} under [limits]"
        return await super().why_ended(compartment, answered=answered)

    async def pause(self) -> None:
        await offload(remove_tree, self._state("code") / "memory")
        await self._ask("store", "checkpoint", f"--image-path={bundle.STATE}/memory", _NAME)

    async def resume(self) -> None:
        await self._restore(f"{bundle.STATE}/memory")
        await offload(remove_tree, self._state("code") / "memory")

    async def save(self, folder: Path) -> None:
        await self.pause()
        try:
            await offload(self._keep, folder)
        finally:
            await self.resume()

    def _keep(self, folder: Path) -> None:
        (folder / _BUILD).write_text(self._program.version)
        link_checkpoint(self._state("code") / "memory", folder)

    def usage(self) -> Usage:
        self._keep_to_cpus()
        pids = self._pids()
        return Usage(sum(map(meter.memory_files, pids)), 0, meter.sample(pids, None).cpu_seconds)

    async def stop(self, compartment: Compartment) -> None:
        await super().stop(compartment)
        if compartment not in self._launched:
            self._drop_stream(compartment)


class GvisorBackend(Backend):
    def prepare(self, spec: BootSpec) -> Machine:
        return GvisorMachine(spec)

    def describe(self, home: Path) -> list[str]:
        found = program.find()
        return [f"runsc {found.version} at {found.path}", *found.faults]
