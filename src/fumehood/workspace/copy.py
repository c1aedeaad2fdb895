"""A run's workspace, from the survey to the changes that are kept."""

import os
from pathlib import Path

from fumehood.errors import PolicyError, WorkspaceError
from fumehood.gateway.secrets import Secrets
from fumehood.isolation.backend import WORKSPACE, Volume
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
    """Made before boot, which needs its volumes. `fill` gives it its content afterwards."""

    def __init__(
        self, policy: Policy, project: str | None, home: Path, scratch: Path, secrets: Secrets
    ) -> None:
        self.path = project or WORKSPACE
        self.survey: Survey | None = None
        self._policy = policy
        self._home = home
        self._scratch = scratch
        self._copy = scratch / _COPY
        self._direct = policy.workspace.mode == "direct" and project is not None
        self._base: Base | None = None
        self._env_files: list[Path] = []
        self._copy.mkdir(parents=True)
        mounts = shared_volumes(policy, project, home)
        self._covered = {
            path for each in (*(m.target for m in mounts), str(home)) if (path := _within(each, self.path))
        }
        read_only = policy.workspace.mode == "read-only"
        if project is None:
            self.volumes = [Volume("own", str(self._copy), self.path, read_only), *mounts]
            return
        if self._direct and home.is_relative_to(project):
            raise WorkspaceError(
                "the project holds fumehood's state folder; set FUMEHOOD_HOME to one outside it"
            )
        secret_files = {path for each in _secret_files(policy) if (path := _within(each, project))}
        env_files = {
            self._shown(written, project): names for written, names in policy.workspace.env_files.items()
        }
        self._covered |= secret_files | set(env_files)
        show = [self._shown(written, project) for written in policy.workspace.show]
        self.survey = Surveyor(project, self._copy, show, self._covered, policy.limits.disk).run()
        own = (
            self._direct_volumes(self.survey) if self._direct else self._copy_volumes(self.survey, read_only)
        )
        self.volumes = own + mounts
        self._make_mount_points()
        layered = tuple(f"{at}/" for _, at in self.survey.layers)
        self.volumes += [
            self._hidden(path) for path in secret_files if self._direct or path.startswith(layered)
        ]
        for path, names in env_files.items():
            from fumehood.workspace.envfiles import rewritten

            content = rewritten(f"{project}/{path}", names, secrets.placeholders, secrets.replaced)
            (self._copy / path).parent.mkdir(parents=True, exist_ok=True)
            (self._copy / path).write_bytes(content)
            self._env_files.append(self._copy / path)
            if self._direct or path.startswith(layered):
                self.volumes = [each for each in self.volumes if each.target != f"{project}/{path}"]
                self.volumes.append(Volume("own", str(self._copy / path), f"{project}/{path}"))

    def _shown(self, written: str, project: str) -> str:
        """From the policy file, or from the project if that would not lead into it."""
        for path in (self._policy.path(written), os.path.normpath(os.path.join(project, written))):
            if inside := _within(path, project):
                return inside
        raise PolicyError(f"{self._policy.source}: workspace: {written!r} is outside the project; use mounts")

    def _layers(self, survey: Survey, read_only: bool) -> list[Volume]:
        return [
            Volume("layer", source, f"{self.path}/{at}", read_only, str(_layer_writes(self._scratch, number)))
            for number, (source, at) in enumerate(survey.layers)
        ]

    def _copy_volumes(self, survey: Survey, read_only: bool) -> list[Volume]:
        volumes = [Volume("own", str(self._copy), self.path, read_only)]
        volumes += self._layers(survey, read_only)
        layered = tuple(f"{at}/" for _, at in survey.layers)
        return volumes + [self._hidden(path) for path in survey.withheld if path.startswith(layered)]

    def _direct_volumes(self, survey: Survey) -> list[Volume]:
        """The real .git stays out of reach: a hook or a setting there would run on the host."""
        volumes = [Volume("shared", self.path, self.path)]
        for repository in survey.repositories:
            real = f"{self.path}/{repository}"
            if os.path.isdir(real):
                volumes.append(Volume("own", str(self._copy / repository), real))
                volumes += [each for each in self._layers(survey, False) if each.target == f"{real}/objects"]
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
            if self._direct:
                if volume.kind == "shared" and os.path.realpath(volume.target) != volume.target:
                    raise WorkspaceError(f"cannot mount at {one_line(volume.target)}: a link is in the way")
            elif os.path.isdir(volume.source):
                (self._copy / inside).mkdir(parents=True, exist_ok=True)
            else:
                (self._copy / inside).parent.mkdir(parents=True, exist_ok=True)
                (self._copy / inside).touch()

    @property
    def holds_files(self) -> bool:
        survey = self.survey
        return bool(
            self._policy.workspace.mounts or (survey and (survey.sources or survey.extras or survey.layers))
        )

    def fill(self, run: str, owner: int | None) -> None:
        assert self.survey
        originals = Originals(self._home, self.path)
        originals.claim(run)
        for path in self._env_files if owner else ():
            os.chown(path, owner or -1, owner or -1)
        copier = Copier(self.survey, self._copy, originals, owner)
        self._base = copier.fill(
            direct=self._direct, covered=self._covered, most_bytes=int(self._policy.limits.disk)
        )
        self._base.save(self._scratch / _BASE)

    def changes(self, blobs: Path, tree: Tree | None) -> ChangeSet:
        """So far. With no `tree`, the copy is read from the host."""
        if self._base is None:
            return ChangeSet()
        tree = tree or HostTree(self.path if self._direct else self._copy)
        return Collector(self._base, tree, Originals(self._home, self.path).objects, blobs).collect()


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
        if branches := commits.keep(copy, os.fsdecode(git), before, objects, os.fsdecode(store), target):
            changes.commits[git] = branches
    for at, written in layers.items():
        if was_written(HostTree(written, finished=True), "", base.started_ns):
            changes.left[at + b"/"] = IGNORED
    if changes.files:
        changes.started_with = b"".join(map(checksum, (*base.files, *base.withheld, *base.layers)))
    if base.direct:
        changes.behind, changes.left = [], {}
    return changes, base.direct
