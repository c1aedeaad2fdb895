"""A sandbox's time, which stands still while a request waits for its owner."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

_LEAST_SECONDS = 0.02


class Clock:
    def __init__(self) -> None:
        self._lost = 0.0
        self._is_held = False
        self._paused_at: float | None = None

    def now(self) -> float:
        return (self._paused_at or time.monotonic()) - self._lost

    def hold(self, held: bool) -> None:
        """For a sandbox that waits in a pool."""
        self._is_held = held
        self.pause(held)

    def pause(self, paused: bool) -> None:
        paused = paused or self._is_held
        if paused and self._paused_at is None:
            self._paused_at = time.monotonic()
        elif not paused and self._paused_at is not None:
            self._lost += time.monotonic() - self._paused_at
            self._paused_at = None

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as limit:
            timer = Timer(self, seconds, lambda: limit.reschedule(0)) if seconds is not None else None
            try:
                yield
            finally:
                if timer:
                    timer.cancel()


class Timer:
    def __init__(self, clock: Clock, seconds: float, callback: Callable[[], object]) -> None:
        self._clock = clock
        self._due = clock.now() + seconds
        self._callback = callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if (left := self._due - self._clock.now()) > 0:
            self._handle = asyncio.get_running_loop().call_later(max(left, _LEAST_SECONDS), self._check)
        else:
            self._callback()

    def cancel(self) -> None:
        self._handle.cancel()
