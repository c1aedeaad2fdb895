"""One tenant's saved tools. A version never changes, and an approval names one version and its hash."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, UsageError
from fumehood.record.home import discard_folder, state_home, write_whole
from fumehood.record.locks import Lock
from fumehood.record.tenants import OWNER, check_name
from fumehood.text import one_line, some

FORMAT = 1
LARGEST_CODE, LONGEST_DESCRIPTION = 64 << 10, 1000
MOST_TOOLS, MOST_VERSIONS = 200, 200  # an agent writes these to the owner's disk
_NAME = r"[a-z][a-z0-9_-]{0,63}"


class SavedTool(msgspec.Struct, frozen=True, kw_only=True):
    """One version."""

    name: str
    version: int
    description: str
    code: str  # the body of an async function of `args` and `api`
    saved: float
    run: str = ""  # that saved it
    private: list[str] = []  # where that run had private data from, which the text may hold
    approved_version: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def approved(self) -> bool:
        return self.version == self.approved_version

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.code.encode()).hexdigest()


class _Stored(msgspec.Struct):
    format: int
    tool: SavedTool


class _Approval(msgspec.Struct):
    version: int
    sha256: str


def split(label: str) -> tuple[str, int | None]:
    """NAME, or NAME@VERSION."""
    match = re.fullmatch(rf"({_NAME})(?:@([1-9][0-9]{{0,8}}))?", label) if isinstance(label, str) else None
    if not match:
        raise UsageError(
            f"{one_line(repr(label), 80)} cannot name a saved tool; use up to 64 small letters, digits, _ and -, "
            "starting with a letter. NAME@2 is its second version"
        )
    return match[1], int(match[2]) if match[2] else None


def _check_text(code: str, description: str) -> None:
    if not isinstance(code, str) or not isinstance(description, str) or not code.strip():
        raise UsageError(
            "a saved tool needs code: the body of an async function, such as `return args.a + 1`"
        )
    if re.search(r"[\x00\ud800-\udfff]", code + description):
        raise UsageError("the tool holds a NUL or half of a surrogate pair; save it as UTF-8 text")
    if len(code.encode()) > LARGEST_CODE or len(description) > LONGEST_DESCRIPTION:
        raise UsageError("a tool has at most 64KiB of code and 1,000 characters of description; split it up")


class ToolLibrary:
    """The owner's view. Give an agent `SavedTools`, which can neither approve nor remove."""

    def __init__(self, tenant: str = OWNER, *, home: Path | None = None) -> None:
        self._folder = (home or state_home()) / "saved-tools" / check_name(tenant, "tenant")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with Lock(self._folder):
                yield
        except OSError as error:
            raise RecordError(f"cannot write to {self._folder}: {error.strerror}; check the disk") from None

    def versions(self, name: str) -> Sequence[int]:
        return sorted(int(path.stem) for path in (self._folder / split(name)[0]).glob("[1-9]*.json"))

    def _names(self) -> Sequence[str]:
        return sorted({path.parent.name for path in self._folder.glob("*/[1-9]*.json")})

    def _read(self, name: str, version: int) -> SavedTool:
        folder = self._folder / name
        try:
            stored = msgspec.json.decode((folder / f"{version}.json").read_bytes(), type=_Stored)
            approval = None
            if (mark := folder / "approved.json").exists():
                approval = msgspec.json.decode(mark.read_bytes(), type=_Approval)
        except OSError, ValueError:
            raise RecordError(
                f"{name}@{version} cannot be read; remove it: fumehood tool rm {name}"
            ) from None
        if stored.format != FORMAT:
            raise RecordError(f"{name}@{version} was saved by another version of fumehood; use that one")
        if not approval or (approval.version == version and approval.sha256 != stored.tool.sha256):
            return stored.tool
        return msgspec.structs.replace(stored.tool, approved_version=approval.version)

    def list(self) -> Sequence[SavedTool]:
        """The newest version of each."""
        return [self.get(name) for name in self._names()]

    def get(self, label: str, *, prefer_approved: bool = False) -> SavedTool:
        """A name alone means the newest version."""
        name, version = split(label)
        if not (versions := self.versions(name)):
            raise UsageError(f"there is no saved tool {name}; list them, or save one")
        if version and version not in versions:
            newest = some([str(each) for each in reversed(versions)])
            raise UsageError(f"{name} has no version {version}; it has {newest}")
        tool = self._read(name, version or versions[-1])
        if prefer_approved and not version and tool.approved_version:
            return self._read(name, tool.approved_version)
        return tool

    def save(
        self, name: str, code: str, description: str = "", *, run: str = "", private: Sequence[str] = ()
    ) -> SavedTool:
        """A new version, unless the newest is the same. With no description, it keeps the last one."""
        if split(name)[1]:
            raise UsageError("a version cannot be changed; save under the name alone to make a new one")
        _check_text(code, description)
        with self._changing():
            last = self.get(name) if self.versions(name) else None
            if last and not description and last.description:
                description, private = last.description, [*private, *last.private]
            if last and (last.code, last.description) == (code, description):
                return last
            if last.version >= MOST_VERSIONS if last else len(self._names()) >= MOST_TOOLS:
                raise UsageError(
                    f"there can be {MOST_TOOLS} saved tools, of {MOST_VERSIONS} versions each; "
                    "the owner can make room with `fumehood tool rm`"
                )
            tool = SavedTool(
                name=name,
                version=last.version + 1 if last else 1,
                description=description,
                code=code,
                saved=time.time(),
                run=run,
                private=sorted(set(private)),
            )
            (folder := self._folder / name).mkdir(exist_ok=True)
            write_whole(folder / f"{tool.version}.json", msgspec.json.encode(_Stored(FORMAT, tool)))
            return self.get(tool.label)

    def approve(self, label: str) -> SavedTool:
        """In place of any other version. The version must be named, since an agent may save another at any time."""
        with self._changing():
            tool = self.get(label)
            if not split(label)[1]:
                raise UsageError(
                    f"an approval is for one version; read `fumehood tool show {tool.label}`, "
                    f"then approve {tool.label}"
                )
            approval = msgspec.json.encode(_Approval(tool.version, tool.sha256))
            write_whole(self._folder / tool.name / "approved.json", approval)
            return self.get(label)

    def revoke(self, name: str) -> None:
        with self._changing():
            (self._folder / self.get(name).name / "approved.json").unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """With all its versions, and its approval."""
        if split(name)[1]:
            raise UsageError("a tool is removed with all its versions; give its name alone")
        with self._changing():
            if not self.versions(name):
                raise UsageError(f"there is no saved tool {name}; see `fumehood tool list`")
            discard_folder(self._folder / name)
