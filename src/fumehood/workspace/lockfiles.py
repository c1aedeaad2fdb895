"""The packages that a project's lock files name. A file that cannot be read names none, so its packages ask."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from fumehood.policy.packages import Locked, Package, file_at, package
from fumehood.workspace.project import read_small
from fumehood.workspace.survey import Survey

_LARGEST = 64 << 20
_URL = r"https?://[^\s\"'#]+"


def _toml(ecosystem: str, text: str) -> Iterator[Package]:
    document = tomllib.loads(text)
    for entry in document.get("package") or document.get("packages") or ():
        if "version" in entry:
            yield package(ecosystem, entry["name"], entry["version"])


def _requirements(text: str) -> Iterator[Package]:
    for name, version in re.findall(
        r"(?m)^[ \t]*([A-Za-z0-9][\w.-]*)[ \t]*(?:\[[^\]\n]*\])?[ \t]*===?[ \t]*([\w.!+]+)", text
    ):
        yield package("python", name, version)


def _pipfile(text: str) -> Iterator[Package]:
    for group in json.loads(text).values():
        for name, entry in group.items():
            if isinstance(entry, dict) and isinstance(entry.get("version"), str):
                yield package("python", name, entry["version"].lstrip("="))


def _npm(holder: dict[str, Any]) -> Iterator[Package]:
    for place, entry in {**holder.get("dependencies", {}), **holder.get("packages", {})}.items():
        if isinstance(entry, dict):
            if place and "version" in entry:
                yield package(
                    "node", entry.get("name") or place.rpartition("node_modules/")[2], entry["version"]
                )
            yield from _npm({"dependencies": entry.get("dependencies", {})})


def _node_text(text: str) -> Iterator[Package]:
    """pnpm's keys and Yarn's resolutions both hold name@version."""
    for name, version in re.findall(
        r"""(?m)^  (?:resolution: )?['"]?/?((?:@[\w.-]+/)?[\w.-]+)@(?:npm:)?(\d[\w.+-]*)""", text
    ):
        yield package("node", name, version)


def _go(text: str) -> Iterator[Package]:
    for name, version in re.findall(r"(?m)^(\S+) (v[^\s/]+)", text):
        yield package("go", name, version)


_READERS = {
    r"(uv|poetry|pdm)\.lock|pylock(\.[\w-]+)?\.toml": lambda text: _toml("python", text),
    r"Cargo\.lock": lambda text: _toml("rust", text),
    r"[\w.-]*(requirements|constraints)[\w.-]*\.(txt|lock)": _requirements,
    r"Pipfile\.lock": _pipfile,
    r"package-lock\.json|npm-shrinkwrap\.json": lambda text: _npm(json.loads(text)),
    r"pnpm-lock\.yaml|yarn\.lock": _node_text,
    r"go\.sum": _go,
}
_ANY = re.compile("|".join(f"(?:{names})" for names in _READERS))


def locked(survey: Survey) -> Locked:
    packages: set[Package] = set()
    urls: set[str] = set()
    for path, _ in survey.sources:
        name = (
            "requirements.txt"
            if re.search(r"(^|/)requirements/[^/]+\.txt$", path)
            else os.path.basename(path)
        )
        if not _ANY.fullmatch(name):
            continue
        reader = next(each for names, each in _READERS.items() if re.fullmatch(names, name))
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            text = (read_small(f"{survey.project}/{path}", _LARGEST) or b"").decode("utf-8-sig")
            packages.update(reader(text))
            for url in re.findall(_URL, text):
                if found := file_at("/" + url.split("/", 3)[-1]):
                    packages.add(found)
                    urls.add(unquote(url))
    return Locked(frozenset(packages | {each._replace(version="") for each in packages}), frozenset(urls))
