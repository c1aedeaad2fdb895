"""Watched folders. Each is a small command inside, which prints the kernel's events."""

import asyncio
import os
from typing import Literal

import msgspec

from fumehood.isolation.backend import OWN_FILES
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.process import AsyncProcess
from fumehood.server.e2b.place import inside
from fumehood.server.e2b.wire import QUIET_SECONDS, Events, Json, Message, Refusal, gone

_START = (
    f"import sys; sys.path.append('{OWN_FILES}'); import fumehood.guest.watch as w; w.main(*sys.argv[1:])"
)
_MOST_WATCHERS = 64
_MOST_EVENTS = 100_000


class Watch(Message):
    path: str = ""
    recursive: bool = False
    watcher_id: str = ""


class _Line(msgspec.Struct):
    kind: Literal["ready", "create", "write", "remove", "rename", "chmod", "error"]
    name: str = ""


async def _next(process: AsyncProcess) -> Json | None:
    """None where the watcher says that it has told all so far."""
    try:
        line = msgspec.json.decode(await process.stdout.readline(), type=_Line)
    except msgspec.DecodeError:
        raise gone("its watcher has ended") from None
    if line.kind == "error":
        raise Refusal(400, line.name)
    return None if line.kind == "ready" else {"name": line.name, "type": f"EVENT_TYPE_{line.kind.upper()}"}


class Watchers:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._polled: dict[str, tuple[AsyncProcess, asyncio.Lock]] = {}

    async def _start(self, watch: Watch) -> AsyncProcess:
        await self._box.files.stat(path := inside(watch.path))
        python = self._box._session.machine.python
        argv = [*python, "-I", "-S", "-X", "utf8", "-c", _START, path, "recursive" * watch.recursive]
        process = await self._box.spawn(argv, keep_output=False)
        await _next(process)
        return process

    async def stream(self, watch: Watch) -> Events:
        process = await self._start(watch)
        reading = asyncio.create_task(_next(process))
        try:
            yield {"start": {}}
            while True:
                if not (await asyncio.wait([reading], timeout=QUIET_SECONDS))[0]:
                    yield {"keepalive": {}}
                    continue
                yield {"filesystem": reading.result()}
                reading = asyncio.create_task(_next(process))
        finally:
            reading.cancel()
            await process.kill()

    async def create(self, watch: Watch) -> Json:
        if len(self._polled) >= _MOST_WATCHERS:
            raise Refusal(429, f"the sandbox has {_MOST_WATCHERS} watchers; stop one first")
        self._polled[name := os.urandom(8).hex()] = await self._start(watch), asyncio.Lock()
        return {"watcherId": name}

    def _find(self, watch: Watch) -> tuple[AsyncProcess, asyncio.Lock]:
        if watch.watcher_id not in self._polled:
            raise Refusal(404, "there is no such watcher")
        return self._polled[watch.watcher_id]

    async def events(self, watch: Watch) -> Json:
        """All that happened before this call."""
        process, turn = self._find(watch)
        events: list[Json] = []
        async with turn:
            await process.write("\n")
            while event := await _next(process):
                events.append(event)
                if len(events) > _MOST_EVENTS:
                    await self.remove(watch)
                    raise Refusal(
                        400, f"over {_MOST_EVENTS:,} events were waiting; watch again, and ask sooner"
                    )
        return {"events": events}

    async def remove(self, watch: Watch) -> Json:
        process, _ = self._find(watch)
        del self._polled[watch.watcher_id]
        await process.kill()
        return {}
