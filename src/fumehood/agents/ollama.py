"""Ollama's own chat protocol. Its OpenAI-style one cannot set the context size, and cuts a long prompt silently."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import httpx2
import msgspec
from pydantic_ai import messages as m
from pydantic_ai.exceptions import (
    ModelConnectionError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    ModelInvalidResponseError,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from fumehood.agents.choice import Choice
from fumehood.errors import ModelError

_MOST_CHARACTERS_A_TOKEN = 6  # so that only a prompt which cannot fit is refused unsent


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str = ""
    tool_calls: list[_Call] = []


class _Reply(msgspec.Struct):
    message: _Message
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0


def _from_user(content: str | Sequence[m.UserContent]) -> dict[str, Any]:
    texts, images = [], []
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, str | m.TextContent):
            texts.append(item if isinstance(item, str) else item.content)
        elif isinstance(item, m.BinaryContent) and item.is_image:
            images.append(base64.b64encode(item.data).decode())
        elif not isinstance(item, m.CachePoint):
            raise ModelError("Ollama takes text and images only; have other media turned into text")
    return {"role": "user", "content": "\n\n".join(texts)} | ({"images": images} if images else {})


def _turns(message: m.ModelMessage) -> Iterator[dict[str, Any]]:
    if isinstance(message, m.ModelResponse):
        calls = [
            {"function": {"name": each.tool_name, "arguments": each.args_as_dict()}}
            for each in message.tool_calls
        ]
        yield {"role": "assistant", "content": message.text or "", "tool_calls": calls}
        return
    for part in message.parts:
        if isinstance(part, m.SystemPromptPart):
            yield {"role": "system", "content": part.content}
        elif isinstance(part, m.UserPromptPart):
            yield _from_user(part.content)
        elif isinstance(part, m.ToolReturnPart):
            text, files = part.model_response_str_and_user_content()
            yield {"role": "tool", "tool_name": part.tool_name, "content": text}
            yield from [_from_user(files)] if files else ()


class OllamaModel(Model):
    def __init__(self, choice: Choice, client: httpx2.AsyncClient, context: int) -> None:
        super().__init__(profile=ModelProfile(supports_json_schema_output=True))
        self._choice = choice
        self._client = client
        self._context = context

    @property
    def model_name(self) -> str:
        return self._choice.model

    @property
    def system(self) -> str:
        return "ollama"

    def _body(
        self, messages: list[m.ModelMessage], settings: ModelSettings, asked: ModelRequestParameters
    ) -> dict[str, Any]:
        instructions = "\n\n".join(
            each.content for each in self._get_instruction_parts(messages, asked) or ()
        )
        turns = [{"role": "system", "content": instructions}] if instructions else []
        turns += [turn for message in messages for turn in _turns(message)]
        if sum(len(turn["content"]) for turn in turns) > self._context * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long()
        tools = [
            {"name": each.name, "description": each.description, "parameters": each.parameters_json_schema}
            for each in (*asked.function_tools, *asked.output_tools)
        ]
        most = settings.get("max_tokens", self._context // 2)
        return {
            "model": self.model_name,
            "messages": turns,
            "tools": [{"type": "function", "function": each} for each in tools],
            "options": {"num_ctx": self._context, "num_predict": most, "temperature": 0},
            **dict.fromkeys(("stream", "think", "truncate", "shift"), False),
        } | ({"format": asked.output_object.json_schema} if asked.output_object else {})

    def _too_long(self) -> ModelContextWindowExceededError:
        return ModelContextWindowExceededError(
            self.model_name, f"the prompt does not fit its context of {self._context:,} tokens"
        )

    async def request(
        self,
        messages: list[m.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> m.ModelResponse:
        settings, asked = self.prepare_request(model_settings, model_request_parameters)
        reply = await self._chat(self._body(messages, settings or {}, asked))
        if reply.prompt_eval_count >= self._context - 1:  # an older Ollama cuts whatever it is told
            raise self._too_long()
        parts: list[m.ModelResponsePart] = (
            [m.TextPart(reply.message.content)] if reply.message.content else []
        )
        parts += [
            m.ToolCallPart(each.function.name, each.function.arguments) for each in reply.message.tool_calls
        ]
        return m.ModelResponse(
            parts,
            usage=RequestUsage(input_tokens=reply.prompt_eval_count, output_tokens=reply.eval_count),
            model_name=self.model_name,
            provider_name="ollama",
            finish_reason="length" if reply.done_reason == "length" else "stop",
        )

    async def _chat(self, body: dict[str, Any]) -> _Reply:
        try:
            reply = await self._client.post(f"{self._choice.url}/api/chat", json=body)
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=_Reply)
        except httpx2.HTTPError as error:
            raise ModelConnectionError(self.model_name, str(error) or "no answer") from None
        except msgspec.DecodeError as error:
            raise ModelInvalidResponseError(self.model_name, str(error)) from None
        if reply.status_code == 400 and "context" in reply.text:
            raise self._too_long()
        raise ModelHTTPError(reply.status_code, self.model_name, reply.text, headers=reply.headers)
