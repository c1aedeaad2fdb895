"""Counts the tokens of calls to a model, from the usage that their replies report."""

import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec.structs import replace

from fumehood.gateway.judge import Judge
from fumehood.policy.actions import Action, Spent

# Hanging up before the usage comes must not make a call free, so such a call is estimated.
_BYTES_PER_TOKEN = 4
_TOKENS_PER_SECOND = 100
_CACHED_SHARE = 0.1  # about what providers charge for input that they have cached
_ENDINGS = ("error", "response.failed", "response.incomplete", "response.completed")
_LARGEST_READ = 16 << 20


class _Holder(msgspec.Struct):
    usage: Any = None


class _Event(msgspec.Struct):
    """A whole reply, or one event of a stream."""

    type: Any = None
    usage: Any = None
    input_tokens: Any = None  # the answer to a request that only counts
    message: _Holder | str | None = None
    response: _Holder | str | None = None


_decode = msgspec.json.Decoder(_Event).decode


def _number(holder: object, *keys: str) -> int:
    values = [holder.get(key) for key in keys] if isinstance(holder, dict) else []
    return sum(value for value in values if isinstance(value, int) and value > 0)


def counted(usage: dict[str, Any]) -> int:
    """OpenAI's input includes what was cached, and Anthropic's does not."""
    total = _number(
        usage,
        "input_tokens",
        "prompt_tokens",
        "output_tokens",
        "completion_tokens",
        "cache_creation_input_tokens",
    )
    included = sum(
        _number(usage.get(f"{key}_tokens_details"), "cached_tokens") for key in ("input", "prompt")
    )
    total += round((included + _number(usage, "cache_read_input_tokens")) * _CACHED_SHARE) - included
    steps = usage.get("iterations") if isinstance(usage.get("iterations"), list) else None
    return max(
        total, sum(counted(step | {"iterations": None}) for step in steps or () if isinstance(step, dict))
    )


class _Call:
    def __init__(self, size: int) -> None:
        self.started = time.monotonic()
        self.charged = 0
        self.estimate = size // _BYTES_PER_TOKEN
        self.usage: dict[str, Any] = {}
        self.is_known = False


class Meter:
    """The calls of one request or one WebSocket. Answers are matched to them in order."""

    def __init__(self, judge: Judge, action: Action) -> None:
        self._judge = judge
        self._action = action
        self._budgets = [judge.job.state.spent.setdefault(key, Spent()) for key in ("", action.origin)]
        self._calls: deque[_Call] = deque()

    def begin(self, action: Action) -> None:
        """Decides once more, since other calls may have begun while this one waited for its connection."""
        if (decision := self._judge.preview(replace(action, under_way=False))).rule.endswith(".max_tokens"):
            raise self._judge.refusal(action, decision)
        self._open(len(action.payload.body) if action.payload else 0)

    def _open(self, size: int) -> None:
        self._calls.append(call := _Call(size))
        self._charge(call, call.estimate, calls=1)

    def _charge(self, call: _Call, tokens: int, calls: int = 0) -> None:
        for spent in self._budgets:
            spent.tokens += tokens - call.charged
            spent.calls += calls
        call.charged = tokens

    def _end(self) -> None:
        call = self._calls.popleft()
        unseen = 0 if call.is_known else round((time.monotonic() - call.started) * _TOKENS_PER_SECOND)
        self._charge(call, call.charged + unseen, calls=-1)
        if call.charged:
            self._judge.report("tokens", self._action, tokens=call.charged, estimated=not call.is_known)

    def close(self) -> None:
        while self._calls:
            self._end()

    def free(self) -> None:
        """The provider has turned the call down, or has only counted it."""
        if self._calls:
            self._calls[0].is_known = True
            self._charge(self._calls[0], 0)

    def _read(self, data: bytes | bytearray) -> bool:
        """Whether this is a call's last word."""
        try:
            event = _decode(data)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            return False
        holders = (event, event.message, event.response)
        usage = next(
            (each for holder in holders if isinstance(each := getattr(holder, "usage", 0), dict)), None
        )
        if not usage:
            if event.input_tokens is not None:
                self.free()
            return event.type in _ENDINGS
        if not self._calls:  # the server went on by itself
            self._open(0)
        call = self._calls[0]
        call.usage |= {
            key: value for key, value in usage.items() if value
        }  # later figures include earlier ones
        call.is_known = bool(event.type != "message_start")
        self._charge(call, counted(call.usage))
        return call.is_known

    def message(self, data: bytes | bytearray) -> None:
        """One from a WebSocket."""
        if self._read(data) and self._calls:
            self._end()

    async def reply(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Passes on a JSON document, or a stream of events. Not every provider says which it is."""
        held, is_document = bytearray(), None
        async for data in body:
            if len(held) < _LARGEST_READ:
                held += data
            if is_document is None and held.strip():
                is_document = held.lstrip().startswith(b"{")
            if not is_document and b"\n" in data:
                *lines, held = held.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and b'"usage"' in line:
                        self._read(line[5:])
            yield data
        self._read(held.removeprefix(b"data:"))
