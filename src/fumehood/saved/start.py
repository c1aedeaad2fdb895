"""What a sandbox's files start from: the project, a template, a snapshot, an earlier run or a named workspace."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fumehood.errors import UsageError, WorkspaceError
from fumehood.gateway.secrets import Secrets
from fumehood.isolation.backend import HOME, Volume
from fumehood.policy.model import Policy
from fumehood.record.sightings import Sighting, as_fields, sightings_of
from fumehood.record.store import Store
from fumehood.record.tenants import OWNER
from fumehood.saved import bases, leftovers, snapshots, trees
from fumehood.saved.named import Named
from fumehood.saved.snapshots import Launch, Part, Snapshot, Stored
from fumehood.text import one_line, some
from fumehood.workspace import project
from fumehood.workspace.copy import Workspace
from fumehood.workspace.kept import Kept
from fumehood.workspace.survey import Survey

PLACES: dict[Part, str] = {"root": "/", "home": HOME, "tmp": "/tmp"}


class Origin(NamedTuple):
    """As the caller gave it."""

    tenant: str | None = None
    snapshot: Snapshot | Stored | str | None = None
    template: str | None = None
    named: str | None = None
    resume: str | None = None
    as_root: bool = False


class Start:
    """Every method blocks. They are called in the order in which they stand."""

    def __init__(self, store: Store, policy: Policy, origin: Origin, folder: str | None) -> None:
        self.project = None if folder is None else project.check_project(folder, store.home)
        self._tenant = origin.tenant
        self.template = origin.template  # the name of the one to use, in place of the policy's
        self.source: Stored | None = None  # the snapshot or template that gives HOME and the system
        self.is_whole = False  # and the workspace as well
        self.folder_snapshot: Stored | None = None
        self.named: Named | None = None
        self.private: set[str] = set()
        self.nearby: set[str] = set()
        self.notes: list[str] = []  # for the owner
        self.held = contextlib.ExitStack()
        self.since_ns = 0
        self._planted: list[Sighting] = []
        self._is_writer = False
        self._store = store
        self._policy = policy
        self._origin = origin
        self._resumed: Kept | None = None
        self._left: leftovers.Leftovers | None = None
        if sum(map(bool, (origin.snapshot, origin.resume))) + bool(origin.template and origin.snapshot) > 1:
            raise UsageError(
                "a snapshot is a whole starting point; drop --resume and --template, or the snapshot"
            )
        if origin.snapshot:
            self._from_snapshot(origin.snapshot)
        elif origin.resume:
            self._from_run(origin.resume)
        self.tenant = self._tenant or OWNER
        self.launch = self.source.about.launch if self.source else Launch()
        if origin.named:
            self.named = Named(store.home, self.tenant, origin.named)

    def _same_project(self, theirs: str | None, whose: str) -> None:
        if self.project not in (None, theirs):
            raise UsageError(f"{whose} is of {one_line(theirs or 'no project')}; leave the workspace out")
        self.project = theirs

    def _from_snapshot(self, wanted: Snapshot | Stored | str) -> None:
        stored = (
            wanted if isinstance(wanted, Stored) else snapshots.find(self._store.home, wanted, self._tenant)
        )
        self._tenant = self._tenant or stored.about.tenant
        if stored.place is not None:
            self.folder_snapshot = stored
            return
        self._same_project(stored.project, f"the snapshot {stored.about.id}")
        if stored.project and self._policy.workspace.mode == "direct":
            raise UsageError('a snapshot is a copy; use mode = "copy" under [workspace]')
        self.source, self.is_whole = stored, True

    def _from_run(self, name: str) -> None:
        store = self._store
        own = (
            each
            for each in store.own_runs(self._tenant)
            if each.project and self.project in (None, each.project)
        )
        run = next(own, None) if name == "last" else store.find(name)
        if run is None or self._tenant not in (None, run.tenant):
            raise UsageError(
                f"there is no run {one_line(name)!r} to resume here; `fumehood runs list` shows them"
            )
        if not run.project:
            raise UsageError(
                f"run {run.id} had no project, so it left only its record; use a named workspace"
            )
        self._same_project(project.check_project(run.project, store.home), f"run {run.id}")
        self._tenant, self._resumed, self._left = (
            run.tenant,
            Kept(store, run),
            leftovers.Leftovers(store, run),
        )
        if (tier := self._resumed.tier) != "process" and "isolation" not in self._policy._document:
            raise UsageError(
                f"run {run.id} was on the {tier} tier; add --isolation {tier}, or name the weaker one that you want"
            )
        self._changes = self._resumed.changes()
        if run.changes == "pending" and self._policy.workspace.mode == "direct":
            raise UsageError(f"run {run.id} has changes waiting; apply them before resuming in direct mode")
        self.private.update(source for event in store.events(run, "run.end") for source in event["private"])
        self.nearby.update(event["source"] for event in store.events(run, "nearby"))
        if run.changes != "applied":  # or the owner has accepted them
            self._planted = sightings_of(store, run)
        if self._left.were_pruned:
            self.notes.append(
                f"run {run.id} is too old to have its HOME and dependencies; its changes are here"
            )
        if plan := self._left.plan:
            self.template = self.template or plan.template
            if plan.snapshot and not self.template:
                try:
                    self.source = snapshots.find(store.home, plan.snapshot, self._tenant)
                except UsageError:
                    raise UsageError(
                        f"run {run.id} started from the snapshot {plan.snapshot}, which has been removed; "
                        "apply its changes, and start a new run"
                    ) from None

    @property
    def described(self) -> dict[str, object]:
        """For the record."""
        stored = self.folder_snapshot or self.source
        found = {
            "snapshot" if self._origin.snapshot else "template": stored and stored.about.id,
            "resumed": self._resumed and self._resumed.run.id,
            "named_workspace": self.named and self.named.name,
        }
        planted = self._planted + (self.source.about.planted if self.source else [])
        return {key: value for key, value in found.items() if value} | as_fields(planted)

    def plan(self, workspace: Workspace, secrets: Secrets, scratch: Path, run: str) -> tuple[Volume, ...]:
        """The code compartment's volumes. `source` must be known by now."""
        self._scratch, self._run, self._workspace = scratch, run, workspace
        self._trees: list[str] = []
        if self.named:
            self.held.enter_context(self.named.open(self._store.home, run))
            self._is_writer = True
            self.named.set_terms(self._policy.workspace.named_size, self._policy.workspace.named_keep)
            self.private.update(self.named.terms.private)
            self.nearby.update(self.named.terms.nearby)
            self._planted += self.named.terms.planted
        if self.source:
            self.held.enter_context(self.source.hold())
            self.private.update(self.source.about.private)
            self.nearby.update(self.source.about.nearby)
            self.keep_marks(self.private, self.nearby)  # its files may be added to a named workspace
            self._plan_workspace(self.source)
        if self._left and workspace.survey and not workspace.is_direct:
            covered = tuple(f"{path}/" for path in workspace.covered)
            self._trees = [
                tree
                for tree in self._left.trees
                if os.fsencode(tree) in self._changes.trees
                and not any(path.startswith(f"{tree}/") for path in covered)
                and not any(f"{git}/".startswith(f"{tree}/") for git in workspace.survey.repositories)
                and workspace.survey.drop(tree)
            ]
        workspace.plan(secrets, self.named.files if self.named else None)
        volumes = [Volume("own", str(scratch / "disk" / part), PLACES[part]) for part in ("home", "tmp")]
        for part, place in PLACES.items() if self.source else ():
            assert self.source
            inner = [""] * self.source.has(part) if part == "root" else self.source.layers(part)
            for at in inner:
                source, writes = self.source.folder / part / at, scratch / f"disk/{part}{len(volumes)}"
                volumes.append(Volume("layer", str(source), str(Path(place, at)), writes_to=str(writes)))
        self._volumes = (*volumes, *workspace.volumes)
        return self._volumes

    def _plan_workspace(self, source: Stored) -> None:
        workspace, top = self._workspace, source.folder / "workspace"
        if not source.has("workspace") or (self.named and not self.project):
            return
        if not workspace.survey:
            workspace.layers += [(str(top / at), at) for at in source.layers("workspace")]
        elif source.project:  # the resumed run had started from this snapshot
            for at in source.layers("workspace"):
                if workspace.survey.drop(at):
                    workspace.layers.append((str(top / at), at))
        else:
            _supply(workspace.survey, top, source.layers("workspace"), workspace.covered)
            if workspace.is_direct and (made := list(workspace.survey.supplied)):
                raise WorkspaceError(
                    f"the template has made {some(made)} in the workspace, which direct mode cannot show; "
                    'have it install under HOME, or use mode = "copy"'
                )

    def lay_out(self, owner: int | None) -> None:
        """Before boot, whatever could hold a link that a sandbox made."""
        workspace, source, started = self._workspace, self.source, time.time_ns()
        for part in ("home", "tmp"):
            (self._scratch / "disk" / part).mkdir(exist_ok=True)
            if source and source.has(part) and not self._left:
                trees.copy(source.folder / part, self._scratch / "disk" / part, owner, source.layers(part))
        if source and source.has("workspace") and not workspace.survey:
            trees.copy(source.folder / "workspace", workspace.copy, owner, [at for _, at in workspace.layers])
            if source.project:
                bases.restore(workspace, source.folder, self._run, started, int(self._policy.limits.disk))
        if self._left:
            self._resume(self._left, owner)

    def _resume(self, left: leftovers.Leftovers, owner: int | None) -> None:
        assert self._resumed
        workspace, changes, home = self._workspace, self._changes, self._scratch / "disk/home"
        is_waiting = self._resumed.run.changes == "pending"
        workspace.fill(self._run, owner)
        assert workspace.base
        workspace.base.below = {
            os.fsencode(at): os.fsencode(below) for below, at in workspace.layers if self._is_stored(below)
        }
        with left.hold():
            if left.has("home"):
                left.restore("home", home)
            elif self.source and self.source.has("home"):
                trees.copy(self.source.folder / "home", home, owner, self.source.layers("home"))
            commits = [os.fsdecode(git) for git in changes.commits if git in workspace.base.repositories]
            for tree in self._trees + [git for git in commits if git in left.trees] * is_waiting:
                left.restore_tree(tree, workspace.copy, owner)
            if lost := left.restore_layers(self._volumes, commits=is_waiting):
                self.notes.append(
                    f"what the run wrote in {some(lost)} is not here: the tree below has changed"
                )
        if not workspace.is_direct:
            restored = tuple(os.fsencode(f"{tree}/") for tree in self._trees)
            at_home = self._resumed.applied()  # the project has these, perhaps with later edits
            files = [change for change in changes.files if is_waiting and change.path not in at_home]
            behind = [
                change
                for change in changes.behind
                if not change.name.startswith(restored)
                and not (change.path in at_home and change.name in workspace.base.files)
            ]
            workspace.base.ignored |= {change.name for change in behind}
            bases.redo(workspace, files + behind, self._resumed.blobs, owner)

    def _is_stored(self, path: str) -> bool:
        return Path(path).is_relative_to(self._store.home)

    def finish(self, owner: int | None) -> None:
        """While the sandbox boots."""
        workspace = self._workspace
        if workspace.survey and not workspace.base:
            workspace.fill(self._run, owner)
        if self._policy.record.keep.resumable:
            leftovers.Plan(
                started_ns=time.time_ns(),
                resumed=bool(self._left),
                template=self.template,
                snapshot=self.source.about.id if self.source and self.source.project else None,
                layers=leftovers.layers_of(self._volumes),
            ).save(self._scratch)

    def keep_marks(self, private: Iterable[str], nearby: Iterable[str] = ()) -> None:
        """Before the data can reach a named workspace, since the run may be killed."""
        if self.named and self._is_writer:
            self.named.note_use(private, nearby)

    def release(self, private: list[str]) -> None:
        with self.held, contextlib.suppress(OSError):  # the marks are kept already; this is its last use
            self.keep_marks(private)


def _supply(survey: Survey, top: Path, big: list[str], covered: set[str]) -> None:
    """Add what a template has made in the workspace. Its dependency trees replace the project's; no source is."""
    layers = [at for at in big if survey.drop(at)]
    survey.layers += [(str(top / at), at) for at in layers]
    sources, entered = {path for path, _ in survey.sources}, {""}
    made = []
    for path, info in trees.walk(top, {*layers, *covered}):
        folder, _, name = path.rpartition("/")
        if folder not in entered or path in sources or name == ".git":
            continue
        if not stat.S_ISDIR(info.st_mode):
            made.append((path, info))
            continue
        if project.is_dependency(name, is_virtualenv=(top / path / "pyvenv.cfg").exists()):
            survey.drop(path)
        entered.add(path)
    survey.supplied = {path: f"{top}/{path}" for path, _ in made}
    survey.folders += sorted(entered - {""})
    survey.extras = [each for each in survey.extras if each[0] not in survey.supplied] + made
