"""The dependencies that Python's and npm's manifests ask for."""

import configparser
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from fumehood.policy import toml
from fumehood.workspace import lockfiles
from fumehood.workspace.lockfiles import INDEX, Entry, Reader, entry, few, places, requirement

_NODE_GROUPS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")


def _at(document: Any, path: str) -> Iterator[Any]:
    """The values at a dotted path, where * is every key and a list stands for its items."""
    key, _, rest = path.partition(".")
    if isinstance(document, list):
        for item in document:
            yield from _at(item, path)
    elif not path:
        yield document
    elif isinstance(document, dict):
        for value in document.values() if key == "*" else [document[key]] if key in document else ():
            yield from _at(value, rest)


_LISTS = """project.dependencies project.optional-dependencies.* dependency-groups.* build-system.requires
    tool.uv.dev-dependencies tool.uv.override-dependencies tool.uv.constraint-dependencies
    tool.uv.extra-build-dependencies.* tool.pdm.dev-dependencies.* tool.hatch.envs.*.dependencies
    tool.hatch.envs.*.extra-dependencies"""
_TABLES = """tool.poetry.dependencies tool.poetry.dev-dependencies tool.poetry.group.*.dependencies
    tool.uv.sources packages dev-packages"""
_INDEXES = """tool.uv.index.url tool.uv.index-url tool.uv.extra-index-url tool.uv.find-links tool.uv.pip.index-url
    tool.uv.pip.extra-index-url tool.uv.pip.find-links tool.poetry.source.url tool.pdm.source.url source.url"""


def _python(text: str) -> Iterator[Entry]:
    """pyproject.toml or a Pipfile."""
    document = toml.loads(text)

    def found(paths: str) -> list[Any]:
        return [value for path in paths.split() for value in _at(document, path)]

    indexes = few(found(_INDEXES))
    yield from (entry("python", INDEX, sources=[url]) for url in indexes)
    yield from (requirement(line, indexes) for line in found(_LISTS) if isinstance(line, str))
    for table in found(_TABLES):
        for name in table.keys() - {"python"}:
            for each in _at(table[name], ""):
                wanted = each if isinstance(each, dict) else {"version": each}
                yield entry("python", name, wanted.get("version"), places(wanted) or indexes, exact=False)


def _setup_cfg(text: str) -> Iterator[Entry]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise ValueError(error) from None
    lists = [parser.get("options", key, fallback="") for key in ("install_requires", "setup_requires")]
    lists += parser["options.extras_require"].values() if "options.extras_require" in parser else ()
    yield from (requirement(line) for each in lists for line in each.splitlines() if line.strip())


def _node(name: str, wanted: Any) -> Iterator[Entry]:
    if isinstance(wanted, dict):  # an override for the packages below this one
        for inner, each in wanted.items():
            yield from _node(name if inner == "." else inner, each)
    elif alias := re.fullmatch(r"npm:(@?[^@]+)@?(.*)", wanted):
        yield entry("node", alias[1], alias[2], exact=False)
    elif wanted.startswith("workspace:"):
        yield entry("node", name, sources=["."])
    elif re.search(r"[:/]", wanted) and not wanted.startswith("catalog:"):
        is_shorthand = re.match(r"\w[\w.-]*/", wanted)
        yield entry("node", name, sources=[f"github:{wanted}" if is_shorthand else wanted])
    else:
        yield entry("node", name, wanted, exact=False)


def _package_json(text: str) -> Iterator[Entry]:
    document = json.loads(text)
    for path in (*_NODE_GROUPS, "overrides", "resolutions", "pnpm.overrides"):
        for group in _at(document, path):
            yield from _node("", group)


_READERS: dict[str, Reader] = {
    "pyproject.toml": _python,
    "Pipfile": _python,
    "setup.cfg": _setup_cfg,
    "package.json": _package_json,
}
# Of other ecosystems, or not data. A change to one is held, since it may install anything.
_UNREAD = re.compile(
    r"Cargo\.(toml|lock)|go\.(mod|sum)|Gemfile(\.lock)?|pom\.xml|build\.gradle(\.kts)?|composer\.(json|lock)"
    r"|environment\.ya?ml|bun\.lockb?|deno\.(jsonc?|lock)|setup\.py|.*\.(csproj|fsproj|gemspec|cabal)|go\.work"
    r"|settings\.gradle(\.kts)?|libs\.versions\.toml|build\.sbt|Directory\.Packages\.props|packages\.config"
    r"|pixi\.(toml|lock)|mix\.(exs|lock)|pubspec\.(yaml|lock)|Package\.(swift|resolved)|Podfile(\.lock)?"
    r"|conanfile\.(txt|py)|vcpkg\.json"
)


def is_unread(path: str) -> bool:
    return bool(_UNREAD.fullmatch(os.path.basename(path)))


def reader_for(path: str) -> Reader | None:
    return None if is_unread(path) else _READERS.get(os.path.basename(path)) or lockfiles.reader_for(path)
