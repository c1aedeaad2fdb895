"""What the SDK's calls return."""

import re
from typing import Any, Literal

import msgspec


class Result(msgspec.Struct, frozen=True):
    """How a command ended. `exit_code` is 124 after a time limit and 137 after any other."""

    exit_code: int
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    seconds: float = 0
    limit: str | None = None  # the limit that it hit, by its name in the policy
    message: str = ""  # which limit, its value, and how to raise it
    errno: int | None = None  # why the program could not be started, if it could not

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def timed_out(self) -> bool:
        return self.limit == "timeout"


class PythonError(msgspec.Struct, frozen=True):
    name: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return self.traceback


class Table(msgspec.Struct, frozen=True):
    columns: list[str]
    index: list[Any]
    rows: list[list[Any]]  # the first thousand
    total_rows: int


class PythonResult(msgspec.Struct, frozen=True):
    text: str | None = None  # the repr of the last expression, unless that is None
    error: PythonError | None = None
    images: list[bytes] = []  # PNG
    tables: list[Table] = []
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False


class FileInfo(msgspec.Struct, frozen=True):
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified: float
    target: str | None  # of a link


class ChangedFile(msgspec.Struct, frozen=True):
    path: str
    kind: Literal["added", "deleted", "modified", "renamed"]
    source: str | None = None  # the old path of a renamed file


class Changes(msgspec.Struct, frozen=True):
    files: list[ChangedFile]
    patch_bytes: bytes
    left_out: dict[str, str]  # paths whose changes are not kept, and why
    ignored: list[str]  # changed files that stay behind unless `apply` is told to include them

    @property
    def patch(self) -> str:
        return self.patch_bytes.decode(errors="replace")

    @property
    def readable(self) -> str:
        """The patch for a person or a model: binary files are named, and their content is left out."""
        return re.sub(r"(?m)^index .*\nGIT binary patch\n(?:(?:.+\n)++\n){2}", "Binary file\n", self.patch)

    def __bool__(self) -> bool:
        return bool(self.files)


class Applied(msgspec.Struct, frozen=True):
    """What an apply, or its undoing, did."""

    files: list[str] = []  # every path that was written or removed
    merged: list[str] = []  # those of them that hold the owner's own edits too
    marked: list[str] = []  # those that hold conflict markers
    followed: dict[str, str] = {}  # files that the owner had renamed: the run's name, and the owner's
    branches: list[str] = []  # made, or removed by an undo
    notes: list[str] = []  # what to do next

    @property
    def branch(self) -> str | None:
        """The branch that was checked out inside comes first."""
        return next(iter(self.branches), None)

    def __bool__(self) -> bool:
        return bool(self.files or self.branches)
