"""Recognises a package in a URL, by the layouts that registries and their mirrors share."""

import re
from typing import Literal, NamedTuple
from urllib.parse import unquote

Ecosystem = Literal["python", "node", "rust", "go"]
_FILES: tuple[tuple[Ecosystem, str], ...] = (
    ("python", r".*/([\w.]+)-(\d[^/-]*)(?:-[^/-]+){3,4}\.whl"),
    ("go", r"/(.+)/@v/([^/]+)\.zip"),
    ("python", r".*/(?:packages|simple|pypi|files)/(?:.*/)?([\w.-]+)-(\d[^/-]*)\.(?:tar\.gz|tar\.bz2|zip)"),
    ("node", r".*?/((?:@[^/]+/)?([^/]+))/-/(?:@[^/]+/)?\2-([^/]+)\.tgz"),
    ("rust", r".*/crates/([\w-]+)/([^/]+)/download"),
    ("rust", r".*/([\w-]+?)-(\d+\.\d+\.[^/]+)\.crate"),
)
# Pages that describe a package, on the presets' own hosts.
_PAGES: dict[str, str] = {
    "python": r"/simple/([^/]+)/?|/packages/.*/([\w.]+)-\d[^/]*\.whl\.metadata",
    "node": r"/((?:@[^/]+/)?[^/]+)",
    "rust": r"/(?:\w|[\w-]{1,2}/[\w-]{1,2})/([\w-]+)",
    "go": r"/(.+)/@v/(?:list|[^/]+\.(?:info|mod))",
}
_LONGEST_PATH = 1000


class Package(NamedTuple):
    ecosystem: str
    name: str
    version: str  # empty for a page about the package

    def __str__(self) -> str:
        return f"the {self.ecosystem} package {self.name} {self.version}".rstrip()


def package(ecosystem: str, name: str, version: str = "") -> Package:
    """In one spelling."""
    if ecosystem == "python":
        return Package(
            ecosystem, re.sub(r"[-_.]+", "-", name).lower(), re.sub(r"(\.0)+$", "", version.lower())
        )
    if ecosystem == "go":  # its proxies write a capital as ! and the small letter
        name = re.sub(r"!([a-z])", lambda match: match[1].upper(), name)
    return Package(ecosystem, name.lower() if ecosystem == "rust" else name, version)


def file_at(path: str) -> Package | None:
    """The package that this path would download."""
    path = unquote(path)
    if len(path) <= _LONGEST_PATH and path.endswith(
        (".whl", ".zip", ".gz", ".bz2", ".tgz", ".crate", "/download")
    ):
        for ecosystem, layout in _FILES:
            if match := re.fullmatch(layout, path):
                return package(ecosystem, match[1], match.groups()[-1])
    return None


def page_at(ecosystem: str, path: str) -> Package | None:
    match = (
        len(path) <= _LONGEST_PATH and ecosystem in _PAGES and re.fullmatch(_PAGES[ecosystem], unquote(path))
    )
    return package(ecosystem, match[match.lastindex or 1]) if match else None


class Locked(NamedTuple):
    """What the project's lock files named at the start. Each package is there with and without its version."""

    packages: frozenset[Package] = frozenset()
    urls: frozenset[str] = frozenset()
