"""`serve --fleet`: tokens, tenants and quotas stay here, and each sandbox's requests go on to its node."""

import asyncio
import contextlib
import functools
import math
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from fumehood.errors import FumehoodError, PolicyError, UsageError
from fumehood.fleet import cluster, stock
from fumehood.fleet.messages import Caps
from fumehood.fleet.owner import Fleet
from fumehood.fleet.routes import app_of
from fumehood.fleet.sandbox import USUAL_MEMORY, FleetSandbox
from fumehood.record.refusals import Refusal, refusals_of
from fumehood.record.sightings import Sighting, sightings_of
from fumehood.record.store import Run
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.saved.snapshots import Snapshot
from fumehood.server import projects, runs, sandboxes, uploads
from fumehood.server.api import JSON, Api, Ask, _while_wanted, content_of, refusal
from fumehood.server.app import _description
from fumehood.server.metrics import Metrics
from fumehood.server.narrowing import narrowed
from fumehood.server.registry import Hosted, Registry
from fumehood.server.service import Service
from fumehood.server.settings import Settings
from fumehood.server.tokens import Caller
from fumehood.text import one_line
from fumehood.threads import offload

_LINGER_SECONDS = 300  # an ended sandbox still says why, and gives its changes
_ORDERED = ("env", "title", "dry_run", "supervised", "record", "viewport", "snapshot", "template")


class _Places(Registry):
    """It counts places, and has no sandbox of its own."""

    def __init__(self, front: Front) -> None:
        super().__init__(front.settings, front.home)
        self._front = front

    async def close(self) -> list[Hosted]:
        boxes = [box for box, _ in self._front.boxes.values() if box.is_open]
        await asyncio.gather(*(box.stop(revoke=False) for box in boxes), return_exceptions=True)
        with contextlib.suppress(TimeoutError):  # for clients to fetch their changes
            async with asyncio.timeout(min(self.settings.file.grace, 1e9)):
                while any(box.expects_project for box in boxes):
                    await asyncio.sleep(0.02)
        return []


class Front(Service):
    def __init__(self, settings: Settings, owners_token: str, fleet: Fleet) -> None:
        if settings.file.webhooks:
            raise UsageError("webhooks run on the server's own machine; serve them without --fleet")
        super().__init__(settings, owners_token)
        self.fleet, self.registry = fleet, _Places(self)
        self.boxes: dict[str, tuple[FleetSandbox, set[Caller]]] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}

    def end_orphans(self) -> None:
        stands = functools.cache(self.tokens.still_stands)
        for box, callers in self.boxes.values():
            if box.is_open and not any(map(stands, callers)):
                box._line.background(box.stop(revoke=False))

    async def _build(self, tenant: str, order: wire.Order) -> FleetSandbox:
        tenants = self.settings.policy(tenant)
        capped = tenants if tenants.limits.memory else tenants.widened({"limits": {"memory": USUAL_MEMORY}})
        policy, narrow = narrowed(capped, order.policy)
        self.registry._check(tenant, order)
        flags: Any = {name: getattr(order, name) for name in (*_ORDERED, "profile", "named_workspace")}
        browser = await offload(cluster.has, "browser")  # an order does not say whether it will want one
        try:
            box = self.fleet.async_sandbox(policy, browser=browser, tenant=tenant, narrow=narrow, **flags)
        except UsageError as error:
            raise PolicyError(str(error)) from None
        commands = tenants._document.get("limits", {}).get("command", {})
        box.caps = Caps(commands, self.settings.tenant(tenant).max_snapshots, float(self.settings.file.idle))
        box.idle = min(order.idle or math.inf, float(self.settings.file.idle))
        box.is_attended, box.expects_project = order.attended, order.project
        return box

    async def create(self, caller: Caller, order: wire.Order) -> wire.Status:
        box = await self._build(caller.tenant, order)
        async with contextlib.AsyncExitStack() as held:
            await held.enter_async_context(self.registry.place(caller.tenant))
            await held.enter_async_context(box)
            status: wire.Status = await box.connection.ask("GET", f"/sandboxes/{box.id}", kind=wire.Status)
            self.boxes[box.id] = box, {caller}
            self._keepers[box.id] = asyncio.create_task(self._keep(box, held.pop_all()))
        for listener in self.registry.on_start:  # the metrics, which want its tenant
            listener(cast(Hosted, box))
        return status

    async def _keep(self, box: FleetSandbox, held: contextlib.AsyncExitStack) -> None:
        with contextlib.suppress(FumehoodError):  # its client is told
            async with held:
                await box.until_ended()
        del self._keepers[box.id]
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.boxes.pop, box.id)

    async def until_free(self, box: FleetSandbox) -> None:
        if keeper := self._keepers.get(box.id):
            await asyncio.wait([keeper])

    def find(self, caller: Caller, name: str) -> FleetSandbox:
        box, callers = self.boxes.get(name, (None, set()))
        if box is None or box.tenant != caller.tenant:
            raise NotFoundError(
                f"there is no sandbox {one_line(name, 80)!r}, or it is closed; start a new one"
            )
        callers.add(caller)
        return box


class _Passed(StreamingResponse):
    def __init__(self, answer: Any, held: contextlib.AsyncExitStack) -> None:
        super().__init__(
            answer.aiter_raw(), answer.status_code, media_type=answer.headers.get("content-type")
        )
        self._held = held

    async def __call__(self, *arguments: Any) -> None:
        with contextlib.suppress(FumehoodError, OSError, ClientDisconnect):  # it can only be cut short now
            async with self._held:
                await super().__call__(*arguments)


async def _pass_on(front: Front, route: Any, request: Request) -> Response:
    """The node's address is made from the route and our own id, so a client reaches no route but this one."""
    caller, given = front.caller(request, "run"), request.path_params
    box = front.find(caller, given.get("id") or given["run"])
    if not all(each.isascii() and each.isalnum() for each in given.values()):
        raise NotFoundError("this sandbox has no such thing")
    path = (
        f"{route.path.removeprefix('/v1').format(**given)}?{request.scope['query_string'].decode('latin-1')}"
    )
    closes, waits = route.name == "close_sandbox", route.path.endswith(("/watch", "/wait", "/read"))
    box.expects_project &= route.name != "drop_project"
    try:
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(front.counted(request, caller.tenant, only_waits=waits, frees=closes))
            if request.method != "POST":  # files and projects, which may be of any size
                content = request.stream() if request.method == "PUT" else None
                stream = box.connection.stream(request.method, path, content)
                return _Passed(await held.enter_async_context(stream), held.pop_all())
            body = await content_of(request, wire.LARGEST_BODY, "send big content as a file")
            answer = await _while_wanted(request, _whole(box, path, body))
            if closes:
                await front.until_free(box)
            return Response(answer, media_type=JSON)
    except FumehoodError as error:
        return refusal(error, error.__dict__.get("_state"))
    except ClientDisconnect:
        return Response(None, 400)


async def _whole(box: FleetSandbox, path: str, body: bytes) -> bytes:
    async with box.connection.stream("POST", path, body) as response:
        return await response.aread()


def _add_own(api: Api, front: Front) -> None:
    @api.route("POST /sandboxes", "run", body=wire.Order, gives=wire.Status)
    async def create_sandbox(ask: Ask) -> wire.Status:
        """Start a sandbox on a node that has room."""
        if ask.body.attended:
            ask.caller.need("approve")
        return await front.create(ask.caller, ask.body)

    @api.route("GET /sandboxes", "run", "approve", gives=list[wire.Status])
    async def list_sandboxes(ask: Ask) -> list[wire.Status]:
        own = {box.id: box for box, _ in front.boxes.values() if box.tenant == ask.tenant and box.is_open}
        by_node = {box.node: box.connection for box in own.values()}
        asked = (each.ask("GET", "/sandboxes", kind=list[wire.Status]) for each in by_node.values())
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return [each for found in answers if isinstance(found, list) for each in found if each.id in own]

    @api.route("POST /runs/{run}/stop", "run", "approve", body=wire.Stopping, frees=True)
    async def stop_run(ask: Ask) -> None:
        """Cut the sandbox off, end it, and run its secrets' `revoke` commands."""
        if (run := runs.own_run(ask)).id not in front.boxes:
            await runs._tell(ask, run.id, do="stop")
            return
        await (box := front.boxes[run.id][0]).stop(revoke=ask.body.revoke)
        await front.until_free(box)

    async def so_far(ask: Ask) -> Run:
        box = (found := front.boxes.get((run := runs.own_run(ask)).id)) and found[0]
        return await box.record_so_far() if box and box.is_open else run

    @api.route("GET /runs/{run}/refusals", "run", "approve", gives=list[Refusal])
    async def list_refusals(ask: Ask) -> list[Refusal]:
        """What the gateway has refused, each with what would allow it."""
        return await offload(refusals_of, front.store, await so_far(ask))

    @api.route("GET /runs/{run}/sightings", "run", "approve", gives=list[Sighting])
    async def list_sightings(ask: Ask) -> list[Sighting]:
        return await offload(sightings_of, front.store, await so_far(ask))

    @api.route("GET /snapshots", "run", gives=list[Snapshot])
    async def list_snapshots(ask: Ask) -> list[Snapshot]:
        return await offload(stock.every_snapshot, front.fleet.shelf, ask.tenant)

    @api.route("DELETE /snapshots/{snapshot}", "run")
    async def remove_snapshot(ask: Ask) -> None:
        await offload(stock.remove_snapshot, front.fleet.shelf, ask.tenant, ask.path["snapshot"])


def front_app(front: Front) -> FastAPI:
    """The API is the server's own, route for route. Runs and approvals are answered from the shadows."""
    usual, api, metrics = Api(front), Api(front), Metrics(front)
    for part in (sandboxes, projects, runs, uploads):
        part.add_routes(usual)
    _add_own(api, front)
    routes: list[Any] = usual.router.routes
    for route in routes:
        if route.path.startswith("/v1/sandboxes/") or route.path.endswith("/project"):
            passing = functools.partial(_pass_on, front, route)
            api.router.routes.append(Route(route.path, passing, methods=route.methods, name=route.name))
    api.router.routes += routes  # the first that fits is taken
    app = app_of(front, api)
    app.add_api_route("/openapi.json", functools.cache(lambda: _description(usual)), name="openapi")
    app.add_api_route("/metrics", metrics.page, name="metrics")
    app.add_middleware(metrics.counting)
    return app
