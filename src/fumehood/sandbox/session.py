"""One sandbox's life: boot, bind, commands, and an end that always keeps the work."""

import asyncio
import functools
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.errors import (
    FumehoodError,
    HostError,
    LimitError,
    RecordError,
    SandboxError,
    UsageError,
    WorkspaceError,
)
from fumehood.gateway.boundary import Boundary
from fumehood.gateway.clock import Clock, Timer
from fumehood.isolation.backend import Backend, BootSpec, Machine
from fumehood.isolation.egress import Egress
from fumehood.isolation.guest import Guest
from fumehood.isolation.tiers import backend_for
from fumehood.policy.actions import Compartment
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Duration
from fumehood.record.log import Log
from fumehood.record.recorder import Recorder
from fumehood.record.store import Status
from fumehood.record.tenants import OWNER
from fumehood.sandbox import binding, control
from fumehood.sandbox.options import Settings
from fumehood.sandbox.process import KILLED, TIMED_OUT, AsyncProcess
from fumehood.sandbox.results import Result
from fumehood.sandbox.runs import LiveRun, open_store
from fumehood.sandbox.watchdog import Watchdog, resources_for
from fumehood.saved.start import Start
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workspace.copy import Workspace

if TYPE_CHECKING:
    from fumehood.browser.helm import Helm
    from fumehood.sandbox.interpreter import Interpreter
    from fumehood.sandbox.memory import Memory
    from fumehood.sandbox.snapshots import Snapshots
    from fumehood.saved.snapshots import About

DEFAULT_LIFE = Duration(12 * 3600)  # a night's unattended work
_BOOT_SECONDS = 600  # where there are no overlays, dependency trees are copied within this time
_PROCESS_SLACK = 32  # so that the watchdog, which says why, acts before the rlimit, which does not
_LONGEST_RECORDED_ARGUMENT = 64 << 10


class Session:
    machine: Machine
    start: Start
    tenant: str
    workspace: Workspace
    boundary: Boundary
    guest: Guest
    recorder: Recorder
    watchdog: Watchdog
    egress: Egress  # the code compartment's

    def __init__(self, settings: Settings, folder: str | None, backend: Backend | None) -> None:
        self.policy = settings.policy
        self.job = settings.owner.job
        self.masker = self.job.masker
        self.clock = Clock()
        self.created_ns = time.time_ns()
        self.error: FumehoodError | None = None  # why it ended
        self.dead = asyncio.Event()  # no process of it is left
        self.at_wind_up: list[Callable[[], None]] = []  # blocking work for once it is dead
        self.revoked: dict[str, str | None] = {}
        self.home_loop: asyncio.AbstractEventLoop | None = None  # where the owner's coroutines run
        self.is_warm = False  # it waits in a pool, with its clock held
        self.is_paused = False
        self.may_spawn = asyncio.Event()  # not while memory and files are taken together
        self.may_spawn.set()
        self.interpreters: dict[str, Interpreter] = {}
        self.at_release: list[Callable[[], None]] = []  # blocking work for once it holds no snapshot
        self.is_mirrored = False  # a client's project lies in the workspace
        self.lands_in: list[str] = []  # a fleet's owner's project, which this machine may have too
        self.run: LiveRun | None = None
        self.helm: Helm | None = None  # once it has a browser
        self.guests: list[Guest] = []
        self._settings = settings
        self._folder = folder
        self._backend = backend or backend_for(self.policy.isolation)
        self._log: Log | None = None
        self._memory: Path | None = None  # the snapshot whose processes it goes on with
        self._commands = 0
        self._started = False
        self._life: Timer | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if self.error:
            raise self.error
        self._opening = asyncio.create_task(self._open())
        try:
            await self._opening
        except BaseException as error:
            self.abort(
                error if isinstance(error, FumehoodError) else SandboxError(f"the start failed: {error!r}")
            )
            await self.close()
            caller = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and caller and not caller.cancelling():
                self.check()  # what ended the sandbox cancelled its start
            raise

    async def _open(self) -> None:
        try:
            await offload(self._survey)
            if not self.start.source and (self.start.template or self.policy.template):
                from fumehood.sandbox import templates

                await templates.choose(self, self._settings, self._backend)
            environment = await offload(self._prepare)
            self.guest = self.add_guest("code")
            self.guest.on_lost = self.abort
            await self.guest.start()
            await self._bind(environment)
            self._started = True
            if self.start.folder_snapshot:
                await self.snapshots.mount(self.start.folder_snapshot, None)
            if self._memory:  # its services are among the processes that go on
                await self.guest.signal_all(signal.SIGCONT)
            elif self._settings.services:
                await self.start_services()
        except OSError as error:
            place = f" at {error.filename}" if error.filename else ""
            raise WorkspaceError(
                f"the sandbox could not be set up{place}: {error.strerror or error}"
            ) from None

    def add_guest(self, compartment: Compartment) -> Guest:
        self.guests.append(Guest(self.machine, compartment))
        return self.guests[-1]

    def _survey(self) -> None:
        store, settings = open_store(), self._settings
        self.start = start = Start(store, self.policy, settings.origin, self._folder)
        self.tenant = start.tenant
        if start.is_whole and start.source and start.source.about.tier and not settings.files_only:
            if (tier := start.source.about.tier) != self.policy.isolation:
                raise UsageError(
                    f'the snapshot holds memory of the {tier} tier; use isolation "{tier}", '
                    "or start from its files alone, with files_only=True"
                )
            self._memory = start.source.folder
        self.boundary = Boundary(self.policy, settings.owner, store.home, start.project)
        self.run = run = LiveRun.begin(store)
        self.workspace = Workspace(
            self.policy, start.project, store.home, run.scratch, surveyed=not start.is_whole
        )

    def _prepare(self) -> dict[str, str]:
        """All that can be refused is refused by now, before there is a run. Returns the commands' environment."""
        assert self.run
        settings, start, boundary, run, store = (
            self._settings,
            self.start,
            self.boundary,
            self.run,
            self.run.store,
        )
        volumes = start.plan(self.workspace, boundary.secrets, run.scratch, run.id)
        resources, certificate = resources_for(self.policy), boundary.authority.certificate
        path, as_root = self.workspace.path, settings.origin.as_root
        memory = self._memory and self._memory / "memory"
        self.machine = self._backend.prepare(
            BootSpec(store.home, run.scratch, certificate, resources, path, volumes, as_root, memory)
        )
        start.lay_out(self.machine.file_owner)
        binding.furnish(run.scratch / "disk/home", self.machine, self.workspace, boundary)
        environment = binding.environment(self.machine, boundary, settings, start.launch)
        title = self.masker.text(settings.title)
        self._log = Log(
            store,
            store.create(run.id, title, start.project, self.tenant, "warm" if self.is_warm else "running"),
        )
        self._log.masker = self.masker
        if start.project:
            run.escrow.follow(self.masker)
        return environment

    async def _bind(self, environment: dict[str, str]) -> None:
        assert self.run and self._log
        policy, machine, limits = self.policy, self.machine, self.policy.limits
        self.recorder = Recorder(self._log, content=policy.record.content, on_failure=self.abort)
        self.watchdog = Watchdog(policy, machine, self.guests, self.recorder, self.run.scratch, self.abort)
        if named := self.start.named:
            await offload(self.watchdog.add_named, named)
        if self.workspace.project:
            await offload(self.start.finish, machine.file_owner)
        self.start.since_ns = time.time_ns()
        await binding.join_job(self.job, policy, self.workspace, self.start)
        life = limits.timeout or DEFAULT_LIFE
        binding.record_start(self.recorder, self._settings, machine, self.workspace, self.start, life)
        self.boundary.open(
            self.recorder, self.clock, self.guest.connect, self.guest.background, self.home_loop
        )
        self.boundary.judge.on_denial = self._count_denial
        self._mark(self.start.private, self.start.nearby)
        self.job.stoppers.add(self.stop)
        self.job.mark_keepers.add(self._keep_marks)
        self._keep_marks()
        control.listen(self)
        if self.error:
            raise self.error
        names = await self.memory.take_over(self._memory) if self._memory else {}
        self.egress = await self._connect(self.guest, self.workspace.path, environment, names)
        self.watchdog.is_drowsy = self.is_warm
        self.clock.hold(self.is_warm)
        self.guest.background(self.watchdog.run())
        if not math.isinf(life):
            remedy = "to raise it, use --timeout, or set timeout under [limits]"
            passed = LimitError(f"the sandbox passed its time limit of {life}; {remedy}", "timeout")
            self._life = Timer(self.clock, life, lambda: self.abort(passed))

    def wake(self, tenant: str | None, title: str | None, *, holds_files: bool) -> None:
        """A pool hands it out: its run and its clock begin."""
        assert self._log
        tenant = tenant or self.tenant
        if tenant != self.tenant and (self.tenant != OWNER or self._settings.browsing.profile):
            raise UsageError(f"this pool belongs to the tenant {self.tenant}; start another for {tenant}")
        self.tenant, self.is_warm, self.watchdog.is_drowsy = tenant, False, False
        self.job.state.holds_files |= holds_files
        self.clock.hold(False)
        shown = one_line(self.masker.text(self._settings.title if title is None else str(title)))
        self._log.add("run.acquire", tenant=tenant, title=shown)
        self._log.commit(status="running", started=time.time(), tenant=tenant, title=shown)

    def take_in(self, about: About) -> None:
        """Stored files are about to go in, with the marks of the job that made them."""
        self.job.state.holds_files = True
        self._mark(about.private, about.nearby)

    def _mark(self, private: Iterable[str], nearby: Iterable[str]) -> None:
        for source in sorted(private):
            self.boundary.judge.mark_private(source)
        for source in sorted(nearby):
            self.boundary.judge.mark_private(source, is_nearby=True)

    def _keep_marks(self) -> None:
        try:
            self.boundary.judge.record_marks()
            self.start.keep_marks(self.job.private, self.job.state.nearby)
        except (OSError, RecordError) as error:
            self.abort(RecordError(f"a private-data mark could not be stored: {error}"))

    @functools.cached_property
    def snapshots(self) -> Snapshots:
        from fumehood.sandbox.snapshots import Snapshots

        return Snapshots(self)

    @functools.cached_property
    def memory(self) -> Memory:
        from fumehood.sandbox.memory import Memory

        return Memory(self)

    async def start_services(self) -> None:
        for name, service in self.start.launch.services.items():
            from fumehood.sandbox import services

            await services.start(self, name, service)

    async def _connect(
        self, guest: Guest, folder: str, environment: Mapping[str, str], names: Mapping[str, str] = {}
    ) -> Egress:
        limits, egress = self.policy.limits, Egress(guest, self.boundary.gateway)
        try:
            async with asyncio.timeout(_BOOT_SECONDS):
                bound = guest.bind(folder, environment, limits.processes + _PROCESS_SLACK, limits.disk)
                await asyncio.gather(bound, egress.open(names))
        except TimeoutError:
            raise HostError("the sandbox did not start in time; run `fumehood doctor`") from None
        return egress

    async def start_browser(self, guest: Guest) -> None:
        await guest.start()
        await self._connect(guest, "/tmp", {"HOME": "/tmp", "LANG": "C.UTF-8", "PATH": os.defpath})
        self.recorder.note("browser.start")

    async def stop_browser(self, guest: Guest, error: FumehoodError) -> None:
        guest.close(error)
        await self.machine.stop("browser")
        if guest in self.guests:
            self.guests.remove(guest)

    def check(self) -> None:
        self.check_open()
        if self.is_paused:
            raise SandboxError("the sandbox is paused; call resume() first")

    def check_open(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)
        self.check_started()

    def check_started(self) -> None:
        if not self._started:
            raise self.error or SandboxError(
                "the sandbox has not started; use `async with`, or `await box.start()`"
            )

    async def spawn(
        self,
        argv: Sequence[str],
        limits: CommandLimits,
        *,
        flags: int = 0,
        cwd: str = "",
        env: Mapping[str, str] = {},
        size: tuple[int, int] = (24, 80),
        keep_output: bool = True,
    ) -> AsyncProcess:
        await self.may_spawn.wait()
        self.check()
        env = self.boundary.checked(env) if env else env
        process = AsyncProcess(self.guest, self, limits, flags=flags, keep_output=keep_output)
        self._commands = process.number = self._commands + 1
        recorded = [self.masker.text(word)[:_LONGEST_RECORDED_ARGUMENT] for word in argv]
        self.recorder.commit("command.start", command=process.number, argv=recorded, cwd=cwd, env=sorted(env))
        self.watchdog.add(process)
        try:
            await process._start(argv, cwd, env, size)
        except BaseException:
            self.watchdog.running.discard(process)
            raise
        return process

    def adopt(self, command: int, limits: CommandLimits, flags: int) -> AsyncProcess:
        """One that was running when the memory was stored."""
        process = AsyncProcess(self.guest, self, limits, flags=flags, keep_output=False)
        self._commands = process.number = self._commands + 1
        self.recorder.commit(
            "command.start", command=process.number, argv=["(restored interpreter)"], cwd="", env=[]
        )
        self.watchdog.add(process)
        process._take_on(self.guest.adopt(command, process._exited, flags))
        return process

    def count_output(self, size: int) -> None:
        self.watchdog.count_output(size)

    async def command_ended(self, process: AsyncProcess, code: int) -> None:
        await self.watchdog.review(process, code)

    def record_end(self, process: AsyncProcess, result: Result) -> None:
        self.watchdog.running.discard(process)
        fields: dict[str, object] = {"exit_code": result.exit_code, "seconds": round(result.seconds, 4)}
        if result.limit:
            fields |= {"limit": result.limit, "reason": result.message}
        for name, output in (("stdout", process.stdout), ("stderr", process.stderr)):
            if output._tail and self.recorder.content:
                fields[name] = output._tail.decode(errors="replace")
        self.recorder.note("command.end", command=process.number, **fields)

    def _count_denial(self) -> None:
        if (most := self.policy.limits.denials) and self.job.denials >= most:
            for stop in list(self.job.stoppers):
                stop(f"the run was stopped after {most} denials; to allow more, set denials under [limits]")

    def stop(self, reason: str, revoke: bool = True) -> None:
        self._end(SandboxError(reason), "stopped", KILLED, revoke=revoke)

    def abort(self, error: FumehoodError) -> None:
        if not isinstance(error, LimitError):
            self._end(error, "failed", None)
        elif error.limit == "timeout":
            self._end(error, "timeout", TIMED_OUT)
        else:
            self._end(error, "limit", KILLED)

    async def close(self, exit_code: int | None = None) -> None:
        self._end(SandboxError("the sandbox is closed; start a new one"), "finished", exit_code)
        assert self._closing
        await asyncio.shield(self._closing)

    def _end(
        self, error: FumehoodError, status: Status, exit_code: int | None, *, revoke: bool = False
    ) -> None:
        if self.error:
            return
        self.error = error
        self.job.stoppers.discard(self.stop)
        self.job.mark_keepers.discard(self._keep_marks)
        if self._life:
            self._life.cancel()
        if hasattr(self, "boundary") and hasattr(self.boundary, "desk"):
            self.boundary.desk.close()
        for guest in self.guests:  # first, so that the gateway's connections are cut before any process ends
            guest.close(error)
        self._closing = asyncio.create_task(self._wind_up(status, exit_code, revoke=revoke))
        for process in list(self.watchdog.running) if hasattr(self, "watchdog") else ():
            process._sandbox_ended(error, on_purpose=status in ("finished", "stopped"))

    async def _wind_up(self, status: Status, exit_code: int | None, *, revoke: bool) -> None:
        if self._opening and self._opening.cancel():
            await asyncio.wait([self._opening])
        for guest in self.guests:
            guest.close(self.error or SandboxError())
        if hasattr(self, "machine"):
            await self.machine.destroy()
        self.dead.set()
        if hasattr(self, "recorder"):
            self.revoked = await offload(self.boundary.secrets.revoke) if revoke else {}
            for name, problem in self.revoked.items():
                self.recorder.note(
                    "revoke",
                    secret=name,
                    **({"reason": f"{name} was not revoked: {problem}"} if problem else {}),
                )
            self.recorder.detach()
            for work in self.at_wind_up:
                await offload(work)
        if self.run:
            reason = "" if status == "finished" else str(self.error)
            try:
                await offload(
                    self.run.end,
                    self._log,
                    status,
                    self.policy.record.keep,
                    exit_code,
                    reason,
                    self.job.private,
                )
            except OSError as error:
                raise RecordError(
                    f"run {self.run.id} could not be wound up: {error.strerror}. Its files are kept, "
                    "and the next fumehood command will try again"
                ) from None
            finally:
                self.start.release(self.job.private)
                for work in self.at_release:
                    await offload(work)
