"""The files, the skills and the browser of a server's sandbox."""

import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast
from urllib.parse import urlencode

from fumehood.browser.downloads import Download
from fumehood.errors import FileError, UsageError
from fumehood.policy.units import Size
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.browsing import AsyncBrowser
from fumehood.sandbox.files import AsyncFiles, StrPath
from fumehood.sandbox.page import AsyncMouse, AsyncPage
from fumehood.sandbox.remote.process import PIECE
from fumehood.sandbox.remote.proxy import Line, Proxy, stands_in
from fumehood.sandbox.remote.wire import PageHandle, State
from fumehood.sandbox.session import Session
from fumehood.sandbox.skills import AsyncSkills

Fetch = Callable[[Download], Awaitable[Download]]


async def _pieces(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        for at in range(0, len(chunk), PIECE):
            yield chunk[at : at + PIECE]


@stands_in("read", "read_text", "write", "upload", "download")
class RemoteFiles(Proxy, AsyncFiles):
    def __init__(self, line: Line) -> None:
        super().__init__(line, "/files")
        self._session = cast(Session, line)

    def _of(self, path: StrPath, **more: int | None) -> str:
        self._line.check()
        given = {name: int(value) for name, value in more.items() if value is not None}
        try:
            return f"{self._address}?{urlencode({'path': os.fsencode(path) or b'.'} | given)}"
        except TypeError, UnicodeError:
            raise UsageError("a path is valid text, or a Path") from None

    async def _chunks(self, path: StrPath, most: Size, remedy: str) -> AsyncIterator[bytes]:
        size = 0
        async with self._line.connection.stream("GET", self._of(path)) as response:
            async for chunk in response.aiter_raw():
                if (size := size + len(chunk)) > most:
                    break
                yield chunk
        if size > most:
            raise FileError(errno.EFBIG, f"Larger than {most}; {remedy}", os.fspath(path))

    async def _write(self, path: StrPath, chunks: AsyncIterator[bytes], mode: int | None, size: int) -> None:
        address = self._of(path, mode=mode, size=size, upload=self._line.job.state.holds_files)
        await self._line.connection.ask("PUT", address, _pieces(chunks))


@stands_in()
class RemoteSkills(Proxy, AsyncSkills):
    pass


@stands_in()
class RemoteMouse(Proxy, AsyncMouse):
    def __init__(self, page: RemotePage) -> None:
        super().__init__(page._line, f"{page._place}/mouse")
        self._page = page

    def _note(self, state: State) -> None:
        self._page._note(state)


@stands_in()
class RemotePage(Proxy, AsyncPage):
    """`url` and `status` are as the latest call left them."""

    def __init__(self, line: Line, known: PageHandle, fetch: Fetch) -> None:
        super().__init__(line, f"/pages/{known.handle}")
        self._known = known
        self._fetch = fetch
        self.mouse = RemoteMouse(self)

    def _note(self, state: State) -> None:
        super()._note(state)
        self._known = state.page or self._known

    @property
    def url(self) -> str:
        return self._known.url

    @property
    def status(self) -> int | None:
        return self._known.status

    @on_loop
    async def download(self, /, ref: str, **options: Any) -> Download:
        return await self._fetch(await self._call("download", ref, **options))


@stands_in()
class RemoteBrowser(Proxy, AsyncBrowser):
    def __init__(self, line: Line, fetch: Fetch) -> None:
        super().__init__(line, "/browser")
        self._fetch = fetch
        self._handles: dict[int, RemotePage] = {}

    def _known(self, known: PageHandle) -> AsyncPage:
        page = self._handles.setdefault(known.handle, RemotePage(self._line, known, self._fetch))
        page._known = known
        return page

    @on_loop
    async def open(self, /, url: str, **options: Any) -> AsyncPage:
        return self._known(await self._call("open", url, **options))

    @on_loop
    async def pages(self) -> list[AsyncPage]:
        return list(map(self._known, await self._call("pages")))

    @on_loop
    async def downloads(self) -> list[Download]:
        return [await self._fetch(each) for each in await self._call("downloads")]
