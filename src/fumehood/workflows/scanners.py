"""The static scan: other people's tools, on copies of the changed files, in a sandbox with nothing else.

The copies get names of ours and lose their directives, so the change cannot configure or silence a tool.
Both versions are scanned, and only what the new one adds is reported.
"""

import asyncio
import itertools
import os
import re
import sysconfig
from collections import Counter
from typing import NamedTuple

from fumehood.policy.model import Policy
from fumehood.review.diff import Diff
from fumehood.review.report import Finding, SlowResults
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import one_line, some
from fumehood.threads import offload
from fumehood.workflows.errands import errand
from fumehood.workspace.base import LINK
from fumehood.workspace.changes import Change

_SECONDS = 300
_LARGEST = 4 << 20
_BATCH, _WRITTEN_AT_ONCE = 1000, 50
_NOT_FOUND = 127
_DIRECTIVE = re.compile(rb"(?i)(eslint|oxlint)(?=-disable)|shellcheck(?=\s)")
_SHEBANGS = {".sh": rb"#!.*\b(ba|da|k)?sh\b", ".py": rb"#!.*\bpython", ".js": rb"#!.*\bnode\b"}
_NO_CODE = re.compile(r"(?i).*\.(md|rst|txt|json|toml|lock|cfg|ini|csv|svg|png|jpe?g|gif|ico|css)|.*ignore")
_GCC = r"(?P<file>(?:old|new)\d+\.\w+):(?P<line>\d+):(?:\d+:)? (?P<said>.+)"
_GITHUB = r"::\w+ file=(?P<file>[\w.]+),line=(?P<line>\d+),.*?::\S+ (?P<said>.+)"


class Scanner(NamedTuple):
    program: str
    reads: str  # paths
    arguments: str
    line: str  # of its output, for one finding
    install: str


SCANNERS = (
    Scanner(
        "ruff",
        r".*\.py",
        # Bandit's rules, less those that ordinary code trips: assert, random, any subprocess, and the like.
        "check --isolated --no-cache --ignore-noqa --output-format concise --target-version py314 --select S "
        "--ignore S101,S104,S105,S106,S107,S108,S110,S112,S113,S310,S311,S603,S606,S607",
        _GCC,
        "pip install ruff",
    ),
    Scanner(
        "oxlint",
        r".*\.[cm]?[jt]sx?",
        "--format unix --react-plugin -A all -D no-eval -D no-new-func -D no-script-url -D react/no-danger",
        _GCC,
        "npm install --global oxlint",
    ),
    Scanner(
        "shellcheck",
        r".*\.(ba)?sh",
        "--norc --format gcc --severity warning --exclude SC1090,SC2034,SC2148,SC2154,SC2155",
        _GCC,
        "apt install shellcheck",
    ),
    Scanner(
        "zizmor",
        r"\.github/workflows/[^/]+\.ya?ml",
        "--offline --no-config --no-ignores --no-exit-codes --strict-collection --min-severity medium --format github",
        _GITHUB,
        "pip install zizmor",
    ),
)


class _File(NamedTuple):
    path: str
    suffix: str
    versions: dict[str, bytes]  # "new", and "old" if there was one


def _sorted_out(diff: Diff) -> tuple[dict[Scanner, list[_File]], list[str]]:
    """The files for each scanner, and those that may be code and have none."""
    chosen: dict[Scanner, list[_File]] = {}
    rest = []
    for change in diff.files:
        if not change.new or change.new.mode == LINK or _NO_CODE.fullmatch(change.path):
            continue
        if change.new.size <= _LARGEST and (found := _with_scanner(diff, change)):
            chosen.setdefault(found[0], []).append(found[1])
        else:
            rest.append(change.path)
    return chosen, rest


def _with_scanner(diff: Diff, change: Change) -> tuple[Scanner, _File] | None:
    both = {"old": change.old, "new": change.new}
    versions = {
        age: _DIRECTIVE.sub(b"", diff.read(each))
        for age, each in both.items()
        if each and each.size <= _LARGEST
    }
    by_shebang = [suffix for suffix, line in _SHEBANGS.items() if re.match(line, versions["new"][:200])]
    for path in (change.path, *by_shebang):
        for scanner in SCANNERS:
            if re.fullmatch(scanner.reads, path, re.DOTALL):
                return scanner, _File(change.path, path.rpartition(".")[2], versions)
    return None


def _new_findings(scanner: Scanner, files: list[_File], output: str) -> list[Finding]:
    """A finding is the same if its words and its line's text are, wherever that line has moved."""
    known: Counter[tuple[int, str, bytes]] = Counter()
    lines: dict[str, list[bytes]] = {}
    found = []
    matches = filter(None, (re.fullmatch(scanner.line, line) for line in output.split("\n")))
    for match in sorted(matches, key=lambda match: not match["file"].startswith("old")):
        name, line = match["file"], int(match["line"])
        age, number = name[:3], int(name[3:].partition(".")[0])
        if name not in lines:
            lines[name] = files[number].versions[age].splitlines()
        key = number, match["said"], b"".join(lines[name][line - 1 : line]).strip()
        known[key] += 1 if age == "old" else -1
        if known[key] < 0:
            place = f"{files[number].path}:{line}"
            found.append(Finding("static", place, scanner.program, one_line(match["said"], 300)))
    return found


async def _scan(box: AsyncSandbox, program: str, scanner: Scanner, files: list[_File]) -> list[Finding]:
    names = {
        f"{age}{number}.{file.suffix}": data
        for number, file in enumerate(files)
        for age, data in file.versions.items()
    }
    for some_files in itertools.batched(names.items(), _WRITTEN_AT_ONCE, strict=False):
        await asyncio.gather(*itertools.starmap(box.files.write, some_files))
    result = await box.exec([program, *scanner.arguments.split(), *names], timeout=_SECONDS)
    if result.exit_code == 0 or (result.exit_code == 1 and re.search(f"(?m)^{scanner.line}", result.stdout)):
        return _new_findings(scanner, files, result.stdout)
    # Breaking a scanner must not be a way to silence it.
    said = one_line((result.message or result.stderr).strip()[-300:], 300)
    return [Finding("static", some([file.path for file in files]), f"{scanner.program} failed", said)]


def _ours() -> dict[str, str]:
    """Those that were installed with fumehood, whose folder need not be on the owner's PATH."""
    paths = {each.program: os.path.join(sysconfig.get_path("scripts"), each.program) for each in SCANNERS}
    return {program: os.path.realpath(path) for program, path in paths.items() if _is_native(path)}


def _is_native(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


async def static_scan(diff: Diff, policy: Policy, results: SlowResults) -> None:
    chosen, rest = await offload(_sorted_out, diff)
    if rest:
        results.unchecked.append(("Static scan of files that no scanner reads, or over 4 MiB", some(rest)))
    if not chosen:
        return
    ours = _ours()
    mounts = [{"source": path, "target": f"/scanners/{program}"} for program, path in ours.items()]
    bare = policy.only("isolation", "record").widened({"workspace": {"mounts": mounts}})
    async with errand(diff, "scan", bare) as box:
        for scanner, files in chosen.items():
            program = "/scanners/" * (scanner.program in ours) + scanner.program
            version = await box.exec([program, "--version"], timeout=_SECONDS)
            if version.exit_code == _NOT_FOUND:
                gap = f"Static scan by {scanner.program}, which is not installed (`{scanner.install}`)"
                results.unchecked.append((gap, some([file.path for file in files])))
                continue
            number = re.search(r"\d+(\.\d+)+", version.stdout)
            results.scanners.append(f"{scanner.program} {number[0] if number else ''}".strip())
            for at in range(0, len(files), _BATCH):
                results.findings += await _scan(box, program, scanner, files[at : at + _BATCH])
