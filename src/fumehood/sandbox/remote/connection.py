"""Requests to one server."""

import contextlib
import functools
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2

from fumehood.errors import FumehoodError, ServerError, UsageError
from fumehood.policy import hosts
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.problems import error_of
from fumehood.text import one_line

Content = bytes | AsyncIterator[bytes] | None
_TIMEOUT = httpx2.Timeout(None, connect=30)  # a call takes as long as its command
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=30)


@functools.cache
def _roots(*_chosen_by: str | None) -> ssl.SSLContext:
    """Reading them takes longer than starting a sandbox."""
    return ssl.create_default_context()


def _checked(server: str) -> httpx2.URL:
    try:
        url = httpx2.URL(server)
    except httpx2.InvalidURL, TypeError:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise UsageError('server takes an address such as "https://sandboxes.example.com:4478", and no more')
    if url.scheme == "http" and not hosts.is_localhost(url.host):
        raise UsageError(f"{url} would get the token in the clear; use https, or a tunnel from localhost")
    return url


class Connection:
    def __init__(self, server: str, token: str | None) -> None:
        self.url = _checked(server)
        token = os.environ.get("FUMEHOOD_TOKEN") if token is None else token
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,512}", token.strip()):
            raise UsageError(
                "a server wants a token, in ASCII with no space; pass token=, or set FUMEHOOD_TOKEN"
            )
        is_tls = self.url.scheme == "https"
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {token.strip()}"},
            "timeout": _TIMEOUT,
            "verify": is_tls and _roots(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            "trust_env": is_tls and not hosts.is_localhost(self.url.host),  # for a company's proxy
        }
        self._client: httpx2.AsyncClient | None = None
        self._under_way = 0
        self._is_retired = False

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except httpx2.InvalidURL:
            raise UsageError("that path or name is too long to send; use a shorter one") from None
        except httpx2.HTTPError as error:
            cause = one_line(str(error) or type(error).__name__)
            remedy = (
                "set SSL_CERT_FILE to its authority" if "CERTIFICATE" in cause else "check that it is running"
            )
            raise ServerError(f"the server at {self.url} did not answer: {cause}; {remedy}") from None

    def _read[T](self, response: httpx2.Response, kind: type[T]) -> T:
        try:
            return wire.loads(response.content, kind)
        except ValueError:
            raise ServerError(
                f"{self.url} answered with status {response.status_code}, and not as fumehood does; "
                "check the address, and that both sides have the same version"
            ) from None

    def _refusal(self, response: httpx2.Response) -> FumehoodError:
        failure = self._read(response, wire.Failure)
        error = error_of(failure)
        error.__dict__["_state"] = failure.state
        return error

    @contextlib.asynccontextmanager
    async def stream(self, method: str, path: str, content: Content = None) -> AsyncIterator[httpx2.Response]:
        self._client = self._client or httpx2.AsyncClient(limits=_LIMITS, **self._options)
        kind = "application/json" if isinstance(content, bytes) else "application/octet-stream"
        self._under_way += 1
        try:
            with self._reported():
                request = self._client.stream(
                    method, f"/v1{path}", content=content, headers={"Content-Type": kind}
                )
                async with request as response:
                    if not response.is_success:
                        await response.aread()
                        raise self._refusal(response)
                    yield response
        finally:
            self._under_way -= 1
            await self._tidy()

    async def ask(self, method: str, path: str, content: Content = None, kind: Any = None) -> Any:
        async with self.stream(method, path, content) as response:
            await response.aread()
        return self._read(response, kind) if kind else None

    def delete_now(self, path: str) -> None:
        """Blocks."""
        with self._reported(), httpx2.Client(**self._options) as client:
            response = client.delete(f"/v1{path}")
        if not response.is_success:
            raise self._refusal(response)

    async def retire(self) -> None:
        """From now on no connection is kept open."""
        self._is_retired = True
        await self._tidy()

    async def _tidy(self) -> None:
        if self._is_retired and not self._under_way and (client := self._client):
            self._client = None
            await client.aclose()
