"""E2B's snapshots, which are the tenant's ordinary ones. An id serves in place of a template's name."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from fumehood.errors import SandboxError
from fumehood.sandbox.remote.wire import Order
from fumehood.saved import snapshots
from fumehood.saved.snapshots import Snapshot, Stored
from fumehood.server.e2b.hosting import Adapted
from fumehood.server.e2b.wire import Json, Message, Refusal, body, reply, unsupported
from fumehood.server.registry import Registry
from fumehood.threads import offload


class Wanted(Message):
    name: str | None = None
    memory: bool | None = None


def starting_from(order: Order, snapshot: Snapshot) -> Order:
    policy = order.policy | ({"isolation": snapshot.tier} if snapshot.tier else {})
    return msgspec.structs.replace(order, policy=policy, snapshot=snapshot.id, template=None)


@contextlib.contextmanager
def not_gone(found: Adapted) -> Iterator[None]:
    """Or the client would take a sandbox that could not be stored for one that has ended."""
    try:
        yield
    except SandboxError as error:
        if not found.box.is_open:
            raise
        raise Refusal(400, str(error)) from None


def _shown(snapshot: Snapshot) -> Json:
    return {"snapshotID": snapshot.id, "names": []}


class Snapshots:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def _every(self, tenant: str) -> list[Stored]:
        return [
            each for each in await offload(snapshots.every, self._registry.home, tenant) if not each.place
        ]

    async def find(self, tenant: str, name: str) -> Stored | None:
        return next((each for each in await self._every(tenant) if each.about.id == name), None)

    async def _take(self, found: Adapted, *, memory: bool) -> Snapshot:
        if memory:
            found.check_stores_memory("copy")
        async with self._registry.snapshot_room(found.hosted.tenant):
            with not_gone(found):
                return await found.box.snapshot(memory=memory)

    async def create(self, request: Request, found: Adapted) -> Response:
        wanted = await body(request, Wanted)
        if wanted.name:
            raise unsupported("name a snapshot", "leave the name out, and keep its id")
        return reply(_shown(await self._take(found, memory=wanted.memory is not False)), 201)

    @contextlib.asynccontextmanager
    async def for_forks(self, found: Adapted) -> AsyncIterator[tuple[Snapshot, Callable[[], None]]]:
        """A snapshot, and what each fork calls at its end, so that it goes with the last."""
        snapshot = await self._take(found, memory=True)
        remove = functools.partial(snapshots.remove_if_free, snapshot)
        try:
            with snapshots.find(self._registry.home, snapshot, snapshot.tenant).hold():
                yield snapshot, remove
        finally:
            await offload(remove)

    async def listed(self, request: Request, tenant: str) -> Response:
        run, name = (request.query_params.get(key) for key in ("sandboxID", "name"))
        own = (each.public for each in await self._every(tenant))
        return reply([_shown(each) for each in own if run in (None, each.run) and name in (None, each.id)])

    async def remove(self, tenant: str, name: str) -> Response:
        if not (stored := await self.find(tenant, name)):
            raise Refusal(404, f"there is no snapshot {name[:80]!r}")
        await offload(stored.remove)
        return Response(status_code=204)
