"""The owner's host tools, for code inside: `from fumehood_tools import send_note; send_note(text="hi")`.

Runs on the project's own Python (3.8 or newer).
"""

from __future__ import annotations

import http.client
import json
from typing import Any, Callable

_HOST = "tools.fumehood.internal"


class ToolError(Exception):
    """The call was refused, its arguments did not fit, or the tool failed."""


def _request(method: str, path: str, body: str | None = None) -> Any:
    connection = http.client.HTTPConnection(_HOST)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        text = reply.read().decode()
    finally:
        connection.close()
    if reply.status != 200:
        raise ToolError(json.loads(text)["error"] if text.startswith("{") else text.strip())
    return json.loads(text)


def describe() -> Any:
    """Each tool's description, and the JSON schema of its arguments."""
    return _request("GET", "/")


def call(name: str, /, **arguments: Any) -> Any:
    return _request("POST", f"/{name}", json.dumps(arguments))["result"]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def tool(*unnamed: Any, **arguments: Any) -> Any:
        if unnamed:
            raise TypeError(f"the tool {name} takes its arguments by name; describe() lists them")
        return call(name, **arguments)

    return tool
