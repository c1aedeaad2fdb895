"""Scripted model servers, and package registries, that a sandbox reaches by their real names."""

import asyncio
import itertools
import json
import ssl
from typing import NamedTuple

from aiohttp import web

from support.servers import pipe

NAMES = [
    "api.anthropic.com",
    "api.openai.com",
    "chatgpt.com",
    "api2.cursor.sh",
    "pypi.org",
    "registry.npmjs.org",
]
USAGE = {"input_tokens": 1000, "output_tokens": 50}


class Heard(NamedTuple):
    host: str
    method: str
    path: str
    headers: dict
    call: dict | None


def _stream(events):
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


class Providers:
    """Each call that offers tools gets the next of `steps`: text, or a tool's name and its arguments."""

    def __init__(self, net):
        self.steps, self.heard, self.routes = [], [], {}
        self._ids = itertools.count()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        net.authority.issue_cert(*NAMES).configure_cert(tls)

        async def start(context):
            net.servers.append(
                server := await net.loop.create_server(web.Server(self._handle), "127.0.0.1", 0, ssl=context)
            )
            return server.sockets[0].getsockname()[1]

        secure = net.run(start(tls))
        self.url = f"http://127.0.0.1:{net.run(start(None))}"

        async def proxy(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", secure)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

        self.proxy = f"http://127.0.0.1:{net.raw(proxy)}"  # as a company's, it stands in for port 443

    @property
    def calls(self):
        return [each for each in self.heard if each.call]

    def _hear(self, request, call):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.heard.append(Heard(request.host, request.method, request.path, headers, call))

    async def _handle(self, request):
        body = await request.content.read() if request.can_read_body else b""
        call = json.loads(body) if body.startswith(b"{") else None
        self._hear(request, call)
        if (route := self.routes.get(request.path)) is not None:
            return (
                await route(request)
                if callable(route)
                else web.Response(body=route[1], content_type=route[0])
            )
        if request.path.endswith("/messages"):
            return _stream(self._message(call))
        if request.path.endswith("/responses"):
            return _stream(self._response(call)) if call else await self._socket(request)
        return web.json_response({}, status=404)

    async def _socket(self, request):
        socket = web.WebSocketResponse(max_msg_size=0)
        await socket.prepare(request)
        async for message in socket:
            self._hear(request, call := json.loads(message.data))
            for event in self._response(call):
                await socket.send_json(event)
        return socket

    def _step(self, is_turn):
        return self.steps.pop(0) if is_turn and self.steps else "Nothing more."

    def _message(self, call):
        step, number = self._step(call.get("tools")), next(self._ids)
        if isinstance(step, str):
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}
        else:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": step[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(step[1])}
        message = {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": call.get("model"),
            "content": [],
        }
        stop = {"stop_reason": "end_turn" if isinstance(step, str) else "tool_use"}
        return [
            {"type": "message_start", "message": message | {"usage": USAGE | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": {"output_tokens": USAGE["output_tokens"]}},
            {"type": "message_stop"},
        ]

    def _response(self, call):
        """A tool's arguments may be text, which makes it a free-form tool."""
        number, warming = next(self._ids), call.get("generate") is False
        is_turn = call.get("tools") or call.get("previous_response_id") or '"tools"' in json.dumps(call)
        step = self._step(is_turn and not warming and "format" not in call.get("text", {}))
        item, deltas = {"id": f"item_{number}", "status": "completed"}, []
        if isinstance(step, str):
            content = [{"type": "output_text", "text": step, "annotations": []}]
            item |= {"type": "message", "role": "assistant", "content": content}
            deltas = [
                {
                    "type": "response.output_text.delta",
                    "item_id": item["id"],
                    "output_index": 0,
                    "delta": step,
                }
            ]
        elif isinstance(step[1], str):
            item |= {
                "type": "custom_tool_call",
                "call_id": f"call_{number}",
                "name": step[0],
                "input": step[1],
            }
        else:
            item |= {
                "type": "function_call",
                "call_id": f"call_{number}",
                "name": step[0],
                "arguments": json.dumps(step[1]),
            }
        empty = {"content": []} if deltas else {}
        output = [
            {"type": "response.output_item.added", "output_index": 0, "item": item | empty},
            *deltas,
            {"type": "response.output_item.done", "output_index": 0, "item": item},
        ]
        response = {"id": f"resp_{number}", "created_at": 1, "model": call.get("model"), "usage": None}
        usage = USAGE | {"total_tokens": sum(USAGE.values())}
        return [
            {"type": "response.created", "response": response},
            *([] if warming else output),
            {"type": "response.completed", "response": response | {"usage": usage}},
        ]
