"""Notices when the kernel has enforced a limit, and enforces those that it cannot."""

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from fumehood.errors import FumehoodError, LimitError
from fumehood.isolation.backend import Machine, Resources
from fumehood.isolation.guest import CommandUsage, Guest
from fumehood.isolation.process.meter import DiskMeter
from fumehood.isolation.tiers import backend_for
from fumehood.policy.model import Policy
from fumehood.policy.units import Size
from fumehood.record.recorder import Recorder
from fumehood.sandbox.process import AsyncProcess
from fumehood.saved.named import Named
from fumehood.threads import offload

_BUSY_SECONDS, _IDLE_SECONDS = 0.05, 2
_SAMPLING_SHARE = 20  # sampling takes at most a twentieth of the time
_IDLE_PROCESSES = 2  # the launcher and the supervisor
_MOST_SECONDS_OVER = 3  # if ending commands has not helped by then, the sandbox ends
_DYING_SECONDS = 1
_ANSWER_SECONDS = 5
_DOZING_SECONDS = 5  # after its last work, the disk is still checked this long
_FASTEST_WRITING = 8 << 30  # bytes a second
_QUICK_WALK_SECONDS = 0.25  # a command's result may wait this long for a walk, or a twentieth of its own time
_DISK_SLACK = 1 << 20  # over the limit, a command that tidies up may still write a little
_FREE_BYTES, _FREE_INODES = 256 << 20, 10_000  # what is always left for the host
_MEMORY_SHARE = 0.75


def resources_for(policy: Policy) -> Resources:
    limits, most = policy.limits, backend_for(policy.isolation).most_default_memory
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = min(int(installed * _MEMORY_SHARE) >> 28 << 28 or installed, most)
    return Resources(int(limits.memory or share), limits.processes, limits.cpus, int(limits.disk))


@dataclass
class _Quota:
    limit: int
    bound: Callable[[], int]
    measure: Callable[[int], int]  # blocks; may answer with the bound, if that is within its argument
    problem: str = ""
    used: int = 0
    walk_seconds: float = 0

    def __post_init__(self) -> None:
        self.allowed = self.used + _DISK_SLACK if self.used >= self.limit else self.limit

    def may_have_passed(self, seconds: float) -> bool:
        """Space that others free hides a command's writes from the bound, but it can only write so fast."""
        is_affordable = self.walk_seconds <= max(_QUICK_WALK_SECONDS, seconds / _SAMPLING_SHARE)
        return self.bound() + is_affordable * seconds * _FASTEST_WRITING >= self.allowed

    async def update(self, *, exactly: bool) -> None:
        started = time.monotonic()
        self.used = await offload(self.measure, -1 if exactly else self.allowed - 1)
        if exactly:
            self.walk_seconds = time.monotonic() - started


class Watchdog:
    def __init__(
        self,
        policy: Policy,
        machine: Machine,
        guests: list[Guest],
        recorder: Recorder,
        scratch: Path,
        abort: Callable[[FumehoodError], None],
    ) -> None:
        self.running: set[AsyncProcess] = set()
        self.is_drowsy = False  # nothing but the owner's own set-up has run, so seldom is often enough
        self._limits = limits = policy.limits
        self._resources = resources_for(policy)
        self._machine = machine
        self._guests = guests  # the code compartment's comes first
        self._recorder = recorder
        self._scratch = scratch
        self._abort = abort
        self._strikes: dict[str, int] = {}
        self._suspects: dict[AsyncProcess, LimitError] = {}
        self._blamed: dict[str, tuple[float, int]] = {}  # by measure: when last, and for how much
        self._over_since: float | None = None
        self._quotas = [_Quota(limits.disk, machine.disk_bound, lambda most: machine.disk_used(at_most=most))]
        self._disk_check = asyncio.Lock()
        self._written: dict[tuple[Guest, int], int] = {}
        self._owner_writes = 0
        self._cpu_seconds = 0.0
        self._is_awake = True  # it has a process besides fumehood's own
        self._stirred = -math.inf  # when it last did anything
        self._output = 0
        self._latest = -math.inf, ""
        self._busy = asyncio.Event()

    def _limit(self, name: str, problem: str = "") -> LimitError:
        value = Size(self._resources.memory) if name == "memory" else getattr(self._limits, name)
        flag = "use --memory, or " * (name == "memory")
        message = (
            problem
            or f"the sandbox hit its {name} limit of {value}; to raise it, {flag}set {name} under [limits]"
        )
        self._latest = time.monotonic(), message
        self._recorder.note("limit", limit=name, reason=message)
        return LimitError(message, name)

    def add_named(self, named: Named) -> None:
        """Blocks. One that is over its limit can still be opened, to tidy up."""
        meter, limit = DiskMeter(str(named.files), []), Size(named.terms.size)
        problem = (
            f"the workspace {named.name} hit its size limit of {limit}; "
            f"remove files, or raise it with `fumehood workspace set {named.name} --size SIZE`"
        )
        if (used := meter.used([], -1)) > 2 * limit + (1 << 30):
            raise LimitError(problem, "disk")
        self._quotas.append(_Quota(limit, meter.bound, lambda most: meter.used([], most), problem, used))

    def recent_limit(self) -> str:
        """The limit that may explain why something has just died, if there is one."""
        self._count_strikes()
        return self._latest[1] if time.monotonic() - self._latest[0] < _ANSWER_SECONDS else ""

    def add(self, process: AsyncProcess) -> None:
        self.running.add(process)
        self._stirred = time.monotonic()
        self._busy.set()

    @contextlib.asynccontextmanager
    async def owner_writing(self) -> AsyncIterator[None]:
        """What the disk gains meanwhile is blamed on no command but one that is seen to write."""
        self._owner_writes += 1
        try:
            yield
        finally:
            try:
                if not self._guests[0].error:
                    await self._review_disk(None, 0)
            finally:
                self._owner_writes -= 1

    def count_output(self, size: int) -> None:
        before, self._output = self._output, self._output + size
        if before <= self._limits.output < self._output:
            self._abort(self._limit("output"))

    async def review(self, process: AsyncProcess, code: int) -> None:
        """A command has ended. Was that a limit's doing?"""
        if code:
            self._count_strikes()
        met_file_size = code == 128 + signal.SIGXFSZ  # then the disk is walked, however long that takes
        await self._review_disk(process, math.inf if met_file_size else time.monotonic() - process._started)
        suspected = self._suspects.pop(process, None)
        if code and not process._killed:
            process._limit = process._limit or suspected

    def _count_strikes(self) -> dict[str, LimitError]:
        """The kernel does not say whom it struck, so each running command that then fails is told."""
        strikes, before = self._machine.hits(), self._strikes
        self._strikes = strikes
        fresh = {name: self._limit(name) for name, count in strikes.items() if count > before.get(name, 0)}
        for limit in fresh.values():
            self._suspects |= dict.fromkeys(self.running, limit)
        return fresh

    async def run(self) -> None:
        busy, took = True, 0.0
        while True:
            if not busy:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_SECONDS):
                        await self._busy.wait()
            await asyncio.sleep(max(_BUSY_SECONDS, min(took * _SAMPLING_SHARE, 1)))
            self._busy.clear()
            started = time.monotonic()
            busy = await self._sample()
            took = time.monotonic() - started
            await self._check_disk()

    async def _sample(self) -> bool:
        usage, resources = await offload(self._machine.usage), self._resources
        if self._guests[0].is_detached:  # paused
            return False
        if usage.cpu_seconds != self._cpu_seconds:
            self._cpu_seconds, self._stirred = usage.cpu_seconds, time.monotonic()
        if not self._machine.counts_processes:
            usage.processes = await self._count_processes()
        if limit := self._count_strikes().get("processes"):  # or a fork bomb would keep the sandbox full
            await self._end_largest(limit, "processes")
        if usage.memory > resources.memory:
            await self._still_over("memory")
        elif usage.processes > resources.processes:
            await self._still_over("processes")
        else:
            self._over_since = None
        if usage.cpu_seconds > (self._limits.cpu_time or math.inf):
            self._abort(self._limit("cpu_time"))
        await self._check_commands()
        self._is_awake = bool(self.running) or usage.processes > _IDLE_PROCESSES
        return not self.is_drowsy and self._is_awake

    async def _count_processes(self) -> int:
        total = _IDLE_PROCESSES
        for guest in list(self._guests):
            with contextlib.suppress(
                FumehoodError, TimeoutError
            ):  # a cgroup bounds one that lies or is silent
                async with asyncio.timeout(_ANSWER_SECONDS * self._machine.slowness):
                    total += sum(used.processes for used in (await guest.usage()).values())
        return total

    async def _still_over(self, name: str) -> None:
        self._over_since = self._over_since or time.monotonic()
        if time.monotonic() - self._over_since > _MOST_SECONDS_OVER:
            self._abort(self._limit(name))
        else:
            # One that was just ended takes a moment to go, and a small bystander must not follow it.
            when, share = self._blamed.get(name, (-math.inf, 0))
            least = share / 2 if time.monotonic() - when < _DYING_SECONDS else -math.inf
            await self._end_largest(self._limit(name), name, least)

    async def _end_largest(self, limit: LimitError, measure: str, least: float = -math.inf) -> None:
        """End the command most to blame, or what it left running. One with under `least` is not to blame."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS * self._machine.slowness):
                usage: dict[tuple[Guest, int], CommandUsage] = {}
                for guest in list(self._guests):
                    with contextlib.suppress(FumehoodError):  # a browser that has ended
                        usage |= {(guest, command): used for command, used in (await guest.usage()).items()}
                before, self._written = self._written, {key: used.written for key, used in usage.items()}
                recent = {
                    key: used._replace(written=used.written - before.get(key, 0))
                    for key, used in usage.items()
                }
                if blamed := [key for key, used in recent.items() if getattr(used, measure) >= least]:
                    guest, command = max(blamed, key=lambda key: getattr(recent[key], measure))
                    self._blamed[measure] = time.monotonic(), getattr(recent[guest, command], measure)
                    for process in self.running:
                        if process._spawned and (process._guest, process._spawned.id) == (guest, command):
                            process._stop(limit)
                    await guest.kill(command)
        except TimeoutError:
            self._abort(limit)

    async def _check_commands(self) -> None:
        bounded = [each for each in self.running if each._spawned and each._limits.watches_usage]
        usage = await self._guests[0].usage() if bounded else {}
        for process in bounded:
            if process._spawned and (used := usage.get(process._spawned.id)):
                measured = (used.memory, used.processes, used.cpu_milliseconds / 1000, used.written)
                for name, value in zip(("memory", "processes", "cpu_time", "disk"), measured, strict=True):
                    if value > (most := getattr(process._limits, name) or math.inf):
                        process._stop(LimitError(f"the command hit its own {name} limit of {most}", name))

    async def _check_disk(self) -> None:
        """A sandbox that has slept is not walked: a thousand of them would keep the host busy."""
        has_stirred = time.monotonic() - self._stirred < _DOZING_SECONDS
        async with self._disk_check:
            for quota in self._quotas:
                if has_stirred or (self._is_awake and quota.bound() >= quota.allowed):
                    await self._check_quota(quota, None, exactly=False)

    async def _review_disk(self, ended: AsyncProcess | None, seconds: float) -> None:
        """After `seconds` of work. A check that is under way may have seen the owner's write, so it ends first."""
        self._stirred = time.monotonic()
        if not ended or any(quota.may_have_passed(seconds) for quota in self._quotas):
            async with self._disk_check:
                for quota in self._quotas:
                    if quota.may_have_passed(seconds):
                        await self._check_quota(quota, ended, exactly=True)

    async def _check_quota(self, quota: _Quota, ended: AsyncProcess | None, *, exactly: bool) -> None:
        disk, before = os.statvfs(self._scratch), quota.used
        is_short = disk.f_bavail * disk.f_frsize < _FREE_BYTES
        # The bound rises with a neighbour's writes too, and nobody is ended for those.
        await quota.update(exactly=exactly or (is_short and quota.bound() > before))
        used, over = quota.used, quota.used >= quota.allowed
        if over or used + _DISK_SLACK < quota.allowed:
            quota.allowed = max(quota.limit, used + _DISK_SLACK)
        lacks_inodes = disk.f_files > 10 * _FREE_INODES and disk.f_favail < _FREE_INODES
        if used > 2 * quota.limit + (1 << 30):  # one command after another, each a little further
            self._abort(self._limit("disk", quota.problem))
        elif over and ended and not self._owner_writes:
            ended._limit = ended._limit or self._limit("disk", quota.problem)
            ended._stop()
        elif over:
            least = _DISK_SLACK if self._owner_writes else -math.inf
            await self._end_largest(self._limit("disk", quota.problem), "written", least)
        elif (is_short and used > max(before, _DISK_SLACK)) or (lacks_inodes and self.running):
            full = f"the disk that holds {self._scratch.parents[1]} is nearly full; free some space"
            self._abort(self._limit("disk", full))
