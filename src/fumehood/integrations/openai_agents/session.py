"""One sandbox, as the Agents SDK's session. Its underscored methods are the hooks that the SDK gives providers."""

import io
import itertools
import shlex
import tempfile
import uuid
from pathlib import Path
from typing import Literal

from agents.sandbox.errors import (
    ExecTimeoutError,
    PtySessionNotFoundError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import (
    PTY_PROCESS_ID_MIN,
    PtyExecUpdate,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
    truncate_text_by_tokens,
)
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from fumehood.errors import FileError, MissingFileError, UsageError
from fumehood.integrations.common import NUL_PROBLEM, limit_notice, user_problem
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.process import CANNOT_EXECUTE
from fumehood.workflows.toolkit.commands import Running

_START_SECONDS, _WRITE_SECONDS = 10, 0.25  # how long the SDK's own providers wait for output


class FumehoodSessionState(SandboxSessionState):
    """It holds no policy: that comes from the client that resumes it, so a stored state can grant nothing."""

    type: Literal["fumehood"] = "fumehood"
    format: Literal[1] = 1
    run: str | None = None
    place: str | None = None  # the project or the named workspace
    private: list[str] = []  # the job's marks, which must follow the files into another process


def _check_user(user: str | User | None) -> None:
    if problem := user_problem(user.name if isinstance(user, User) else user):
        raise UsageError(problem)


class FumehoodSession(BaseSandboxSession):
    state: FumehoodSessionState

    def __init__(self, box: AsyncSandbox, state: FumehoodSessionState) -> None:
        self.box = box
        self.state = state
        self._set_start_state_preserved(bool(state.place and state.run))  # or the manifest would undo edits
        self._started = False
        self._env: dict[str, str] = {}
        self._running: dict[int, tuple[Running, bool]] = {}  # and whether it has a terminal
        self._numbers = itertools.count(PTY_PROCESS_ID_MIN)

    async def _ensure_backend_started(self) -> None:
        self._env = await self.state.manifest.environment.resolve()
        await self.box.start()
        self._started, self.state.run = True, self.box.id
        root = self.state.manifest.root
        try:
            await self.box.files.mkdir(root)
        except FileError as error:
            raise UsageError(
                f"the manifest's root {root} cannot be made: {error.strerror}; leave it at /workspace"
            ) from None

    async def _after_start_failed(self) -> None:
        await self.box.close()

    async def _after_stop(self) -> None:
        self.state.private = self.box.job.private

    async def _shutdown_backend(self) -> None:
        await self.box.close()

    async def running(self) -> bool:
        return self._started and self.box.is_open

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        # Models write bash, which the SDK would give to sh.
        return super()._prepare_exec_command(
            *command, shell=["bash", "-lc"] if shell is True else shell, user=None
        )

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        seconds = self.box.policy.limits.command.timeout_within(timeout)
        result = await self.box.exec(command, cwd=self.state.manifest.root, env=self._env, timeout=seconds)
        if result.timed_out:
            raise ExecTimeoutError(command=command, timeout_s=seconds)
        stderr = result.stderr_bytes + limit_notice(result).encode()
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        if "\0" in "".join(argv):
            return PtyExecUpdate(None, NUL_PROBLEM.encode(), CANNOT_EXECUTE, None)
        process = await self.box.spawn(
            argv,
            cwd=self.state.manifest.root,
            env=self._env,
            timeout=self.box.policy.limits.command.timeout_within(timeout),
            stdin=False,
            pty=tty,
            merge_stderr=True,
            keep_output=False,
        )
        self._running[number := next(self._numbers)] = Running(process), tty
        wait = int(1000 * (_START_SECONDS if yield_time_s is None else yield_time_s))
        return await self._update(number, clamp_pty_yield_time_ms(wait), max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        running, tty = self._command(session_id)
        if chars and not tty:
            raise RuntimeError("stdin is not available for this process")  # the SDK knows it by these words
        if chars:
            await running.process.write(chars)
        wait = int(1000 * (_WRITE_SECONDS if yield_time_s is None else yield_time_s))
        wait = resolve_pty_write_yield_time_ms(yield_time_ms=wait, input_empty=not chars)
        return await self._update(session_id, wait, max_output_tokens)

    def _command(self, number: int) -> tuple[Running, bool]:
        if number not in self._running:
            raise PtySessionNotFoundError(session_id=number)
        return self._running[number]

    async def _update(self, number: int, milliseconds: int, most_tokens: int | None) -> PtyExecUpdate:
        running, _ = self._command(number)
        await running.wait(milliseconds / 1000)
        if (code := running.process.exit_code) is not None:
            self._running.pop(number, None)
        text, tokens = truncate_text_by_tokens((await running.news()).strip(), most_tokens)
        return PtyExecUpdate(number if code is None else None, text.encode(), code, tokens)

    async def pty_terminate_all(self) -> None:
        while self._running and self.box.is_open:
            _, (running, _) = self._running.popitem()
            await running.process.kill()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint("127.0.0.1", self.box.published.get(port) or await self.box.publish(port))

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        try:
            return io.BytesIO(await self.box.files.read(await self._validate_path_access(path)))
        except MissingFileError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except FileError as error:
            raise WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        await self._put(await self._validate_path_access(path, for_write=True), data)

    async def _write_new_file(
        self, path: Path, data: io.IOBase, *, user: str | User | None = None, owner_only: bool = False
    ) -> None:
        """The inherited one would let a patch's "Add File" replace a file that the model never saw."""
        _check_user(user)
        if await self.box.files.exists(target := await self._validate_path_access(path, for_write=True)):
            raise FileExistsError(target)
        await self._put(target, data, 0o600 if owner_only else None)

    async def _put(self, path: Path, data: io.IOBase, mode: int | None = None) -> None:
        try:
            await self.box.files.write(
                path, coerce_write_payload(path=path, data=data).stream.read(), mode=mode
            )
        except FileError as error:
            raise WorkspaceArchiveWriteError(path=path, cause=error, message=str(error)) from error

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False  # it serves to reuse a live sandbox, and ours never outlives its session

    async def persist_workspace(self) -> io.IOBase:
        inside = _archive_path()
        excluded = shlex.split(" ".join(workspace_tar_exclude_args(self)))
        result = await self.box.exec(["tar", *excluded, "-cf", inside, "."], cwd=self.state.manifest.root)
        try:
            if result.exit_code not in (0, 1):  # 1: a file changed meanwhile, as a server's log does
                raise WorkspaceArchiveReadError(path=inside, context={"stderr": result.stderr})
            with tempfile.TemporaryDirectory() as folder:
                await self.box.files.download(inside, outside := Path(folder, "workspace.tar"))
                return outside.open("rb")
        finally:
            await self.box.exec(["rm", "-f", inside])

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """Unpacked inside, where no member's path or link can lead anywhere that a command could not go."""
        await self._put(inside := _archive_path(), data)
        result = await self.box.exec(["tar", "-xpf", inside], cwd=self.state.manifest.root)
        await self.box.files.remove(inside)
        if result.exit_code:
            raise WorkspaceArchiveWriteError(path=inside, context={"stderr": result.stderr})


def _archive_path() -> Path:
    return Path(f"/tmp/.workspace-{uuid.uuid4().hex}.tar")
