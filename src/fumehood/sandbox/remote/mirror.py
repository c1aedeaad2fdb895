"""The client's own run for a server's sandbox. It keeps the project's changes and the browser's downloads.

The changes are worked out here, from a private copy, as for a local sandbox; so review, apply and undo are
the same, and a server is trusted with the project no more than a sandbox is.
"""

import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from fumehood.errors import WorkspaceError
from fumehood.gateway.boundary import Owner
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.job import Job
from fumehood.gateway.secrets import Secrets
from fumehood.policy.base import plain
from fumehood.policy.model import Policy
from fumehood.record.log import Log
from fumehood.record.masker import Masker
from fumehood.record.sightings import Sighting
from fumehood.record.store import Status, beside
from fumehood.sandbox import stranded
from fumehood.sandbox.changes import _report
from fumehood.sandbox.remote import delta
from fumehood.sandbox.results import Changes
from fumehood.sandbox.runs import LiveRun, open_store
from fumehood.saved.snapshots import Stored
from fumehood.saved.start import _supply
from fumehood.text import one_line
from fumehood.workspace.copy import Workspace
from fumehood.workspace.kept import Kept, mask
from fumehood.workspace.project import check_project


class Mirror:
    """Every method blocks."""

    def __init__(
        self,
        policy: Policy,
        owner: Owner,
        folder: str | None,
        server: str,
        remote_run: str,
        secrets: Secrets | None,
        tenant: str,
        template: Stored | None = None,
    ) -> None:
        store = open_store()
        project = None if folder is None else check_project(folder, store.home)
        self.run = run = LiveRun.begin(store, beside(remote_run) if store.get(remote_run) else remote_run)
        self._policy = policy
        self._added: set[str] = set()
        self._noted: set[tuple[str, str]] = set()
        self._masker = masker = secrets._masker if secrets else Masker()
        try:
            self.workspace = workspace = Workspace(policy, project, store.home, run.scratch, surveyed=True)
            self._there: list[str] = []  # the template's trees, which the sandbox has already
            if template and template.has("workspace") and workspace.survey:
                self._there = template.layers("workspace")
                _supply(workspace.survey, template.folder / "workspace", self._there, workspace.covered)
            if project:
                run.escrow.follow(masker)
                workspace.plan(
                    secrets or Secrets(policy, HostCommands(policy, project, []), masker, owner.secrets),
                    None,
                )
                workspace.fill(run.id, None)
            self._log = Log(store, store.create(run.id, f"on {server}", project, tenant))
            self._log.masker = masker
        except BaseException:
            run.end(None, "failed", None)
            raise
        self.withheld: dict[str, str] = dict(workspace.survey.withheld) if workspace.survey else {}
        self.git_identity = workspace.survey.git_identity if workspace.survey else b""
        self._log.add(
            "run.start",
            project=project,
            server=server,
            remote_run=remote_run,
            isolation=policy.isolation,
            policy=plain(policy.sections),
            policy_source=policy.source,
            dry_run=owner.dry_run,
            supervised=owner.supervised,
        )
        self._log.commit()

    @property
    def trees(self) -> list[str]:
        """The big dependency trees, whose changes never come home."""
        return [at for _, at in self.workspace.layers if not f"/{at}".endswith("/.git/objects")]

    def pack(self, target: IO[bytes]) -> None:
        """What a local sandbox would see, and no more."""
        workspace = self.workspace
        hidden = {path.rstrip("/") for path in self.withheld} | workspace.covered

        def plain_file(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            member.mtime = int(member.mtime)  # a fraction would cost each file a second header
            return None if member.isdev() else member

        def shown(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            return None if member.name in hidden else plain_file(member)

        try:
            with tarfile.open(fileobj=target, mode="w") as archive:
                for name in sorted(os.listdir(workspace.copy)):
                    archive.add(workspace.copy / name, name, filter=plain_file)
                for source, at in workspace.layers:
                    if at not in self._there:
                        archive.add(os.path.realpath(source), at, filter=shown)
        except OSError as error:
            raise WorkspaceError(
                f"the project could not be packed: {error.filename}: {error.strerror}"
            ) from None

    def take(self, source: IO[bytes]) -> None:
        self._added = delta.catch_up(source, self.workspace.copy, self._added)

    def await_changes(self) -> None:
        """If the run ends before `have_changes`, its copy is kept for them."""
        stranded.await_changes(self.run.scratch, self._added)

    def have_changes(self) -> None:
        stranded.have_changes(self.run.scratch)

    def so_far(self) -> Changes:
        with tempfile.TemporaryDirectory(dir=self.run.scratch) as blobs:
            mask(changes := self.workspace.changes(Path(blobs), None), Path(blobs), self._masker)
            return _report(changes, Path(blobs), self.workspace.path)

    def download_folder(self) -> Path:
        (folder := self.run.store.artifacts(self.run.id) / "downloads").mkdir(parents=True, exist_ok=True)
        return folder

    def count(self, size: int) -> None:
        self._log.artifact_bytes += size

    def _note(self, sightings: list[Sighting], job: Job) -> None:
        for each in sightings:
            if (key := (each.channel, each.host)) not in self._noted:
                self._noted.add(key)
                self._log.add("planted", channel=one_line(each.channel), host=one_line(each.host))
        for kind, marks in (("private", job.state.private), ("nearby", job.state.nearby)):
            for source in sorted(marks):
                if (kind, source) not in self._noted:
                    self._noted.add((kind, source))
                    self._log.add(kind, source=source)

    def warn(self, sightings: list[Sighting], job: Job) -> None:
        """Before the files that they warn of: this process, or the server, may not live to see the end."""
        self._note(sightings, job)
        self._log.commit()

    def end(self, status: Status, exit_code: int | None, reason: str, job: Job) -> None:
        self._note([], job)
        self.run.end(self._log, status, self._policy.record.keep, exit_code, reason, job.private)

    def kept(self) -> Kept:
        return Kept(self.run.store, self.run.store.find(self.run.id))

    def at_the_end(self) -> Changes:
        kept = self.kept()
        return _report(kept.changes(), kept.blobs, kept.run.project)
