"""Reads the files that people write for a run. A project's own are hostile: none may lead out of it."""

import os
from pathlib import Path

from fumehood.errors import UsageError
from fumehood.text import one_line

_LARGEST = 1 << 20
_MARKS = (".git", ".fumehood", ".browserbash", "fumehood.toml")


def read_text(path: Path, *, within: Path | None = None) -> str:
    name = one_line(os.path.relpath(path))
    try:
        if within and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(within)):
            raise UsageError(f"{name} lies outside the project; move it in, or use --workspace")
        if within and path.exists() and not path.is_file():  # reading a pipe or a device could hang
            raise UsageError(f"{name} is not a regular file; remove it")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8")
    if len(text) > _LARGEST:
        raise UsageError(f"{name} is over the limit of 1 MiB; split it")
    return text


def project_of(path: Path, workspace: str | os.PathLike[str] | None) -> Path:
    """The workspace, if one is named; else the current folder, or for a test elsewhere its own checkout."""
    if workspace is not None or path.is_relative_to(Path.cwd()):
        return Path(os.path.abspath(workspace or "."))
    above = (each for each in path.parents if each != Path.home())
    return next((each for each in above if any((each / mark).exists() for mark in _MARKS)), path.parent)
