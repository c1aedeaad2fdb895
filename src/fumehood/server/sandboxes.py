"""The routes of sandboxes: their life, the table's calls, and the bytes of their files."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec

from fumehood.record.masker import Masking
from fumehood.sandbox.files import reported
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.calls import CALLS, Call
from fumehood.sandbox.remote.problems import NotFoundError, problem_of
from fumehood.saved import snapshots
from fumehood.saved.snapshots import Snapshot
from fumehood.server.api import Api, Ask
from fumehood.server.performing import Performer, without_paths
from fumehood.server.registry import Hosted
from fumehood.threads import offload


class _File(msgspec.Struct):
    path: str


class _NewFile(_File):
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o7777)] | msgspec.UnsetType = msgspec.UNSET
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] = 0  # for the record, if there is no Content-Length
    upload: bool = True  # it is one of the client's own files, which a policy may count as private


def _status(hosted: Hosted) -> wire.Status:
    session = hosted.box._session
    ended = problem_of(session.error) if session.error else None
    waiting = list(map(without_paths, session.boundary.desk.pending()))
    return wire.Status(
        hosted.id, hosted.title, ended, session.job.private, waiting, sorted(session.job.state.nearby)
    )


async def _news(hosted: Hosted, watch: wire.Watch) -> None:
    desk = hosted.box._session.boundary.desk
    if any(each.id not in watch.known for each in desk.pending()):
        return
    asked = asyncio.Event()
    desk.listeners.append(listener := lambda _: asked.set())
    waits = [asyncio.create_task(each.wait()) for each in (asked, hosted.box._session.dead)]
    try:
        await asyncio.wait(waits, timeout=watch.seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        desk.listeners.remove(listener)
        for each in waits:
            each.cancel()


def _add_life(api: Api) -> None:
    @api.route("POST /sandboxes", "run", body=wire.Order, gives=wire.Status)
    async def create_sandbox(ask: Ask) -> wire.Status:
        """Start a sandbox. If the server is full, this waits in its queue."""
        if ask.body.attended:
            ask.caller.need("approve")
        hosted = await ask.service.registry.create(ask.tenant, ask.body)
        hosted.callers.add(ask.caller)
        return _status(hosted)

    @api.route("GET /sandboxes", "run", "approve", gives=list[wire.Status])
    async def list_sandboxes(ask: Ask) -> list[wire.Status]:
        return list(map(_status, ask.service.registry.every(ask.tenant)))

    @api.route("GET /sandboxes/{id}", "run", gives=wire.Status)
    async def get_sandbox(ask: Ask) -> wire.Status:
        return _status(ask.hosted())

    @api.route("POST /sandboxes/{id}/watch", "run", body=wire.Watch, gives=wire.Status, only_waits=True)
    async def watch_sandbox(ask: Ask) -> wire.Status:
        """If this is answered, the sandbox may idle for as long as the server allows; if it is cut, for its `idle`."""
        hosted = ask.hosted()
        hosted.idle = hosted.extras.setdefault("lease", hosted.idle)
        await _news(hosted, ask.body)
        hosted.idle = max(hosted.idle, ask.service.settings.file.idle)
        return _status(hosted)

    @api.route("POST /sandboxes/{id}/close", "run", body=wire.Closing, gives=wire.Status, frees=True)
    async def close_sandbox(ask: Ask) -> wire.Status:
        """End every process, and free the sandbox's place. Safe to repeat."""
        await ask.service.registry.end(hosted := ask.hosted(), ask.body.exit_code)
        return _status(hosted)


def _add_call(api: Api, call: Call) -> None:
    async def handler(ask: Ask) -> Any:
        performer, handle = Performer.of(ask.service.registry, ask.hosted()), ask.path.get("handle", "")
        ask.state = lambda: performer.state(call, handle)
        return await performer.perform(call, handle, ask.body)

    path = f"{call.place}/{call.name}"
    handler.__name__ = path.replace("/{handle}", "").strip("/").replace("/", "_")
    handler.__doc__ = call.method.__doc__
    only_waits = call.place.startswith("/processes") and call.name in ("wait", "read")
    api.route(
        f"POST /sandboxes/{{id}}{path}", "run", body=call.arguments, gives=call.reply, only_waits=only_waits
    )(handler)


def _add_bytes(api: Api) -> None:
    @api.route("GET /sandboxes/{id}/files", "run", query=_File, gives=bytes)
    async def read_file(ask: Ask) -> AsyncIterator[bytes]:
        """A file's content, with the tenant's secrets masked. A relative path starts at the workspace."""
        box, path = ask.hosted().box, ask.query.path
        chunks: Any = box.files._chunks(path, box.policy.limits.disk, "that is the disk limit")
        await ask.held.enter_async_context(contextlib.aclosing(chunks))
        with reported(path):
            first = await anext(chunks, b"")  # so that a file which cannot be read is an error, not a cut

        async def masked() -> AsyncIterator[bytes]:
            masking = Masking(box._session.masker)
            yield masking.feed(first)
            async for chunk in chunks:
                yield masking.feed(chunk)
            yield masking.feed(b"", flush=True)

        return masked()

    @api.route("PUT /sandboxes/{id}/files", "run", query=_NewFile, body=bytes)
    async def write_file(ask: Ask) -> None:
        """Replace a file whole, making its folders. If this fails, the old content stays."""
        box, file = ask.hosted().box, ask.query
        box.job.state.holds_files |= file.upload
        size = int(ask.request.headers.get("content-length", file.size))
        chunks = (chunk async for chunk in ask.request.stream() if chunk)
        with reported(file.path):
            await box.files._write(file.path, chunks, None if file.mode is msgspec.UNSET else file.mode, size)

    @api.route("GET /sandboxes/{id}/downloads/{sha256}", "run", gives=bytes)
    async def read_download(ask: Ask) -> AsyncIterator[bytes]:
        """A file that the browser has downloaded."""
        for each in await ask.hosted().box.browser.downloads():
            if each.sha256 == ask.path["sha256"]:
                with reported(each.name):
                    return ask.chunks_of(ask.held.enter_context(open(each.path, "rb")))
        raise NotFoundError("the browser has downloaded no file with that hash")


def _add_snapshots(api: Api) -> None:
    @api.route("GET /snapshots", "run", gives=list[Snapshot])
    async def list_snapshots(ask: Ask) -> list[Snapshot]:
        return [each.public for each in await offload(snapshots.every, ask.service.home, ask.tenant)]

    @api.route("DELETE /snapshots/{snapshot}", "run")
    async def remove_snapshot(ask: Ask) -> None:
        await offload(ask.service.registry.snapshot(ask.tenant, ask.path["snapshot"]).remove)


def add_routes(api: Api) -> None:
    _add_life(api)
    _add_bytes(api)
    _add_snapshots(api)
    for call in CALLS:
        _add_call(api, call)
