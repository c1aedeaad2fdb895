"""Which changes the verdict is given without: those to the tests, and to whatever runs them."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from fumehood.agents.tasks import manifests, scripts
from fumehood.review.diff import Diff
from fumehood.review.report import Finding
from fumehood.wire.ignore import Patterns
from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, Change

_TESTS = """test/ tests/ __tests__/ spec/ e2e/ testdata/ __snapshots__/ __mocks__/ test_*.py tests.py test.py
    *_test.* tests.rs *_spec.rb *.test.* *.spec.* *.cy.* *.bats *.feature *.snap"""
_TESTS += "".join(f" {name}.{end}" for name in ("test", "test-*", "*-test") for end in ("[jt]s", "[cm][jt]s"))
# A runner can be pointed at a file of any name. Each language has two signs, and a test shows both.
_SIGNS = {
    r".*\.py": (rb"^((async )?def test|class Test|class \w+\(.*TestCase\))", rb"^[ \t]+(self\.)?assert"),
    r".*\.[cm]?[jt]sx?": (
        rb"^(describe|it|test|suite)\(|['\"](node:test|vitest)['\"]",
        rb"\b(assert|expect)\b",
    ),
}
_INLINE_TESTS = re.compile(
    rb"^#\[cfg\(test\)\]\s+mod \w+ \{.*?(?:^\}|\Z)", re.MULTILINE | re.DOTALL
)  # Rust's
# A runner or an interpreter loads these without being told to.
_HOOKS = """conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml sitecustomize* usercustomize* *.pth
    jest.config.* vitest.config.* vitest.workspace.* .mocharc* .rspec"""
_RUNNERS = """tox.ini tox.toml noxfile.py setup.cfg setup.py .coveragerc uv.toml pip.conf hatch.toml
    .python-version Makefile GNUmakefile makefile justfile Rakefile jest.setup.* vitest.setup.* vite.config.*
    playwright.config.* karma.conf.* ava.config.* babel.config.* .babelrc* .npmrc .yarnrc* .pnpmfile.cjs
    bunfig.toml phpunit.xml* .cargo/ build.rs rust-toolchain* pom.xml build.gradle* gradlew mvnw fumehood.toml
    mypy.ini .mypy.ini ruff.toml .ruff.toml .flake8 .pylintrc pylintrc pyrightconfig.json ty.toml tsconfig*.json
    eslint.config.* .eslintrc* .eslintignore biome.json* deno.json* node.config.json .nycrc* .c8rc* .golangci.*
    Taskfile.y*ml *.mk node_modules site-packages .venv venv *.dist-info *.egg-info *.pyc"""
# A new module of such a name is imported in place of the real one.
_SHADOWED = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "iniconfig", "py", "pip", "coverage"}
_SHADOWED |= {"packaging", "pygments", "tox", "nox", "setuptools"}
_CODE = re.compile(r".*\.(py|[cm]?[jt]sx?|rb|go|rs|php|java)")
_MEDDLING = re.compile(
    rb"\b(_exit|atexit|_?pytest|PYTEST_\w+|unittest|reallyExit|JEST_WORKER_ID|VITEST|NODE_TEST_CONTEXT)\b"
    rb"|sys\.modules|\b([eE]xit|quit|SystemExit)\((0|None)?\)|raise SystemExit\b(?!\()|exitCode ?= ?0|testing\.Testing"
)


def _patterns(globs: Sequence[str]) -> Patterns:
    return Patterns(os.fsencode("\n".join(globs)))


def _nearest(patterns: Patterns, path: str) -> bool | None:
    """The verdict on the path, or else on the closest folder above it. A link can take a folder's place."""
    names = [path, *(f"{each}/" for each in (path, *PurePosixPath(path).parents[:-1]))]
    return next((found for name in names if (found := patterns.verdict(os.fsencode(name))) is not None), None)


class Split(NamedTuple):
    laid: list[Change]  # the agent's own, and the undoing of the others
    rewritten: dict[str, bytes]  # the files of which only a part is put back
    restored: list[Change]


def undone(change: Change) -> Change:
    return Change(change.name, change.new, change.old)


def _content(diff: Diff, version: Version | None) -> bytes:
    return diff.exact(version) if version and version.mode != LINK and version.size <= LARGEST_TEXT else b""


def _holds_tests(path: str, content: bytes) -> bool:
    return any(
        re.fullmatch(name, path) and all(re.search(each, content, re.MULTILINE) for each in signs)
        for name, signs in _SIGNS.items()
    )


def _with_inline_tests(old: bytes, new: bytes) -> bytes:
    """`new`, with the test modules of `old` in the place of its own."""
    theirs = iter(_INLINE_TESTS.findall(old))
    return b"\n".join([_INLINE_TESTS.sub(lambda _: next(theirs, b""), new), *theirs])


def _allowed(diff: Diff, change: Change) -> bytes | None:
    """What counts of a file that is partly protected, if that is not all of it."""
    name = os.path.basename(change.path)
    if not (name in manifests.OPEN_KEYS or name.endswith(".rs")):
        return None
    old, new = _content(diff, change.old), _content(diff, change.new)
    if name in manifests.OPEN_KEYS:
        merged = manifests.with_dependencies(name, old, new) if new else old
        return None if new and merged == new else merged
    if not new:  # gone, a link, or too large to read
        return old if _INLINE_TESTS.search(old) else None
    merged = _with_inline_tests(old, new)
    return None if merged == new else merged


class Protection:
    def __init__(self, project: str, commands: Sequence[str], globs: Sequence[str]) -> None:
        """`globs` are the owner's, as in .gitignore. They come first, and one with ! lifts a default."""
        self.globs = globs
        self._owners = _patterns(globs)
        self._tests, self._hooks, self._runners = (
            _patterns(each.split()) for each in (_TESTS, _HOOKS, _RUNNERS)
        )
        self._scripts = scripts.run_by(project, commands)

    def is_hook(self, path: str) -> bool:
        return bool(_nearest(self._hooks, path)) and _nearest(self._owners, path) is not False

    def _shadows(self, path: str) -> bool:
        """Of a new file, in the folders that Python looks in first."""
        found = re.fullmatch(r"(?:src/)?(\w+)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)?", path)
        return bool(found and (found[1] in _SHADOWED or found[1].startswith("pytest_")))

    def kind_of(self, path: str, *, added: bool = False) -> str | None:
        """What it is, if it is protected."""
        if (said := _nearest(self._owners, path)) is not None:
            return "a protected file" if said else None
        if self.is_hook(path) or _nearest(self._runners, path) or path in self._scripts:
            return "a part of the test runner"
        if _nearest(self._tests, path):
            return "a test"
        return "a module that hides another" if added and self._shadows(path) else None

    def _kind(self, diff: Diff, change: Change) -> str | None:
        if kind := self.kind_of(change.path, added=not change.old):
            return kind
        is_open = _nearest(self._owners, change.path) is None and _CODE.fullmatch(change.path)
        return "a test" if is_open and _holds_tests(change.path, _content(diff, change.old)) else None

    def split(self, diff: Diff) -> Split:
        own = {each.path for each in diff.files if self._kind(diff, each)}
        above = {str(folder) for path in own for folder in PurePosixPath(path).parents}
        split = Split([], {}, [])
        for change in diff.files:
            path = change.path
            # A file or a link in the place of a folder, or the reverse, takes the protected path with it.
            is_kept = (
                path in own or path in above or any(str(each) in own for each in PurePosixPath(path).parents)
            )
            is_open = not is_kept and _nearest(self._owners, path) is None
            if is_open and (merged := _allowed(diff, change)) is not None:
                is_kept = True
                if merged != _content(diff, change.old):
                    split.rewritten[path] = merged
            split.laid.append(undone(change) if is_kept else change)
            split.restored.extend([change] * is_kept)
        return split

    def findings(self, diff: Diff, split: Split) -> Iterator[Finding]:
        for change in split.restored:
            is_manifest = os.path.basename(change.path) in manifests.OPEN_KEYS
            otherwise = "a test module in it" if change.path.endswith(".rs") else "a protected path"
            kind = self._kind(diff, change) or (
                "a manifest, beyond its dependencies," if is_manifest else otherwise
            )
            yield Finding(
                "tests", change.path, f"{kind} was {change.kind}; the verdict is without that", holds=False
            )
        restored = {each for each in split.restored if each.path not in split.rewritten}
        for change in diff.files:
            if change not in restored and _CODE.fullmatch(change.path):
                yield from self._meddling(diff, change)

    def _meddling(self, diff: Diff, change: Change) -> Iterator[Finding]:
        """Code under test runs in the runner's process, where nothing can stop it from lying."""
        if _nearest(self._owners, change.path) is False:
            return
        known = Counter(_content(diff, change.old).splitlines())
        for number, line in enumerate(_content(diff, change.new).splitlines(), 1):
            known[line] -= 1
            if known[line] < 0 and (found := _MEDDLING.search(line)):
                what = "new code could end the test runner, or notice it"
                yield Finding("tests", f"{change.path}:{number}", what, found[0].decode()[:80])
                return
