"""The Agent Skills format: a folder whose SKILL.md has YAML front matter, then instructions."""

import re
from typing import NamedTuple

from fumehood.errors import UsageError
from fumehood.text import one_line

FILE = "SKILL.md"
_LONGEST_NAME, _LONGEST_DESCRIPTION = 64, 1024  # as the format has them
_LONGEST_FRONT_MATTER = 8192
_MOST_BRACKETS = 64  # the parser's time grows with the square of their depth
_FENCE = re.compile(r"^---[ \t]*(?:\n|\Z)", re.MULTILINE)
# `description: Use when: …` is not YAML, and yet common, because other agents take it.
_BARE_DESCRIPTION = re.compile(r"^description:[ \t]+(?=[^\s\"'>|])", re.MULTILINE)


class Skill(NamedTuple):
    """All of it is text from the workspace. No field of a skill is read as a permission."""

    name: str
    description: str
    folder: str  # inside the sandbox
    instructions: str = ""  # these two come with `load`
    files: tuple[str, ...] = ()  # the others in its folder


def check_name(name: object) -> None:
    parts = name.split("-") if isinstance(name, str) and len(name) <= _LONGEST_NAME else [""]
    if not all(part.isalnum() and part == part.lower() for part in parts):
        raise UsageError(
            f"{one_line(repr(name), 80)} is not a skill's name; "
            f"use up to {_LONGEST_NAME} lower-case letters and digits, with single hyphens between"
        )


def _check_description(description: object) -> None:
    if not isinstance(description, str) or not 0 < len(description.strip()) <= _LONGEST_DESCRIPTION:
        raise UsageError(
            f"a skill needs a description of up to {_LONGEST_DESCRIPTION:,} characters; say what it does, and when"
        )


def _fields(front: str) -> object:
    import yaml

    if front.count("[") + front.count("{") > _MOST_BRACKETS:
        raise UsageError(f"its front matter opens over {_MOST_BRACKETS} brackets; move details below it")
    problem = ""
    for text in (front, _BARE_DESCRIPTION.sub("description: >-\n ", front)):
        try:
            return yaml.load(
                text, yaml.BaseLoader
            )  # it builds only text, lists and tables, and copies no alias
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            problem = problem or " ".join(str(error).split())
    raise UsageError(f"its front matter is not YAML: {one_line(problem)}")


def parse(data: bytes, folder: str) -> Skill:
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text; save it as UTF-8") from None
    parts = _FENCE.split(text, 2)
    if len(parts) < 3 or parts[0].strip() or len(parts[1]) > _LONGEST_FRONT_MATTER:
        raise UsageError(
            "it must begin with its name and description between two lines of ---, in up to 8 KB"
        )
    fields = _fields(parts[1])
    name, description = (
        fields.get(key) if isinstance(fields, dict) else None for key in ("name", "description")
    )
    name = name or folder.rpartition("/")[2]
    if not isinstance(name, str):  # aliases can make a list far too large to print
        raise UsageError("its name is not text; write it as name: some-words")
    check_name(name)
    _check_description(description)
    return Skill(name, " ".join(str(description).split()), folder, parts[2].strip("\n"))


def compose(name: str, description: str, instructions: str) -> str:
    import yaml

    check_name(name)
    _check_description(description)
    if not isinstance(instructions, str) or not instructions.strip():
        raise UsageError("a skill needs instructions; write them as Markdown")
    fields = {"name": name, "description": " ".join(description.split())}
    front = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=_LONGEST_FRONT_MATTER)
    return f"---\n{front}---\n\n" + instructions.strip("\n") + "\n"
