"""The sandbox provider "fumehood" for Inspect, which finds it by its entry point."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, Field

from fumehood.errors import FileError, SandboxError, UsageError
from fumehood.gateway.job import Job
from fumehood.integrations.common import limit_notice, user_problem
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox

_SANDBOXES_PER_CORE = 2  # as Inspect has it for Docker


class FumehoodConfig(BaseModel, frozen=True, extra="forbid"):
    """For a sample that needs more than a policy file. Paths start at the folder where the eval was launched."""

    policy: str | None = None
    workspace: str | None = None
    sandboxes: tuple[str, ...] = Field(default=("default",), min_length=1)  # the first is the default


def _config(given: SandboxEnvironmentConfigType | None) -> FumehoodConfig:
    if isinstance(given, FumehoodConfig):
        return given
    if isinstance(given, BaseModel):
        raise UsageError(
            f"fumehood cannot use a {type(given).__name__}; give a policy file or a FumehoodConfig"
        )
    return FumehoodConfig(policy=given)


@contextlib.contextmanager
def _acting_as(user: str | None, *words: str) -> Iterator[None]:
    if "\0" in "".join(words):
        raise UsageError("embedded null byte")  # on these words Inspect tells the model, and goes on
    if problem := user_problem(user):
        raise SandboxUserUnsupportedError(problem)
    try:
        yield
    except SandboxError as error:
        raise SandboxUnavailableError(str(error)) from error


def _tail(output: bytes) -> str:
    return output[-SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE :].decode(errors="replace")


async def _close(boxes: Iterable[AsyncSandbox]) -> None:
    with anyio.CancelScope(shield=True):
        await asyncio.gather(*(box.close() for box in boxes))


@sandboxenv(name="fumehood")
class FumehoodEnvironment(SandboxEnvironment):
    """`sandbox().as_type(FumehoodEnvironment).box` is the whole SDK, for a scorer or a tool of your own."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._is_furnished = False  # Inspect writes a sample's files before it runs any command

    @classmethod
    def default_concurrency(cls) -> int:
        return _SANDBOXES_PER_CORE * len(os.sched_getaffinity(0))

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return FumehoodConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        wanted, job = _config(config), Job()
        policy = None if wanted.policy is None else Policy.load(wanted.policy)
        boxes = {
            name: AsyncSandbox(policy, wanted.workspace, job=job, title=f"Inspect: {task_name} ({name})")
            for name in wanted.sandboxes
        }
        try:
            for box in boxes.values():
                await box.start()
        except BaseException:
            await _close(boxes.values())
            raise
        return {name: cls(box) for name, box in boxes.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await _close(each.as_type(cls).box for each in environments.values())

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        self._is_furnished = True
        with _acting_as(user, *cmd):
            seconds = self.box.policy.limits.command.timeout_within(timeout)
            result = await self.box.exec(cmd, stdin=input, cwd=cwd or "", env=env, timeout=seconds)
        stdout, stderr = _tail(result.stdout_bytes), _tail(result.stderr_bytes)
        if result.timed_out:
            raise SandboxTimeoutError(result.message, stdout + stderr, reason="command")
        if result.errno == errno.EACCES:
            raise PermissionError(result.errno, os.strerror(result.errno), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr + limit_notice(result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        if not self._is_furnished and not file.startswith("/tmp/"):  # where the set-up script goes
            self.box.job.state.holds_files = True  # as private as a project's
        with _acting_as(user, file):
            await self.box.files.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _acting_as(user, file):
                data = await self.box.files.read(file, most=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except FileError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from None
            raise
        return data.decode() if text else data
