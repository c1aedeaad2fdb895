"""A command in a server's sandbox."""

import asyncio
import contextlib

from fumehood.errors import FumehoodError, WaitTimeout
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.process import AsyncOutput, AsyncProcess, check_size, encode
from fumehood.sandbox.remote.proxy import Line, Proxy, stands_in
from fumehood.sandbox.results import Result

POLL_SECONDS = 20  # a proxy on the way may cut a request that is silent for longer
PIECE = 4 << 20


@stands_in("read", "readline")
class RemoteOutput(Proxy, AsyncOutput):
    """Fetched only when it is wanted, so that a command whose output is not kept still waits for its reader."""

    def __init__(self, process: RemoteProcess, name: str) -> None:
        super().__init__(process._line, f"{process._place}/{name}")
        self._process = process
        self._name = name
        self._keep, self._data, self._at, self._ended = False, bytearray(), 0, False
        self._on_read = lambda: None
        self._fetched = 0
        self._fetching: asyncio.Task[None] | None = None

    @property
    def _wants_more(self) -> bool:
        return self._process._keep or super()._wants_more

    async def _fetch(self) -> None:
        outcome = self._process._outcome
        if self._process._keep and isinstance(outcome, Result):
            data = getattr(outcome, f"{self._name}_bytes")[self._fetched :]
        else:
            data = await self._call("read")
        self._fetched += len(data)
        self._data += data
        self._ended = not data

    async def _more(self) -> None:
        if self._fetching is None or self._fetching.done():
            self._fetching = self._line.background(self._fetch())
        await asyncio.shield(self._fetching)  # what is on its way to a reader who gives up is for the next


@stands_in("wait")
class RemoteProcess(Proxy, AsyncProcess):
    def __init__(self, line: Line, handle: int, *, keep_output: bool) -> None:
        super().__init__(line, f"/processes/{handle}")
        self.number = handle
        self._keep = keep_output
        self._outcome = None
        self._done = asyncio.Event()
        self._writing = asyncio.Lock()
        self.stdout, self.stderr = RemoteOutput(self, "stdout"), RemoteOutput(self, "stderr")
        line.background(self._follow())

    async def _follow(self) -> None:
        while self._outcome is None:
            try:
                self._outcome = await self._call("wait", POLL_SECONDS)
            except WaitTimeout:
                continue
            except FumehoodError as error:
                self._outcome = error
        self._done.set()

    def _stop(self, limit: object = None) -> None:
        self._line.background(self.kill())

    @on_loop
    async def kill(self) -> Result:
        with contextlib.suppress(*([FumehoodError] if self._outcome else [])):  # it may be forgotten by now
            await self._call("kill")
        return await self.wait()

    @on_loop
    async def write(self, data: str | bytes) -> None:
        payload = encode(data)
        async with self._writing:
            for at in range(0, len(payload), PIECE):
                if self._outcome is None:
                    await self._call("write", payload[at : at + PIECE])

    @on_loop
    async def resize(self, rows: int, columns: int) -> None:
        check_size((rows, columns))
        if self._outcome is None:
            await self._call("resize", rows, columns)
