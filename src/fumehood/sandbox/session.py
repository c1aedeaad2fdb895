"""One sandbox's life: boot, bind, commands, and an end that always keeps the work."""

import asyncio
import math
import os
from collections.abc import Mapping, Sequence

from fumehood.errors import FumehoodError, HostError, LimitError, RecordError, SandboxError, WorkspaceError
from fumehood.gateway.authority import Authority
from fumehood.gateway.gateway import Gateway
from fumehood.gateway.upstream import Upstream
from fumehood.isolation.backend import HOME, Backend, BootSpec, Machine, Volume
from fumehood.isolation.egress import PROXY_ENVIRONMENT, Egress
from fumehood.isolation.guest import Guest
from fumehood.isolation.process.machine import ProcessBackend
from fumehood.policy.actions import Compartment, State
from fumehood.policy.model import plain
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Duration, Size
from fumehood.record.log import Log
from fumehood.record.recorder import Recorder
from fumehood.record.store import Status
from fumehood.sandbox.options import Settings
from fumehood.sandbox.process import KILLED, TIMED_OUT, AsyncProcess
from fumehood.sandbox.results import Result
from fumehood.sandbox.runs import LiveRun, open_store
from fumehood.sandbox.watchdog import Watchdog, resources_for
from fumehood.threads import offload
from fumehood.workspace.copy import Workspace
from fumehood.workspace.project import check_project

DEFAULT_LIFE = Duration(12 * 3600)  # a night's unattended work
_BOOT_SECONDS = 600  # where there are no overlays, dependency trees are copied within this time
_PROCESS_SLACK = 32  # so that the watchdog, which says why, acts before the rlimit, which does not
_LONGEST_RECORDED_ARGUMENT = 64 << 10
# npm would post the dependency list for an audit, which no preset allows.
_QUIET_TOOLS = {"npm_config_audit": "false", "npm_config_update_notifier": "false", "UV_LINK_MODE": "copy"}


def backend_for(isolation: str) -> Backend:
    if isolation != "process":
        raise HostError(
            f'this version has no "{isolation}" tier, and does not fall back; use isolation "process"'
        )
    return ProcessBackend()


class Session:
    machine: Machine
    workspace: Workspace
    guest: Guest
    recorder: Recorder
    gateway: Gateway
    watchdog: Watchdog
    authority: Authority

    def __init__(self, settings: Settings, folder: str | None, backend: Backend | None) -> None:
        self.policy = settings.policy
        self.error: FumehoodError | None = None  # why it ended
        self.run: LiveRun | None = None
        self.guests: list[Guest] = []
        self._settings = settings
        self._folder = folder
        self._backend = backend or backend_for(self.policy.isolation)
        self._log: Log | None = None
        self._commands = 0
        self._started = False
        self._life: asyncio.TimerHandle | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if self.error:
            raise self.error
        self._opening = asyncio.create_task(self._open())
        try:
            await self._opening
        except BaseException as error:
            problem = (
                error if isinstance(error, FumehoodError) else SandboxError(f"the start failed: {error!r}")
            )
            self.abort(problem)
            await self.close()
            caller = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and caller and not caller.cancelling():
                self.check()  # what ended the sandbox cancelled its start
            raise

    async def _open(self) -> None:
        try:
            upstream = await offload(self._prepare)
            self.guest = self.add_guest("code")
            self.guest.on_lost = self.abort
            await self.guest.start()
            await self._bind(upstream)
            self._started = True
        except OSError as error:
            place = f" at {error.filename}" if error.filename else ""
            raise WorkspaceError(
                f"the sandbox could not be set up{place}: {error.strerror or error}"
            ) from None

    def add_guest(self, compartment: Compartment) -> Guest:
        self.guests.append(Guest(self.machine, compartment))
        return self.guests[-1]

    def _prepare(self) -> Upstream:
        """All that can be refused is refused here, before there is a run."""
        store, upstream = open_store(), Upstream([self.policy])
        project = None if self._folder is None else check_project(self._folder, store.home)
        self.authority = Authority(store.home)
        self.run = run = LiveRun.begin(store)
        self.workspace = Workspace(self.policy, project, store.home, run.scratch)
        home = run.scratch / "disk/home"
        home.mkdir()
        if (survey := self.workspace.survey) and survey.git_identity:
            (home / ".gitconfig").write_bytes(survey.git_identity)
            (home / ".gitconfig").chmod(0o644)
        volumes = (Volume("own", str(home), HOME), *self.workspace.volumes)
        resources = resources_for(self.policy.limits)
        spec = BootSpec(
            store.home, run.scratch, self.authority.certificate, resources, self.workspace.path, volumes
        )
        self.machine = self._backend.prepare(spec)
        self._log = Log(store, store.create(run.id, self._settings.title, project))
        return upstream

    async def _bind(self, upstream: Upstream) -> None:
        assert self.run and self._log
        policy, machine, limits = self.policy, self.machine, self.policy.limits
        self.recorder = Recorder(self._log, content=policy.record.content, on_failure=self.abort)
        self.watchdog = Watchdog(limits, machine, self.guests, self.recorder, self.run.scratch, self.abort)
        if self.workspace.survey:
            await offload(self.workspace.fill, self.run.id, machine.file_owner)
        state = State(holds_files=self.workspace.holds_files)
        self.gateway = Gateway([policy], state, self.recorder, upstream, self.authority, self.guest.connect)
        life = limits.timeout or DEFAULT_LIFE
        self._record_start(life)
        environment = machine.environment | PROXY_ENVIRONMENT | _QUIET_TOOLS | policy.env | self._settings.env
        await self._connect(self.guest, self.workspace.path, environment)
        self.guest.background(self.watchdog.run())
        if not math.isinf(life):
            remedy = "to raise it, use --timeout, or set timeout under [limits]"
            message = f"the sandbox passed its time limit of {life}; {remedy}"
            self._life = asyncio.get_running_loop().call_later(
                life, self.abort, LimitError(message, "timeout")
            )

    async def _connect(self, guest: Guest, folder: str, environment: Mapping[str, str]) -> None:
        limits = self.policy.limits
        try:
            async with asyncio.timeout(_BOOT_SECONDS):
                binding = guest.bind(folder, environment, limits.processes + _PROCESS_SLACK, limits.disk)
                await asyncio.gather(binding, Egress(guest, self.gateway).open())
        except TimeoutError:
            raise HostError("the sandbox did not start in time; run `fumehood doctor`") from None

    def _record_start(self, life: Duration) -> None:
        policy, survey, resources = self.policy, self.workspace.survey, resources_for(self.policy.limits)
        watched = dict.fromkeys(("disk", "cpu_time"), "watched") | dict.fromkeys(
            ("output", "timeout"), "enforced"
        )
        self.recorder.commit(
            "run.start",
            title=self._settings.title,
            project=survey and survey.project,
            isolation=policy.isolation,
            policy=plain(policy.sections),
            policy_source=policy.source,
            env=sorted(self._settings.env),
            mounts=[
                {"target": each.target, "kind": each.kind, "writable": not each.read_only}
                | ({"source": each.source} if each.kind != "own" else {})
                for each in self.machine.volumes
            ],
            limits=plain(policy.limits) | {"memory": str(Size(resources.memory)), "timeout": str(life)},
            enforcement=self.machine.enforcement | watched,
            mechanism=self.machine.mechanism,
            withheld=dict(list(survey.withheld.items())[:1000]) if survey else {},
        )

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
        self.check()
        process = AsyncProcess(self.guest, self, limits, keep_output=keep_output)
        self._commands = process.number = self._commands + 1
        recorded = [word[:_LONGEST_RECORDED_ARGUMENT] for word in argv]
        self.recorder.commit("command.start", command=process.number, argv=recorded, cwd=cwd, env=sorted(env))
        self.watchdog.add(process)
        try:
            await process._start(argv, flags, cwd, env, size)
        except BaseException:
            self.watchdog.running.discard(process)
            raise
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

    def abort(self, error: FumehoodError) -> None:
        if not isinstance(error, LimitError):
            self._end(error, "failed", None)
        elif error.limit == "timeout":
            self._end(error, "timeout", TIMED_OUT)
        else:
            self._end(error, "limit", KILLED)

    async def close(self, status: Status = "finished", exit_code: int | None = None) -> None:
        state = "was stopped" if status == "stopped" else "is closed"
        self._end(SandboxError(f"the sandbox {state}; start a new one"), status, exit_code)
        assert self._closing
        await asyncio.shield(self._closing)

    def _end(self, error: FumehoodError, status: Status, exit_code: int | None) -> None:
        if self.error:
            return
        self.error = error
        self._closing = asyncio.create_task(self._wind_up(status, exit_code))
        if self._life:
            self._life.cancel()
        for guest in self.guests:  # this cuts the gateway's connections at once
            guest.close(error)
        for process in list(self.watchdog.running) if hasattr(self, "watchdog") else ():
            process._sandbox_ended(error, on_purpose=status in ("finished", "stopped"))

    async def _wind_up(self, status: Status, exit_code: int | None) -> None:
        if self._opening and self._opening.cancel():
            await asyncio.wait([self._opening])
        for guest in self.guests:
            guest.close(self.error or SandboxError())
        if hasattr(self, "machine"):
            await self.machine.destroy()
        if hasattr(self, "recorder"):
            self.recorder.detach()
        if self.run:
            reason = "" if status in ("finished", "stopped") else str(self.error)
            try:
                await offload(self.run.end, self._log, status, self.policy.record.keep, exit_code, reason)
            except OSError as error:
                raise RecordError(
                    f"run {self.run.id} could not be wound up: {error.strerror}. Its files are kept, "
                    "and the next fumehood command will try again"
                ) from None
