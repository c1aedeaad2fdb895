"""The one way to a model: each request is masked, decided, budgeted, retried with a bound, and recorded."""

import asyncio
import copy
import dataclasses
import hashlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic_ai import exceptions as problems
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_jsonable_python

from fumehood.agents.choice import Choice, key_of
from fumehood.errors import ContextError, ModelError
from fumehood.record.masker import SHORTEST, Masker
from fumehood.text import one_line

if TYPE_CHECKING:
    from fumehood.agents.models import Mind

_ATTEMPTS = 4
_STRUCTURAL = ("kind", "type", "name", "state", "outcome", "reason", "cause", "schema", "usage")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_LONGEST_RECORDED = 20_000
_CHARACTERS_A_TOKEN = 3  # for a server that reports no usage


def masked(value: Any, masker: Masker) -> Any:
    """A copy of pydantic-ai's messages with all their text masked, whatever part holds it."""
    if isinstance(value, list | tuple):
        return type(value)(masked(item, masker) for item in value)
    if isinstance(value, dict):
        return {masker.value(key): masked(item, masker) for key, item in value.items()}
    if isinstance(value, bytes):
        return masker.data(value, same_length=True)
    if value is None or isinstance(value, str | int | float):
        return masker.value(value)
    if not (dataclasses.is_dataclass(value) and type(value).__module__.startswith("pydantic_ai.")):
        plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")  # a tool's own kind of result
        return value if (clean := masker.value(plain)) == plain else clean
    twin: Any = copy.copy(value)
    for field in dataclasses.fields(value):
        if not field.name.endswith(_STRUCTURAL):
            object.__setattr__(twin, field.name, masked(getattr(value, field.name), masker))
    return twin


def _pieces(message: ModelMessage) -> Iterator[object]:
    for part in message.parts:
        content = getattr(part, "content", None) or getattr(part, "args", "")
        yield from content if isinstance(content, list | tuple) else [content]


def _text(message: ModelMessage) -> str:
    return "\n".join(str(each) for each in _pieces(message) if not isinstance(each, BinaryContent))


def _media(messages: list[ModelMessage]) -> list[dict[str, object]]:
    return [
        {"type": each.media_type, "size": len(each.data), "sha256": hashlib.sha256(each.data).hexdigest()}
        for message in messages
        for each in _pieces(message)
        if isinstance(each, BinaryContent)
    ]


def _may_pass(error: Exception) -> bool:
    if isinstance(error, problems.ModelQuotaExceededError | problems.ModelRequestRejectedError):
        return False
    return not isinstance(error, problems.ModelHTTPError) or error.status_code in (408, 429, *range(500, 600))


def _cost(choice: Choice, reply: ModelResponse) -> float | None:
    try:
        return 0.0 if choice.local else float(reply.usage.cost or reply.cost().total_price)
    except LookupError, ValueError:
        return None


class Guarded(WrapperModel):
    def __init__(self, wrapped: Model, choice: Choice, mind: Mind) -> None:
        super().__init__(wrapped)
        self._choice = choice
        self._mind = mind
        self._key = Masker()  # servers quote a key that they refuse
        if len(key := key_of(choice.provider)) >= SHORTEST:
            self._key.add(key)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        mind, asked = self._mind, model_request_parameters
        if masker := mind.masker:
            messages = masked(messages, masker)
            asked = dataclasses.replace(
                asked,
                instruction_parts=masked(asked.instruction_parts, masker),
                function_tools=masked(asked.function_tools, masker),
            )
        settings = (model_settings or ModelSettings()).copy()
        if self._choice.provider != "ollama":
            settings["max_retries"] = 0  # the library's own would pass no decision
        for attempt in range(1, _ATTEMPTS + 1):
            await mind.permit()
            started = time.monotonic()
            try:
                reply = await self.wrapped.request(messages, settings, asked)
            except (problems.ModelAPIError, problems.UnexpectedModelBehavior) as error:
                await self._failed(error, attempt, messages)
            else:
                await self._count(messages, reply, time.monotonic() - started)
                break
        return reply

    async def _failed(self, error: Exception, attempt: int, messages: list[ModelMessage]) -> None:
        """Returns when it is time to try again."""
        said = one_line(self._key.text(self._mind.masker.text(str(error))), 400)
        await self._mind.note("model.error", attempt=attempt, error=said, media=_media(messages))
        if isinstance(error, problems.ModelContextWindowExceededError):
            raise ContextError(f"{self._choice}: {said}; use a model with a larger context") from None
        pause = getattr(error, "retry_after", None)
        pause = _FIRST_PAUSE * 2 ** (attempt - 1) if pause is None else pause
        if attempt == _ATTEMPTS or not _may_pass(error) or pause > _LONGEST_PAUSE:
            tries = f" after {attempt} tries" * (attempt > 1)
            remedy = "check its name, its key and its server, or choose another with --model"
            raise ModelError(f"{self._choice} failed{tries}: {said}; {remedy}") from None
        await asyncio.sleep(pause)

    async def _count(self, messages: list[ModelMessage], reply: ModelResponse, seconds: float) -> None:
        spent, cost, said = self._mind.spent, _cost(self._choice, reply), _text(reply)
        taken = reply.usage.input_tokens or sum(len(_text(each)) for each in messages) // _CHARACTERS_A_TOKEN
        given = reply.usage.output_tokens or len(said) // _CHARACTERS_A_TOKEN
        spent.add(taken, given, cost)
        await self._mind.note(
            "model.call",
            {"sent": _text(messages[-1])[:_LONGEST_RECORDED], "reply": said[:_LONGEST_RECORDED]},
            tokens_in=taken,
            tokens_out=given,
            cost=cost,
            seconds=round(seconds, 3),
            media=_media(messages),
        )

    def _unguarded(self, *_: object, **__: object) -> NoReturn:
        raise ModelError("only whole requests pass the gateway's decision; do not stream, count or compact")

    request_stream = count_tokens = compact_messages = _unguarded
