"""The actions. Each returns the frame in which to wait for its effects."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from fumehood.browser.devtools import ProtocolError, checked
from fumehood.browser.frames import Frame, Unready
from fumehood.browser.keys import Key
from fumehood.browser.reading import Reader
from fumehood.browser.tab import Tab
from fumehood.errors import BrowserError, RefusedError, StaleError, UsageError
from fumehood.policy.services import REFERENCE
from fumehood.text import one_line

Point = tuple[float, float]
_PATIENCE_SECONDS = 1  # for an overlay to fade or a button to be enabled
_DRAG_STEPS = 8
_BUTTONS = {"left": 1, "right": 2, "middle": 4}


class Facts(msgspec.Struct):
    """What the page's side of an action reports."""

    point: Point = (0, 0)
    multiple: bool = False
    dotted: str = ""  # what the password field with the focus holds
    checked: bool = False
    is_card: bool = False
    holds_secret: bool = False
    has_focus: bool = False
    type: str = ""


def check_point(point: Sequence[float]) -> Point:
    if (
        not isinstance(point, Sequence)
        or len(point) != 2
        or not all(isinstance(each, int | float) and abs(each) < 1e6 for each in point)
    ):
        raise UsageError(f"{point!r} is not a point; give x and y in pixels")
    return point[0], point[1]


def check_text(text: str) -> None:
    if not isinstance(text, str) or re.search(r"[\ud800-\udfff]", text):
        raise UsageError("give valid text")


def check_seconds(seconds: float) -> None:
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise UsageError(f"timeout is a number of seconds, not {one_line(repr(seconds))}")


class Hands:
    def __init__(self, tab: Tab) -> None:
        self._tab = tab
        self._authority = tab.browser.authority
        self._held = 0  # mouse buttons

    def frame_of(self, ref: str) -> Frame:
        if not isinstance(ref, str) or not re.fullmatch(r"(f[0-9]+)?e[0-9]+", ref):
            raise UsageError(
                f"{one_line(repr(ref))} is not a ref; take one such as e12 from observe() or find()"
            )
        self._tab.check()
        return self._tab.frames.of(ref)

    async def _patiently[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Only checks are repeated. Nothing has been done to the page when one fails."""
        deadline, pause = asyncio.get_running_loop().time() + _PATIENCE_SECONDS, 0.01
        while True:
            try:
                return await attempt()
            except ProtocolError:
                raise StaleError(
                    "the page has moved on, so that ref is stale. Observe the page again"
                ) from None
            except Unready as problem:
                if problem.kind == "secret":
                    raise RefusedError(f"{problem}, so the secret was not typed") from None
                if (
                    problem.kind not in ("covered", "disabled")
                    or asyncio.get_running_loop().time() > deadline
                ):
                    raise
            await asyncio.sleep(pause := pause * 1.5)

    async def _ask(self, frame: Frame, method: str, *arguments: object) -> Facts:
        return await self._patiently(lambda: frame.call(Facts, method, *arguments))

    async def to_top(self, frame: Frame, point: Point, pressing: bool | None) -> Point:
        """With `pressing` None it only converts; otherwise it scrolls and checks each frame on the way."""
        while frame.parent:
            point, frame = (
                (await frame.parent.call(Facts, "through", frame.id, point, pressing)).point,
                frame.parent,
            )
        return point

    async def _aim(self, ref: str, *, pressing: bool) -> tuple[Frame, Facts]:
        frame = self.frame_of(ref)
        if self._held:  # going there is then a drag
            await self._guard_legible_secret()

        async def attempt() -> Facts:
            facts = await frame.call(Facts, "aim", ref, pressing)
            facts.point = await self.to_top(frame, facts.point, pressing)
            return facts

        try:
            return frame, await self._patiently(attempt)
        except BrowserError:
            await self._disarm(frame)
            raise

    async def _disarm(self, frame: Frame | None) -> None:
        while frame:
            with contextlib.suppress(BrowserError):
                await frame.call(str, "settle", 0)
            frame = frame.parent

    def _mouse(
        self, kind: str, point: Point, button: str = "none", **more: Any
    ) -> asyncio.Future[dict[str, Any]]:
        if kind in ("mousePressed", "mouseReleased"):
            self._held = (
                self._held | _BUTTONS[button] if kind == "mousePressed" else self._held & ~_BUTTONS[button]
            )
        elif self._held & 1:
            button = "left"
        event = {"type": kind, "x": point[0], "y": point[1], "button": button, "buttons": self._held, **more}
        event["force"] = (
            0.5 if self._held else 0
        )  # a real mouse's `pressure`; drawing tools ignore a stroke of none
        return self._tab.devtools.send("Input.dispatchMouseEvent", self._tab.session, **event)

    async def _delivered(self, sent: asyncio.Future[dict[str, Any]]) -> None:
        sent.add_done_callback(lambda _: self._tab.poke())
        if not await self._tab.until(sent.done, 30):
            raise BrowserError("the page did not take the input within 30 s; open a new one")

    async def _press_at(self, point: Point, button: str, clicks: int) -> None:
        if button not in _BUTTONS or clicks not in (1, 2, 3):
            raise UsageError('button is "left", "right" or "middle", and count is 1, 2 or 3')
        if clicks > 1:
            await self._guard_legible_secret()
        # Sent together: a move alone would wait for the next picture.
        last = self._mouse("mouseMoved", point)
        for count in range(1, clicks + 1):
            self._mouse("mousePressed", point, button, clickCount=count)
            last = self._mouse("mouseReleased", point, button, clickCount=count)
        await self._delivered(last)

    async def _permit_button(self, button: str) -> None:
        if button == "middle":  # on Linux it pastes
            await self._authority.permit("clipboard", self._tab, self._tab.frames.main)

    async def _guard_legible_secret(self) -> None:
        """A part of a secret, once selected and moved or edited, is one that the masker would not know."""
        if (typed := self._authority.typed) and (await Reader(self._tab.frames, typed).read()).shows_secret:
            raise RefusedError(
                "the page shows a secret, so text cannot be selected, dragged or typed key by key; "
                "use click(), fill(), Enter or Tab"
            )

    async def click(self, ref: str, button: str = "left", clicks: int = 1) -> Frame:
        await self._permit_button(button)
        await self._authority.before_submitting(self._tab)
        frame, facts = await self._aim(ref, pressing=True)
        try:
            await self._press_at(facts.point, button, clicks)
        finally:
            await self._disarm(frame.parent)
        return frame

    async def is_checked(self, ref: str) -> bool:
        return (await self._ask(self.frame_of(ref), "checkable", ref)).checked

    async def check(self, ref: str, checked: bool) -> Frame:
        return self.frame_of(ref) if await self.is_checked(ref) == checked else await self.click(ref)

    async def is_busy(self, frame: Frame) -> bool:
        """Whether what the last action started is still going on, after a short wait."""
        with contextlib.suppress(ProtocolError):
            return not (await frame.call(str, "settle", 100)).endswith("finished")
        return False

    async def hover(self, ref: str) -> Frame:
        frame, facts = await self._aim(ref, pressing=False)
        await self._delivered(self._mouse("mouseMoved", facts.point))
        return frame

    async def fill(self, ref: str, text: str) -> Frame:
        check_text(text)
        frame, secret = self.frame_of(ref), None
        if name := self._authority.secret_named(text):
            kind = (await self._ask(frame, "field", ref)).type
            text, secret = await self._authority.release(
                name, self._tab, frame, is_password=kind == "password"
            )
        elif re.fullmatch(REFERENCE, text) and (await self._ask(frame, "field", ref)).type == "password":
            raise UsageError(f"the policy has no secret {one_line(text)}; check its name")
        facts = await self._ask(frame, "fill", ref, text, secret)
        frame.takes_payment |= facts.is_card
        return frame

    async def select(self, ref: str, options: Sequence[str]) -> Frame:
        frame = self.frame_of(ref)
        for option in options:
            check_text(option)
        await self._ask(frame, "select", ref, options)
        return frame

    async def _focus(self, ref: str | None) -> tuple[Frame, Facts]:
        if ref is not None:
            frame = self.frame_of(ref)
            return frame, await self._ask(frame, "focus", ref)
        found = self._tab.frames.main, Facts()
        for frame in list(self._tab.frames.all.values()):
            with contextlib.suppress(ProtocolError):
                facts = await frame.call(Facts, "focus", None)
                found = (frame, facts) if facts.has_focus else found
        return found

    async def keys(self, keys: Sequence[Key], ref: str | None) -> Frame:
        await self._authority.before_submitting(self._tab)
        frame = self._tab.frames.main
        for number, key in enumerate(keys):
            if number == 0 or keys[number - 1].may_move_focus:
                frame, facts = await self._focus(ref if number == 0 else None)
                frame.takes_payment |= facts.is_card
                if not key.leaves_text_alone and not facts.holds_secret:
                    await self._guard_legible_secret()
            # An edited secret is one that the masker would no longer know.
            holds_secret = facts.holds_secret or self._authority.typed.finds(facts.dotted.encode())
            if holds_secret and not key.leaves_text_alone:
                raise RefusedError(
                    "that field holds a secret, so it takes only Enter, Tab and Escape; fill() replaces it"
                )
            if key.uses_clipboard:
                await self._authority.permit("clipboard", self._tab, frame)
            sent = [
                self._tab.devtools.send("Input.dispatchKeyEvent", self._tab.session, **event)
                for event in key.events()
            ]
            await self._delivered(sent[-1])
        return frame

    async def type(self, text: str, ref: str | None) -> Frame:
        check_text(text)
        if re.search(REFERENCE, text) and self._authority.secret_named(text):
            raise UsageError("a secret is typed with fill(ref, ...), which checks the field")
        return await self.keys([Key.parse(letter) for letter in re.sub("\r\n?", "\n", text)], ref)

    async def scroll(self, ref: str | None, right: float, down: float) -> Frame:
        frame = self._tab.frames.main if ref is None else self.frame_of(ref)
        await self._ask(frame, "scroll", ref, *check_point((right, down)))
        return frame

    async def _point_of(self, place: str | Point) -> Point:
        return (
            (await self._aim(place, pressing=False))[1].point
            if isinstance(place, str)
            else check_point(place)
        )

    async def drag(self, source: str | Point, target: str | Point) -> Frame:
        """Both kinds: a page that follows the mouse itself, and one that uses the browser's drag and drop."""
        tab, carried = self._tab, []
        await self._guard_legible_secret()
        await self._point_of(target)  # so that a stale target is known before anything is picked up
        start = await self._point_of(source)
        tab.on_event = lambda _, name, params: (
            carried.append(params["data"]) if name == "Input.dragIntercepted" else None
        )
        await tab.call("Input.setInterceptDrags", enabled=True)
        await self._begin()
        self._mouse("mouseMoved", start)
        self._mouse("mousePressed", start, "left", clickCount=1)
        end = start
        try:
            goal = await self._point_of(target)
            for step in range(1, _DRAG_STEPS + 1):
                end = (
                    start[0] + (goal[0] - start[0]) * step / _DRAG_STEPS,
                    start[1] + (goal[1] - start[1]) * step / _DRAG_STEPS,
                )
                await self._delivered(self._mouse("mouseMoved", end))
            for kind in ("dragEnter", "dragOver", "drop") if carried else ():
                await tab.call("Input.dispatchDragEvent", type=kind, x=end[0], y=end[1], data=carried[0])
        finally:
            tab.on_event = None
            tab.devtools.send("Input.setInterceptDrags", tab.session, enabled=False)
            await self._delivered(self._mouse("mouseReleased", end, "left", clickCount=1))
        return self.frame_of(source) if isinstance(source, str) else tab.frames.main

    async def _begin(self) -> Frame:
        with contextlib.suppress(ProtocolError):
            await self._tab.frames.main.call(object, "begin")
        return self._tab.frames.main

    async def mouse(
        self, what: str, point: Point, button: str = "left", clicks: int = 1, by: Point = (0, 0)
    ) -> Frame:
        point = check_point(point)
        await self._permit_button(button)
        await self._authority.before_submitting(self._tab)
        if what == "down" or self._held:
            await self._guard_legible_secret()
        frame = await self._begin()
        if what == "click" or button not in _BUTTONS:
            await self._press_at(point, button, clicks)
            return frame
        last = self._mouse("mouseMoved", point)
        if what == "wheel":
            last = self._mouse("mouseWheel", point, deltaX=check_point(by)[0], deltaY=by[1])
        elif what != "move":
            last = self._mouse(
                "mousePressed" if what == "down" else "mouseReleased", point, button, clickCount=1
            )
        await self._delivered(last)
        return await self.scroll(None, 0, 0) if what == "wheel" else frame

    async def upload(self, ref: str, paths: Sequence[str]) -> Frame:
        """`paths` are in the browser's compartment. The ref is a file input, or what opens one."""
        tab, frame = self._tab, self.frame_of(ref)
        if (field := await self._ask(frame, "field", ref)).type == "file":
            found = await tab.devtools.call(
                "Runtime.evaluate",
                frame.session,
                expression=f"fumehood.fileInput('{ref}')",
                uniqueContextId=frame.context,
            )
            node = {"objectId": checked(found.get("result"), dict[str, Any]).get("objectId")}
        else:
            opened: list[dict[str, Any]] = []
            tab.on_event = lambda _, name, params: (
                opened.append(params) if name == "Page.fileChooserOpened" else None
            )
            try:
                await self.click(ref)
                if not await tab.until(lambda: opened, 2) or opened[0].get("frameId") != frame.id:
                    raise BrowserError(
                        f"{ref} opened no file chooser; name the file input, or the button that opens it"
                    )
            finally:
                tab.on_event = None
            node = {"backendNodeId": opened[0].get("backendNodeId")}
            field.multiple = opened[0].get("mode") == "selectMultiple"
        if len(paths) > 1 and not field.multiple:
            raise UsageError(f"{ref} takes one file, so none was given to it")
        await tab.devtools.call("DOM.setFileInputFiles", frame.session, files=list(paths), **node)
        return frame

    async def clipboard(self, text: str | None) -> Any:
        """The compartment's own clipboard, which is not the host's. Reads it for None."""
        tab, origin = self._tab, self._tab.frames.main.origin
        await self._authority.permit("clipboard", tab, tab.frames.main)
        if not await self._run("isSecureContext", tab.frames.main.context):
            raise BrowserError("a page has a clipboard only by HTTPS or at localhost; open it that way")
        permission = {"name": "clipboard-read" if text is None else "clipboard-write"}
        grant = {"permission": permission, "setting": "granted", "origin": origin, **tab.browser.context}
        await tab.devtools.call("Browser.setPermission", **grant)
        try:
            call = "readText()" if text is None else f"writeText({msgspec.json.encode(text).decode()})"
            return await self._run(f"navigator.clipboard.{call}", tab.frames.main.context)
        finally:
            tab.devtools.send("Browser.resetPermissions", **tab.browser.context)

    async def evaluate(self, script: str) -> Any:
        check_text(script)
        frame = self._tab.frames.main
        context, origin = frame.page_context, frame.origin
        await self._authority.permit("script", self._tab, frame, script=script)
        if frame.origin != origin:
            raise StaleError("the page has moved to another origin, so nothing was run")
        await self._begin()
        return await self._run(script, context)

    async def _run(self, script: str, context: str | None) -> Any:
        tab = self._tab
        reply = await tab.call(
            "Runtime.evaluate",
            expression=script,
            uniqueContextId=context,
            awaitPromise=True,
            returnByValue=True,
            userGesture=True,
        )
        if details := reply.get("exceptionDetails"):
            said = str(details.get("exception", {}).get("description", details.get("text")))
            raise BrowserError(f"the script failed: {one_line(tab.browser.masker.text(said), 500)}")
        result = checked(reply.get("result"), dict[str, Any])
        # NaN, the infinities, -0 and big integers come as text, since JSON has no form for them.
        return tab.browser.masker.value(result.get("value", result.get("unserializableValue")))
