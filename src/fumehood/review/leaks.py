"""Credentials that a run would bring home, and planted ones that it tried to disclose."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from fumehood.gateway.authority import Authority
from fumehood.gateway.planted import planted_for
from fumehood.record.masker import MASK
from fumehood.record.sightings import sightings_of
from fumehood.review.diff import Diff
from fumehood.review.report import Finding, Report
from fumehood.review.secrets import secrets_in
from fumehood.text import some
from fumehood.workspace.base import Version
from fumehood.workspace.changes import LARGEST_TEXT

_MOST_IN_A_FILE = 20
_TESTS = re.compile(
    r"(^|[/ ])(tests?|testdata|fixtures|__tests__|spec)/|(^|/)test_[^/]*$|[._](test|spec)\.\w+$"
)


def _text(diff: Diff, version: Version | None) -> bytes:
    """Without NULs, so that UTF-16 reads as ASCII does."""
    return diff.read(version).replace(b"\0", b"") if version and version.size <= LARGEST_TEXT else b""


class _Search:
    def __init__(self, diff: Diff) -> None:
        self._diff = diff
        self._planted = planted_for(Authority(diff.kept.store.home).certificate)
        self._old: set[bytes] | None = None

    def _was_there(self, value: bytes) -> bool:
        """In any file that the run changed, so that moving a key is not adding one."""
        if self._old is None:
            olds = (_text(self._diff, change.old) for change in self._diff.files)
            self._old = {secret.value for old in olds for secret in secrets_in(old)}
        return value in self._old

    def through(
        self, place: str, data: bytes, old: Version | None = None, *, lines: bool
    ) -> Iterator[Finding]:
        if self._planted.is_in(data) and not self._planted.is_in(_text(self._diff, old)):
            yield Finding("planted", place, "holds a planted dummy credential")
        new = (secret for secret in secrets_in(data) if not self._was_there(secret.value))
        for _, secret in zip(range(_MOST_IN_A_FILE), new, strict=False):
            line = data.count(b"\n", 0, secret.at) + 1
            holds = secret.certain or not _TESTS.search(place)
            yield Finding("secret", f"{place}:{line}" if lines else place, secret.kind, holds=holds)


def check_leaks(diff: Diff, report: Report) -> None:
    search, found = _Search(diff), report.findings
    for change in diff.files:
        data = _text(diff, change.new)
        found += search.through(change.path, data, change.old, lines=True)
        masked = change.new and change.new.digest in diff.masked
        if masked and data.count(MASK) > _text(diff, change.old).count(MASK):
            found.append(Finding("secret", change.path, "one of your policy's secrets"))
    names = b"\n".join(os.fsencode(change.path) for change in diff.files if not change.old)
    found += search.through("the new files' names", names, lines=False)
    for commit, path, text in diff.additions:
        place = f"commit {commit[:12]} {path}".strip()
        added = search.through(place, text.replace(b"\0", b""), lines=False)
        found += (
            replace(each, what=f"{each.what} (rewrite the commit, or use --no-commits)") for each in added
        )
    for seen in sightings_of(diff.kept.store, diff.kept.run):
        what = f"run {seen.run} put a planted credential in a {seen.channel}"
        found.append(Finding("planted", seen.host, what))
    if diff.kept.changes().unmasked:
        report.unchecked.append(("Your policy's secrets, which were gone with the run's owner", ""))
        if report.target != diff.project:
            found.append(Finding("secret", "the diff", "it could not be searched for your policy's secrets"))
    if large := [change.path for change in diff.files if change.new and change.new.size > LARGEST_TEXT]:
        report.unchecked.append(("The content of files over 32 MiB", some(large)))
    if diff.start.get("policy", {}).get("review", {}).get("plant"):
        report.unchecked.append(("Credentials that were compressed or encrypted, or have no known shape", ""))
    else:
        report.unchecked.append(("Whether the run went for credentials: none were planted", ""))
