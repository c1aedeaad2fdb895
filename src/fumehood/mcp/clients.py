"""Each client's set-up: this server, and none of the client's own tools, which work outside the sandbox."""

import json
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import tomlkit

TOKEN_VARIABLE = "FUMEHOOD_MCP_TOKEN"
_CALL_SECONDS = 24 * 3600  # a command has its own time limit, and the client's should not come first
_CODEX_FEATURES = (
    "shell_tool", "unified_exec", "view_image", "browser_use", "computer_use", "apps", "plugins",
    "image_generation",
)  # fmt: skip


class Launch(NamedTuple):
    """A command with the variables that it needs; or else the URL of a server that the owner starts."""

    argv: list[str]
    variables: list[str]
    url: str = ""


class Piece(NamedTuple):
    advice: str
    text: str


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _entry(launch: Launch, reference: str) -> dict[str, Any]:
    """`reference` is how this client writes a variable's value."""
    if launch.url:
        return {"url": launch.url, "headers": {"Authorization": f"Bearer {reference % TOKEN_VARIABLE}"}}
    return {"command": launch.argv[0], "args": launch.argv[1:]}


def _claude(launch: Launch) -> list[Piece]:
    """Flags, since settings can only deny tools by name, and each release brings new ones."""
    servers = {
        "mcpServers": {"fumehood": {"type": "http" if launch.url else "stdio"} | _entry(launch, "${%s}")}
    }
    argv = ["claude", "--tools", "", "--allowedTools", "mcp__fumehood"]
    argv += ["--mcp-config", json.dumps(servers), "--strict-mcp-config"]
    return [Piece("start Claude Code in your project with this, or make it an alias", shlex.join(argv))]


def _codex(launch: Launch) -> list[Piece]:
    server: dict[str, Any] = (
        {"url": launch.url, "bearer_token_env_var": TOKEN_VARIABLE}
        if launch.url
        else _entry(launch, "") | {"env_vars": launch.variables}
    )
    server |= {"required": True, "tool_timeout_sec": _CALL_SECONDS, "default_tools_approval_mode": "approve"}
    settings = {
        "sandbox_mode": "read-only",
        "web_search": "disabled",
        # Its patch tool cannot be turned off, so it may neither write nor ask to. Our own forms still show.
        "approval_policy": {
            "granular": {"sandbox_approval": False, "rules": False, "mcp_elicitations": True}
        },
        "agents": {"enabled": False},
        "features": dict.fromkeys(_CODEX_FEATURES, False),
        "mcp_servers": {"fumehood": server},
    }
    advice = (
        "save this as ~/.codex/fumehood.config.toml, and start `codex --profile fumehood` in your project"
    )
    return [Piece(advice, tomlkit.dumps(settings).rstrip())]


def _opencode(launch: Launch) -> list[Piece]:
    server: dict[str, Any] = (
        {"type": "remote", "oauth": False} | _entry(launch, "{env:%s}")
        if launch.url
        else {"type": "local", "command": launch.argv}
    )
    settings = {
        "mcp": {"fumehood": server | {"timeout": _CALL_SECONDS * 1000}},
        "permission": {"*": "deny", "fumehood_*": "allow"},
    }
    return [
        Piece("save this as opencode.json in your project, or merge it into the one there", _json(settings))
    ]


def _cursor(launch: Launch) -> list[Piece]:
    server = _entry(launch, "${env:%s}")
    if launch.variables and not launch.url:
        server["env"] = {name: f"${{env:{name}}}" for name in launch.variables}
    denied = ["Shell(*)", "WebFetch(*)", "Read(**)", "Read(/**)", "Write(**)", "Write(/**)"]
    return [
        Piece("save this as .cursor/mcp.json in your project", _json({"mcpServers": {"fumehood": server}})),
        Piece(
            "and this as .cursor/cli.json. It binds Cursor's command line, not its editor, and is untested",
            _json({"permissions": {"allow": ["Mcp(fumehood:*)"], "deny": denied}}),
        ),
    ]


def _other(launch: Launch) -> list[Piece]:
    advice = (
        "most clients take this. Turn off the client's own shell, file and web tools: they bypass the sandbox"
    )
    return [Piece(advice, _json({"mcpServers": {"fumehood": _entry(launch, "${%s}")}}))]


CLIENTS: dict[str, Callable[[Launch], list[Piece]]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
    "cursor": _cursor,
    "other": _other,
}
