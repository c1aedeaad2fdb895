"""How a route is served and described: one declaration gives its check of the token, its types and its OpenAPI."""

import asyncio
import contextlib
import inspect
import itertools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import IO, Any
from urllib.parse import parse_qs

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from fumehood.errors import FumehoodError, UsageError
from fumehood.policy.payload import MOST_PARTS, has_few_parts
from fumehood.policy.units import Size
from fumehood.sandbox.remote import problems, wire
from fumehood.sandbox.remote.problems import MalformedError, TooLargeError
from fumehood.sandbox.remote.wire import Right
from fumehood.server.registry import Hosted
from fumehood.server.service import Service, hold
from fumehood.server.tokens import Caller
from fumehood.text import one_line
from fumehood.threads import offload

JSON, BYTES = "application/json", "application/octet-stream"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_FAILURES = {
    400: "The request does not fit this description",
    401: "The token is missing, unknown, expired or revoked",
    403: "The token or the tenant's policy does not allow it",
    404: "There is no such thing of this tenant's",
    409: "It cannot be done as things are; `error` says why",
    413: "The request is too large",
    422: "An argument has the right type, and cannot be used",
    429: "A quota is used up, or the queue is full; nothing was done",
    503: "The server is shutting down",
}
_REFERENCE = "#/components/schemas/{name}"
_CHUNK = 1 << 20


def refusal(error: FumehoodError, state: wire.State | None = None) -> Response:
    status, fields = problems.status_of(error), msgspec.structs.asdict(problems.problem_of(error))
    return Response(wire.dumps(wire.Failure(**fields, state=state)), status, _HEADERS.get(status), JSON)


class Ask:
    """One request. What is entered in `held` lasts until its answer has been sent."""

    def __init__(
        self, service: Service, request: Request, caller: Caller, held: contextlib.AsyncExitStack
    ) -> None:
        self.service = service
        self.request = request
        self.caller = caller
        self.tenant = caller.tenant
        self.held = held
        self.path: dict[str, str] = request.path_params
        self.body: Any = None
        self.query: Any = None
        self.state: Callable[[], wire.State | None] = lambda: None

    def hosted(self) -> Hosted:
        hosted = self.service.registry.find(self.tenant, self.path["id"])
        self.held.enter_context(hosted.in_use())
        hosted.callers.add(self.caller)
        return hosted

    async def chunks_of(self, file: IO[bytes]) -> AsyncIterator[bytes]:
        while chunk := await offload(file.read, _CHUNK):
            yield chunk


Handler = Callable[[Ask], Awaitable[Any]]


async def content_of(request: Request, most: int, remedy: str) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise TooLargeError(f"the request is over {Size(most)}; {remedy}")
        hold(request, len(chunk))
    return bytes(data)


def check_parts(data: bytes | bytearray) -> None:
    if not has_few_parts(data):
        raise TooLargeError(f"the request's JSON has over {MOST_PARTS:,} parts; send big content as a file")


async def _body(request: Request, kind: Any) -> Any:
    check_parts(data := await content_of(request, wire.LARGEST_BODY, "send big content as a file"))
    try:
        return wire.loads(data or b"{}", kind, wire.whole_if_possible)
    except ValueError as error:
        raise MalformedError(f"the request cannot be read: {one_line(str(error))}") from None


def _query(request: Request, kind: Any) -> Any:
    """A file's name need not be UTF-8, and the framework's reading would change it."""
    given = parse_qs(request.scope["query_string"].decode("latin-1"), True, errors="surrogateescape")
    lists = {field.name for field in msgspec.structs.fields(kind) if field.type == list[str]}
    values = {name: each[0] if len(each) == 1 and name not in lists else each for name, each in given.items()}
    try:
        return msgspec.convert(values, kind, strict=False)
    except ValueError as error:
        raise MalformedError(f"the query cannot be read: {one_line(str(error))}") from None


async def _while_wanted(request: Request, work: Awaitable[Any]) -> Any:
    """A client that hangs up has cancelled its call, and the command ends as it would locally."""

    async def hung_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watcher = asyncio.ensure_future(work), asyncio.create_task(hung_up())
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


class _Held(StreamingResponse):
    def __init__(self, chunks: AsyncIterator[bytes], held: contextlib.AsyncExitStack, kind: str) -> None:
        super().__init__(chunks, media_type=kind)
        self._held = held

    async def __call__(self, *arguments: Any) -> None:
        # Once it has begun, a failure can only cut the answer short, which a client notices.
        async with self._held:
            with contextlib.suppress(FumehoodError, OSError, ClientDisconnect):
                await super().__call__(*arguments)


def _as_json(result: object, ask: Ask) -> Response:
    pieces = wire.pieces(result)
    if len(start := list(itertools.islice(pieces, 2))) == 1:
        return Response(start[0], media_type=JSON)

    async def in_turn() -> AsyncIterator[bytes]:
        for piece in itertools.chain(start, pieces):
            yield piece
            await asyncio.sleep(0)  # every tenant's gateway is on this loop

    return _Held(in_turn(), ask.held.pop_all(), JSON)


class Api:
    def __init__(self, service: Service) -> None:
        self.router = APIRouter(prefix="/v1")
        self._service = service
        self._types: list[Any] = []

    def components(self) -> Mapping[str, Any]:
        return msgspec.json.schema_components(self._types, ref_template=_REFERENCE)[1]

    def _content(self, kind: Any) -> dict[str, Any]:
        if kind is bytes:
            return {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
        self._types.append(kind)
        # Only the reference is wanted now; the components are worked out together when they are asked for.
        is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
        schema = (
            {"$ref": _REFERENCE.format(name=kind.__name__)}
            if is_struct
            else msgspec.json.schema_components([kind], ref_template=_REFERENCE)[0][0]
        )
        return {"content": {JSON: {"schema": schema}}}

    def _described(self, path: str, body: Any, query: Any) -> dict[str, Any]:
        parameters: list[dict[str, Any]] = [
            {
                "name": name,
                "in": "path",
                "required": True,
                "schema": {"type": "string", "pattern": "^[0-9a-f]+$"},
            }
            for name in re.findall(r"\{(\w+)\}", path)
        ]
        fields = msgspec.json.schema(query)["$defs"][query.__name__] if query else {"properties": {}}
        for name, schema in fields["properties"].items():
            parameters.append(
                {"name": name, "in": "query", "required": name in fields["required"], "schema": schema}
            )
        described: dict[str, Any] = {"parameters": parameters, "security": [{"token": []}]}
        if body:  # no body at all is read as an empty object
            required = body is not bytes and any(each.required for each in msgspec.structs.fields(body))
            described["requestBody"] = self._content(body) | {"required": required}
        return described

    def route[H: Handler](
        self,
        place: str,
        *rights: Right,
        body: Any = None,
        query: Any = None,
        gives: Any = None,
        only_waits: bool = False,
        frees: bool = False,
    ) -> Callable[[H], H]:
        """`place` is a method and a path. The token needs one of `rights`. `bytes` are streamed."""
        method, path = place.split()
        status = 200 if gives else 204

        async def answer(handler: Handler, ask: Ask) -> Response:
            request = ask.request
            ask.held.enter_context(
                self._service.counted(request, ask.tenant, only_waits=only_waits, frees=frees)
            )
            ask.query = query and _query(request, query)
            if body is bytes:
                result = await handler(ask)
            else:
                ask.body = body and await _body(request, body)
                result = await _while_wanted(request, handler(ask))
            if gives is bytes:
                return _Held(result, ask.held.pop_all(), BYTES)
            return _as_json(result, ask) if gives else Response(None, status)

        def add(handler: H) -> H:
            async def endpoint(request: Request) -> Response:
                async with contextlib.AsyncExitStack() as held:
                    ask = Ask(self._service, request, self._service.caller(request, *rights), held)
                    try:
                        return await answer(handler, ask)
                    except FumehoodError as error:
                        return refusal(error, ask.state())
                    except UnicodeError, OverflowError:
                        return refusal(UsageError("an argument is not valid text, or is too large a number"))
                    except ClientDisconnect:
                        return Response(None, 400)

            failures: dict[int | str, Any] = {
                code: {"description": text} | self._content(wire.Failure) for code, text in _FAILURES.items()
            }
            needs = f"Needs the right {' or '.join(rights)}." if rights else "Any token may ask."
            self.router.add_api_route(
                path,
                endpoint,
                methods=[method],
                status_code=status,
                response_class=Response,
                name=handler.__name__,
                operation_id=handler.__name__,
                description=f"{inspect.getdoc(handler) or ''}\n\n{needs}".strip(),
                tags=[path.split("/")[1]],
                responses={status: self._content(gives) if gives else {}, **failures},
                openapi_extra=self._described(path, body, query),
            )
            return handler

        return add
