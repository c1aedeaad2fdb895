"""Drives a browser that runs elsewhere, in a context of our own. Its address may hold a token."""

import asyncio
import contextlib
import http.client
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec
from websockets.asyncio import client as websockets
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from fumehood.browser.browser import Browser, Surroundings
from fumehood.browser.devtools import LARGEST_MESSAGE, DevTools, ProtocolError, checked
from fumehood.browser.endpoint import QUIET
from fumehood.browser.fence import proxy_settings
from fumehood.browser.interception import Interception
from fumehood.errors import BrowserError, FumehoodError, UsageError
from fumehood.gateway.judge import Judge
from fumehood.policy import hosts
from fumehood.record.recorder import Recorder
from fumehood.threads import offload

NOT_CONFINED = (
    "this browser is not confined: it runs outside the sandbox, and the policy binds only the requests "
    "that it reports"
)
_CONNECT_SECONDS, _PARTING_SECONDS = 30, 2
_LAST_CALL = 2**31 - 1  # an id that no other call has
_partings: set[asyncio.Task[None]] = set()  # they outlive their sandboxes, whose own tasks are cancelled


class _Version(msgspec.Struct):
    address: str = msgspec.field(name="webSocketDebuggerUrl")


class _Socket:
    def __init__(self, socket: websockets.ClientConnection) -> None:
        self._socket = socket

    async def send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionClosed):  # the reader will say so
            await self._socket.send(message, text=True)

    async def receive(self) -> list[bytes]:
        try:
            return [await self._socket.recv(decode=False)]
        except ConnectionClosed:
            raise BrowserError("the outside browser has closed the connection; open a new page") from None

    async def part(self, context: dict[str, str]) -> None:
        """Chromium lets held requests go when we leave, so the context must be gone by then."""
        call = {"id": _LAST_CALL, "method": "Target.disposeBrowserContext", "params": context}
        with contextlib.suppress(BrowserError, TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                await self.send(msgspec.json.encode(call))
                while not re.match(rb'\{\s*"id":\s*%d' % _LAST_CALL, (await self.receive())[0]):
                    pass
        await self._socket.close()


def _place(endpoint: str) -> tuple[str, int]:
    """All of the address that may be shown."""
    try:
        parts = urlsplit(endpoint)
        usual = {"ws": 80, "wss": 443, **hosts.WEB_PORTS}[parts.scheme]
        return hosts.parse_authority(parts.netloc.rpartition("@")[2], usual)
    except ValueError, KeyError, AttributeError:
        raise UsageError(
            "the CDP endpoint is not a ws, wss, http or https address; give one like http://127.0.0.1:9222"
        ) from None


def _look_up(endpoint: str, *, direct: bool) -> str:
    """Blocks. A token in the query goes to the socket's address too, if that is on the same server."""
    parts = urlsplit(endpoint)
    path = parts.path.rstrip("/").removesuffix("/json/version") + "/json/version"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if direct else None))
    with opener.open(parts._replace(path=path).geturl(), timeout=_CONNECT_SECONDS) as reply:
        found = urlsplit(msgspec.json.decode(reply.read(1 << 20), type=_Version).address)
    if found.netloc == parts.netloc and not found.query:
        found = found._replace(query=parts.query)
    return found.geturl()


def _cause(error: BaseException) -> str:
    """In our own words, because a library's would quote the address."""
    if isinstance(error, urllib.error.HTTPError):
        return f"it answered with status {error.code}"
    if isinstance(error, InvalidStatus):
        return f"it answered with status {error.response.status_code}"
    if isinstance(error, urllib.error.URLError) and isinstance(error.reason, OSError):
        return _cause(error.reason)
    if isinstance(error, ssl.SSLError):
        return "its certificate or its TLS was not accepted"
    return "nothing answers there" if isinstance(error, OSError) else "it is not a DevTools endpoint"


async def _dial(endpoint: str, host: str, port: int) -> _Socket:
    direct = hosts.is_localhost(host)
    try:
        if urlsplit(endpoint).scheme in hosts.WEB_PORTS:
            endpoint = await offload(lambda: _look_up(endpoint, direct=direct))
        return _Socket(
            await websockets.connect(
                endpoint,
                proxy=None if direct else True,
                open_timeout=_CONNECT_SECONDS,
                close_timeout=_PARTING_SECONDS,
                max_size=LARGEST_MESSAGE,
                logger=QUIET,
            )
        )
    except (OSError, ValueError, ImportError, WebSocketException, http.client.HTTPException) as error:
        raise BrowserError(
            f"the browser at {hosts.authority(host, port)} could not be reached: {_cause(error)}; "
            "check that it is running, and the endpoint's address and token"
        ) from None


def _keep_open(browser: Browser, socket: _Socket) -> None:
    """Until the browser or the sandbox ends."""

    def part(_: object) -> None:
        _partings.add(task := asyncio.create_task(socket.part(browser.context)))
        task.add_done_callback(_partings.discard)

    def stop(*_: object) -> None:
        reading.cancel()

    reading = browser.background(browser.devtools.run())
    reading.add_done_callback(part)
    browser.devtools.listeners["connection"] = stop  # no session has this name, so it hears only the end


async def connect(
    endpoint: str,
    around: Surroundings,
    judge: Judge,
    recorder: Recorder,
    at_end: Callable[[Callable[[], object]], None],
) -> Browser:
    host, port = _place(endpoint)
    socket = await _dial(endpoint, host, port)
    recorder.note("browser.outside", host=host, port=port, confined=False, reason=NOT_CONFINED)
    browser = Browser(devtools := DevTools(socket), around, None)
    _keep_open(browser, socket)
    at_end(lambda: devtools.end(BrowserError("the sandbox has ended; start a new one")))
    try:
        fence = proxy_settings(judge.policies)
        made = await devtools.call("Target.createBrowserContext", disposeOnDetach=True, **fence)
        browser.context["browserContextId"] = checked(made.get("browserContextId"), str)
        await Interception(browser, judge).start()
        await browser.start()
    except ProtocolError:
        devtools.end(
            refusal := BrowserError(
                f"the browser at {hosts.authority(host, port)} gives no fresh context with request "
                "interception; use the endpoint of a whole Chromium, not of one page"
            )
        )
        raise refusal from None
    except FumehoodError, asyncio.CancelledError:
        devtools.end(BrowserError("the outside browser did not start; open a new page"))
        raise
    return browser
