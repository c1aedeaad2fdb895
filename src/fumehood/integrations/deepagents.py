"""A backend for deepagents, whose file tools and `execute` then act inside a sandbox."""

import errno

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from fumehood.errors import FileError
from fumehood.integrations.common import NUL_PROBLEM, core_of, limit_notice
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.bridge import Bound, Facade, blocking
from fumehood.sandbox.process import CANNOT_EXECUTE

_USUAL_SECONDS = 600  # a server that is left in the foreground must not hold the agent for ever
_MOST_OUTPUT = 10 << 20  # deepagents parses what its own scripts print, which a small cap would cut
_PROBLEMS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
}


def _problem(error: FileError) -> str:
    return _PROBLEMS.get(error.errno) or str(error)


class _Work(Bound):
    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box

    async def execute(self, command: str, timeout: int | None) -> ExecuteResponse:
        if "\0" in command:
            return ExecuteResponse(NUL_PROBLEM, CANNOT_EXECUTE)
        limits = self.box.policy.limits.command
        asked = (limits.timeout or _USUAL_SECONDS) if timeout is None else timeout
        process = await self.box.spawn(
            command, timeout=limits.timeout_within(asked), stdin=False, merge_stderr=True
        )
        try:
            result = await process.wait()
        finally:
            if process.exit_code is None and self.box.is_open:
                await process.kill()
        output = result.stdout_bytes[-_MOST_OUTPUT:].decode(errors="replace")
        cut = len(result.stdout_bytes) > _MOST_OUTPUT
        return ExecuteResponse(output + limit_notice(result), result.exit_code, truncated=cut)

    async def upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, "invalid_path")
        try:
            await self.box.files.write(path, content)
        except FileError as error:
            return FileUploadResponse(path, _problem(error))
        return FileUploadResponse(path)

    async def download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, await self.box.files.read(path))
        except FileError as error:
            return FileDownloadResponse(path, error=_problem(error))


class FumehoodBackend(BaseSandbox):
    """Over a started sandbox of either kind, which stays yours to close. Subagents share it."""

    def __init__(self, box: Sandbox | AsyncSandbox) -> None:
        self._work = _Work(core_of(box))
        self._face = Facade(self._work)

    @property
    def id(self) -> str:
        return self._work.box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return blocking(_Work.execute)(self._face, command, timeout)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The inherited one waits in a thread, so cancelling it would leave the command running."""
        return await self._work.execute(command, timeout)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [blocking(_Work.upload)(self._face, path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [blocking(_Work.download)(self._face, path) for path in paths]
