"""The supervisor's event loop."""

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Loop:
    """Calls back when a descriptor is ready. One that is both read and written is duplicated first."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, callback: Callable[[], None], *, write: bool = False) -> None:
        if fd not in self._callbacks:
            self._poller.register(fd, select.EPOLLOUT if write else select.EPOLLIN)
        self._callbacks[fd] = callback

    def forget(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._poller.unregister(fd)

    def later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + seconds, callback))
        self._timers.sort(key=lambda timer: timer[0])

    def turn(self) -> None:
        for fd, _ in self._poller.poll(
            max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
        ):
            if callback := self._callbacks.get(fd):
                callback()
        while self._timers and self._timers[0][0] <= time.monotonic():
            self._timers.pop(0)[1]()
