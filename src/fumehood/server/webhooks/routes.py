"""The route that senders post to. It wants a signature in place of a token."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from fumehood.errors import UsageError
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.problems import MalformedError, NotFoundError, TooLargeError
from fumehood.server.api import JSON, content_of
from fumehood.server.service import Service
from fumehood.server.webhooks import signatures
from fumehood.server.webhooks.hook import Hook

_LARGEST_MESSAGE = 1 << 20
_LONGEST_TEXT = 60_000  # as much as a task's agent is shown
_SCHEMES = {"standard": signatures.standard, "github": signatures.github}


def _field(message: object, path: str) -> Any:
    return functools.reduce(
        lambda part, name: part.get(name) if isinstance(part, dict) else None, path.split("."), message
    )


def _text(hook: Hook, body: bytes) -> str | None:
    """None for a message that this webhook is not for."""
    try:
        message = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        raise MalformedError('the message is not JSON; send one such as {"text": "Fix the total"}') from None
    if any(_field(message, path) != value for path, value in hook.terms.when.items()):
        return None
    parts = (_field(message, path) for path in hook.terms.text)
    if not (text := "\n\n".join(part for part in parts if isinstance(part, str)).strip()):
        raise MalformedError(f"the message has no text; put it in {' or '.join(hook.terms.text)}")
    if len(text) > _LONGEST_TEXT:
        raise TooLargeError(f"the text has over {_LONGEST_TEXT:,} characters; shorten it")
    return text


def routes(service: Service) -> APIRouter:
    hooks = {name: Hook(name, terms, service) for name, terms in service.settings.file.webhooks.items()}
    if len({hook.key for hook in hooks.values()}) < len(hooks):
        raise UsageError("two webhooks share a secret, so one's message would start both; give each its own")

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            for hook in hooks.values():
                hook.start()
                held.push_async_callback(hook.stop)
            yield

    router = APIRouter(lifespan=lifespan)

    @router.post("/v1/webhooks/{name}")
    async def deliver(name: str, request: Request) -> Response:
        if not (hook := hooks.get(name)):
            raise NotFoundError("there is no such webhook; the server's owner lists them under [webhooks]")
        body = await content_of(request, _LARGEST_MESSAGE, "send less")
        sent_as = _SCHEMES[hook.terms.scheme](hook.key, request.headers, body)
        if (text := _text(hook, body)) is None:
            return Response(wire.dumps({"delivery": sent_as, "state": "ignored"}), media_type=JSON)
        delivery, is_new = await hook.accept(sent_as, text)
        shown = {
            "delivery": delivery.id,
            "state": delivery.state,
            "run": delivery.run,
            "status": delivery.status,
        }
        return Response(wire.dumps(shown), 202 if is_new else 200, media_type=JSON)

    return router
