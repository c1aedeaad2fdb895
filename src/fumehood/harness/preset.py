"""A harness's preset: a data file of ours, or of the user's."""

import os
import re
import tomllib
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from fumehood.errors import PolicyError, UsageError
from fumehood.policy.base import Misfit, Section, Text, table
from fumehood.policy.model import merge, read_file

_BUILT_IN = Path(__file__).with_name("presets")
Files = dict[str, str | dict[str, Any]]


class Value(Section, frozen=True):
    """Text in a JSON file of the user's."""

    file: Text
    json: Text


class SignIn(Section, frozen=True):
    """One way to a service, and what the harness needs in order to take it."""

    service: Text
    secrets: dict[str, dict[str, Any]] = {}
    values: dict[str, Value] = {}  # not secret: as variables, they go inside
    headers: dict[str, str] = {}
    subscription: bool = False  # it reads the harness's own credential file, so the user must ask for it
    env: dict[str, str] = {}
    files: Files = {}


class Preset(Section, frozen=True):
    format: Literal[1]
    title: Text
    programs: tuple[Text, ...]
    services: dict[str, dict[str, Any]]
    sign_ins: dict[str, SignIn]
    whole_folder: bool = False  # the program needs the files beside it
    install: str = ""
    tested: str = ""
    options: tuple[Text, ...] = ()
    headless: tuple[Text, ...] = ()
    resume: tuple[Text, ...] = ()
    resume_headless: tuple[Text, ...] = ()
    conversations: str = ""
    variables: dict[str, str] = {}
    env: dict[str, str] = {}
    files: Files = {}

    def __post_init__(self) -> None:
        if not self.programs or not self.sign_ins:
            raise Misfit("programs", "a preset needs a name in programs, and an entry in sign_ins")
        for name, each in self.sign_ins.items():
            if not isinstance(self.services.get(each.service, {}).get("url"), str):
                raise Misfit("sign_ins", f"sign_ins.{name} needs a [services.{each.service}] with a url")
        for files in (self.files, *(each.files for each in self.sign_ins.values())):
            for name, content in files.items():
                path = PurePosixPath(name)
                if path.is_absolute() or ".." in path.parts or not path.parts:
                    raise Misfit("files", f"the file {name!r} is not a path below HOME")
                if isinstance(content, dict) and path.suffix not in (".json", ".toml"):
                    raise Misfit(
                        "files", f"the file {name} is neither .json nor .toml; give its content as text"
                    )


def users_folder() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(config if os.path.isabs(config) else "~/.config", "fumehood/harnesses").expanduser()


def _names(*folders: Path) -> list[str]:
    return sorted({path.stem for folder in folders for path in folder.glob("*.toml")})


def _document(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_file(str(path)))
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} is not valid TOML: {error}") from None


def load(name: str, project: str | None) -> tuple[Preset, Path]:
    """The user's file of that name, or else ours."""
    theirs = users_folder()
    found = [path for folder in (theirs, _BUILT_IN) if os.path.lexists(path := folder / f"{name}.toml")]
    if not re.fullmatch(r"[\w-]+", name) or not found:
        known = ", ".join(_names(theirs, _BUILT_IN))
        raise UsageError(
            f"there is no harness {name!r}; there are {known}. Presets of your own go in {theirs}"
        )
    path = found[0]
    if (
        path.parent == theirs
        and project
        and any(each.resolve().is_relative_to(project) for each in (path, *path.parents))
    ):
        raise PolicyError(
            f"{path} is part of the project, which cannot grant anything; keep presets outside it"
        )
    document = _document(path)
    if (base := document.pop("extends", None)) is not None:
        if base not in _names(_BUILT_IN):
            raise PolicyError(f"{path}: extends must be one of {', '.join(_names(_BUILT_IN))}")
        document = merge(_document(_BUILT_IN / f"{base}.toml"), document)
    try:
        return table(document, Preset), path
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None
