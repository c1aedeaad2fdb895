"""Who drives the browser: the agent, or for a while its owner, who may type what the agent must not learn."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any, Literal

import msgspec

from fumehood.browser.devtools import ProtocolError
from fumehood.browser.frames import Frame
from fumehood.browser.keys import Key
from fumehood.browser.tab import Tab
from fumehood.errors import BrowserError, UsageError
from fumehood.gateway.clock import Clock
from fumehood.record.masker import SHORTEST
from fumehood.record.recorder import Recorder

LEASE_SECONDS = 180  # a dashboard that was closed must not hold the agent for ever
_PAGE_SECONDS = 1.5  # a page that waits to navigate answers nothing
_SHORTEST_CODE = 4  # shorter than other secrets, so it needs a digit, or ordinary words would be masked
_LONGEST_TEXT = 10_000
_Pixels = Annotated[float, msgspec.Meta(ge=-100_000, le=100_000)]


class Input(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["down", "up", "move", "wheel", "key", "text"]
    x: _Pixels = 0
    y: _Pixels = 0
    down: _Pixels = 0
    clicks: Literal[1, 2, 3] = 1
    text: Annotated[str, msgspec.Meta(max_length=_LONGEST_TEXT)] = ""  # or a key's name


class Helm:
    def __init__(
        self,
        clock: Clock,
        recorder: Recorder,
        background: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._clock = clock
        self._recorder = recorder
        self._background = background
        self._latest: Tab | None = None
        self._free = asyncio.Event()
        self._free.set()
        self._calls = 0  # of the agent, under way
        self._keeps_content = recorder.content
        self._seen = 0.0  # when the owner last looked
        self._typed = ""  # since the last click, Enter or Tab
        self._hand = asyncio.Lock()

    @property
    def is_taken(self) -> bool:
        return not self._free.is_set()

    @property
    def tab(self) -> Tab | None:
        """The agent's latest; for the owner, the newest popup, since a sign-in may use one."""
        tabs = list(self._latest.browser.tabs.values()) if self._latest else []
        chosen = self._latest if self._latest in tabs else next(reversed(tabs), None)
        for tab in tabs if self.is_taken else ():
            chosen = tab if tab.opener is chosen else chosen
        return chosen

    async def wait(self) -> None:
        while self.is_taken:
            await self._free.wait()

    @contextlib.asynccontextmanager
    async def turn(self, tab: Tab) -> AsyncIterator[None]:
        """For each call of the agent's."""
        async with tab.turn:
            await self.wait()
            self._latest, self._calls = tab, self._calls + 1
            try:
                yield
            finally:
                self._calls -= 1

    def _open_tab(self) -> Tab:
        if tab := self.tab:
            return tab
        raise BrowserError("the browser has no page open")

    async def view(self) -> dict[str, object]:
        """For the owner's eyes, and never stored, so it may show a secret."""
        tab, picture, self._seen = self._open_tab(), None, time.monotonic()
        with contextlib.suppress(TimeoutError, BrowserError):
            async with asyncio.timeout(_PAGE_SECONDS):
                picture = await tab.picture(kind="jpeg")
        return {
            "picture": picture,
            "url": tab.url,
            "origin": tab.origin,
            "inside": tab.browser.authority.is_inside(tab.origin),
            "driver": "agent" if not self.is_taken else "changing" if self._calls else "owner",
        }

    def take(self) -> None:
        """An action that is under way ends first. The record keeps no content meanwhile, and time stands still."""
        self._open_tab()
        if not self.is_taken:
            self._recorder.commit("browser.takeover", state="taken")
            self._free.clear()
            self._seen, self._recorder.content = time.monotonic(), False
            self._clock.hold(True)
            self._background(self._lease()).add_done_callback(self._lease_ended)

    async def _lease(self) -> None:
        while self.is_taken and (left := self._seen + LEASE_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._free.wait(), left)
        if self.is_taken:
            await self.release("lapsed")

    def _lease_ended(self, lease: asyncio.Task[None]) -> None:
        if lease.cancelled():  # the sandbox has ended, which the waiting calls must learn
            self._let_go()

    async def release(self, state: str = "returned") -> None:
        async with self._hand:
            if self.is_taken:
                await self._end_entry()
                self._let_go()
                self._recorder.note("browser.takeover", state=state)

    def _let_go(self) -> None:
        self._conceal(self._typed)
        self._latest = self.tab or self._latest
        for tab in self._latest.browser.tabs.values() if self._latest else ():
            tab.events.clear()  # a console line or a failed request may quote what was typed
            tab.log.clear()
            tab.seen = None
            tab.tell("The owner has used the browser meanwhile, so the page may have changed")
        self._recorder.content = self._keeps_content
        self._clock.hold(False)
        self._free.set()

    async def drive(self, given: object) -> None:
        try:
            inputs = msgspec.convert(given, list[Input])
        except msgspec.ValidationError as error:
            raise UsageError(f"that is no input for a browser: {error}") from None
        async with self._hand:
            if not self.is_taken or self._calls:
                raise BrowserError("the agent is driving; take the browser over, and let its action end")
            for each in inputs:
                await (self._type if each.kind in ("key", "text") else self._point)(self._open_tab(), each)

    async def _point(self, tab: Tab, given: Input) -> None:
        if given.kind == "down":
            await self._end_entry()
        event: dict[str, Any] = {"button": "left", "clickCount": given.clicks}
        if given.kind == "wheel":
            event = {"deltaX": 0, "deltaY": given.down}
        kind = {"down": "Pressed", "up": "Released", "move": "Moved", "wheel": "Wheel"}[given.kind]
        await _send(tab, "Input.dispatchMouseEvent", type=f"mouse{kind}", x=given.x, y=given.y, **event)

    async def _type(self, tab: Tab, given: Input) -> None:
        key = Key.parse(given.text) if given.kind == "key" else None
        if key and key.uses_clipboard:
            raise UsageError("the sandbox's clipboard is the agent's too, so nothing is copied to it")
        events = key.events() if key else []
        text = events[0]["text"] if key else given.text
        if key and key.leaves_text_alone:
            await self._end_entry()
        elif text:
            await self._entrust(tab)
            self._typed += text
        elif key and key.name == "Backspace":
            self._typed = self._typed[:-1]
        for event in events:
            await _send(tab, "Input.dispatchKeyEvent", **event)
        if not key:
            await _send(tab, "Input.insertText", text=text)

    async def _entrust(self, tab: Tab) -> None:
        """Before each key, since a page may move the focus from box to box."""
        if not (focus := await _focus(tab)):
            raise BrowserError("the page is busy, so nothing was typed; click the field and try again")
        tab.browser.authority.owner_types(tab, focus[0].origin)
        if not tab.browser.masker:  # pictures are checked for secret fields only once there is a secret
            tab.browser.masker.add(os.urandom(16).hex())

    async def _end_entry(self) -> None:
        """Only whole entries are masked: masks of their beginnings would let the agent spell them out."""
        if self._typed and (tab := self.tab) and (focus := await _focus(tab)):
            self._conceal(focus[1])  # as the page has it, after the owner's edits and its own formatting
        self._conceal(self._typed)
        self._typed = ""

    def _conceal(self, text: str) -> None:
        shortest = _SHORTEST_CODE if any(map(str.isdigit, text)) else SHORTEST
        if self._latest and shortest <= len(text) <= _LONGEST_TEXT:
            self._latest.browser.masker.add(text)
            self._latest.browser.authority.typed.add(text)


async def _focus(tab: Tab) -> tuple[Frame, str] | None:
    """The frame and the value of the field that has the focus, which holds a secret from now on."""
    with contextlib.suppress(TimeoutError, BrowserError):
        async with asyncio.timeout(_PAGE_SECONDS):
            for frame in reversed(list(tab.frames.all.values())):
                with contextlib.suppress(ProtocolError):
                    if values := await frame.call(list[str], "entrust"):
                        return frame, values[0]
    return None


async def _send(tab: Tab, method: str, **params: Any) -> None:
    with contextlib.suppress(TimeoutError, BrowserError):  # it may have closed the page, or started a request
        async with asyncio.timeout(_PAGE_SECONDS):
            await tab.call(method, **params)
