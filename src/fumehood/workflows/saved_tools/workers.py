"""A browser page that keeps Workers for us, wherever it is open, and what a Worker may say."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any

import msgspec

from fumehood.policy.payload import is_shallow
from fumehood.policy.saved_tools import LARGEST_OUTPUT

DELETING = True  # the second layer; tests take it away to show that the first holds alone
CALLS_AT_ONCE = 8
LONGEST_MESSAGE = LARGEST_OUTPUT + 1024
MOST_MESSAGES = 100_000
MOST_LEVELS = 100  # of JSON, which the masker and the record walk by recursion
_MOST_UNREAD = 2 * LONGEST_MESSAGE
FRAME_SCRIPT = (
    "onmessage = ({ source, data, ports }) => { if (source !== parent) return; onmessage = null; "
    "self.worker = new Worker(URL.createObjectURL(new Blob([data], { type: 'text/javascript' }))); "
    "self.worker.postMessage(0, [...ports]); }"
)


class _Said(msgspec.Struct, tag=str.lower):
    pass


class Ready(_Said):
    pass


class Overflow(_Said):
    pass


class Log(_Said):
    text: str


class Done(_Said):
    value: Any = None


class Failed(_Said):
    error: str


class Call(_Said):
    id: int
    service: Any = None
    operation: Any = None
    options: Any = None


class Fetch(_Said):
    id: int
    url: str
    more: bool = False


class Tool(_Said):
    id: int
    name: Any = None
    args: Any = None


Said = Ready | Overflow | Log | Done | Failed | Call | Fetch | Tool
_decode = msgspec.json.Decoder(Said).decode


class _Envelope(msgspec.Struct):
    worker: int
    text: str


class PageLost(Exception):
    """The tab was closed, or its browser has ended."""


def source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def hash_of(text: str) -> str:
    """As a content policy names an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def frame_policy(*more_scripts: str) -> str:
    """No source of script has an address, so not even an import can make a connection."""
    scripts = " ".join(map(hash_of, (FRAME_SCRIPT, *more_scripts)))
    closed = "default-src 'none'; base-uri 'none'; form-action 'none'"
    return f"{closed}; script-src {scripts} 'unsafe-eval'; worker-src blob:"


@functools.cache
def host_script() -> str:
    """An expression: a function that takes `send`, and gives the page's keeper of Workers."""
    frame = f'<meta http-equiv="Content-Security-Policy" content="{frame_policy()}"><script>{FRAME_SCRIPT}</script>'
    settings = {
        "frame": frame,
        "worker": source("worker.js"),
        "longest": LONGEST_MESSAGE,
        "mostMessages": MOST_MESSAGES,
    }
    literal = msgspec.json.encode(settings).decode().replace("<", "\\u003c")
    return f"((send) => {{\n{source('host.js')}\nreturn host(send, {literal});\n}})"


class Worker:
    def __init__(self, send: Callable[[str], None]) -> None:
        self._send = send
        self._heard: asyncio.Queue[str | None] = asyncio.Queue()
        self._unread = 0

    def hear(self, text: str | None) -> None:
        """None says that its page has gone."""
        self._unread += len(text or "")
        self._heard.put_nowait(text if self._unread <= _MOST_UNREAD else '{"type": "overflow"}')

    async def next(self) -> Said:
        if (text := await self._heard.get()) is None:
            raise PageLost
        self._unread -= len(text)
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            said: Said = _decode(text)
            if all(is_shallow(each, MOST_LEVELS) for each in msgspec.structs.astuple(said)):
                return said
        return Failed(f"the tool gave a value that is not plain JSON of at most {MOST_LEVELS} levels")

    def answer(self, **fields: object) -> None:
        self._send(msgspec.json.encode(fields).decode())


class WorkerPage:
    def __init__(self, place: str, send: Callable[[str], object], close: Callable[[], object]) -> None:
        self.place = place  # "sandbox" or "page"
        self.workers: dict[int, Worker] = {}
        self.is_lost = False
        self._send = send
        self._close = close
        self._numbers = itertools.count(1)

    def hear(self, message: str | bytes) -> None:
        try:
            envelope = msgspec.json.decode(message, type=_Envelope)
        except ValueError, RecursionError:
            return self.lose()
        if worker := self.workers.get(envelope.worker):
            worker.hear(envelope.text)
        return None

    def lose(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            for worker in self.workers.values():
                worker.hear(None)
            self._close()

    def _tell(self, worker: int, text: str = "", label: str = "") -> None:
        if not self.is_lost:
            self._send(msgspec.json.encode({"worker": worker, "text": text, "label": label}).decode())

    @contextlib.contextmanager
    def worker(self, label: str, code: str, args: object) -> Iterator[Worker]:
        """A fresh one, which is heard no more once the block ends."""
        if self.is_lost:
            raise PageLost
        number = next(self._numbers)
        worker = self.workers[number] = Worker(functools.partial(self._tell, number))
        start = {"code": code, "args": args, "atOnce": CALLS_AT_ONCE, "deleting": DELETING}
        try:
            self._tell(number, msgspec.json.encode(start).decode(), label)
            yield worker
        finally:
            del self.workers[number]
            self._tell(number)
