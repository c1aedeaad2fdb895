"""Calls, which outlive the requests that carry them, so that one sent again does not run again.

A client sends a lost call again under a new id. It is known by its tool and arguments, for as long as the
first one's reply has not been delivered.
"""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fumehood.errors import UsageError
from fumehood.workflows.tools import Reply

_MOST_RUNNING = 64
_MOST_KEPT, _KEPT_SECONDS = 256, 900
# Over HTTP a broken stream is also how a client cancels. One that means to send again does so at once.
GRACE_SECONDS = 3.0
_STOPPED = "The call was stopped when its stream broke, and may have had part of its effect."


def fingerprint(name: str, arguments: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()


class Call:
    def __init__(self, key: str, work: Callable[[Call], Awaitable[Reply]]) -> None:
        self.key = key
        self.ticket = os.urandom(16).hex()  # names it in the state that a client sends back with answers
        self.names: set[str] = set()  # what its requests were called, where that is unique
        self.status = ""
        self.owed = False  # until its reply is delivered, the same call would be asking for it
        self.delivered = False
        self.resent = False
        self.rounds = 0
        self.asked: set[str] = set()  # approvals that were put to its client
        self.ended_at = float("inf")
        self._waiters = 0
        self._grace: asyncio.TimerHandle | None = None
        self.task = asyncio.ensure_future(work(self))
        self.task.add_done_callback(self._ended)

    def _ended(self, _: object) -> None:
        self.ended_at = time.monotonic()

    def tell(self, status: str) -> None:
        self.status = status

    def join(self) -> None:
        self._waiters += 1
        if self._grace:
            self._grace.cancel()

    def leave(self, stop_after: float | None = None) -> None:
        self._waiters -= 1
        if stop_after is not None and not self._waiters:
            self._grace = asyncio.get_running_loop().call_later(stop_after, self.task.cancel)

    def reply(self) -> Reply:
        return Reply(_STOPPED, failed=True) if self.task.cancelled() else self.task.result()


class Calls:
    def __init__(self) -> None:
        self._calls: list[Call] = []

    def start(self, key: str, work: Callable[[Call], Awaitable[Reply]]) -> Call:
        if sum(not each.task.done() for each in self._calls) >= _MOST_RUNNING:
            raise UsageError(f"{_MOST_RUNNING} calls are running; wait for one to end")
        self._calls.append(call := Call(key, work))
        return call

    def forget(self, call: Call) -> None:
        self._calls = [each for each in self._calls if each is not call]

    def _with(self, key: str) -> list[Call]:
        """Past the limit, delivered replies go first."""
        oldest = time.monotonic() - _KEPT_SECONDS
        ended = sorted(
            (each for each in self._calls if each.task.done()), key=lambda each: not each.delivered
        )
        dropped = set(ended[:-_MOST_KEPT])
        self._calls = [each for each in self._calls if each not in dropped and each.ended_at > oldest]
        return [each for each in self._calls if each.key == key]

    def named(self, key: str, name: str) -> Call | None:
        return next((each for each in self._with(key) if name in (each.ticket, *each.names)), None)

    def owed(self, key: str) -> Call | None:
        return next((each for each in self._with(key) if each.owed and not each.delivered), None)

    async def close(self) -> None:
        for each in self._calls:
            each.task.cancel()
        await asyncio.gather(*(each.task for each in self._calls), return_exceptions=True)
