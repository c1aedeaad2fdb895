"""The packages that a project's lock files name, with their sources and hashes."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from fumehood.policy import toml
from fumehood.policy.packages import Locked, Package, file_at, package
from fumehood.workspace.project import read_small
from fumehood.workspace.survey import Survey

LARGEST = 64 << 20
UNREADABLE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)  # what a reader may raise
INDEX = "(index)"  # stands for a name, where a file only says where to look for packages
_MOST_INDEXES = 100
_URL = r"https?://[^\s\"'#]+"


class Entry(NamedTuple):
    ecosystem: str
    name: str
    version: str  # a range, unless `exact`
    sources: tuple[str, ...]  # URLs and paths; none for the installer's default registry
    hashes: tuple[str, ...]
    exact: bool

    @property
    def package(self) -> Package:
        return package(self.ecosystem, self.name, self.version)


Reader = Callable[[str], Iterator[Entry]]


def entry(
    ecosystem: str,
    name: object,
    version: object = "",
    sources: Sequence[object] = (),
    hashes: Sequence[object] = (),
    *,
    exact: bool = True,
) -> Entry:
    """From a document's values, which may be missing or of any type."""

    def texts(values: Sequence[object]) -> tuple[str, ...]:
        return tuple(sorted({str(each) for each in values if each}))

    return Entry(
        ecosystem, str(name), str(version or ""), texts(sources), texts(hashes), exact and bool(version)
    )


def few(indexes: list[Any]) -> list[Any]:
    """Each of a file's packages lists them all."""
    if len(indexes := list(dict.fromkeys(map(str, indexes)))) > _MOST_INDEXES:
        raise ValueError(f"it names over {_MOST_INDEXES} indexes")
    return indexes


def places(table: dict[str, Any]) -> list[object]:
    """Where a table of any of Python's tools says that a package comes from."""
    keys = ("registry", "url", "git", "path", "file", "directory", "editable", "virtual")
    return [table[key] for key in keys if isinstance(table.get(key), str)]


def _toml(ecosystem: str, text: str) -> Iterator[Entry]:
    document = toml.loads(text)
    for each in document.get("package") or document.get("packages") or ():
        tables = [each, *each.get("wheels", ()), *each.get("files", ())]
        tables += [each.get(key) for key in ("source", "sdist", "vcs", "archive", "directory")]
        tables = [table for table in tables if isinstance(table, dict)]
        sources = [
            each.get("index"),
            *(place for table in tables[1:] for place in places(table | {"file": None})),
        ]
        hashes = [table.get("hash") for table in tables]
        hashes += [f"{kind}:{value}" for table in tables for kind, value in table.get("hashes", {}).items()]
        yield entry(ecosystem, each["name"], each.get("version"), sources + places(each), hashes)


def requirement(line: str, indexes: Sequence[str] = ()) -> Entry:
    """One line in pip's form."""
    hashes = re.findall(r"--hash[= ](\S+)", line)
    line = re.sub(r"\s--.*|;\s.*", "", " ".join(line.split()))
    match = re.fullmatch(r"([A-Za-z0-9][\w.-]*) ?(?:\[[^\]]*\])? ?(?:@ ?(.+)|([(<>=!~][^;]*)?(?:;.*)?)", line)
    if not match or match[1].endswith((".whl", ".zip", ".tar.gz")):
        return entry("python", line, sources=[line], hashes=hashes)
    wanted = (match[3] or "").replace(" ", "").strip("()")
    pin = re.fullmatch(r"===?([\w.!+]+)", wanted)
    sources = [match[2]] if match[2] else indexes
    return entry("python", match[1], pin[1] if pin else wanted, sources, hashes, exact=bool(pin))


def _requirements(text: str) -> Iterator[Entry]:
    joined = re.sub(r"\\\n", "", re.sub(r"(?m)(^|[ \t])#.*", "", "\n".join(text.splitlines())))
    lines = [line.strip() for line in joined.splitlines() if line.strip()]
    # pip takes any unambiguous beginning of an option's name.
    index = r"(?:^|\s)(?:-[if]\s*|--(?:i|ex|fi|pypi)[\w-]*[=\s]+)[\"']?([^\s\"']+)"
    indexes = few([url for line in lines if line[0] == "-" for url in re.findall(index, line)])
    yield from (entry("python", INDEX, sources=[url]) for url in indexes)
    for line in lines:
        if line[0] != "-":
            yield requirement(line, indexes)
        elif match := re.match(r"(?:-e\s*|--ed[\w-]*[=\s]+)(.+)", line):
            yield requirement(match[1])
        elif (match := re.match(r"(?:-[rc]\s*|--(?:requirem|cons)\w*[=\s]+)(.+)", line)) and (
            ":" in match[1] or not reader_for(match[1])
        ):
            yield entry("python", f"(all in {match[1]})", sources=[match[1]])


def _pipfile(text: str) -> Iterator[Entry]:
    document = json.loads(text)
    indexes = {each.get("name"): each["url"] for each in document.pop("_meta", {}).get("sources", ())}
    yield from (entry("python", INDEX, sources=[url]) for url in indexes.values())
    for group in document.values():
        for name, each in group.items():
            sources = [*places(each), indexes.get(each.get("index"))]
            yield entry("python", name, each.get("version", "").lstrip("="), sources, each.get("hashes", ()))


def _npm(holder: dict[str, Any]) -> Iterator[Entry]:
    for place, each in {**holder.get("dependencies", {}), **holder.get("packages", {})}.items():
        if isinstance(each, dict):
            if place and ("version" in each or "resolved" in each):
                name, version = each.get("name") or place.rpartition("node_modules/")[2], each.get("version")
                sources = [each.get("resolved"), version if ":" in str(version) else None]
                yield entry("node", name, version, sources, [each.get("integrity")])
            yield from _npm({"dependencies": each.get("dependencies", {})})


def _node_text(text: str) -> Iterator[Entry]:
    """pnpm's and Yarn's files both have a block for each package, which starts with name@something."""
    seen = set()
    for block in re.split(r"""\n(?=[^\s#]|  ['"]?/?(?:@[\w.-]+/)?[\w.-]+@)""", text):
        sources = re.findall(
            r"""(?:\b(?:https?|git|ssh|file):|\bgit[+@]|\bgithub:)[^\s"',}]*[^\s"',}:]""",
            re.sub(r"(?m)^[ \t]*(#|deprecated:).*", "", block),
        )
        name = r"""['"]?/?(?:[@\w./-]+@npm:(?=@?[\w./-]+@))?((?:@[\w.-]+/)?[\w.-]+)@(?:npm:)?(\d[\w.+-]*)?"""
        head = re.search(rf"(?m)^  resolution: {name}", block) or re.match(rf" *{name}", block)
        stated = re.search(r"""(?m)^ +version:? ["']?(\d[\w.+-]*)""", block)
        hashes = re.findall(r"""\b(?:integrity|checksum):? ["']?([\w+/=-]+)""", block)
        if not head:
            yield from (entry("node", INDEX, sources=[source]) for source in sources)
            continue
        found = entry("node", head[1], stated[1] if stated else head[2], sources, hashes)
        if sources or hashes or found.package not in seen:  # pnpm names each again, to list what it needs
            seen.add(found.package)
            yield found


def _go(text: str) -> Iterator[Entry]:
    for name, version, digest in re.findall(r"(?m)^(\S+) (v[^\s/]+)\S* ?(\S*)", text):
        yield entry("go", name, version, hashes=[digest])


_READERS: dict[str, Reader] = {
    r"(uv|poetry|pdm)\.lock|pylock(\.[\w-]+)?\.toml": lambda text: _toml("python", text),
    r"Cargo\.lock": lambda text: _toml("rust", text),
    r"[\w.-]*(requirements|constraints)[\w.-]*\.(txt|lock|in)": _requirements,
    r"Pipfile\.lock": _pipfile,
    r"package-lock\.json|npm-shrinkwrap\.json": lambda text: _npm(json.loads(text)),
    r"pnpm-lock\.yaml|yarn\.lock": _node_text,
    r"go\.sum": _go,
}
_ANY = re.compile("|".join(f"(?:{names})" for names in _READERS))


def reader_for(path: str) -> Reader | None:
    if re.search(r"(^|/)requirements/[^/]+\.(txt|in)$", path):
        return _requirements
    if not _ANY.fullmatch(name := os.path.basename(path)):
        return None
    return next(each for names, each in _READERS.items() if re.fullmatch(names, name))


def locked(survey: Survey) -> Locked:
    paths = (path for path, _ in survey.sources)
    return locked_by(paths, lambda path: read_small(f"{survey.project}/{path}", LARGEST))


def locked_by(paths: Iterable[str], read: Callable[[str], bytes | None]) -> Locked:
    """A file that cannot be read names none, so its packages ask."""
    packages: set[Package] = set()
    urls: set[str] = set()
    for path in paths:
        if not (reader := reader_for(path)):
            continue
        with contextlib.suppress(*UNREADABLE):
            text = (read(path) or b"").decode("utf-8-sig")
            packages.update(each.package for each in reader(text) if each.exact)
            for url in re.findall(_URL, text):
                if found := file_at("/" + url.split("/", 3)[-1]):
                    packages.add(found)
                    urls.add(unquote(url))
    return Locked(frozenset(packages | {each._replace(version="") for each in packages}), frozenset(urls))
