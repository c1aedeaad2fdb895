"""Pictures of a run: the last, one for each failed step, and with `record` every step's, a video and a trace."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from fumehood.browser.tab import Tab
from fumehood.browser.trace import Step as Step
from fumehood.browser.trace import write_trace
from fumehood.browser.video import Still, write_video
from fumehood.errors import FumehoodError
from fumehood.record.recorder import Recorder

_PICTURE_SECONDS = 3
_MOST_PICTURES = 5000
_FRAME_SECONDS = 0.25  # each frame costs the page a screenshot, and two walks if the run has secrets
# These wait in memory until the run ends.
_MOST_FRAMES, _MOST_FRAME_BYTES, _MOST_STEPS = 3000, 64 << 20, 5000


async def _safe_picture(tab: Tab, kind: str) -> bytes | None:
    """A picture that cannot be had never fails a step."""
    if not tab.error:
        with contextlib.suppress(FumehoodError, TimeoutError, OSError):
            async with asyncio.timeout(_PICTURE_SECONDS):
                return await tab.safe_picture(kind=kind)
    return None


class Recording:
    def __init__(self, folder: Path, recorder: Recorder, *, every_step: bool) -> None:
        self._folder = folder
        self._recorder = recorder
        self._every_step = every_step and recorder.content
        self._count = 0
        self._steps: list[Step] = []
        self._stills: list[Still] = []
        self._results: dict[int, Still] = {}  # by step
        self._filming: dict[int, asyncio.Task[None]] = {}  # by step, since tabs act side by side
        self._room = _MOST_FRAME_BYTES
        self._full = False

    def keep(self, name: str, picture: bytes) -> str:
        if not self._recorder.content or self._count >= _MOST_PICTURES:
            return ""
        self._count += 1
        self._folder.mkdir(parents=True, exist_ok=True)
        (path := self._folder / f"{self._count:04}-{name}.png").write_bytes(picture)
        self._recorder.keep("browser.picture", len(picture), path=str(path))
        return str(path)

    async def _shoot(self, tab: Tab, name: str) -> str:
        if self._recorder.content and (picture := await _safe_picture(tab, "png")):
            with contextlib.suppress(OSError):
                return self.keep(name, picture)
        return ""

    async def _take_frame(self, tab: Tab, *, if_changed: bool = False) -> Still | None:
        webp = None if self._full else await _safe_picture(tab, "webp")
        if not webp or (if_changed and self._stills and self._stills[-1].webp == webp):
            return None
        self._full |= len(self._stills) >= _MOST_FRAMES or len(webp) > self._room
        if still := None if self._full else Still.parse(time.time(), webp):
            self._room -= len(webp)
            self._stills.append(still)
        return still

    async def _film(self, tab: Tab) -> None:
        while not (tab.error or self._full):
            await asyncio.sleep(_FRAME_SECONDS)
            await self._take_frame(tab, if_changed=True)

    def step_began(self, tab: Tab, step: Step) -> None:
        """Before the action touches the page."""
        self._full |= len(self._steps) >= _MOST_STEPS
        if self._every_step and len(self._steps) < _MOST_STEPS:
            self._steps.append(step)
            self._filming[step.number] = asyncio.create_task(self._film(tab))

    async def step_ended(self, tab: Tab, step: Step) -> None:
        if filming := self._filming.pop(step.number, None):
            filming.cancel()
            if still := await self._take_frame(tab):
                self._results[step.number] = still
        if step.error or self._every_step:
            step.picture = await self._shoot(tab, f"step-{step.number}" + "-failed" * bool(step.error))

    async def last_picture(self, tab: Tab) -> None:
        if self._every_step:
            await self._take_frame(tab, if_changed=True)
        await self._shoot(tab, "last")

    def write(self) -> None:
        """Blocks. Called however the run ends, once the browser has gone; events go straight to the recorder's log."""
        stills = self._stills[:]
        steps = [
            step if step.ended else replace(step, ended=time.time(), error="the run ended during this step")
            for step in self._steps
        ]
        if stills:
            self._save("browser.video", "video.webm", lambda to: write_video(to, stills), frames=len(stills))
        if steps:
            self._save(
                "browser.trace",
                "trace.zip",
                lambda to: write_trace(to, steps, stills, self._results),
                steps=len(steps),
            )

    def _save(self, event: str, name: str, write: Callable[[Path], None], **counts: int) -> None:
        """A full disk must not keep the run's record from being closed."""
        path, log = self._folder / name, self._recorder.log
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write(path)
            log.artifact_bytes += path.stat().st_size
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            log.add(event, reason=f"{name} could not be written: {error.strerror}")
        else:
            log.add(event, path=str(path), cut_short=self._full, **counts)
