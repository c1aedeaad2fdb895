"""What a call to a model asks its provider to do beyond answering. Each such thing is a way out.

It reads Anthropic's Messages, and OpenAI's Responses and Chat Completions.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

URL_INPUTS, MCP, WEB_SEARCH = "url_inputs", "mcp", "web_search"

# Tools that the client runs, or that reach nothing. A type that is not known here counts as the provider's.
_HARMLESS = frozenset(
    [
        "function",
        "custom",
        "namespace",
        "local_shell",
        "apply_patch",
        "computer",
        "computer_use",
        "computer_toolset",
        "bash",
        "text_editor",
        "memory",
        "tool_search",
        "tool_search_tool_regex",
        "tool_search_tool_bm25",
        "programmatic_tool_calling",
        "advisor",
        "clock",
        "wait",
    ]
)
_BY_SETTING = {
    "mcpservers": MCP,
    "websearchoptions": WEB_SEARCH,
    "plugins": "plugins",
    "container": "code_execution",
    "background": "background",  # its tokens would be spent where they cannot be counted
}
# These hold the client's own data, such as a tool's schema or arguments, which no provider acts on.
_OWN_DATA = re.compile(
    r"inputschema|outputschema|inputexamples|parameters|schema|arguments|.*metadata(passthrough)?"
)
_LINK = re.compile(r".*ur[li]s?")
_SEARCHING_MODEL = re.compile(r"search|:online", re.IGNORECASE)
_WEB_TYPE = re.compile(r"web_(search|fetch)|url_citation")


def provider_work(call: dict[str, Any]) -> frozenset[str]:
    """By the names that `provider_may` takes."""
    found = set(_within(call))
    for key, value in call.items():
        name = _plain(key)
        if name in _BY_SETTING and value not in (None, False, []):
            found.add(_BY_SETTING[name])
        elif name == "prompt" and isinstance(value, dict):  # it can bring tools that we do not see
            found.add("stored_prompt")
        elif name in ("model", "models") and _SEARCHING_MODEL.search(str(value)):
            found.add(WEB_SEARCH)
    return frozenset(found)


@functools.lru_cache(maxsize=1024)
def _short_plain(key: str) -> str:
    return re.sub(r"[\s._-]", "", key.upper().casefold())


def _plain(key: str) -> str:
    """One spelling for the keys that some server takes for the same. No API has a long one."""
    return _short_plain(key[:100])


def _types(node: dict[str, Any]) -> list[str]:
    return [str(value) for key, value in node.items() if _plain(key) == "type" and value is not None]


def _tool(tool: object) -> Iterator[str]:
    if not isinstance(tool, dict):
        if not isinstance(tool, str):  # a name alone defines nothing
            yield "unknown_tool"
        return
    kinds = _types(tool)
    if not kinds and "name" not in tool:
        yield "unknown_tool"
    for kind in kinds:
        kind = re.sub(r"(_preview)?(_[0-9_]+)?\Z", "", kind[:64])
        is_local = kind == "shell" and tool.get("environment") == {"type": "local"}
        if kind not in _HARMLESS and not is_local:
            yield MCP if kind == "mcp_toolset" else kind


def _is_link(value: object) -> bool:
    return any(
        isinstance(each, str) and each and not each.startswith("data:")
        for each in (value if isinstance(value, list) else [value])
    )


def _within(call: dict[str, Any]) -> Iterator[str]:
    """Tools and links count at any depth: a conversation can add tools, and a tool's result can hold a picture."""
    waiting: list[tuple[Any, str]] = [(call, URL_INPUTS)]
    while waiting:
        node, links = waiting.pop()
        if isinstance(node, list):
            waiting += [(item, links) for item in node if isinstance(item, dict | list)]
            continue
        kind = "" if node is call else str(node.get("type"))
        if earlier := _WEB_TYPE.match(kind):  # the links in an earlier search's results belong to it
            links = f"web_{earlier[1] or 'search'}"
        for key, value in node.items():
            name = _plain(key)
            if _OWN_DATA.fullmatch(name) or (name == "input" and kind.endswith("tool_use")):
                continue
            if (name == "tools" and value) or (name == "definition" and isinstance(value, dict)):
                for tool in value if isinstance(value, list) else [value]:
                    yield from _tool(tool)
            if name in ("serverurl", "connectorid") and value:
                yield MCP
            elif (_LINK.fullmatch(name) and _is_link(value)) or (
                name == "filedata" and "://" in str(value)[:99]
            ):
                yield links
            if isinstance(value, dict | list):
                waiting.append((value, MCP if name == "mcpservers" else links))
