"""A loopback server that speaks each provider's real protocol. Only what the model says is scripted.

    model.use("anthropic")               # sets the variables, and returns the name for --model
    model.script = lambda asked: {...}   # or model.says(reply, reply, ...)

A reply is a dict (the structured answer), a str (plain text), a Call of a tool, or a Fault.
"""

import asyncio
import json
import re
from typing import NamedTuple

import pytest
from aiohttp import web

KEY = "dummy-model-key-3c1f"
NAMES = {
    "ollama": "ollama/tiny",
    "anthropic": "anthropic/claude-sonnet-5-6",
    "openai": "openai/gpt-6.2-sol",
    "compatible": "openai/tiny",
    "google": "google/gemini-3.8-flash",
    "openrouter": "openrouter/vendor/tiny",
}
TOKENS_IN, TOKENS_OUT = 100, 10


class Call(NamedTuple):
    name: str
    arguments: dict


class Fault(NamedTuple):
    status: int
    body: str = '{"error": {"message": "scripted"}}'
    wait: float = 0  # before answering


def _texts(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


class Asked(NamedTuple):
    protocol: str
    body: dict
    headers: dict

    @property
    def turns(self):
        return self.body.get("messages") or self.body.get("contents") or self.body["input"]

    @property
    def text(self):
        """All of the conversation."""
        return "\n".join(_texts(self.turns))

    @property
    def last(self):
        return "\n".join(_texts(self.turns[-1]))

    @property
    def tools(self):
        listed = [
            each for tool in self.body.get("tools") or () for each in tool.get("functionDeclarations", [tool])
        ]
        return [each.get("function", each)["name"] for each in listed]

    def ref(self, name):
        """Of the control on the page whose name starts so, or None."""
        found = re.search(rf"\[{re.escape(name)}[^\]]*\]\(((?:f\d+)?e\d+)", self.last, re.IGNORECASE)
        return found and found[1]


def _ollama(asked, text, call):
    calls = [{"function": {"name": call.name, "arguments": call.arguments}}] if call else []
    message = {"role": "assistant", "content": text, "tool_calls": calls}
    counts = {"prompt_eval_count": TOKENS_IN, "eval_count": TOKENS_OUT}
    return {"model": asked.body["model"], "message": message, "done": True, "done_reason": "stop"} | counts


def _chat(asked, text, call):
    message = {"role": "assistant", "content": text or None}
    if call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        message["tool_calls"] = [{"id": f"call_{len(asked.turns)}", "type": "function", "function": function}]
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1790000000,
        "model": asked.body["model"],
        "provider": "Vendor",
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}],
        "usage": {
            "prompt_tokens": TOKENS_IN,
            "completion_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }


def _responses(asked, text, call):
    item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    if call:
        item = {
            "type": "function_call",
            "call_id": "call_1",
            "name": call.name,
            "arguments": json.dumps(call.arguments),
        }
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1790000000,
        "status": "completed",
        "model": asked.body["model"],
        "output": [item | {"id": "item_1", "status": "completed"}],
        "usage": {
            "input_tokens": TOKENS_IN,
            "output_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }


def _anthropic(asked, text, call):
    block = {"type": "text", "text": text}
    if call:
        block = {
            "type": "tool_use",
            "id": f"toolu_{len(asked.turns)}",
            "name": call.name,
            "input": call.arguments,
        }
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": asked.body["model"],
        "content": [block],
        "stop_reason": "tool_use" if call else "end_turn",
        "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
    }


def _anthropic_events(whole):
    (block,) = whole["content"]
    if block["type"] == "text":
        empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty, delta = (
            block | {"input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
        )
    events = {
        "message_start": {"message": whole | {"content": [], "stop_reason": None}},
        "content_block_start": {"index": 0, "content_block": empty},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]},
        "message_stop": {},
    }
    text = "".join(
        f"event: {kind}\ndata: {json.dumps(rest | {'type': kind})}\n\n" for kind, rest in events.items()
    )
    return web.Response(text=text, content_type="text/event-stream")


def _google(_, text, call):
    part = {"functionCall": {"name": call.name, "args": call.arguments}} if call else {"text": text}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": TOKENS_IN, "candidatesTokenCount": TOKENS_OUT},
        "modelVersion": "gemini-3.8-flash",
    }


_PROTOCOLS = {
    "/api/chat": ("ollama", _ollama),
    "/v1/chat/completions": ("chat", _chat),
    "/v1/responses": ("responses", _responses),
    "/v1/messages": ("anthropic", _anthropic),
    "/v1beta/models/gemini-3.8-flash:generateContent": ("google", _google),
}


class Model:
    def __init__(self, site, patch):
        self.site, self._patch = site, patch
        self.url = f"http://127.0.0.1:{site.port}"
        self.asked = []
        self.script = lambda asked: Fault(400)
        # What Ollama says of each model that it has.
        self.installed = {
            "tiny": {
                "capabilities": ["completion", "tools", "vision"],
                "model_info": {"llama.context_length": 8192},
            }
        }
        site.routes |= dict.fromkeys(_PROTOCOLS, self._answer) | {
            "/api/tags": self._tags,
            "/api/show": self._show,
        }

    def use(self, provider="ollama"):
        variables = {
            "ollama": {"OLLAMA_HOST": f"127.0.0.1:{self.site.port}"},
            "anthropic": {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": KEY},
            "openai": {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": KEY},
            "compatible": {"OPENAI_BASE_URL": f"{self.url}/v1"},
            "google": {"GOOGLE_GEMINI_BASE_URL": self.url, "GOOGLE_API_KEY": KEY},
            "openrouter": {"OPENROUTER_BASE_URL": f"{self.url}/v1", "OPENROUTER_API_KEY": KEY},
        }
        for name, value in variables[provider].items():
            self._patch.setenv(name, value)
        return NAMES[provider]

    def says(self, *replies):
        """In turn, and the last one ever after. A function is called with what was asked."""
        left = list(replies)

        def script(asked):
            reply = left.pop(0) if len(left) > 1 else left[0]
            return reply(asked) if callable(reply) else reply

        self.script = script

    @property
    def received(self):
        """Every byte of every request's body."""
        return b"\n".join(each.body for each in self.site.seen)

    async def _tags(self, _):
        return web.json_response({"models": [{"name": name} for name in self.installed]})

    async def _show(self, _):
        shown = self.installed.get(json.loads(self.site.seen[-1].body)["model"])
        return web.json_response(shown or {"error": "model not found"}, status=200 if shown else 404)

    async def _answer(self, request):
        protocol, wrap = _PROTOCOLS[request.path]
        self.asked.append(
            asked := Asked(protocol, json.loads(self.site.seen[-1].body), dict(request.headers))
        )
        reply = self.script(asked)
        if isinstance(reply, Fault):
            await asyncio.sleep(reply.wait)
            headers = {"Retry-After": "0", "Content-Type": "application/json"}
            return web.Response(status=reply.status, text=reply.body, headers=headers)
        if isinstance(reply, dict):
            output = next((name for name in asked.tools if name.startswith("final_result")), None)
            reply = Call(output, reply) if output else json.dumps(reply)
        whole = wrap(asked, *(("", reply) if isinstance(reply, Call) else (reply, None)))
        streamed = protocol == "anthropic" and asked.body.get("stream")
        return _anthropic_events(whole) if streamed else web.json_response(whole)


@pytest.fixture(scope="session")
def _model_site(_network):
    return _network.site("localhost", "http")


@pytest.fixture
def model(net, _model_site, monkeypatch):
    """No variable points to it until `use`."""
    return Model(_model_site, monkeypatch)
