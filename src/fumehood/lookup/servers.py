"""Which language server is asked about a file."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from fumehood.errors import UsageError
from fumehood.policy.lookup import LanguageServer
from fumehood.text import one_line


class Setup(msgspec.Struct, frozen=True):
    name: str
    commands: list[tuple[str, ...]] = []  # the first that is installed, and starts, is used
    extensions: dict[str, str] = {}  # each with the protocol's name for its language
    project_files: tuple[str, ...] = ()
    remedy: str = ""
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}


_WHERE = "in the project, inside the sandbox, or on your own PATH"
_PYTHON = Setup(
    "python",
    [("pyright-langserver", "--stdio"), ("basedpyright-langserver", "--stdio"), ("ty", "server")],
    {".py": "python", ".pyi": "python"},
    ("pyproject.toml", "pyrightconfig.json", "ty.toml"),
    f"install pyright (with npm) or ty (with pip) {_WHERE}",
)
_TYPESCRIPT = Setup(
    "typescript",
    [("tsc", "--lsp", "--stdio"), ("typescript-language-server", "--stdio")],
    dict.fromkeys((".ts", ".mts", ".cts"), "typescript")
    | dict.fromkeys((".js", ".mjs", ".cjs"), "javascript")
    | {".tsx": "typescriptreact", ".jsx": "javascriptreact"},
    ("tsconfig*.json", "jsconfig.json", "package.json"),
    f"install typescript 7, or an older one with typescript-language-server, {_WHERE}",
    # Else it downloads type packages, and answers from one file alone while the project loads.
    options={"disableAutomaticTypingAcquisition": True, "tsserver": {"useSyntaxServer": "never"}},
    settings={"typescript": {"disableAutomaticTypeAcquisition": True}},
)
_BUILT_IN = {each.name: each for each in (_PYTHON, _TYPESCRIPT)}


def _configured(name: str, server: LanguageServer) -> Setup:
    usual = _BUILT_IN.get(name, Setup(name))
    return Setup(
        name,
        [server.command],
        {each: usual.extensions.get(each, name) for each in server.extensions} or usual.extensions,
        usual.project_files + server.project_files,
        f"install {server.command[0]} {_WHERE}, or correct [language_servers.{name}]",
        usual.options | server.options,
        usual.settings | server.settings,
    )


def setup_for(path: str, servers: Mapping[str, LanguageServer]) -> Setup:
    setups = [_configured(*item) for item in servers.items()]
    setups += [each for each in _BUILT_IN.values() if each.name not in servers]
    for setup in setups:
        if os.path.splitext(path)[1] in setup.extensions:
            return setup
    raise UsageError(
        f"no language server is set up for {one_line(path)}; the policy can name one under [language_servers]"
    )
