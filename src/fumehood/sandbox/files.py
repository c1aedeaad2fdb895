"""Files in and out. A relative path starts at the workspace."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path, PurePosixPath

from fumehood.errors import FileError, FumehoodError, MissingFileError
from fumehood.isolation.guest import Entry
from fumehood.policy.units import Size
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.process import encode
from fumehood.sandbox.results import FileInfo
from fumehood.sandbox.session import Session
from fumehood.threads import offload

StrPath = str | os.PathLike[str]
LARGEST_READ = Size(1 << 30)  # it lands in the owner's memory; `download` has no such limit
_CHUNK = 1 << 20


class ForbiddenFileError(FileError, PermissionError):
    """The sandbox's user may not do that to the file."""


class FolderError(FileError, IsADirectoryError):
    """A file was expected."""


# So that code written for `open` catches what it is used to.
_KINDS: dict[int | None, type[FileError]] = {
    errno.ENOENT: MissingFileError,
    errno.EACCES: ForbiddenFileError,
    errno.EPERM: ForbiddenFileError,
    errno.EROFS: ForbiddenFileError,
    errno.EISDIR: FolderError,
}


@contextlib.contextmanager
def reported(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FumehoodError):
            raise
        kind = _KINDS.get(error.errno, FileError)
        problem = "Not a regular file" if error.errno == errno.EINVAL else error.strerror
        raise kind(error.errno, problem, error.filename or os.fspath(path)) from None


def _info(entry: Entry) -> FileInfo:
    mode, is_link = entry.mode, stat.S_ISLNK(entry.mode)
    return FileInfo(
        entry.name,
        "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "link" if is_link else "other",
        entry.size,
        stat.S_IMODE(mode),
        entry.mtime_ns / 1e9,
        entry.target if is_link else None,
    )


class AsyncFiles(Bound):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def _inside(self, path: StrPath) -> str:
        self._session.check()
        return str(PurePosixPath(self._session.workspace.path, path))

    async def _chunks(self, path: StrPath, most: Size, remedy: str) -> AsyncIterator[bytes]:
        size = 0
        async with contextlib.aclosing(self._session.guest.read(self._inside(path))) as chunks:
            async for chunk in chunks:
                if (size := size + len(chunk)) > most:
                    raise FileError(errno.EFBIG, f"Larger than {most}; {remedy}", os.fspath(path))
                yield chunk
        self._session.recorder.note("file.read", path=self._inside(path), size=size)

    async def _write(self, path: StrPath, chunks: AsyncIterator[bytes], mode: int | None, size: int) -> None:
        inside = self._inside(path)
        self._session.recorder.note("file.write", path=inside, size=size)
        async with self._session.watchdog.owner_writing():
            await self._session.guest.write(inside, chunks, mode)

    @on_loop
    async def read(self, path: StrPath, *, most: int = LARGEST_READ) -> bytes:
        """A file of more than `most` bytes is a FileError, with the errno EFBIG."""
        with reported(path):
            data = b"".join([chunk async for chunk in self._chunks(path, Size(most), "use download()")])
        return self._session.masker.data(data)

    @on_loop
    async def read_text(self, path: StrPath, encoding: str = "utf-8") -> str:
        try:
            return (await self.read(path)).decode(encoding)
        except UnicodeDecodeError:
            raise FileError(errno.EILSEQ, f"Not {encoding} text; use read()", os.fspath(path)) from None

    @on_loop
    async def write(self, path: StrPath, data: str | bytes, *, mode: int | None = None) -> None:
        """Replace a file whole, making its folders. If this fails, the old content stays."""
        payload = encode(data)

        async def whole() -> AsyncIterator[bytes]:
            yield payload

        with reported(path):
            await self._write(path, whole(), mode, len(payload))

    @on_loop
    async def upload(self, source: StrPath, path: StrPath) -> None:
        """Copy one of the host's files in, in constant memory."""

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await offload(file.read, _CHUNK):
                yield chunk

        with reported(path), await offload(Path(source).open, "rb") as file:
            info = os.fstat(file.fileno())
            self._session.job.state.holds_files = True
            await self._write(path, chunks(), info.st_mode & 0o777, info.st_size)

    @on_loop
    async def download(self, path: StrPath, target: StrPath) -> None:
        """Copy a file out to the host, in constant memory. `target` appears whole or not at all."""
        partial = Path(f"{os.fspath(target)}.{os.urandom(4).hex()}.part")
        try:
            with reported(path), partial.open("xb") as file:
                async for chunk in self._chunks(
                    path, self._session.policy.limits.disk, "that is the disk limit"
                ):
                    await offload(file.write, chunk)
                file.flush()
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @on_loop
    async def list(self, path: StrPath = ".") -> Sequence[FileInfo]:
        with reported(path):
            return [_info(entry) for entry in sorted(await self._session.guest.list(self._inside(path)))]

    @on_loop
    async def stat(self, path: StrPath) -> FileInfo:
        """A link is described, not followed."""
        with reported(path):
            return _info(await self._session.guest.stat(self._inside(path)))

    @on_loop
    async def exists(self, path: StrPath) -> bool:
        try:
            await self.stat(path)
        except FileError:
            return False
        return True

    @on_loop
    async def mkdir(self, path: StrPath) -> None:
        with reported(path):
            await self._session.guest.mkdir(self._inside(path))

    @on_loop
    async def remove(self, path: StrPath) -> None:
        """A file, or a folder with all that it holds."""
        with reported(path):
            await self._session.guest.remove(inside := self._inside(path))
        self._session.recorder.note("file.remove", path=inside)
