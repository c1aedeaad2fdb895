"""A manifest names both dependencies, which an agent may change, and how tests run, which it may not."""

import copy
import json
import tomllib
from typing import Any

_NODE = "name version dependencies devDependencies optionalDependencies peerDependencies"
_PYTHON = """project.name project.version project.requires-python project.dependencies
    project.optional-dependencies dependency-groups tool.uv.dev-dependencies tool.uv.sources
    tool.poetry.dependencies tool.poetry.dev-dependencies tool.poetry.group"""
_RUST = "package.name package.version dependencies dev-dependencies build-dependencies workspace.dependencies"
# Lists of what may change, because nobody can list every key that steers some runner.
OPEN_KEYS = {"package.json": _NODE.split(), "pyproject.toml": _PYTHON.split(), "Cargo.toml": _RUST.split()}


def parsed(name: str, content: bytes) -> dict[str, Any]:
    """Raises ValueError."""
    text = content.decode("utf-8-sig")
    try:
        document = json.loads(text or "{}") if name.endswith(".json") else tomllib.loads(text)
    except RecursionError:
        document = None
    if not isinstance(document, dict):
        raise ValueError("not a table")
    return document


def _carry(source: Any, target: dict[str, Any], keys: list[str]) -> None:
    key, *rest = keys
    value = source.get(key) if isinstance(source, dict) else None
    if not rest:
        target.pop(key, None) if value is None else target.update({key: value})
    elif isinstance(inner := target.get(key, {}), dict):
        _carry(value, inner, rest)
        if inner:
            target[key] = inner


def with_dependencies(name: str, old: bytes, new: bytes) -> bytes:
    """`old`, with the dependencies of `new`. That is `new` itself if nothing else has changed."""
    try:
        before, after = parsed(name, old), parsed(name, new)
    except ValueError:
        return old
    merged = copy.deepcopy(before)
    for path in OPEN_KEYS[name]:
        _carry(after, merged, path.split("."))
    if merged in (after, before):
        return new if merged == after else old
    import tomlkit

    return (json.dumps(merged, indent=2) if name.endswith(".json") else tomlkit.dumps(merged)).encode()
