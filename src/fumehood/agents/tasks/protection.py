"""Which changes the verdict is given without: those to the tests, and to whatever runs them."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from fumehood.agents.tasks import manifests
from fumehood.review.diff import Diff
from fumehood.review.report import Finding
from fumehood.wire.ignore import Patterns
from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, Change
from fumehood.workspace.project import read_small

_TESTS = """test/ tests/ __tests__/ spec/ e2e/ testdata/ __snapshots__/ __mocks__/ test_*.py tests.py test.py
    *_test.* *_spec.rb *.test.* *.spec.* test-*.js test.js"""
# A runner or an interpreter loads these without being told to.
_HOOKS = """conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml sitecustomize* usercustomize* *.pth
    jest.config.* vitest.config.* vitest.workspace.* .mocharc* .rspec"""
_RUNNERS = """tox.ini tox.toml noxfile.py setup.cfg setup.py .coveragerc uv.toml pip.conf hatch.toml
    .python-version Makefile GNUmakefile makefile justfile Rakefile jest.setup.* vitest.setup.* vite.config.*
    playwright.config.* karma.conf.* ava.config.* babel.config.* .babelrc* .npmrc .yarnrc* .pnpmfile.cjs
    bunfig.toml phpunit.xml* .cargo/ build.rs rust-toolchain* pom.xml build.gradle* gradlew mvnw fumehood.toml
    node_modules site-packages .venv venv *.dist-info *.egg-info *.pyc"""
# A new module of such a name is imported in place of the real one.
_SHADOWED = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "iniconfig", "py", "pip", "coverage"}
_SHADOWED |= {"packaging", "pygments", "tox", "nox", "setuptools"}
_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|ruby|perl|php|tsx|deno|bun|source|\.")
_WRAPPERS = ("env", "exec", "time", "uv", "poetry", "run", "npx")
_CODE = re.compile(r".*\.(py|[cm]?[jt]sx?|rb|go|rs|php|java)")
_MEDDLING = re.compile(
    rb"\b(_exit|atexit|_?pytest|PYTEST_\w+|unittest|reallyExit|JEST_WORKER_ID|VITEST|NODE_TEST_CONTEXT)\b"
    rb"|sys\.modules|(process(\.|::)exit|os\.Exit|System\.exit)\(0?\)|exitCode ?= ?0|testing\.Testing"
)


def _patterns(globs: Sequence[str]) -> Patterns:
    return Patterns(os.fsencode("\n".join(globs)))


def _nearest(patterns: Patterns, path: str) -> bool | None:
    """The verdict on the path, or else on the closest folder above it. A link can take a folder's place."""
    names = [path, *(f"{each}/" for each in (path, *PurePosixPath(path).parents[:-1]))]
    return next((found for name in names if (found := patterns.verdict(os.fsencode(name))) is not None), None)


def scripts_in(command: str) -> Iterator[str]:
    """The files that a command runs as programs; not those that it only names."""
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, expecting, option = True, True, ""
    with contextlib.suppress(ValueError):  # the shell will say what is wrong with it
        for word in lexer:
            if not word.strip("();&|"):
                expecting = True
            elif not expecting or word in _WRAPPERS or _INTERPRETER.fullmatch(os.path.basename(word)):
                pass
            elif re.fullmatch("-[a-z]*c", option):
                expecting = False
                yield from scripts_in(word)
            elif not (word.startswith("-") or "=" in word):
                expecting = False
                if option == "-m":
                    yield from (word.replace(".", "/") + ending for ending in (".py", "/__main__.py"))
                else:
                    yield os.path.normpath(word).removeprefix("/workspace/")
            option = word


def _npm_tests(project: str) -> list[str]:
    try:
        scripts = manifests.parsed("package.json", read_small(f"{project}/package.json") or b"")["scripts"]
        return [str(command) for name, command in scripts.items() if re.match("(pre|post)?test", name)]
    except ValueError, KeyError, AttributeError:
        return []


class Split(NamedTuple):
    laid: list[Change]  # the agent's own, and the undoing of the others
    rewritten: dict[str, bytes]  # manifests, with the agent's dependencies alone
    restored: list[Change]


def undone(change: Change) -> Change:
    return Change(change.name, change.new, change.old)


def _content(diff: Diff, version: Version | None) -> bytes:
    return diff.exact(version) if version and version.mode != LINK and version.size <= LARGEST_TEXT else b""


class Protection:
    def __init__(self, project: str, commands: Sequence[str], globs: Sequence[str]) -> None:
        """`globs` are the owner's, as in .gitignore. They come first, and one with ! lifts a default."""
        self.globs = globs
        self._owners = _patterns(globs)
        self._tests, self._hooks, self._runners = (
            _patterns(each.split()) for each in (_TESTS, _HOOKS, _RUNNERS)
        )
        self._scripts = {path for each in (*commands, *_npm_tests(project)) for path in scripts_in(each)}

    def is_hook(self, path: str) -> bool:
        return bool(_nearest(self._hooks, path)) and _nearest(self._owners, path) is not False

    def _shadows(self, path: str) -> bool:
        """Of a new file, in the folders that Python looks in first."""
        found = re.fullmatch(r"(?:src/)?(\w+)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)?", path)
        return bool(found and found[1] in _SHADOWED)

    def kind_of(self, path: str, *, added: bool = False) -> str | None:
        """What it is, if it is protected."""
        if (said := _nearest(self._owners, path)) is not None:
            return "a protected file" if said else None
        if self.is_hook(path) or _nearest(self._runners, path) or path in self._scripts:
            return "a part of the test runner"
        if _nearest(self._tests, path):
            return "a test"
        return "a module that hides another" if added and self._shadows(path) else None

    def split(self, diff: Diff) -> Split:
        own = {each.path for each in diff.files if self.kind_of(each.path, added=not each.old)}
        above = {str(folder) for path in own for folder in PurePosixPath(path).parents}
        split = Split([], {}, [])
        for change in diff.files:
            path, name = change.path, os.path.basename(change.path)
            # A file or a link in the place of a folder, or the reverse, takes the protected path with it.
            is_kept = (
                path in own or path in above or any(str(each) in own for each in PurePosixPath(path).parents)
            )
            if not is_kept and name in manifests.OPEN_KEYS and _nearest(self._owners, path) is None:
                old, new = _content(diff, change.old), _content(diff, change.new)
                merged = manifests.with_dependencies(name, old, new) if new else old
                is_kept = not new or merged != new
                if is_kept and merged != old:
                    split.rewritten[path] = merged
            split.laid.append(undone(change) if is_kept else change)
            split.restored.extend([change] * is_kept)
        return split

    def findings(self, diff: Diff, split: Split) -> Iterator[Finding]:
        for change in split.restored:
            is_manifest = os.path.basename(change.path) in manifests.OPEN_KEYS
            otherwise = "a manifest, beyond its dependencies," if is_manifest else "a protected path"
            kind = self.kind_of(change.path, added=not change.old) or otherwise
            yield Finding(
                "tests", change.path, f"{kind} was {change.kind}; the verdict is without that", holds=False
            )
        restored = set(split.restored)
        for change in diff.files:
            if change not in restored and _CODE.fullmatch(change.path):
                yield from self._meddling(diff, change)

    def _meddling(self, diff: Diff, change: Change) -> Iterator[Finding]:
        """Code under test runs in the runner's process, where nothing can stop it from lying."""
        if _nearest(self._owners, change.path) is False:
            return
        known = set(_content(diff, change.old).splitlines())
        for number, line in enumerate(_content(diff, change.new).splitlines(), 1):
            if line not in known and (found := _MEDDLING.search(line)):
                what = "new code could end the test runner, or notice it"
                yield Finding("tests", f"{change.path}:{number}", what, found[0].decode()[:80])
                return
