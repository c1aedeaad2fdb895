"""The routes behind E2B_API_URL: sandboxes are made, found, prolonged and ended."""

import asyncio
import math
import time
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from fumehood.errors import FumehoodError
from fumehood.policy import hosts
from fumehood.sandbox.remote.wire import Order
from fumehood.server.e2b.hosting import Adapted, Key
from fumehood.server.e2b.network import Rules
from fumehood.server.e2b.snapshots import Snapshots, not_gone, starting_from
from fumehood.server.e2b.wire import Json, Message, Refusal, body, refusal_of, reply, unsupported
from fumehood.server.service import Service
from fumehood.server.tokens import Caller

_PLAIN_TEMPLATES = ("base", "code-interpreter-v1")
_USUAL_SECONDS = 300
_Seconds = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
_REFUSED = {
    "paused-retention": ("limit how long a sandbox stays paused", "kill it when it is no longer needed"),
    **dict.fromkeys(("metrics", "logs"), ("give E2B's metrics or logs", "read the run's record")),
}


class Timing(Message):
    timeout: _Seconds | None = None


class Waking(Timing):
    memory: bool | None = None
    memory_mb: _Positive | None = msgspec.field(default=None, name="memoryMB")
    cpu_count: _Positive | None = None

    def check_size(self, now: Json) -> None:
        if self.memory_mb not in (None, now["memoryMB"]) or self.cpu_count not in (None, now["cpuCount"]):
            raise unsupported("resize a sandbox", "create another")

    def check(self) -> None:
        if self.memory is False:
            raise unsupported("pause or resume without memory", "take a snapshot of the filesystem")


class Forking(Timing):
    count: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1


class New(Timing):
    template: str = msgspec.field(default="base", name="templateID")
    memory: _Positive | None = msgspec.field(default=None, name="memoryMB")
    cpu_count: _Positive | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    network: Rules | None = None
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: dict[str, Any] | None = None
    paused_retention_seconds: int | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None

    def order(self, rules: Rules) -> Order:
        if self.auto_pause_memory is False or (self.auto_resume or {}).get("enabled"):
            raise unsupported(
                "pause without memory, or resume on traffic", "leave that out, and call connect"
            )
        if self.paused_retention_seconds is not None:
            raise unsupported(*_REFUSED["paused-retention"])
        if self.mcp is not None or self.iam or self.volume_mounts:
            raise unsupported("give a sandbox E2B's MCP gateway, identities or volumes", "leave them out")
        limits = {"memory": self.memory and self.memory << 20, "cpus": self.cpu_count}
        return Order(
            policy={"network": rules.network(), "limits": {k: v for k, v in limits.items() if v}},
            env=self.env_vars or {},
            template=None if self.template in _PLAIN_TEMPLATES else self.template,
            title=f"E2B {self.template}",
        )


class Query(Message):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: datetime | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: _Positive = 100
    next_token: _Seconds = 0

    def matches(self, each: Adapted) -> bool:
        wanted = {unquote(key): unquote(value) for key, value in parse_qsl(self.metadata, True)}
        return (
            each.state in self.state
            and wanted.items() <= each.metadata.items()
            and self.template in (None, each.template)
            and (self.started_after is None or each.started >= self.started_after.timestamp())
        )


class Lifecycle:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = service.registry
        self._snapshots = Snapshots(service.registry)
        self.sandboxes: dict[str, Adapted] = {}  # those that are open
        self._creations: dict[tuple[str, str], asyncio.Task[Adapted]] = {}  # by tenant and idempotency key

    async def answer(self, request: Request, path: list[str]) -> Response:
        caller = self._service.tokens.identify(request.headers.get("x-api-key"))
        caller.need("run")
        with self._service.counted(request, caller.tenant, frees=request.method == "DELETE"):
            match request.method, path:
                case "POST", ["sandboxes"]:
                    return reply(self._opened(await self._create_once(request, caller), request, caller), 201)
                case "GET", ["sandboxes"]:
                    return self._list(request, caller)
                case "GET", ["snapshots"]:
                    return await self._snapshots.listed(request, caller.tenant)
                case "DELETE", ["templates", name]:
                    return await self._snapshots.remove(caller.tenant, name)
                case _, ["sandboxes", name, *rest]:
                    return await self._about(request, caller, self._find(caller, name), "/".join(rest))
        raise unsupported(f"serve E2B's {path[0]}", "see the table of what works in docs/e2b.md")

    def _find(self, caller: Caller, name: str) -> Adapted:
        found = self.sandboxes.get(name)
        if found is None or found.hosted.tenant != caller.tenant:
            raise Refusal(404, f"there is no sandbox {name[:80]!r}, or it has ended")
        return found

    async def _about(self, request: Request, caller: Caller, found: Adapted, part: str) -> Response:
        match request.method, part:
            case "GET", "":
                return reply(found.described())
            case "DELETE", "":
                await self._registry.end(found.hosted)
            case "POST", "connect" | "resume":
                waking, was_paused = await body(request, Waking), found.box.is_paused
                if was_paused:
                    waking.check()
                    waking.check_size(found.described())
                    await found.box.resume()
                found.end_in(
                    max(waking.timeout or _USUAL_SECONDS, 0 if was_paused else found.ends - time.time())
                )
                return reply(self._opened(found, request, caller), 201 if was_paused else 200)
            case "POST", "pause":
                (await body(request, Waking)).check()
                found.check_stores_memory("pause")
                if found.box.is_paused:
                    raise Refusal(409, "the sandbox is paused already")
                with not_gone(found):
                    await found.box.pause()
            case "POST", "fork":
                return reply(await self._fork(request, caller, found), 201)
            case "POST", "snapshots":
                return await self._snapshots.create(request, found)
            case "POST", "timeout":
                if (wanted := (await body(request, Timing)).timeout) is None:
                    raise Refusal(400, "give the timeout, in seconds")
                found.end_in(wanted)
            case "PUT", "network":
                found.set_rules(await body(request, Rules))
            case _:
                raise unsupported(*_REFUSED.get(part, (f"answer {part[:40]!r}", "see docs/e2b.md")))
        return Response(status_code=204)

    async def _create_once(self, request: Request, caller: Caller) -> Adapted:
        """A client that tries again with the same key gets the same sandbox, while that lives."""
        new, key = await body(request, New), request.headers.get("idempotency-key")
        if not key:
            return await self._create(new, caller.tenant)
        self._creations = {name: task for name, task in self._creations.items() if _holds(task)}
        if (name := (caller.tenant, key)) not in self._creations:
            self._creations[name] = asyncio.create_task(self._create(new, caller.tenant))
        return await asyncio.shield(self._creations[name])

    async def _create(self, new: New, tenant: str) -> Adapted:
        rules = msgspec.structs.replace(
            new.network or Rules(), allow_internet_access=new.allow_internet_access
        )
        order = new.order(rules)
        if order.template and (stored := await self._snapshots.find(tenant, order.template)):
            order = starting_from(order, stored.public)
        made = await self._start(tenant, order, new.template, new.metadata or {}, rules, new.timeout)
        if new.auto_pause:
            try:
                made.check_stores_memory("pause")
            except Refusal:
                await self._registry.end(made.hosted)
                raise
            made.pauses_at_the_end = True
        return made

    async def _start(
        self,
        tenant: str,
        order: Order,
        template: str,
        metadata: dict[str, str],
        rules: Rules,
        timeout: int | None,
    ) -> Adapted:
        hosted = await self._registry.create(tenant, order, idle=math.inf)
        self.sandboxes[hosted.id] = made = Adapted(hosted, template, metadata, rules, order)
        hosted.box._session.guest.at_end(lambda: self.sandboxes.pop(hosted.id, None))
        made.end_in(timeout or _USUAL_SECONDS)
        return made

    async def _fork(self, request: Request, caller: Caller, found: Adapted) -> list[Json]:
        """Each fork starts or fails by itself, as when the quota runs out halfway."""
        wanted = await body(request, Forking)
        results: list[Json] = []
        async with self._snapshots.for_forks(found) as (snapshot, remove):
            order = starting_from(found.order, snapshot)
            order.policy["network"] = found.rules.network()  # as they are now, which may be narrower
            for _ in range(wanted.count):
                try:
                    made = await self._start(
                        caller.tenant, order, found.template, found.metadata, found.rules, wanted.timeout
                    )
                except FumehoodError as error:
                    results.append({"error": {"code": refusal_of(error).status, "message": str(error)}})
                else:
                    made.box._session.at_release.append(remove)
                    results.append({"sandbox": self._opened(made, request, caller)})
        return results

    def _opened(self, found: Adapted, request: Request, caller: Caller) -> Json:
        found.hosted.callers.add(caller)
        key = found.keys.setdefault(caller.id, Key(self._service.tokens, request.headers["x-api-key"]))
        host = request.url.hostname or "localhost"
        place = hosts.authority("localhost" if hosts.is_localhost(host) else host, request.url.port)
        secrets = {"envdAccessToken": key.secret, "trafficAccessToken": key.secret}
        return found.described() | secrets | {"domain": f"{key.label}.{place}"}

    def _list(self, request: Request, caller: Caller) -> Response:
        given = {
            **request.query_params,
            "state": ",".join(request.query_params.getlist("state")) or "running,paused",
        }
        try:
            query = msgspec.convert(given, Query, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(400, f"the query cannot be used: {error}") from None
        own = [each for each in self.sandboxes.values() if each.hosted.tenant == caller.tenant]
        found = list(filter(query.matches, own if query.order == "asc" else reversed(own)))
        end = query.next_token + query.limit
        page = [each.described() for each in found[query.next_token : end]]
        return reply(page, headers={"X-Next-Token": str(end)} if end < len(found) else None)


def _holds(task: asyncio.Task[Adapted]) -> bool:
    return not task.done() or (not task.cancelled() and not task.exception() and task.result().box.is_open)
