"""The one way in which data leaves for the page."""

from typing import Any

import msgspec
from starlette.responses import Response

from fumehood.text import harmless


def _harmless(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {_harmless(key): _harmless(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_harmless(item) for item in value]
    return harmless(value) if isinstance(value, str) else value


class Reply(Response):
    """JSON in which direction marks and control codes are spelled out, so that text cannot pose as other text."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(_harmless(content))
