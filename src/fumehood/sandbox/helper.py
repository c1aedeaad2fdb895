"""One of the guest's modules as a process of its own, which answers questions. See guest/serving.py."""

import asyncio
import contextlib

import msgspec

from fumehood.errors import FumehoodError, LookupFailed, UsageError, WaitTimeout
from fumehood.isolation.backend import OWN_FILES
from fumehood.policy.sections import CommandLimits
from fumehood.sandbox.process import AsyncProcess
from fumehood.sandbox.session import Session
from fumehood.text import one_line
from fumehood.wire import frames

_LARGEST_REPLY = 16 << 20
_PATIENCE = 300  # the longest step is the first walk through the workspace
_ERRORS: dict[str, type[FumehoodError]] = {"usage": UsageError, "timeout": WaitTimeout}


class _Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw()
    kind: str = ""
    message: str = ""


class GuestHelper:
    def __init__(self, session: Session, module: str, **setup: object) -> None:
        self.starts = 0
        self._session = session
        self._module = module
        self._setup = setup
        self._process: AsyncProcess | None = None
        self._turn = asyncio.Lock()

    async def ask[T](
        self, method: str, kind: type[T], patience: float = _PATIENCE, /, **arguments: object
    ) -> T:
        request = msgspec.json.encode([method, arguments]) + b"\n"
        await self._turn.acquire()
        # A caller who gives up leaves the exchange to finish, so that the index or the server is kept.
        exchange = asyncio.create_task(self._exchange(request, patience))
        exchange.add_done_callback(self._finished)
        line, masker = await asyncio.shield(exchange), self._session.masker
        try:
            reply = msgspec.json.decode(line, type=_Reply)
            if reply.kind:
                raise _ERRORS.get(reply.kind, LookupFailed)(one_line(masker.text(reply.message), 1000))
            result = msgspec.json.decode(reply.result, type=kind)
            return msgspec.convert(masker.value(msgspec.to_builtins(result)), kind) if masker else result
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            self._stop()
            raise LookupFailed(
                f"the {self._module} inside gave no proper answer; ask again for a new one"
            ) from None

    def _finished(self, exchange: asyncio.Task[bytearray]) -> None:
        self._turn.release()
        if not exchange.cancelled():
            exchange.exception()

    def _stop(self) -> None:
        if self._process:
            self._process._stop()
        self._process = None

    async def _exchange(self, request: bytes, patience: float) -> bytearray:
        try:
            async with self._session.clock.timeout(patience):
                # Whatever runs inside may have ended it since the last question.
                if self._process and (reply := await _send(self._process, request)):
                    return reply
                process = await self._start()
                if reply := await _send(process, msgspec.json.encode(self._setup) + b"\n" + request):
                    return reply
                ended = await process.wait()
        except TimeoutError:
            self._stop()
            raise WaitTimeout(f"the {self._module} inside does not answer; ask again for a new one") from None
        self._session.check()
        cause = ended.message or ended.stderr.strip().rpartition("\n")[2] or f"exit code {ended.exit_code}"
        raise LookupFailed(
            f"the {self._module} inside has ended: {one_line(cause, 400)}; ask again for a new one"
        )

    async def _start(self) -> AsyncProcess:
        self._stop()
        code = f"import sys; sys.path.append('{OWN_FILES}'); import fumehood.guest.{self._module} as it; it.main()"
        argv = [*self._session.machine.python, "-I", "-S", "-X", "utf8", "-c", code]
        self._process = await self._session.spawn(argv, CommandLimits(), flags=frames.SIDE)
        self.starts += 1
        return self._process


async def _send(process: AsyncProcess, request: bytes) -> bytearray | None:
    """None if the process has gone."""
    reply = bytearray()
    if process._outcome is None and (side := process._spawned and process._spawned.side):
        with contextlib.suppress(OSError):
            await side.write(request)
            while data := await side.read():
                reply += data
                if reply.endswith(b"\n") or len(reply) > _LARGEST_REPLY:
                    return reply
    return None
