"""Notices when the kernel has enforced a limit, and enforces those that it cannot."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fumehood.errors import FumehoodError, LimitError
from fumehood.isolation.backend import Machine, Resources
from fumehood.isolation.guest import CommandUsage, Guest
from fumehood.isolation.process.meter import DiskMeter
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
_ANSWER_SECONDS = 5
_FILE_TOO_LARGE = 128 + 25  # ended by SIGXFSZ
_DISK_SLACK = 1 << 20  # over the limit, a command that tidies up may still write a little
_FREE_BYTES, _FREE_INODES = 256 << 20, 10_000  # what is always left for the host
_MEMORY_SHARE, _MOST_DEFAULT_MEMORY = 0.75, 32 << 30
_MOST_DEFAULT_VM_MEMORY = 2 << 30  # a guest fills what it has with cached files, and a snapshot reads it all


def resources_for(policy: Policy) -> Resources:
    limits, most = (
        policy.limits,
        _MOST_DEFAULT_VM_MEMORY if policy.isolation == "vm" else _MOST_DEFAULT_MEMORY,
    )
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

    def __post_init__(self) -> None:
        self.allowed = self.used + _DISK_SLACK if self.used >= self.limit else self.limit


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
        self._over_since: float | None = None
        self._quotas = [_Quota(limits.disk, machine.disk_bound, lambda most: machine.disk_used(at_most=most))]
        self._disk_check = asyncio.Lock()
        self._written: dict[tuple[Guest, int], int] = {}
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
        self._busy.set()

    def count_output(self, size: int) -> None:
        before, self._output = self._output, self._output + size
        if before <= self._limits.output < self._output:
            self._abort(self._limit("output"))

    async def review(self, process: AsyncProcess, code: int) -> None:
        """A command has ended. Was that a limit's doing?"""
        if code:
            self._count_strikes()
        if code == _FILE_TOO_LARGE:  # the bound misses it, if something else has freed space meanwhile
            async with self._disk_check:
                await offload(self._quotas[0].measure, -1)
        if any(quota.bound() >= quota.allowed for quota in self._quotas):
            await self._check_disk(process)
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
        return not self.is_drowsy and (bool(self.running) or usage.processes > _IDLE_PROCESSES)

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
            await self._end_largest(self._limit(name), name)

    async def _end_largest(self, limit: LimitError, measure: str) -> None:
        """End the command most to blame, or what it left running."""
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
                if recent:
                    guest, command = max(recent, key=lambda key: getattr(recent[key], measure))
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

    async def _check_disk(self, ended: AsyncProcess | None = None) -> None:
        async with self._disk_check:
            for quota in self._quotas:
                await self._check_quota(quota, ended)

    async def _check_quota(self, quota: _Quota, ended: AsyncProcess | None) -> None:
        used = await offload(quota.measure, quota.allowed - 1)
        grew, quota.used, over = used > max(quota.used, _DISK_SLACK), used, used >= quota.allowed
        if over or used + _DISK_SLACK < quota.allowed:
            quota.allowed = max(quota.limit, used + _DISK_SLACK)
        if used > 2 * quota.limit + (1 << 30):  # one command after another, each a little further
            self._abort(self._limit("disk", quota.problem))
        elif over and ended:
            ended._limit = ended._limit or self._limit("disk", quota.problem)
            ended._stop()
        elif over:
            await self._end_largest(self._limit("disk", quota.problem), "written")
        elif self._is_nearly_full(grew):
            full = f"the disk that holds {self._scratch.parents[1]} is nearly full; free some space"
            self._abort(self._limit("disk", full))

    def _is_nearly_full(self, grew: bool) -> bool:
        disk = os.statvfs(self._scratch)
        no_room = grew and disk.f_bavail * disk.f_frsize < _FREE_BYTES
        return no_room or (
            disk.f_files > 10 * _FREE_INODES and disk.f_favail < _FREE_INODES and bool(self.running)
        )
