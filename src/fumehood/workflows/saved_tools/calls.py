"""What `api.call` and `api.fetch` do: requests that the gateway judges as it does those of code inside."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

import httpx2
import msgspec

from fumehood.errors import UsageError
from fumehood.gateway.fetch import Fetcher
from fumehood.policy.operations import METHODS
from fumehood.policy.payload import is_json, is_shallow, media_type
from fumehood.sandbox.session import Session
from fumehood.text import one_line, some
from fumehood.workflows.saved_tools.workers import MOST_LEVELS

Scalar = str | int | float | bool


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    json: Any = msgspec.UNSET
    query: dict[str, Scalar | list[Scalar]] = {}


def _text(reply: httpx2.Response) -> str:
    """`reply.text` raises for some of the character sets that a server can name."""
    with contextlib.suppress(LookupError, ValueError):
        return reply.content.decode(reply.charset_encoding or "utf-8", "replace").encode().decode()
    return reply.content.decode(errors="replace")


class Caller:
    """Its cookies end with it, so there is one for each run."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._serving: set[asyncio.Task[None]] = set()
        # Not as the browser, whose permissions and logins a tool does not have.
        self._fetcher = Fetcher(session.boundary.gateway, self._background, "code")

    def _background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._serving.add(task := self._session.guest.background(work))
        task.add_done_callback(self._serving.discard)
        return task

    def cut(self) -> Iterator[asyncio.Task[None]]:
        """From here on nothing of its requests is sent. Gives the gateway's tasks, which are ending."""
        for task in list(self._serving):
            task.cancel()
            yield task

    async def call(self, service: object, operation: object, options: object) -> dict[str, Any]:
        services = self._session.policy.services
        if not isinstance(service, str) or service not in services:
            known = f"the services are {some(list(services))}" if services else "the policy has none"
            raise UsageError(f"there is no service {one_line(repr(service), 80)}; {known}")
        method, _, path = str(operation).strip().partition(" ")
        if method.upper() not in METHODS or not path.startswith("/"):
            raise UsageError(
                f'{one_line(repr(operation), 80)} is not an operation; write one such as "GET /v1/orders"'
            )
        try:
            given = msgspec.convert(options, _Options)
            url = httpx2.URL(services[service].url.removesuffix("/") + path)
            url = url.copy_merge_params(given.query) if given.query else url
        except (msgspec.ValidationError, httpx2.InvalidURL) as error:
            raise UsageError(f"{one_line(str(error))}; a call's options are {{json, query}}") from None
        body = None if given.json is msgspec.UNSET else msgspec.json.encode(given.json).decode()
        return self._plain(await self._fetcher.send(method.upper(), str(url), body))

    async def fetch(self, url: str) -> dict[str, Any]:
        if not url.lower().startswith(("http://", "https://")):
            raise UsageError(f"{one_line(repr(url), 80)} is not a web address; start it with https://")
        return self._plain(await self._fetcher.send("GET", url))

    def _plain(self, reply: httpx2.Response) -> dict[str, Any]:
        text = _text(reply)
        body: object = text
        if is_json(media_type(reply.headers.get("content-type", ""))):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                body = msgspec.json.decode(text)
        if not is_shallow(body, MOST_LEVELS):
            raise UsageError(f"the reply is JSON of over {MOST_LEVELS} levels; ask for less")
        plain = {
            "status": reply.status_code,
            "ok": reply.is_success,
            "headers": dict(reply.headers),
            "body": body,
        }
        masked: dict[str, Any] = self._session.masker.value(plain) if self._session.masker else plain
        return masked
