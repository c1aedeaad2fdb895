"""Built templates, by the hash of all that went into them."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from fumehood.errors import PolicyError, RecordError, UsageError
from fumehood.policy.base import plain
from fumehood.policy.model import Policy
from fumehood.record.home import write_whole
from fumehood.record.tenants import check_name
from fumehood.saved.snapshots import OnDamage, Stored, readable, remove
from fumehood.text import one_line
from fumehood.workspace.copy import Workspace
from fumehood.workspace.ignore import IgnoreRules
from fumehood.workspace.project import check_project, read_small
from fumehood.workspace.trees import chunks_of, stamp

_MANIFESTS = re.compile(
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?|(uv|poetry|pdm|yarn|Cargo|Gemfile|composer)\.lock"
    r"|pylock[\w.-]*\.toml|[\w.-]*(requirements|constraints)[\w./-]*\.(txt|in|lock)|\.python-version|\.nvmrc"
    r"|(package|package-lock|npm-shrinkwrap|composer)\.json|pnpm-(lock|workspace)\.yaml|\.npmrc|\.yarnrc(\.yml)?"
    r"|Cargo\.toml|go\.(mod|sum)|Gemfile|pom\.xml)"
)
_UNUSED_SECONDS = 30 * 86400
Inputs = dict[str, str]  # by place in the workspace, the host's file


def inputs_of(policy: Policy, workspace: Workspace, home: Path) -> Inputs:
    """Set-up sees these files and no others, so that no other file can make a cached template wrong."""
    template = policy.template
    assert template
    if not workspace.survey and template.inputs:
        with tempfile.TemporaryDirectory(dir=workspace.copy.parents[1]) as scratch:
            beside = Workspace(policy, check_project(policy.base, home), home, Path(scratch), surveyed=True)
            return inputs_of(policy, beside, home)
    if not (survey := workspace.survey):
        return {}
    commands = " ".join((*template.root_setup, *template.setup))
    named = {os.path.normpath(word) for word in re.split(r"""[\s'"=<>|&;()]+""", commands)}
    installs = bool(template.root_setup or template.setup)
    paths = [path for path, _ in survey.sources + survey.extras]
    chosen = {path for path in paths if path in named}
    chosen |= {path for path, _ in survey.sources if installs and _MANIFESTS.fullmatch(path)}
    for written in template.inputs:
        pattern = "**" if written == "." else workspace.inside(written)
        rules = IgnoreRules({b"": os.fsencode(f"/{pattern}\n/{pattern}/**")})
        if not (found := {path for path in paths if rules.ignores(path, is_folder=False)}):
            raise PolicyError(
                f"{policy.source}: template.inputs: {one_line(written)!r} matches no file that goes inside; "
                "if it is ignored, name it in show = [...] under [workspace] too"
            )
        chosen |= found
    return {path: f"{survey.project}/{path}" for path in sorted(chosen)}


def _system(policy: Policy, base: str) -> object:
    if base == "host":  # a virtualenv or a native module is tied to these
        programs = [os.path.realpath(shutil.which(name) or "/") for name in ("python3", "node")]
        return read_small(os.path.realpath("/etc/os-release")), programs
    try:
        return stamp(os.stat(path := policy.path(base)))
    except OSError as error:
        raise PolicyError(
            f'{policy.source}: template.base: {one_line(path)}: {error.strerror}; name a tar or OCI archive, or "host"'
        ) from None


def key_of(policy: Policy, inputs: Inputs) -> str:
    assert policy.template
    built_from = {name: value for name, value in plain(policy.template).items() if name not in _AT_EACH_START}
    digest = hashlib.sha256(
        repr((built_from, _system(policy, policy.template.base), policy.workspace.private)).encode()
    )
    for path, source in inputs.items():
        info = os.lstat(source)
        digest.update(os.fsencode(f"\0{path}\0{info.st_mode & stat.S_IXUSR}\0{info.st_size}\0"))
        for chunk in [os.fsencode(os.readlink(source))] if stat.S_ISLNK(info.st_mode) else chunks_of(source):
            digest.update(chunk)
    return digest.hexdigest()[:16]


_AT_EACH_START = ("name", "services")


class Name(msgspec.Struct, frozen=True):
    key: str
    services: dict[str, object]


class Templates:
    def __init__(self, home: Path) -> None:
        self._built = home / "templates" / "built"
        self._names = home / "templates" / "names"

    def place(self, key: str) -> Path:
        self._built.mkdir(parents=True, exist_ok=True)
        return self._built / key

    def built(self, key: str) -> Stored | None:
        try:
            os.utime(self._built / key)
        except FileNotFoundError:
            return None
        return Stored(self._built / key)

    def names(self) -> dict[str, Name]:
        found = {}
        for path in sorted(self._names.glob("[!.]*")):
            with contextlib.suppress(UsageError):  # a damaged name is none, and the next build replaces it
                found[path.name] = self._read(path.name)
        return found

    def _read(self, name: str) -> Name:
        try:
            return msgspec.json.decode((self._names / check_name(name, "template")).read_bytes(), type=Name)
        except FileNotFoundError, msgspec.DecodeError:
            raise UsageError(
                f"there is no template {name}; see `fumehood template list`, or make it with `fumehood template build`"
            ) from None

    def named(self, name: str) -> tuple[Stored, dict[str, object]]:
        key, services = msgspec.structs.astuple(self._read(name))
        if not (stored := self.built(key)):
            raise UsageError(
                f"the files of the template {name} have gone; run `fumehood template build` again"
            )
        return stored, services

    def give_name(self, name: str, target: Name) -> None:
        path, content = self._names / check_name(name, "template"), msgspec.json.encode(target)
        if read_small(str(path)) != content:
            self._names.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)

    def every(self, on_damage: OnDamage = None) -> list[Stored]:
        return sorted(readable(self._built.glob("[!.]*"), on_damage), key=lambda each: -each.about.created)

    def remove(self, wanted: str) -> None:
        """By name or id. The files stay while another name has them."""
        names = self.names()
        key = names[wanted].key if wanted in names else check_name(wanted, "template")
        going = [name for name, target in names.items() if name == wanted or target.key == wanted]
        is_built = (self._built / key).exists()
        if not is_built and not going:
            raise UsageError(f"there is no template {wanted}; see `fumehood template list`")
        if is_built and all(target.key != key or name in going for name, target in names.items()):
            remove(self._built / key)
        for name in going:
            (self._names / name).unlink()

    def prune(self) -> None:
        self._remove_unnamed(lambda folder: folder.stat().st_mtime < time.time() - _UNUSED_SECONDS)

    def erase(self, tenant: str) -> None:
        """Those built from its files. One that is named or in use stays: somebody else has the same files."""
        self._remove_unnamed(lambda folder: Stored(folder).about.tenant == tenant)

    def _remove_unnamed(self, is_due: Callable[[Path], bool]) -> None:
        named = {target.key for target in self.names().values()}
        for folder in self._built.glob("[!.]*"):
            with contextlib.suppress(UsageError, RecordError, FileNotFoundError):
                if folder.name not in named and is_due(folder):
                    remove(folder)
