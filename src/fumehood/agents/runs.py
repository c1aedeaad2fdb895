"""`fumehood run` and `fumehood testmd run`, from Python. `fumehood.run` and `run_tests` are their blocking faces."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Unpack, cast

from fumehood.agents import boxes, plan, reports
from fumehood.agents.attached import MediaOptions, take_media_options
from fumehood.agents.bounds import seconds_of
from fumehood.agents.choice import Choice
from fumehood.agents.models import ModelOptions, take_model_options
from fumehood.agents.outcome import RunResult, Step, SuiteResult
from fumehood.agents.plan import Given, Plan
from fumehood.agents.runner import Manner, Runner
from fumehood.agents.testfile import find_tests
from fumehood.agents.trust import Trust
from fumehood.errors import FumehoodError, SandboxError, UsageError
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.control import STOPPED
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options, settings
from fumehood.text import one_line
from fumehood.threads import offload

MAX_STEPS = 30
_MOST_AT_ONCE = 64
Elsewhere = Callable[[Plan, Manner, dict[str, Any]], Awaitable[RunResult]]  # such as `Fleet.carry_out`


class LoopOptions(Options, ModelOptions, total=False):
    """A sandbox's options and the model's. Here `timeout` is the run's, and 300 s unless given."""

    max_steps: int | None
    on_step: Callable[[Step], object] | None
    on_choice: Callable[[Choice], object] | None  # told which model was taken; it must not block
    on_start: Callable[[AsyncSandbox], object] | None


class RunOptions(LoopOptions, MediaOptions, total=False):
    url: str | None
    variables: str | Mapping[str, Any] | None
    variables_file: StrPath | None
    workspace: StrPath | None  # the project, for its variables and imports; the sandbox gets none of it
    auth: str | None  # a saved login
    trust: Trust
    cache: bool
    cache_dir: StrPath | None
    artifacts: StrPath | None


def _whole(value: Any, name: str, usual: int, most: int) -> int:
    if value is not None and not (isinstance(value, int) and 1 <= value <= most):
        raise UsageError(f"{name} is a number from 1 to {most:,}, not {one_line(repr(value))}")
    return value or usual


def take_manner(flags: dict[str, Any]) -> Manner:
    """What stays in `flags` is the sandbox's."""
    if flags.get("cdp_endpoint") and not flags.get("provider"):
        flags["provider"] = "cdp"
    return Manner(
        seconds_of(flags.pop("timeout", None)),
        _whole(flags.pop("max_steps", None), "max_steps", MAX_STEPS, 10_000),
        take_model_options(flags),
        on_step=flags.pop("on_step", None),
        on_choice=flags.pop("on_choice", None),
        on_start=flags.pop("on_start", None),
    )


async def carry_out(
    chosen: Plan, manner: Manner, sandbox: AbstractAsyncContextManager[AsyncSandbox]
) -> RunResult:
    async with sandbox as box:
        for value in chosen.values.hidden:  # also those that no step types
            box.job.masker.add(value)
        if manner.on_start:
            manner.on_start(box)
        result = await Runner(box, chosen, manner).run()
        await box.close(exit_code=result.exit_code)
    return result


def _sorted_out(policy: Policy | None, flags: dict[str, Any]) -> tuple[Given, Manner]:
    media = take_media_options(flags)
    manner = take_manner(flags)._replace(
        media=media, cache=flags.pop("cache", True), cache_dir=flags.pop("cache_dir", None)
    )
    said = {name: flags.pop(name) for name in Given._fields if name in flags}
    said["profile"] = flags.pop("auth", None) or said.get("profile")
    return Given(settings(policy, cast(Options, flags)).policy, **said), manner


async def run(objective: str, policy: Policy | None = None, **options: Unpack[RunOptions]) -> RunResult:
    """A run that fails, breaks or runs out of time is a result. What stops it from starting is an exception."""
    flags: dict[str, Any] = dict(options)
    artifacts = flags.pop("artifacts", None)
    given, manner = _sorted_out(policy, flags)
    chosen = await offload(plan.of_objective, objective, given)
    result = await carry_out(chosen, manner, boxes.alone(chosen, flags))
    if artifacts:
        await offload(reports.write_one, result, artifacts)
    return result


def _shard(tests: list[Path], shard: str | None) -> list[Path]:
    if shard is None:
        return tests
    if not (match := re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)) or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"{one_line(shard)!r} is not a shard; write I/N with I from 1 to N, such as 2/4")
    return sorted(tests)[int(match[1]) - 1 :: int(match[2])]


def _broken(path: Path, error: FumehoodError) -> RunResult:
    return RunResult(status="error", summary=str(error), title=path.stem, test=os.path.relpath(path))


def _planned(path: Path, given: Given) -> Plan | RunResult:
    try:
        return plan.of_test(path, given)
    except FumehoodError as error:
        return _broken(path, error)


async def _run_all(
    plans: dict[Path, Plan | RunResult],
    manner: Manner,
    flags: dict[str, Any],
    at_once: int,
    tell: Callable[[RunResult], object],
    elsewhere: Elsewhere | None,
) -> list[RunResult]:
    """Kind by kind, so that only a few pools are open at a time."""
    results = {path: each for path, each in plans.items() if isinstance(each, RunResult)}
    kinds: dict[str, dict[Path, Plan]] = {}
    for path, each in plans.items():
        if isinstance(each, Plan):
            kinds.setdefault(boxes.kind_of(each), {})[path] = each
        else:
            tell(each)
    supplies = {kind: boxes.Supply(each.values(), flags, at_once) for kind, each in kinds.items()}
    turns = asyncio.Semaphore(at_once)

    async def one(kind: str, path: Path) -> None:
        async with turns:
            try:
                if any(each.summary == STOPPED for each in results.values()):
                    raise SandboxError("it was not run, since another test was stopped")
                chosen = kinds[kind][path]
                results[path] = await (
                    elsewhere(chosen, manner, boxes.flags_for(chosen, flags))
                    if elsewhere
                    else carry_out(chosen, manner, supplies[kind].box(chosen))
                )
            except FumehoodError as error:
                results[path] = _broken(path, error)
        tell(results[path])

    try:
        await asyncio.gather(*(one(kind, path) for kind in kinds for path in kinds[kind]))
    finally:
        await asyncio.gather(*(each.close() for each in supplies.values()))
    return [results[path] for path in plans]


async def run_tests(
    paths: StrPath | Iterable[StrPath],
    policy: Policy | None = None,
    *,
    concurrency: int | None = None,
    shard: str | None = None,
    junit: StrPath | None = None,
    result_path: StrPath | None = None,
    on_result: Callable[[RunResult], object] | None = None,
    elsewhere: Elsewhere | None = None,
    **options: Unpack[RunOptions],
) -> SuiteResult:
    """Files, or folders with `*_test.md` files below them. Each test has a sandbox and a job of its own."""
    started, flags = time.monotonic(), cast(dict[str, Any], dict(options))
    artifacts = flags.pop("artifacts", None)
    if flags.get("job"):
        raise UsageError("tests share no state, so each has a job of its own; drop job")
    given, manner = _sorted_out(policy, flags)
    at_once = _whole(concurrency, "concurrency", min(4, os.cpu_count() or 1), _MOST_AT_ONCE)
    if not (found := await offload(find_tests, [paths] if isinstance(paths, str | os.PathLike) else paths)):
        raise UsageError("there is no *_test.md file there; check the path")
    if not result_path:
        await offload(reports.check_places, found)
    # All of them first, so that no question about trust comes in the middle of a run.
    plans = {path: await offload(_planned, path, given) for path in _shard(found, shard)}
    results = await _run_all(plans, manner, flags, at_once, on_result or (lambda _: None), elsewhere)
    suite = SuiteResult(results, round((time.monotonic() - started) * 1000))
    await offload(reports.write, suite, result_path, junit, artifacts)
    return suite
