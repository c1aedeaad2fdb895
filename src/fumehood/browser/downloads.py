"""Downloads: permitted, limited in size, typed by content, scanned, and kept with the run."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import BrowserError, FumehoodError, RefusedError, SecretError
from fumehood.gateway.commands import HostCommands
from fumehood.isolation.guest import Guest
from fumehood.policy.browsing import BrowserRules
from fumehood.record.recorder import Recorder
from fumehood.threads import offload

if TYPE_CHECKING:
    from fumehood.browser.browser import Browser
    from fumehood.browser.tab import Tab

FOLDER = "/tmp/downloads"  # in the browser's compartment
_MOST_DOWNLOADS = 1000


class Download(msgspec.Struct, frozen=True):
    name: str
    path: str  # on the host, with the run
    url: str
    size: int
    type: str  # by its content, not by its name or its server's word
    sha256: str


def _safe_name(name: str) -> str:
    return (
        re.sub(r"[^\w.() +-]", "_", name).lstrip(".- ").encode()[-200:].decode(errors="ignore") or "download"
    )


def _type_of(path: Path) -> str:
    import filetype

    with path.open("rb") as file:
        start = file.read(8192)
    if known := filetype.guess_mime(start):
        return str(known)
    return (
        "application/octet-stream"
        if b"\0" in start
        else "text/html"
        if re.match(rb"(?i)\s*<(!doctype html|html)", start)
        else "text/plain"
    )


class Downloads:
    def __init__(
        self, rules: BrowserRules, room: int, folder: Path, commands: HostCommands, recorder: Recorder
    ) -> None:
        """`room` is for all of them together."""
        self.outcomes: dict[str, Download | BrowserError | RefusedError | None] = {}  # None while under way
        self._rules = rules
        self._room = room
        self._folder = folder
        self._commands = commands
        self._recorder = recorder
        self._endings: dict[str, asyncio.Future[str]] = {}

    @property
    def kept(self) -> list[Download]:
        return [each for each in self.outcomes.values() if isinstance(each, Download)]

    @property
    def under_way(self) -> bool:
        return bool(self._endings)

    def hear(
        self,
        browser: Browser,
        tab: Tab | None,
        name: str,
        params: dict[str, Any],
        guest: Guest | None,
        background: Callable[..., Any],
    ) -> None:
        ident = params["guid"]
        if name == "Browser.downloadWillBegin":
            if (
                tab is None
                or guest is None
                or ident in self.outcomes  # Chromium tries a refused one again
                or len(self.outcomes) >= _MOST_DOWNLOADS
                or not re.fullmatch(r"[0-9a-f-]{36}", ident)
            ):
                browser.devtools.send("Browser.cancelDownload", guid=ident, **browser.context)
                return
            self._endings[ident] = asyncio.get_running_loop().create_future()
            self.outcomes[ident] = None
            background(self._take(browser, tab, guest, params, len(self.outcomes)))
        elif (ending := self._endings.get(ident)) and not ending.done():
            if max(params["receivedBytes"], params["totalBytes"]) > min(self._rules.max_download, self._room):
                ending.set_result(self._too_large())
            elif params["state"] != "inProgress":
                ending.set_result("" if params["state"] == "completed" else "it broke off")

    def _too_large(self) -> str:
        most = self._rules.max_download
        return f"it is over max_download of {most} under [browser], or all downloads are over the disk limit"

    async def _take(
        self, browser: Browser, tab: Tab, guest: Guest, began: dict[str, Any], number: int
    ) -> None:
        masker, ident, url = browser.masker, began["guid"], str(began.get("url"))
        name = _safe_name(masker.text(str(began.get("suggestedFilename"))))
        path, frame = self._folder / str(number) / name, tab.frames.all.get(began.get("frameId", ""))
        try:
            origin = "/".join(url.removeprefix("blob:").split("/")[:3]) if not url.startswith("data:") else ""
            await browser.authority.permit("download", tab, frame, origin, name=name)
            if problem := await self._endings[ident]:
                raise BrowserError(problem)
            download = await self._fetch(guest, ident, path, masker.text(url)[:2048])
            self.outcomes[ident] = download
            self._room -= download.size
            self._recorder.keep("download", download.size, **msgspec.structs.asdict(download))
            tab.tell(f"Downloaded {name}: {download.type}, {download.size:,} bytes")
        except (FumehoodError, OSError) as error:
            path.unlink(missing_ok=True)
            browser.devtools.send("Browser.cancelDownload", guid=ident, **browser.context)
            tab.tell(reason := f"The download of {name} was not kept: {error}")
            self._recorder.note("download.refused", name=name, reason=reason)
            self.outcomes[ident] = (RefusedError if isinstance(error, RefusedError) else BrowserError)(reason)
        finally:
            del self._endings[ident]
            tab.poke()
        with contextlib.suppress(OSError, FumehoodError):
            await guest.remove(f"{FOLDER}/{ident}")

    async def _fetch(self, guest: Guest, ident: str, path: Path, url: str) -> Download:
        path.parent.mkdir(parents=True)
        digest, size = hashlib.sha256(), 0
        with path.open("xb") as file:
            async with contextlib.aclosing(guest.read(f"{FOLDER}/{ident}")) as chunks:
                async for chunk in chunks:
                    if (size := size + len(chunk)) > min(self._rules.max_download, self._room):
                        raise BrowserError(self._too_large())
                    digest.update(chunk)
                    await offload(file.write, chunk)
        if self._rules.scanner:
            try:
                await offload(self._commands.run, self._rules.scanner, str(path))
            except SecretError as error:
                raise BrowserError(f"the scanner did not pass it ({str(error).partition(';')[0]})") from None
        return Download(path.name, str(path), url, size, await offload(_type_of, path), digest.hexdigest())
