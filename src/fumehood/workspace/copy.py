"""A run's workspace, from the survey to the changes that are kept."""

import os
from pathlib import Path

from fumehood.errors import PolicyError, WorkspaceError
from fumehood.gateway.secrets import Secrets
from fumehood.isolation.backend import PERSIST, WORKSPACE, Volume
from fumehood.policy.model import Policy
from fumehood.text import one_line
from fumehood.workspace import commits
from fumehood.workspace.base import Base, Copier
from fumehood.workspace.changes import IGNORED, ChangeSet, Collector, checksum, was_written
from fumehood.workspace.kept import FILES, commits_folder
from fumehood.workspace.originals import Originals
from fumehood.workspace.survey import Survey, Surveyor
from fumehood.workspace.trees import HostTree, Tree

_COPY, _BASE = "disk/workspace", "base"


def _within(path: str, folder: str) -> str | None:
    """`path` as counted from `folder`, if it lies below it."""
    return path[len(folder) + 1 :] if path.startswith(f"{folder}/") else None


def _secret_files(policy: Policy) -> list[str]:
    return [os.path.realpath(policy.path(secret.file)) for secret in policy.secrets.values() if secret.file]


def _layer_writes(scratch: Path, number: int) -> Path:
    return scratch / f"disk/layer{number}"


def _holds_guest(folder: str) -> bool:
    from fumehood.isolation.vm import kit

    return kit.overlaps(folder)


def shared_volumes(policy: Policy, project: str | None, home: Path) -> list[Volume]:
    volumes = []
    for number, mount in enumerate(policy.workspace.mounts):
        written = policy.path(mount.source)
        source, problem = os.path.realpath(written), None
        if not os.path.exists(source):
            problem = "does not exist"
        elif not (os.path.isdir(source) or os.path.isfile(source)):
            problem = "is not a file or a folder; a socket or a device would be a way around the gateway"
        elif Path(source).is_relative_to(home):
            problem = "is in fumehood's state folder, which no sandbox may see"
        elif any(Path(file).is_relative_to(source) for file in _secret_files(policy)):
            problem = "holds a secret's file, which no sandbox may see"
        elif mount.writable and home.is_relative_to(source):
            problem = "holds fumehood's state folder, so it cannot be writable"
        elif mount.writable and _holds_guest(source):
            problem = "holds the VM tier's guest, so it cannot be writable"
        elif project and _within(written, project) and not _within(source, project):
            problem = f"is a link out of the project; if you mean {source}, name that"
        if problem:
            raise PolicyError(
                one_line(f"{policy.source}: workspace.mounts[{number}]: {written} {problem}", 600)
            )
        volumes.append(
            Volume(
                "shared", source, "/" + "/".join(filter(None, mount.target.split("/"))), not mount.writable
            )
        )
    return volumes


class Workspace:
    """Surveyed when it is made. `plan` gives the volumes that boot needs, and `fill` the content."""

    def __init__(
        self, policy: Policy, project: str | None, home: Path, scratch: Path, *, surveyed: bool
    ) -> None:
        """A project that is not `surveyed` comes from a snapshot."""
        self.project = project
        self.path = project or WORKSPACE
        self.persistent: str | None = None  # where a named workspace is
        self.survey: Survey | None = None
        self.base: Base | None = None
        self.copy = scratch / _COPY
        self.layers: list[tuple[str, str]] = []
        self.is_direct = policy.workspace.mode == "direct" and project is not None
        self.originals = Originals(home, self.path)
        self._policy = policy
        self._scratch = scratch
        self._rewritten: list[Path] = []
        self.copy.mkdir(parents=True)
        self._mounts = shared_volumes(policy, project, home)
        targets = (*(each.target for each in self._mounts), str(home))
        self.covered = {path for each in targets if (path := _within(each, self.path))}
        if project is None or not surveyed:
            return
        if self.is_direct and home.is_relative_to(project):
            raise WorkspaceError(
                "the project holds fumehood's state folder; set FUMEHOOD_HOME to one outside it"
            )
        if self.is_direct and _holds_guest(project):
            raise WorkspaceError(
                "the project holds the VM tier's guest; set FUMEHOOD_VM to a folder outside it"
            )
        self._secret_files = {path for each in _secret_files(policy) if (path := _within(each, project))}
        self._env_files = {
            self.inside(written): names for written, names in policy.workspace.env_files.items()
        }
        self.covered |= self._secret_files | set(self._env_files)
        show = [self.inside(written) for written in policy.workspace.show]
        self.survey = Surveyor(project, self.copy, show, self.covered, policy.limits.disk).run()
        self.layers = self.survey.layers

    def plan(self, secrets: Secrets, named: Path | None) -> None:
        read_only = self._policy.workspace.mode == "read-only"
        if named:
            self.persistent = PERSIST if self.project else WORKSPACE
            self.copy = self.copy if self.project else named
        own = [Volume("own", str(self.copy), self.path, read_only), *self._layers(read_only)]
        layered = tuple(f"{at}/" for _, at in self.layers)
        if self.survey and self.is_direct:
            own = self._direct_volumes(self.survey)
        elif self.survey:
            own += [self._hidden(path) for path in self.survey.withheld if path.startswith(layered)]
        self.volumes = (
            own + self._mounts + ([Volume("own", str(named), PERSIST)] if named and self.project else [])
        )
        if not self.survey:
            return
        self._make_mount_points()
        self.volumes += [
            self._hidden(path) for path in self._secret_files if self.is_direct or path.startswith(layered)
        ]
        for path, names in self._env_files.items():
            from fumehood.workspace.envfiles import rewritten

            place = f"{self.path}/{path}"
            (self.copy / path).parent.mkdir(parents=True, exist_ok=True)
            (self.copy / path).write_bytes(rewritten(place, names, secrets.placeholders, secrets.replaced))
            self._rewritten.append(self.copy / path)
            if self.is_direct or path.startswith(layered):
                self.volumes = [each for each in self.volumes if each.target != place]
                self.volumes.append(Volume("own", str(self.copy / path), place))

    def inside(self, written: str) -> str:
        """A path in the policy, as counted from the project: from the policy file, if that leads into it."""
        for path in (self._policy.path(written), os.path.normpath(os.path.join(self.path, written))):
            if inside := _within(path, self.path):
                return inside
        raise PolicyError(
            f"{self._policy.source}: {written!r} is outside the project; use mounts under [workspace]"
        )

    def _layers(self, read_only: bool) -> list[Volume]:
        return [
            Volume("layer", source, f"{self.path}/{at}", read_only, str(_layer_writes(self._scratch, number)))
            for number, (source, at) in enumerate(self.layers)
        ]

    def _direct_volumes(self, survey: Survey) -> list[Volume]:
        """The real .git stays out of reach: a hook or a setting there would run on the host."""
        volumes = [Volume("shared", self.path, self.path)]
        for repository in survey.repositories:
            real = f"{self.path}/{repository}"
            if os.path.isdir(real):
                volumes.append(Volume("own", str(self.copy / repository), real))
                volumes += [each for each in self._layers(False) if each.target == f"{real}/objects"]
            elif os.path.exists(real):
                volumes.append(self._hidden(repository))
        inside = (path for path, reason in survey.withheld.items() if reason != "outer git")
        hidden = (path for path in inside if not os.path.islink(f"{self.path}/{path}".rstrip("/")))
        return volumes + [self._hidden(path) for path in hidden]

    def _hidden(self, path: str) -> Volume:
        place = f"{self.path}/{path}".rstrip("/")
        return Volume("hidden", place, place, read_only=True)

    def _make_mount_points(self) -> None:
        """Before any of the project's links is in the copy, so that none can redirect a mount."""
        for volume in self.volumes[1:]:
            if volume.kind == "hidden" or not (inside := _within(volume.target, self.path)):
                continue
            if self.is_direct:
                if volume.kind == "shared" and os.path.realpath(volume.target) != volume.target:
                    raise WorkspaceError(f"cannot mount at {one_line(volume.target)}: a link is in the way")
            elif os.path.isdir(volume.source):
                (self.copy / inside).mkdir(parents=True, exist_ok=True)
            else:
                (self.copy / inside).parent.mkdir(parents=True, exist_ok=True)
                (self.copy / inside).touch()

    @property
    def holds_files(self) -> bool:
        survey = self.survey
        return bool(
            self._policy.workspace.mounts or (survey and (survey.sources or survey.extras or survey.layers))
        )

    def fill(self, run: str, owner: int | None) -> None:
        assert self.survey
        self.originals.claim(run)
        for path in self._rewritten if owner else ():
            os.chown(path, owner or -1, owner or -1)
        copier = Copier(self.survey, self.copy, self.originals, owner)
        self.start_from(
            copier.fill(direct=self.is_direct, covered=self.covered, most_bytes=int(self._policy.limits.disk))
        )

    def start_from(self, base: Base) -> None:
        self.base = base
        base.save(self._scratch / _BASE)

    def changes(self, blobs: Path, tree: Tree | None) -> ChangeSet:
        """So far. With no `tree`, the copy is read from the host."""
        if self.base is None:
            return ChangeSet()
        tree = tree or HostTree(self.path if self.is_direct else self.copy)
        return Collector(self.base, tree, self.originals.objects, blobs).collect()


def copy_in(scratch: Path) -> Path:
    return scratch / _COPY


def final_changes(home: Path, scratch: Path, artifacts: Path) -> tuple[ChangeSet, bool]:
    """From the scratch folder of a sandbox that has ended; and whether the project has the files already."""
    if not (scratch / _BASE).exists():
        return ChangeSet(), False
    base = Base.load(scratch / _BASE)
    project, copy = os.fsdecode(base.project), HostTree(scratch / _COPY, finished=True)
    tree = HostTree(project) if base.direct else copy
    changes = Collector(base, tree, Originals(home, project).objects, artifacts / FILES).collect()
    layers = {
        at: path for number, at in enumerate(base.layers) if (path := _layer_writes(scratch, number)).exists()
    }
    for git, (store, before) in base.repositories.items():
        target, written = commits_folder(artifacts, git), layers.pop(git + b"/objects", None)
        objects = [HostTree(written, finished=True)] if written else []
        objects += [HostTree(os.fsdecode(below))] if (below := base.below.get(git + b"/objects")) else []
        if branches := commits.keep(copy, os.fsdecode(git), before, objects, os.fsdecode(store), target):
            changes.commits[git] = branches
        changes.left |= commits.not_kept(copy, os.fsdecode(git), os.fsdecode(store), base.started_ns)
    for at, written in layers.items():
        if was_written(HostTree(written, finished=True), "", base.started_ns):
            changes.left[at + b"/"] = IGNORED
    if changes.files:
        changes.started_with = b"".join(map(checksum, (*base.files, *base.withheld, *base.layers)))
    if base.direct:
        private = tuple(git + b"/" for git in base.repositories)  # all else is in the project already
        changes.left = {name: why for name, why in changes.left.items() if name.startswith(private)}
        changes.behind, changes.trees = [], []
    return changes, base.direct
