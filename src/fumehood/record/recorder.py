"""A live run's log, on the event loop: decides when events must reach the disk."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fumehood.errors import FumehoodError, LimitError, RecordError
from fumehood.record.log import Log
from fumehood.threads import offload

_BATCH_SECONDS = 0.02
MOST_BYTES = 2 << 30  # about five million requests
# Each puts a run's events where they outlive this machine, or raises RecordError. A fleet's node adds one.
copiers: list[Callable[[Log], Awaitable[None]]] = []


class Recorder:
    """A sandbox whose record cannot be written must not go on, so `on_failure` ends it."""

    def __init__(self, log: Log, *, content: bool, on_failure: Callable[[FumehoodError], None]) -> None:
        self.log = log
        self.content = content
        self._on_failure = on_failure
        self._timer: asyncio.TimerHandle | None = None
        self._detached = False

    def note(self, event: str, /, **fields: Any) -> None:
        """Stored within moments, in one transaction with its neighbours."""
        if self._detached:
            return
        self.log.add(event, **fields)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._flush_quietly)

    def keep(self, event: str, kept: int, /, **fields: Any) -> None:
        """For a file of `kept` bytes that now lies with the run."""
        self.log.artifact_bytes += kept
        self.note(event, **fields)

    def commit(self, event: str, /, **fields: Any) -> None:
        """Stored before this returns: it survives the death of this process."""
        if self._detached:
            raise RecordError("the run has ended")
        self.log.add(event, **fields)
        self.flush()

    async def commit_to_disk(self, event: str, /, **fields: Any) -> None:
        """For an action with consequences outside: it survives a power cut."""
        self.commit(event, **fields)
        await offload(self.log.store.database.sync)
        try:
            for copy in copiers:
                await copy(self.log)
        except RecordError as error:
            self._on_failure(error)
            raise

    def detach(self) -> None:
        """The log, with whatever still waits in it, passes to whoever closes the run."""
        self._detached = True

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._detached:
            return
        try:
            self.log.commit()
        except RecordError as error:
            self._on_failure(error)
            raise
        if self.log.size > MOST_BYTES:
            self._on_failure(LimitError("the run's record passed its limit of 2GiB", "record"))

    def _flush_quietly(self) -> None:
        try:
            self.flush()
        except RecordError:
            return  # `on_failure` has it
