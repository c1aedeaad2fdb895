"""Lets the owner's own script drive the confined browser, over the pipe that we already have to it."""

import asyncio
import contextlib
import hmac
import logging
import secrets
from http import HTTPStatus
from typing import Any

import msgspec
from websockets.asyncio import server as websockets
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from fumehood.browser.browser import Browser
from fumehood.browser.devtools import LARGEST_MESSAGE, ProtocolError, checked
from fumehood.errors import BrowserError, FumehoodError, UsageError
from fumehood.gateway import own_ports
from fumehood.record.recorder import Recorder

_MOST_UNREAD = 2 * LARGEST_MESSAGE  # a page can make events faster than a script takes them
_FAILED, _NO_SESSION = -32000, -32001  # the protocol's error codes
# Playwright sends one as it connects. Passed on, it would take downloads out of the policy's hands.
_KEPT_BACK = ("Browser.setDownloadBehavior", "Page.setDownloadBehavior")
# The library would print a traceback for each stray connection, and its debug lines hold the address.
QUIET = logging.Logger("fumehood.browser.websockets", logging.CRITICAL)


class _Call(msgspec.Struct, rename="camel"):
    id: int
    method: str
    session_id: str = ""
    params: dict[str, Any] = {}


class _Client:
    """One script. It takes `root`, a browser session of its own, for the connection itself."""

    def __init__(self, browser: Browser, socket: websockets.ServerConnection, root: str) -> None:
        self._browser = browser
        self._devtools = browser.devtools
        self._socket = socket
        self._root = root
        self._sessions: set[str] = set()
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._unread = 0

    async def run(self) -> None:
        self._listen(self._root)
        writing = asyncio.create_task(self._write())
        try:
            with contextlib.suppress(ConnectionClosed):
                async for message in self._socket:
                    self._pass_on(msgspec.json.decode(message, type=_Call))
        except msgspec.DecodeError, RecursionError:
            await self._socket.close(CloseCode.INVALID_DATA, "send DevTools calls: JSON with id and method")
        finally:
            writing.cancel()
            for session in list(self._sessions):
                self._drop(session)
            self._devtools.send("Target.detachFromTarget", sessionId=self._root)

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                data = await self._outgoing.get()
                await self._socket.send(data, text=True)
                self._unread -= len(data)

    def _tell(self, session: str, message: dict[str, Any]) -> None:
        data = msgspec.json.encode(message if session == self._root else message | {"sessionId": session})
        self._unread += len(data)
        if self._unread > _MOST_UNREAD:
            self._socket.transport.abort()
        else:
            self._outgoing.put_nowait(data)

    def _pass_on(self, call: _Call) -> None:
        session = call.session_id or self._root

        def fail(code: int, text: str) -> None:
            self._tell(session, {"id": call.id, "error": {"code": code, "message": text}})

        def answered(answer: asyncio.Future[dict[str, Any]]) -> None:
            if error := answer.exception():
                fail(_FAILED if session in self._sessions else _NO_SESSION, str(error))
            else:
                self._tell(session, {"id": call.id, "result": answer.result()})

        if session not in self._sessions:
            fail(_NO_SESSION, "Session with given id not found.")
        elif call.method in _KEPT_BACK:
            self._tell(session, {"id": call.id, "result": {}})
        else:
            self._devtools.send(call.method, session, **call.params).add_done_callback(answered)

    def _listen(self, session: str) -> None:
        self._sessions.add(session)
        self._devtools.listeners[session] = lambda name, params: self._hear(session, name, params)

    def _drop(self, session: str) -> None:
        self._sessions.discard(session)
        self._devtools.listeners.pop(session, None)
        self._devtools.fail_calls(ProtocolError("the target has closed"), session)

    def _hear(self, session: str, name: str, params: dict[str, Any]) -> None:
        if name == "ended":
            return
        if name == "Target.attachedToTarget" and params["targetInfo"]["targetId"] in self._browser.tabs:
            # Playwright would answer our tabs' dialogs, and start their frames before our scripts are in.
            self._devtools.send("Target.detachFromTarget", session, sessionId=params["sessionId"])
            return
        # An answer's callback runs on the loop's next turn, and an event must not overtake it.
        asyncio.get_running_loop().call_soon(self._tell, session, {"method": name, "params": params})
        if name == "Target.attachedToTarget" and params["sessionId"] not in self._devtools.listeners:
            self._listen(params["sessionId"])
        elif name == "Target.detachedFromTarget" and params["sessionId"] in self._sessions:
            self._drop(params["sessionId"])


async def serve(browser: Browser, recorder: Recorder) -> str:
    """The address is the only credential, so its path is kept out of the record."""
    if browser.guest is None:
        raise UsageError("only the confined browser has an endpoint; use the local provider")
    devtools, path, ended = browser.devtools, f"/{secrets.token_urlsafe(32)}", asyncio.Event()

    def admit(socket: websockets.ServerConnection, request: Request) -> Response | None:
        # A page in the owner's everyday browser can dial this port, but cannot leave out its Origin.
        if "Origin" in request.headers or not hmac.compare_digest(ascii(request.path), ascii(path)):
            return socket.respond(
                HTTPStatus.FORBIDDEN, "fumehood: use the whole address, and send no Origin header\n"
            )
        return None

    async def attend(socket: websockets.ServerConnection) -> None:
        with contextlib.suppress(FumehoodError):  # the browser has ended, and so does the connection
            root = checked((await devtools.call("Target.attachToBrowserTarget")).get("sessionId"), str)
            recorder.note("browser.script", state="connected")
            await _Client(browser, socket, root).run()
            recorder.note("browser.script", state="left")

    async def last() -> None:
        if not devtools.error:
            await ended.wait()

    def close(_: object) -> None:
        server.server.close()
        own.close()
        server.close()

    own = own_ports.listen(0, remedy="try again")
    port = own.getsockname()[1]
    try:
        server = await websockets.serve(
            attend,
            sock=own,
            process_request=admit,
            max_size=LARGEST_MESSAGE,
            compression=None,
            ping_interval=None,  # a script may sit in a debugger
            close_timeout=1,
            logger=QUIET,
        )
    except OSError as error:
        raise BrowserError(f"no port could be opened on 127.0.0.1: {error.strerror}; try again") from None
    devtools.listeners[path] = lambda *_: ended.set()  # no session has this name, so it hears only the end
    browser.background(last()).add_done_callback(close)
    recorder.note("browser.endpoint", port=port)
    return f"ws://127.0.0.1:{port}{path}"
