"""Pictures of a run: the last one, one for each failed step, and with `record` one for every step."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from fumehood.browser.tab import Tab
from fumehood.errors import FumehoodError
from fumehood.record.recorder import Recorder

_PICTURE_SECONDS = 3
_MOST_PICTURES = 5000


class Step(msgspec.Struct):
    """One action. Its text is masked."""

    number: int
    action: str
    arguments: dict[str, object]
    started: float  # as time.time() gives it
    ended: float = 0
    url: str = ""
    error: str = ""
    picture: str = ""  # a path, or nothing while a secret was on the page


class Recording:
    def __init__(self, folder: Path, recorder: Recorder, *, every_step: bool) -> None:
        self._folder = folder
        self._recorder = recorder
        self._every_step = every_step
        self._count = 0

    def keep(self, name: str, picture: bytes) -> str:
        if not self._recorder.content or self._count >= _MOST_PICTURES:
            return ""
        self._count += 1
        self._folder.mkdir(parents=True, exist_ok=True)
        (path := self._folder / f"{self._count:04}-{name}.png").write_bytes(picture)
        self._recorder.keep("browser.picture", len(picture), path=str(path))
        return str(path)

    async def _shoot(self, tab: Tab, name: str) -> str:
        if self._recorder.content and not tab.error:
            with contextlib.suppress(FumehoodError, TimeoutError, OSError):
                async with asyncio.timeout(_PICTURE_SECONDS):
                    if picture := await tab.safe_picture():
                        return self.keep(name, picture)
        return ""

    def step_began(self, tab: Tab, step: Step) -> None:
        """Before the action touches the page."""

    async def step_ended(self, tab: Tab, step: Step) -> None:
        if step.error or self._every_step:
            step.picture = await self._shoot(tab, f"step-{step.number}" + "-failed" * bool(step.error))

    async def last_picture(self, tab: Tab) -> None:
        await self._shoot(tab, "last")

    def write(self) -> None:
        """Blocks. Called however the run ends, once the browser has gone; events go straight to the recorder's log."""
