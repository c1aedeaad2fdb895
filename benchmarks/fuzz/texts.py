"""What people and projects write: policies and their patterns, Markdown tests, variables, lock files."""

import contextlib
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from targets import TOP, scratch, target

from fumehood.agents import forms, testfile
from fumehood.agents.variables import Values, gather
from fumehood.errors import PolicyError, UsageError
from fumehood.lookup import skills
from fumehood.policy import hosts
from fumehood.policy.base import plain
from fumehood.policy.model import Policy
from fumehood.policy.operations import Operation, readings
from fumehood.policy.services import Url
from fumehood.policy.units import Duration, Size
from fumehood.review import manifests
from fumehood.text import harmless
from fumehood.wire.ignore import Patterns
from fumehood.workspace import lockfiles

_DOCS = b"".join(page.read_bytes() for page in sorted(TOP.glob("docs/*.md")))
_NO_POLICY = Policy()


def _examples(pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in sorted(TOP.glob(f"examples/**/{pattern}"))]


@contextlib.contextmanager
def _refusable(kind: type[Exception]):
    """A refusal is ours, and is safe to print."""
    try:
        yield
    except kind as error:
        assert harmless(str(error)) == str(error), str(error)


@target(
    [
        b"*.a.test:8080",
        b"[::ffff:1.2.3.4]:1",
        b"0x7f.1",
        "bücher.test.".encode(),
        b"1.5 GiB",
        b"90s",
        b"GET /v1/a*b*c/**\n/v1/a1b%32c/d;e",
        b"https://a.test:8443/v1",
    ],
    b"%2e %2F %25 ** :: xn-- \\ \xe3\x80\x82",
)
def patterns(data: bytes) -> None:
    """A pattern means the same once written out, and a path that could climb has no reading."""
    text, _, path = data.decode(errors="replace").partition("\n")
    for kind in (hosts.HostPattern, Url, Operation, Size, Duration):
        try:
            parsed = kind.parse(text)
        except ValueError:
            continue
        if kind is hosts.HostPattern:
            again = kind.parse(str(parsed))
            assert (again.host, again.port) == (parsed.host, parsed.port)
            assert "*" in parsed.host or parsed.names(hosts.canonical(parsed.host))
        elif kind is Url:
            assert vars(kind.parse(str(parsed))) == vars(parsed)
        elif kind is Operation:
            assert parsed.matches(parsed.method, tuple(map(unquote, parsed.path.split("/")[1:])))
            for reading in readings(path) or ():
                assert ".." not in reading
                assert parsed.may_match("GET", reading) or not parsed.matches("GET", reading)


def _check_policy(load: Callable[[], Policy]) -> None:
    """Only PolicyError; and the form in the record loads as the same policy."""
    loaded = None
    with _refusable(PolicyError):
        loaded = load()
    if loaded:
        recorded = plain(loaded.sections)
        assert plain(Policy(**recorded).sections) == recorded


_POLICIES = re.findall(rb"(?s)```toml\n(.*?)```", _DOCS) + _examples("*.toml")
_ODD_VALUES = (
    rb"nan inf -1 1e999 true [] {} \u0000 \u001b 1979-05-27 99999999999999999999 {99999999999} [[ (?i)"
)


@target(_POLICIES, _ODD_VALUES)
def policy(data: bytes) -> None:
    _check_policy(lambda: Policy.parse(data.decode(errors="replace")))


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


_CONDITIONS = b"""[services.a]
url = "https://a.test"
allow = [{operation = "GET /", query.a.pattern = "a{2}[b]", json.b = {min = 1, max = 2.5, one_of = [1]}}]"""
_SETTINGS = [
    (document, *place)
    for document in (tomllib.loads(text.decode()) for text in (_CONDITIONS, *_POLICIES))
    for place in _places(document)
]


@target(
    [at.to_bytes(2) + str(holder[key]).encode() for at, (_, holder, key) in enumerate(_SETTINGS)], _ODD_VALUES
)
def settings(data: bytes) -> None:
    """One value of a good policy is replaced, since most changes to its text get no further than TOML."""
    document, holder, key = _SETTINGS[int.from_bytes(data[:2]) % len(_SETTINGS)]
    before, holder[key] = holder[key], data[2:].decode(errors="replace")
    try:
        with contextlib.suppress(ValueError, RecursionError):
            holder[key] = tomllib.loads(f"value = {holder[key]}")["value"]
        _check_policy(lambda: Policy(**document))
    finally:
        holder[key] = before


@target(
    [
        *_examples("*_test.md"),
        b'---\nversion: 2\nauth: "a"\nsign_in: [b]\n---\n# T\n- Verify:\n  - x\n@import b.md\n',
    ],
    rb"``` <!-- --> @import ../ {{a}} \U99999999 \ud800 !!x &a *a ? 1. ... [x]",
)
def markdown(data: bytes) -> None:
    """Only UsageError; each step can be read; no import leads out of the project."""
    with scratch() as folder, _refusable(UsageError):
        (project := folder / "project").mkdir()
        (folder / "b.md").write_text(f"- {(canary := os.urandom(8).hex())}")
        (project / "b.md").write_text("- Press Enter")
        (path := project / "a_test.md").write_bytes(data)
        steps = testfile.read_test(path, project).steps
        assert steps and canary not in steps
        for step in steps:
            form = forms.parse(step)
            assert isinstance(form.address, str) and isinstance(form.stores, list)


@target(
    [b'{"a": "b {{c}}", "n": 1.50, "c": {"value": "dummy-secret", "secret": true, "field": "any"}}'],
    rb"NaN null false [] {} \ud800 \u0000 description",
)
def variables(data: bytes) -> None:
    """Only UsageError; and no secret shows."""
    with scratch() as folder, _refusable(UsageError):
        (path := folder / "variables.json").write_bytes(data)
        values = Values(gather(folder, _NO_POLICY, path), _NO_POLICY)
        for name, each in values.variables.items():
            assert each.secret == (values.value(name) is None)
            values.shown(f"{{{{{name}}}}}")
        assert all(values.shown(secret) != secret or "{{" in secret for secret in values.hidden)


@target([b"---\nname: a-b\ndescription: Use when: x\n---\nDo it\n"], rb'\U99999999 \ud800 &a *a ? >- "')
def skill(data: bytes) -> None:
    """Only UsageError; and a skill that is saved again reads the same."""
    try:
        found = skills.parse(data, "skills/a")
    except UsageError:
        return
    assert skills.parse(skills.compose(found.name, found.description, "x").encode(), "")[:2] == found[:2]


@target([b"*.py[cod]\n!/a/**/b\\ \n[[:alpha:]-z]?/\n\0a/x/b "], b"** [! [^ [:digit:] \\ -- && ~~ ||")
def ignore(data: bytes) -> None:
    """Any rules compile, and a later rule that names a path wins."""
    rules, _, path = data.partition(b"\0")
    Patterns(rules).verdict(path)
    name = re.sub(rb"[/\r\n]", b"", path) or b"a"
    assert Patterns(rules + b"\n!/" + re.sub(rb"(?s)(.)", rb"\\\1", name)).verdict(name) is False


_LOCKS = {
    "uv.lock": b'[[package]]\nname = "a"\nversion = "1"\nsource = {registry = "https://a.test"}\n'
    b'wheels = [{url = "https://a.test/a-1-py3-none-any.whl", hashes = {sha256 = "0"}}]',
    "requirements.txt": b"-i https://a.test\na[b]==1.0 ; x --hash=sha256:0 \\\n\n-e ./b\n-r c.txt\nd @ git+x",
    "Pipfile.lock": b'{"_meta": {"sources": [{"name": "p", "url": "u"}]}, "default": {"a": {"version": "==1"}}}',
    "package-lock.json": b'{"packages": {"node_modules/a": {"version": "1", "dependencies": {"b": {}}}}}',
    "yarn.lock": b'"@a/b@npm:1":\n  version: 1.0.0\n  resolution: "@a/b@npm:1.0.0"\n  checksum: 0\n',
    "go.sum": b"a.test/!b v1.0.0/go.mod h1:0=\n",
    "pyproject.toml": b'[project]\ndependencies = ["a>=1"]\n[tool.uv.sources]\nb = {git = "https://a.test"}',
    "setup.cfg": b"[options]\ninstall_requires =\n a\n[options.extras_require]\nb = c",
    "package.json": b'{"dependencies": {"a": "npm:b@1", "c": "d/e"}, "overrides": {"f": {".": "1"}}}',
}


@target(
    [bytes([at]) + text for at, text in enumerate(_LOCKS.values())], rb"null [] {} 1e999 \ud800 [DEFAULT]"
)
def locks(data: bytes) -> None:
    """A reader gives text, or raises what its callers expect."""
    name = list(_LOCKS)[sum(data[:1]) % len(_LOCKS)]
    lockfiles.locked_by([name], lambda _: data[1:])
    with contextlib.suppress(*lockfiles.UNREADABLE):
        for entry in manifests.reader_for(name)(data[1:].decode()):
            assert all(isinstance(each, str) for each in (*entry.package, *entry.sources, *entry.hashes))
