"""The SDK's page. Each action returns what it changed."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from fumehood.errors import BrowserError, RefusedError, StaleError, UsageError, WaitTimeout
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.files import StrPath

if TYPE_CHECKING:
    from fumehood.browser.acting import Point
    from fumehood.browser.controls import Control
    from fumehood.browser.downloads import Download
    from fumehood.browser.frames import Frame
    from fumehood.browser.observation import Match, Observation
    from fumehood.browser.steps import Steps

_USUAL_CAP = 8000


class AsyncMouse(Bound):
    """By coordinates in the viewport, as in a screenshot. Nothing checks what lies there."""

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self._steps = steps

    async def _do(self, what: str, x: float, y: float, **more: Any) -> Observation:
        return await self._steps.act(
            f"mouse.{what}", lambda: self._steps.hands.mouse(what, (x, y), **more), x=x, y=y
        )

    @on_loop
    async def click(self, x: float, y: float, *, button: str = "left", count: int = 1) -> Observation:
        return await self._do("click", x, y, button=button, clicks=count)

    @on_loop
    async def move(self, x: float, y: float) -> Observation:
        return await self._do("move", x, y)

    @on_loop
    async def down(self, x: float, y: float, *, button: str = "left") -> Observation:
        return await self._do("down", x, y, button=button)

    @on_loop
    async def up(self, x: float, y: float, *, button: str = "left") -> Observation:
        return await self._do("up", x, y, button=button)

    @on_loop
    async def wheel(self, x: float, y: float, *, down: float = 0, right: float = 0) -> Observation:
        return await self._do("wheel", x, y, by=(right, down))


class AsyncPage(Bound):
    def __init__(self, steps: Steps, stage: Callable[[Sequence[StrPath]], Awaitable[list[str]]]) -> None:
        """`stage` copies files of the workspace into the browser's compartment."""
        super().__init__()
        self._steps = steps
        self._hands = steps.hands
        self._tab = steps.tab
        self._stage = stage
        self.mouse = AsyncMouse(steps)

    @property
    def url(self) -> str:
        return self._tab.url

    @property
    def status(self) -> int | None:
        """The HTTP status of the page's document."""
        return self._tab.status

    @on_loop
    async def goto(self, url: str, *, timeout: float = 30) -> Observation:
        return await self._steps.goto(url, timeout)

    @on_loop
    async def back(self) -> Observation:
        return await self._steps.act("back", self._steps.back)

    @on_loop
    async def observe(self, page: int = 1, *, cap: int | None = _USUAL_CAP) -> Observation:
        """What a person could see, as Markdown with refs. `cap` is in characters."""
        return await self._steps.observe(page, cap)

    @on_loop
    async def find(self, text: str, *, role: str | None = None, most: int = 20) -> list[Match]:
        """Searches the whole page, in any letter case. Controls and exact matches come first."""
        return await self._steps.find(text, role, most)

    @on_loop
    async def controls(self) -> list[Control]:
        """Every control of the page, with what tells it from the others."""
        return await self._steps.controls()

    @on_loop
    async def problems(self) -> list[str]:
        """The latest console errors, failed requests and dialogs."""
        return list(self._tab.log)

    @on_loop
    async def screenshot(self, *, full_page: bool = False) -> bytes:
        """A PNG. Refused while the page shows a secret."""
        if picture := await self._steps.run(
            "screenshot", lambda: self._tab.safe_picture(full_page=full_page, dots=True)
        ):
            return picture
        raise RefusedError("the page shows a secret, so it cannot be pictured; observe() masks it")

    @on_loop
    async def click(
        self, ref: str, *, button: str = "left", count: int = 1, accept: bool | str = False
    ) -> Observation:
        """`accept` answers a confirm() that this click opens with yes, or a prompt() with that text."""
        return await self._steps.act("click", lambda: self._hands.click(ref, button, count), accept, ref=ref)

    @on_loop
    async def fill(self, ref: str, text: str) -> Observation:
        """Replace a field's text. "{{NAME}}" types that secret, where the policy binds it."""
        return await self._steps.act("fill", lambda: self._hands.fill(ref, text), ref=ref, text=text)

    @on_loop
    async def type(self, text: str, ref: str | None = None) -> Observation:
        """Key by key, where the focus is or into `ref`."""
        return await self._steps.act("type", lambda: self._hands.type(text, ref), ref=ref, text=text)

    @on_loop
    async def select(self, ref: str, *options: str) -> Observation:
        """By label, or by value."""
        return await self._steps.act(
            "select", lambda: self._hands.select(ref, options), ref=ref, options=options
        )

    @on_loop
    async def check(self, ref: str, checked: bool = True) -> Observation:
        seen = await self._steps.act(
            "check", lambda: self._hands.check(ref, checked), ref=ref, checked=checked
        )
        with contextlib.suppress(StaleError):  # the page may answer by replacing it
            if await self._hands.is_checked(ref) != checked:
                raise BrowserError(
                    f"{ref} was clicked, and did not change; observe() shows the page as it is"
                )
        return seen

    @on_loop
    async def press(self, key: str, ref: str | None = None, *, accept: bool | str = False) -> Observation:
        """Such as "Enter" or "Control+a"."""
        from fumehood.browser.keys import Key

        return await self._steps.act(
            "press", lambda: self._hands.keys([Key.parse(key)], ref), accept, key=key, ref=ref
        )

    @on_loop
    async def hover(self, ref: str) -> Observation:
        return await self._steps.act("hover", lambda: self._hands.hover(ref), ref=ref)

    @on_loop
    async def scroll(self, ref: str | None = None, *, down: float = 0, right: float = 0) -> Observation:
        """By pixels, the page or the box around `ref`. With no distance: to `ref`, or down a screen."""
        down = down or (0 if ref or right else 650)
        return await self._steps.act(
            "scroll", lambda: self._hands.scroll(ref, right, down), ref=ref, down=down, right=right
        )

    @on_loop
    async def drag(self, source: str | Point, target: str | Point) -> Observation:
        """Each is a ref or a point."""
        return await self._steps.act(
            "drag", lambda: self._hands.drag(source, target), source=source, target=target
        )

    @on_loop
    async def upload(self, ref: str, *paths: StrPath) -> Observation:
        """Give a file input these files of the sandbox, and no others."""
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UsageError('give each file as an argument of its own: upload(ref, "a.txt", "b.txt")')
        names = [str(path) for path in paths]

        async def attach() -> Frame:
            frame = self._hands.frame_of(ref)
            await self._tab.browser.authority.permit("upload", self._tab, frame, files=names)
            return await self._hands.upload(ref, await self._stage(paths))

        return await self._steps.act("upload", attach, ref=ref, files=names)

    @on_loop
    async def download(self, ref: str, *, timeout: float = 300, accept: bool | str = False) -> Download:
        """Click, and wait for the file. It is kept with the run; `box.files.upload` brings it into the workspace."""
        from fumehood.browser.acting import check_seconds

        check_seconds(timeout)
        outcomes, clock = self._tab.browser.downloads.outcomes, self._tab.browser.clock
        before, deadline, frame = len(outcomes), clock.now() + timeout, self._hands.frame_of(ref)
        await self.click(ref, accept=accept)
        while len(outcomes) == before and clock.now() < deadline and await self._hands.is_busy(frame):
            pass  # the page is still making the file
        if not await self._tab.until(lambda: len(outcomes) > before, 2):
            raise BrowserError(f"{ref} started no download")
        ident = list(outcomes)[before]
        await self._tab.until(lambda: outcomes[ident], timeout)
        outcome = outcomes[ident] or WaitTimeout(f"the download did not finish within {timeout:g} s")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @on_loop
    async def wait(
        self, text: str | None = None, *, gone: str | None = None, url: str | None = None, timeout: float = 10
    ) -> Observation:
        """Until the page shows `text`, no longer shows `gone`, and its address contains `url`."""
        return await self._steps.wait(text, gone, url, timeout)

    @on_loop
    async def evaluate(self, script: str) -> Any:
        """A JavaScript expression's value, in the page's own world. It needs the script permission."""
        return await self._steps.run("evaluate", lambda: self._hands.evaluate(script), script=script)

    @on_loop
    async def read_clipboard(self) -> str:
        return str(await self._steps.run("read_clipboard", lambda: self._hands.clipboard(None)))

    @on_loop
    async def write_clipboard(self, text: str) -> None:
        if not isinstance(text, str):
            raise UsageError("give the clipboard text")
        await self._steps.run("write_clipboard", lambda: self._hands.clipboard(text), text=text)

    @on_loop
    async def close(self) -> None:
        await self._steps.close()
