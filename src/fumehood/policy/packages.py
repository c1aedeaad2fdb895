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
# The presets' own hosts, exactly: a package's file, or a page about it. No part of these is free text.
_PYPI_FILE = r"/packages/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{60}/"
_WHEEL = r"(?P<name>[\w.]+)-(?P<version>\d[\w.!+]*)(?:-\d\w{0,8})?(?:-[a-z0-9_.]{1,100}){3}\.whl"
_NODE_NAME = r"(?P<name>(?:@[\w.~-]+/)?(?P<bare>[\w.~-]+))"
_PAGES = {
    "python": (
        r"/simple/(?P<name>[\w.-]+)/?",
        r"/pypi/(?P<name>[\w.-]+)(?:/(?P<version>[^/]+))?/json",
        rf"{_PYPI_FILE}{_WHEEL}\.metadata",
    ),
    "node": (f"/{_NODE_NAME}",),
    "rust": (r"/(?:[123]|3/\w|[\w-]{2}/[\w-]{2})/(?P<name>[\w-]+)",),
    "go": (
        r"/(?P<name>.+)/(?:@v/list|@latest)",
        r"/(?P<name>.+)/@v/(?P<version>[^/]+)\.(?:info|mod)",
        r"/lookup/(?P<name>.+)@(?P<version>[^/]+)",
    ),
}
_EXACT_FILES = {
    "python": (_PYPI_FILE + _WHEEL, _PYPI_FILE + r"(?P<name>[\w.-]+)-(?P<version>\d[^/-]*)\.(?:tar\.gz|zip)"),
    "node": (rf"/{_NODE_NAME}/-/(?P=bare)-(?P<version>[^/]+)\.tgz",),
    "rust": (
        r"/crates/(?P<name>[\w-]+)/(?P<version>[^/]+)/download",
        r"/crates/(?P<name>[\w-]+)/(?P=name)-(?P<version>[^/]+)\.crate",
    ),
    "go": (r"/(?P<name>.+)/@v/(?P<version>[^/]+)\.zip",),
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
            ecosystem,
            re.sub(r"[-_.]+", "-", name).lower(),
            re.sub(r"(?<!\.0)(?:\.0)++$", "", version.lower()),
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


def _exactly(layouts: tuple[str, ...], ecosystem: str, path: str) -> Package | None:
    for layout in layouts if len(path) <= _LONGEST_PATH else ():
        if match := re.fullmatch(layout, unquote(path), re.ASCII):
            return package(ecosystem, match["name"], match.groupdict().get("version") or "")
    return None


def registry_page(ecosystem: str, path: str) -> Package | None:
    return _exactly(_PAGES.get(ecosystem, ()), ecosystem, path)


def registry_file(ecosystem: str, path: str) -> Package | None:
    return _exactly(_EXACT_FILES.get(ecosystem, ()), ecosystem, path)


class Locked(NamedTuple):
    """What the project's lock files named at the start. Each package is there with and without its version."""

    packages: frozenset[Package] = frozenset()
    urls: frozenset[str] = frozenset()
