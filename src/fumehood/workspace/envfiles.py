"""A copy of an env file with which an app can start, and that holds none of its secrets."""

import io
import os
import re
from collections.abc import Callable, Mapping, Sequence

from fumehood.errors import WorkspaceError
from fumehood.workspace.project import read_small


def _dummy(value: str) -> str:
    """Of the same kind, so that settings still parse."""
    if scheme := re.match(
        r"(https?|wss?|postgres(ql)?|mysql|rediss?|mongodb|amqps?|smtps?|sqlite)(\+[a-z0-9]{1,12})?://", value
    ):
        return f"{scheme[0]}dummy.invalid/dummy"
    if value.lower() in ("true", "false"):
        return "false"
    return "1" if value.isdigit() else value and "dummy"


def _quoted(value: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./${}-]*", value):
        return value
    return (
        f"'{value}'"
        if not re.search(r"['\n\\]", value)
        else '"' + re.sub(r'(["\\])', r"\\\1", value).replace("\n", "\\n") + '"'
    )


def rewritten(
    path: str, passing: Sequence[str], placeholders: Mapping[str, str], replaced: Callable[[str], str]
) -> bytes:
    """Comments are dropped, because old keys are often left in them."""
    from dotenv.parser import parse_stream

    data = read_small(path) if os.path.realpath(path) == path else None
    if data is None:
        raise WorkspaceError(
            f"env_files names {path}, which is missing or not a regular file; create it, or remove the entry"
        )
    try:
        bindings = list(parse_stream(io.StringIO(data.decode("utf-8-sig"), newline=None)))
    except UnicodeDecodeError:
        raise WorkspaceError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    lines = []
    for name, value, original, error in bindings:
        if (
            error
            or (name and value is None)
            or (name and not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII))
        ):
            line = original.line + original.string[: -len(original.string.lstrip())].count("\n")
            raise WorkspaceError(
                f"{path}, line {line}, is not NAME=value; mend it, and quote a value that has several lines"
            )
        if name and value is not None:
            safe = replaced(value)
            shown = safe if name in passing or safe in placeholders.values() else _dummy(value)
            export = "export " * original.string.lstrip().startswith("export ")
            lines.append(f"{export}{name}={_quoted(placeholders.get(name, shown))}\n")
    return "".join(lines).encode()
