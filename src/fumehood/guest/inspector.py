"""Asks a language server all about one symbol, and boils its answers down."""

import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

from fumehood.guest.language import Language, path_of, source_of, uri_of
from fumehood.guest.language_server import Server
from fumehood.guest.serving import Problem, serve
from fumehood.guest.tree import Tree

_MOST_LISTED = 1000
_LONGEST, _LONGEST_LINE = 4000, 500
_SEVERITIES = {1: "error", 2: "warning", 3: "information"}  # a hint only greys text out in an editor
_SIGNATURE = re.compile(r"\s*```[^\n]*\n(.*?)\n?```\s*(?:-{3,}\s)?(.*)", re.DOTALL)

_Start = tuple[str, int, int]  # a path, and the protocol's line and column


def _start(location: dict[str, Any]) -> _Start:
    start = (location.get("range") or location["targetSelectionRange"])["start"]
    return path_of(location.get("uri") or location["targetUri"]), start["line"], start["character"]


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def _columns(line: str, symbol: str) -> list[int]:
    """In UTF-16 units, as the protocol counts. For `a.b`, where `b` is."""
    last = len(re.split(r"[.:]", symbol)[-1])
    found = re.finditer(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])", line)
    return [len(line[: match.end() - last].encode("utf-16-le")) // 2 for match in found]


def _positions(lines: list[str], line: int, symbol: str) -> list[dict[str, int]]:
    if line <= len(lines) and (columns := _columns(lines[line - 1], symbol)):
        return [{"line": line - 1, "character": column} for column in columns]
    others = [number for number, text in enumerate(lines, 1) if symbol in text and _columns(text, symbol)]
    nearest = ", ".join(map(str, sorted(sorted(others, key=lambda number: abs(number - line))[:5])))
    hint = f"try line {nearest}" if others else "no line of the file has it"
    raise Problem("usage", f"{symbol} is not on line {line}; {hint}")


def _hover_text(contents: Any) -> str:
    if isinstance(contents, list):
        return "\n\n".join(map(_hover_text, contents))
    if isinstance(contents, dict):
        return f"```\n{contents['value']}\n```" if "language" in contents else str(contents["value"])
    return str(contents or "")


class Inspector:
    def __init__(self, root: str, skipped: list[str]) -> None:
        self._root = root
        self._tree = Tree(root, skipped, gitignore=False)  # generated code is ignored, and imported
        self._languages: dict[str, Language] = {}

    def inspect(
        self, setup: dict[str, Any], path: str, line: int, symbol: str, seconds: float
    ) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        changes = {f"{self._root}/{each}": change for each, change in self._tree.changes().items()}
        for each in self._languages.values():
            each.note(changes)
        if (text := source_of(whole := os.path.realpath(os.path.join(self._root, path)))) is None:
            raise Problem(
                "usage", f"{path} is not a source file that can be read; give a path in the workspace"
            )
        positions = _positions(_lines(text), line, symbol) if symbol else []
        language = self._languages.setdefault(setup["name"], Language(self._root, setup))
        server = language.server(whole, deadline)
        try:
            return self._report(language, server, whole, text, positions)
        except Problem:
            if server.is_alive:
                raise
        return self._report(language, language.server(whole, deadline), whole, text, positions)

    def _report(
        self, language: Language, server: Server, path: str, text: str, positions: list[dict[str, int]]
    ) -> dict[str, Any]:
        language.show(server, path, text)
        lines_of = functools.cache(lambda path: _lines(source_of(path) or ""))
        found = self._symbol(server, path, positions, lines_of) if positions else {}
        problems = [
            each for each in language.diagnostics(server, path) if each.get("severity", 1) in _SEVERITIES
        ]
        problems.sort(key=lambda each: (each.get("severity", 1), each["range"]["start"]["line"]))
        diagnostics = [
            self._place(_start({"uri": uri_of(path), "range": each["range"]}), lines_of)
            | {
                "severity": _SEVERITIES[each.get("severity", 1)],
                "message": each["message"][:_LONGEST],
                "code": str(each.get("code") or ""),
            }
            for each in problems[:_MOST_LISTED]
        ]
        return found | {"server": server.name, "diagnostics": diagnostics, "total_diagnostics": len(problems)}

    def _symbol(
        self, server: Server, path: str, positions: list[dict[str, int]], lines_of: Callable[[str], list[str]]
    ) -> dict[str, Any]:
        def ask(method: str, position: dict[str, int], **more: Any) -> Any:
            if server.capabilities.get(f"{method}Provider") in (None, False):
                return None
            where = {"textDocument": {"uri": uri_of(path)}, "position": position}
            return server.request(f"textDocument/{method}", where | more)

        # The word may also stand in a string or a comment on that line.
        answers = ((each, found) for each in positions if (found := ask("definition", each)))
        position, declared = next(answers, (positions[0], []))
        declared = declared if isinstance(declared, list) else [declared]
        hover = _hover_text((ask("hover", position) or {}).get("contents"))
        match = _SIGNATURE.match(hover)
        signature, documentation = match.groups() if match else hover.strip().partition("\n\n")[::2]
        # Servers disagree on what to leave out if asked to, so it is done here.
        references = ask("references", position, context={"includeDeclaration": True}) or []
        declarations = list(map(_start, declared))
        usages = sorted(set(map(_start, references)) - set(declarations[:1]))
        return {
            "type": signature.strip()[:_LONGEST],
            "documentation": documentation.strip()[:_LONGEST],
            "declaration": self._place(declarations[0], lines_of) if declared else None,
            "usages": [self._place(each, lines_of) for each in usages[:_MOST_LISTED]],
            "total_usages": len(usages),
        }

    def _place(self, start: _Start, lines_of: Callable[[str], list[str]]) -> dict[str, Any]:
        path, line, units = start
        text = "".join(lines_of(path)[line : line + 1])
        before = text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", "replace")
        return {
            "path": path.removeprefix(f"{self._root}/"),
            "line": line + 1,
            "column": len(before) + 1,
            "text": text.strip()[:_LONGEST_LINE],
        }


def main() -> None:
    serve(Inspector)
