"""How a diff changes what the project installs, and from where."""

import os
import re
from collections.abc import Iterator, Sequence

from fumehood.policy.packages import file_at
from fumehood.policy.reviewing import PUBLIC_REGISTRIES, ReviewRules
from fumehood.policy.services import Url
from fumehood.review import manifests
from fumehood.review.diff import Diff
from fumehood.review.report import Dependency, Finding, Report
from fumehood.text import some
from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import Change
from fumehood.workspace.lockfiles import INDEX, LARGEST, UNREADABLE, Entry, Reader

_DEFAULTS = {"python": PUBLIC_REGISTRIES[0], "node": PUBLIC_REGISTRIES[2]}
_MOST_SOURCES = 3  # that are listed; a lock file has one for each wheel
_Entries = dict[str, set[Entry]]  # by name


def _is_in_project(source: str, file: str) -> bool:
    path = re.sub(r"^(file|link):(?!//)", "", source)
    whole = os.path.normpath(os.path.join(os.path.dirname(file), path))
    return not re.search(r"[:$~]", path) and whole.split("/")[0] not in ("", "..")


def is_approved(source: str, registries: Sequence[Url]) -> bool:
    try:
        url = Url.parse(source)
    except ValueError:
        return False
    return not re.search(r"(?i)\\|/(\.|%2e){2}", url.target) and any(
        (url.scheme, url.host, url.port) == (each.scheme, each.host, each.port)
        and f"{url.target}/".startswith(each.target.rstrip("/") + "/")
        for each in registries
    )


def _entries(diff: Diff, reader: Reader, version: Version | None) -> _Entries:
    if version and (version.size > LARGEST or version.mode == LINK):
        raise ValueError
    found: _Entries = {}
    for each in reader(diff.read(version).decode("utf-8-sig")) if version else ():
        found.setdefault(each.package.name, set()).add(each)
    return found


def _versions(entries: set[Entry]) -> str:
    return ", ".join(sorted({each.version for each in entries} - {""}))


def _other_package(new: Entry) -> str | None:
    """An approved registry serves an attacker's packages too, and a lock file can point any name at one."""
    for source in new.sources:
        found = file_at("/" + source.partition("#")[0].split("/", 3)[-1]) if "://" in source else None
        if found and found.name != new.package.name:
            return source
    return None


def _swaps_hash(new: Entry, old: set[Entry]) -> bool:
    """More hashes, for more wheels, are usual. So is one of a better kind."""
    before = {digest for each in old if each.version == new.version for digest in each.hashes}
    kinds = {digest[:6] for digest in before}
    if not new.hashes:
        return bool(before) and all(each.hashes for each in old)
    return not before & set(new.hashes) and any(digest[:6] in kinds for digest in new.hashes)


def _compare(
    file: str, old: _Entries, new: _Entries, rules: ReviewRules
) -> Iterator[tuple[Dependency, Finding | None]]:
    for name in sorted(old.keys() - new.keys()):
        gone = min(old[name])
        yield (
            Dependency(file, gone.ecosystem, gone.name, "removed", _versions(old[name]), "", (), (), True),
            None,
        )
    for name, entries in sorted(new.items()):
        before = old.get(name, set())
        for each in sorted(entries - before):
            outside = [
                source
                for source in each.sources or [_DEFAULTS[each.ecosystem]]
                if not _is_in_project(source, file)
            ]
            strange = [source for source in outside if not is_approved(source, rules.registries)]
            named, problem = f"{each.name} {each.version}".strip(), None
            if strange:
                problem = "a source that is no approved registry", f"{named} from {strange[0]}"
            elif other := _other_package(each):
                problem = "another package's file under this name", f"{named} from {other}"
            elif _swaps_hash(each, before):
                problem = "the same version with another hash, or with none", named
            elif each.name.startswith("(all in"):
                problem = "takes requirements from a file that was not read as such", each.sources[0]
            elif outside and not before and each.name != INDEX and rules.new_dependencies == "hold":
                problem = "a new dependency", named
            listed = Dependency(
                file,
                each.ecosystem,
                each.name,
                "changed" if before else "added",
                each.version,
                _versions(before),
                each.hashes,
                tuple(strange or each.sources)[:_MOST_SOURCES],
                not strange,
            )
            yield listed, Finding("dependency", file, *problem) if problem else None


def _check_file(diff: Diff, change: Change, reader: Reader, rules: ReviewRules, report: Report) -> None:
    try:
        old = _entries(diff, reader, change.old)
    except UNREADABLE:
        old = {}
    try:
        new = _entries(diff, reader, change.new)
    except UNREADABLE:
        what = "cannot be read as UTF-8 text in its format, so it may install anything"
        report.findings.append(Finding("dependency", change.path, what))
        return
    for dependency, finding in _compare(change.path, old, new, rules):
        report.dependencies.append(dependency)
        report.findings += [finding] if finding else []


def _may_install(diff: Diff, change: Change) -> bool:
    """Below the top, a setup.py without the word is an ordinary module."""
    assert change.new
    if not change.path.endswith("/setup.py") or change.new.size > LARGEST or change.new.mode == LINK:
        return True
    return b"setup" in diff.read(change.new)


def check_dependencies(diff: Diff, rules: ReviewRules, report: Report) -> None:
    unread = []
    for change in diff.files:
        if reader := manifests.reader_for(change.path):
            _check_file(diff, change, reader, rules, report)
        elif manifests.is_unread(change.path):
            unread.append(change.path)
            if change.new and _may_install(diff, change):
                what = "its dependencies were not checked, so it may install anything"
                report.findings.append(Finding("dependency", change.path, what))
    if unread:
        report.unchecked.append(("Dependencies in files of a kind that is not read", some(unread)))
    if report.dependencies:
        report.unchecked.append(("The dependencies' own code, and known vulnerabilities in them", ""))
