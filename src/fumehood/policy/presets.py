"""What installing from the public registries needs, and nothing that could publish."""

import functools
from typing import Literal, NamedTuple

from fumehood.policy.operations import Operation, readings

PresetName = Literal["python", "node", "rust", "go", "github"]

# All else is dropped, so a hijacked agent cannot sign in to an attacker's account and leave data there.
_KEPT_HEADERS = frozenset(
    b"accept accept-encoding content-encoding content-type git-protocol if-modified-since if-none-match "
    b"if-range range".split()
)


@functools.cache
def _parsed(operations: tuple[str, ...]) -> list[Operation]:
    return [Operation.parse(text) for text in operations]


class Endpoint(NamedTuple):
    preset: PresetName | None
    operations: tuple[str, ...]
    queries: tuple[str, ...] = ()  # a name keeps any value; name=value keeps that one
    headers: frozenset[bytes] = _KEPT_HEADERS

    def covers(self, method: str, path: str) -> bool:
        operations = _parsed(self.operations)
        paths = readings(path)
        return bool(paths) and all(any(op.matches(method, each) for op in operations) for each in paths or ())

    def scrub(self, target: str) -> str:
        path, _, query = target.partition("?")
        kept = [pair for pair in query.split("&") if {pair, pair.partition("=")[0]} & set(self.queries)]
        return f"{path}?{'&'.join(kept)}" if kept else path


# A release file's address is signed by GitHub, in these fields.
_SIGNATURE = "sp sv sr spr se rscd rsct skoid sktid skt ske sks skv sig jwt"
_SIGNED = (*_SIGNATURE.split(), "response-content-disposition", "response-content-type")

AS_LOCKED = Endpoint(None, (), (), frozenset())  # no query and no header, so nothing can ride along

# By host. Presets reach port 443 alone.
ENDPOINTS = {
    "pypi.org": Endpoint("python", ("GET /simple/**", "GET /pypi/*/json", "GET /pypi/*/*/json")),
    "files.pythonhosted.org": Endpoint("python", ("GET /packages/**",)),
    "registry.npmjs.org": Endpoint("node", ("GET /*", "GET /*/*", "GET /*/-/*", "GET /*/*/-/*")),
    "registry.yarnpkg.com": Endpoint("node", ("GET /*", "GET /*/*", "GET /*/-/*", "GET /*/*/-/*")),
    "index.crates.io": Endpoint("rust", ("GET /config.json", "GET /*/*", "GET /*/*/*")),
    "static.crates.io": Endpoint("rust", ("GET /crates/**",)),
    "proxy.golang.org": Endpoint("go", ("GET /**",)),
    "sum.golang.org": Endpoint("go", ("GET /latest", "GET /lookup/**", "GET /tile/**")),
    "github.com": Endpoint(
        "github",
        (
            "GET /*/*/info/refs",
            "POST /*/*/git-upload-pack",
            "GET /*/*/archive/**",
            "GET /*/*/releases/download/**",
            "GET /*/*/releases/latest/download/*",
        ),
        ("service=git-upload-pack",),
    ),
    "codeload.github.com": Endpoint("github", ("GET /*/*/tar.gz/**", "GET /*/*/zip/**")),
    "raw.githubusercontent.com": Endpoint("github", ("GET /*/*/**",)),
    "release-assets.githubusercontent.com": Endpoint(
        "github", ("GET /github-production-release-asset/**",), _SIGNED
    ),
}
