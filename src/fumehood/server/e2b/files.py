"""The service filesystem.Filesystem, and the route /files, which carries their content."""

import contextlib
import posixpath
import stat
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

import msgspec
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from fumehood.errors import FileError, MissingFileError
from fumehood.isolation import backend
from fumehood.policy.units import Size
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.files import reported
from fumehood.sandbox.results import FileInfo
from fumehood.server.e2b.place import HOME, USER, inside
from fumehood.server.e2b.wire import Json, Message, Refusal, Stream, reply, stamp
from fumehood.server.service import hold

LARGEST_FILE = 256 << 20  # it passes through the server's memory, where secrets are masked
_MOST_ENTRIES = 200_000
_MOST_PARTS = 10_000
_PIECE = 1 << 20
_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY"}
_KINDS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "other": 0}


class Place(Message):
    path: str = ""
    depth: Annotated[int, msgspec.Meta(ge=0)] = 0


class Move(Message):
    source: str
    destination: str


class Files:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._files = box.files

    async def _entry(self, path: str, info: FileInfo | None = None) -> Json:
        info = info or await self._files.stat(backend.HOME if path == HOME else path)
        entry = {
            "name": _text(posixpath.basename(path)),
            "path": _text(path),
            "type": _TYPES.get(info.kind, "FILE_TYPE_UNSPECIFIED"),
            "size": str(info.size),
            "mode": info.mode,
            "permissions": stat.filemode(_KINDS[info.kind] | info.mode),
            "owner": USER,
            "group": USER,
            "modifiedTime": stamp(info.modified),
        }
        if info.target is None:
            return entry
        try:
            kind = (await self._files.stat(posixpath.join(posixpath.dirname(path), info.target))).kind
        except FileError:
            kind = "link"
        link = {"isSymlink": True, "symlinkTarget": _text(info.target)}
        return entry | link | {"type": _TYPES.get(kind, "FILE_TYPE_SYMLINK")}

    async def stat(self, place: Place) -> Json:
        return {"entry": await self._entry(inside(place.path))}

    async def listed(self, place: Place) -> Json:
        entries: list[Json] = []
        folders = [(top := inside(place.path), 1)]
        while folders:
            folder, depth = folders.pop()
            try:
                found = await self._files.list(folder)
            except FileError:
                if folder == top:
                    raise
                continue
            for info in found:
                entries.append(await self._entry(path := posixpath.join(folder, info.name), info))
                folders += [(path, depth + 1)] * (info.kind == "folder" and depth < place.depth)
            if len(entries) > _MOST_ENTRIES:
                raise Refusal(400, f"there are over {_MOST_ENTRIES:,} entries; list with less depth")
        return {"entries": sorted(entries, key=lambda entry: entry["path"].split("/"))}

    async def make_dir(self, place: Place) -> Json:
        path = inside(place.path)
        if await self._files.exists(path):
            is_folder = (await self._entry(path))["type"] == _TYPES["folder"]
            raise Refusal(409 if is_folder else 400, f"{path} exists{' and is no folder' * (not is_folder)}")
        await self._files.mkdir(path)
        return await self.stat(place)

    async def move(self, move: Move) -> Json:
        source, target = inside(move.source), inside(move.destination)
        await self._files.stat(source)
        await self._files.mkdir(posixpath.dirname(target))
        if source != target and (result := await self._box.exec(["mv", "-fT", source, target])).exit_code:
            raise Refusal(400, result.stderr.strip())
        return {"entry": await self._entry(target)}

    async def remove(self, place: Place) -> Json:
        if (path := inside(place.path)) == HOME:
            raise Refusal(400, "the home folder cannot be removed; name something in it")
        with contextlib.suppress(MissingFileError):
            await self._files.remove(path)
        return {}

    async def _read(self, request: Request, path: str) -> bytes:
        self._box._session.check()
        parts, chunks = [], self._files._chunks(path, Size(LARGEST_FILE), "split it")
        with reported(path):
            async with contextlib.aclosing(chunks):  # type: ignore[type-var]
                async for chunk in chunks:
                    hold(request, len(chunk))
                    parts.append(chunk)
        return self._box._session.masker.data(b"".join(parts))

    async def download(self, request: Request) -> Response:
        data = memoryview(await self._read(request, inside(request.query_params.get("path", ""))))

        async def pieces() -> AsyncGenerator[bytes]:
            for at in range(0, len(data), _PIECE):
                yield bytes(data[at : at + _PIECE])

        response = Stream(pieces(), "application/octet-stream")
        # A signed address may be opened in a browser, where a file must never become a page of this server.
        safe = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
        response.headers.update(safe | {"Content-Length": str(len(data))})
        return response

    async def upload(self, request: Request) -> Response:
        path = request.query_params.get("path")
        if not request.headers.get("content-type", "").startswith("multipart/"):
            return reply([await self._write(path, b"".join([each async for each in _content(request)]))])
        try:
            form = await MultiPartParser(request.headers, _content(request), max_files=_MOST_PARTS).parse()
        except (MultiPartException, ValueError) as error:
            raise Refusal(400, f"the upload is not a well-made form: {error}") from None
        try:
            parts = [each for each in form.getlist("file") if isinstance(each, UploadFile)]
            if not parts:
                raise Refusal(400, 'the form has no whole part named "file"')
            return reply([await self._write(path or _unquoted(each), await each.read()) for each in parts])
        finally:
            await form.close()

    async def _write(self, path: str | None, data: bytes) -> Json:
        if not path:
            raise Refusal(400, "the upload names no path")
        await self._files.write(whole := inside(path), data)
        return {"name": posixpath.basename(whole), "type": "file", "path": whole}


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _unquoted(part: UploadFile) -> str:
    """These are the escapes of a form's file name."""
    return (part.filename or "").replace("%22", '"').replace("%0D", "\r").replace("%0A", "\n")


async def _unzipped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    unzip = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        async for chunk in chunks:
            while piece := unzip.decompress(chunk, _PIECE):
                yield piece
                chunk = unzip.unconsumed_tail
    except zlib.error:
        raise Refusal(400, "the upload is not valid gzip") from None
    if not unzip.eof:
        raise Refusal(400, "the upload's gzip stream is cut short")


async def _content(request: Request) -> AsyncGenerator[bytes]:
    size, zipped = 0, request.headers.get("content-encoding") == "gzip"
    async for chunk in _unzipped(request.stream()) if zipped else request.stream():
        if (size := size + len(chunk)) > LARGEST_FILE:
            raise Refusal(413, "the upload is over 256MiB; send it in parts")
        hold(request, len(chunk))
        yield chunk
