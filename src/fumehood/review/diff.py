"""Exactly what is under review: some of a run's kept changes, read as data."""

import contextlib
import functools
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import PolicyError, RecordError, WorkspaceError
from fumehood.policy.base import table
from fumehood.policy.model import Policy
from fumehood.policy.reviewing import ReviewRules
from fumehood.record.trust import find_policy, is_trusted
from fumehood.text import one_line
from fumehood.workspace.base import Version
from fumehood.workspace.changes import Change
from fumehood.workspace.commits import Listing
from fumehood.workspace.kept import Kept, commits_folder
from fumehood.workspace.originals import stored_bytes

if TYPE_CHECKING:
    from fumehood.workspace.bundles import Addition

_RECORDED = "the run's policy"


def as_flags(include: Sequence[str] = (), skip: Sequence[str] = (), commits: bool = True) -> str:
    """The command line's words for a choice of changes."""
    chosen = {"--include": include, "--skip": skip}
    words = [
        word
        for flag, paths in chosen.items()
        for path in ([paths] if isinstance(paths, str) else paths)
        for word in (flag, path)
    ]
    return shlex.join(words + ["--no-commits"] * (not commits))


# Gives the text that a run's waiting commits add. That takes a sandbox, so it is handed to us.
CommitReader = Callable[[Kept], "list[Addition]"]


def _hash(value: object) -> str:
    return f"sha256:{hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()}"


class Diff:
    def __init__(self, kept: Kept, files: list[Change], commits: CommitReader | None) -> None:
        """With no reader for `commits`, they are no part of it."""
        if not kept.run.project:
            raise WorkspaceError(f"run {kept.run.id} had no project, so it has no changes to review")
        self.kept = kept
        self.project = kept.run.project
        self.files = sorted(files, key=lambda change: change.name)
        self.masked = kept.changes().masked
        self.folder = kept.store.artifacts(kept.run.id)
        waiting = sorted(kept.waiting_commits()) if commits else []
        tips = [(git, Listing.load(commits_folder(self.folder, git)).tips) for git in waiting]
        self.files_digest = _hash(self.files)
        self.digest = _hash([self.files_digest, tips]) if tips else self.files_digest
        self._commits = commits

    @functools.cached_property
    def additions(self) -> list[Addition]:
        return self._commits(self.kept) if self._commits else []

    def exact(self, version: Version) -> bytes:
        return self._blob(version.digest)

    def read(self, version: Version) -> bytes:
        """With the policy's secrets masked, so that nothing which is quoted from it can hold one."""
        data = self.exact(version)
        return self._blob(self.masked[version.digest]) if version.digest in self.masked else data

    def _blob(self, digest: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            if hashlib.sha256(data := stored_bytes(self.kept.blobs, digest)).hexdigest() == digest:
                return data
        raise RecordError(
            f"the kept content of run {self.kept.run.id} is damaged; see `fumehood runs verify`"
        )

    def events(self, kind: str) -> Iterator[dict[str, Any]]:
        return self.kept.store.events(self.kept.run, kind, containing=f'"type":"{kind}"')

    @property
    def start(self) -> dict[str, Any]:
        return next(self.events("run.start"), {})

    @property
    def task(self) -> dict[str, Any]:
        """The verdict of the task that the run was, if it was one."""
        return [{}, *self.events("task.end")][-1]

    @property
    def private(self) -> list[str]:
        """The sources of private data that the run had read."""
        return [source for event in self.events("changes") for source in event["private"]]

    def _trusted_policy(self) -> Policy | None:
        with contextlib.suppress(PolicyError):
            if (found := find_policy(self.project)) and is_trusted(self.kept.store, found):
                return found
        return None

    def owners_rules(self) -> ReviewRules:
        recorded = self.start.get("policy", {}).get("review", {})
        return trusted.review if (trusted := self._trusted_policy()) else table(recorded, ReviewRules)

    def owners_policy(self) -> Policy:
        """The project's, if the owner trusts it as it is now; or else the one that the run had."""
        if trusted := self._trusted_policy():
            return trusted
        start = self.start
        policy, source = Policy(**start.get("policy", {}) | {"approvals": {}}), start.get("policy_source", "")
        policy.base = os.path.dirname(source) if os.path.isabs(source) else self.project
        policy.source = _RECORDED
        return policy


def check_scripts(policy: Policy) -> None:
    """Before its secrets are read. The record has a script's name, and an apply may have changed it since."""
    for word in (word for command in policy.commands() for word in command if policy.source == _RECORDED):
        if os.path.isfile(path := policy.path(word)):
            raise PolicyError(
                f"{_RECORDED} runs {one_line(path)} on this machine, and that may have changed since; "
                "run `fumehood trust`, or name the policy with --policy"
            )
