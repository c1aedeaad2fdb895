"""Starts Chromium in its compartment, and carries its messages over a pipe."""

import contextlib
from collections.abc import Callable

from fumehood.browser.devtools import LARGEST_MESSAGE
from fumehood.errors import BrowserError
from fumehood.isolation.egress import PROXY_URL
from fumehood.isolation.guest import Guest, Spawned
from fumehood.text import one_line
from fumehood.wire import frames

VIEWPORT = (1280, 720)
_FEATURES_OFF = (
    "BackForwardCache",
    "PaintHolding",
    "DeferRendererTasksAfterInput",  # it would hold the page's tasks, and our read, until the next picture
    "RenderDocument",  # a new frame and compositor for each page of one site: a quarter of a small page's work
)
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--user-data-dir=/tmp/profile",
    f"--window-size={VIEWPORT[0]},{VIEWPORT[1]}",
    # Loopback goes to the gateway too, which joins it to the code compartment's.
    f"--proxy-server={PROXY_URL}",
    "--proxy-bypass-list=<-loopback>",
    "--site-per-process",  # or a page that breaks its renderer could read the frames of other sites
    f"--disable-features={','.join(_FEATURES_OFF)}",
    "--disable-background-timer-throttling",
    "--disable-renderer-backgrounding",
    "--disable-ipc-flooding-protection",
    "--allow-pre-commit-input",
    # With no mouse to find, `@media (hover: hover)` would fail, and menus that open on hover would stay shut.
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2,primaryPointerType=4,availablePointerTypes=4",
    "--disable-field-trial-config",  # or a build that is not Google's turns on features that are still on trial
    "--disable-smooth-scrolling",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-breakpad",
    "--no-first-run",
    "--no-pings",
    "--mute-audio",
    "--hide-scrollbars",
)


class Pipe:
    def __init__(self, spawned: Spawned, recent_limit: Callable[[], str]) -> None:
        assert spawned.side and spawned.stderr
        self._pipe, stderr = spawned.side, spawned.stderr
        self._recent_limit = recent_limit
        self._buffer = bytearray()
        self._complaints = b""
        self._spoke = False
        spawned.stdio.on_change = lambda: self._note(spawned.stdio.take())
        stderr.on_change = lambda: self._note(stderr.take())

    def _note(self, output: bytes) -> None:
        self._complaints = (self._complaints + output)[-2000:]

    async def send(self, message: bytes) -> None:
        await self._pipe.write(message + b"\0")

    async def receive(self) -> list[bytes]:
        with contextlib.suppress(OSError):
            while len(self._buffer) < LARGEST_MESSAGE and (data := await self._pipe.read()):
                *messages, rest = data.split(b"\0")
                if messages:
                    self._spoke, messages[0], self._buffer = (
                        True,
                        bytes(self._buffer + messages[0]),
                        bytearray(rest),
                    )
                    return messages
                self._buffer += rest
        if len(self._buffer) >= LARGEST_MESSAGE:
            raise BrowserError(
                f"the browser was ended for a message of over {LARGEST_MESSAGE >> 20} MiB; "
                "open a new page, and ask for less at a time"
            )
        said = self._complaints.decode(errors="replace").strip().rpartition("\n")[2]
        cause = self._recent_limit() or ("it crashed or was killed" if self._spoke else one_line(said, 300))
        raise BrowserError(
            f"the browser has ended: {cause}; {'open a new page' if self._spoke else 'run `fumehood doctor`'}"
        )


async def launch(
    guest: Guest, command: list[str], key_hash: str, recent_limit: Callable[[], str], *, cookies_by_port: bool
) -> Pipe:
    # Every TLS connection ends at the gateway, which has checked the real server's certificate.
    argv = [*command, *_FLAGS, f"--ignore-certificate-errors-spki-list={key_hash}"]
    argv += ["--enable-features=EnablePortBoundCookies"] * cookies_by_port
    try:
        return Pipe(await guest.spawn(argv, lambda _: None, flags=frames.SIDE), recent_limit)
    except OSError as error:
        raise BrowserError(f"Chromium could not start: {recent_limit() or error.strerror}") from None
