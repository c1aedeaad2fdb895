"""The sandbox's files. Every path is resolved inside, so none can name a file of the host."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Annotated

import msgspec

from fumehood.errors import FileError, MissingFileError, UsageError
from fumehood.isolation.backend import HOME
from fumehood.policy.base import Text
from fumehood.policy.units import Size
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.files import AsyncFiles, reported
from fumehood.sandbox.results import FileInfo
from fumehood.text import count, one_line
from fumehood.threads import offload
from fumehood.workflows.toolkit.definition import Toolbox, tool
from fumehood.workflows.toolkit.output import CAP, Reply, is_png, joined, labelled, legible, with_images

Number = Annotated[int, msgspec.Meta(ge=1)]
_LARGEST = Size(32 << 20)


def _meant(path: str) -> str:
    """Models write paths as for a shell. Taken literally, ~/notes would put a folder named ~ into the project."""
    return HOME + path[1:] if path.partition("/")[0] == "~" else path


@on_loop
async def _unmasked(files: AsyncFiles, path: str) -> bytes:
    with reported(path):
        remedy = "use run_command, with head, grep or sed"
        return b"".join([chunk async for chunk in files._chunks(_meant(path), _LARGEST, remedy)])


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        looks = isinstance(error, MissingFileError) or "directory" in str(error.strerror)
        raise UsageError(f"{path}: {error.strerror}" + "; list_files shows what is there" * looks) from None


def _writing(_: Toolbox) -> asyncio.Lock:
    """Models send several edits at once, and each must see the one before."""
    return asyncio.Lock()


def _part(text: str, start: int, most: int | None, source: str) -> str:
    """As many whole lines as fit, and how to go on."""
    text = text.removesuffix("\n")
    if start > (total := text.count("\n") + 1):
        raise UsageError(f"start is past the end: there are {count(total, 'line')}")
    lines: list[str] = []
    size = 0
    # One at a time: as a list, a long file's lines take ten times its size.
    for match in itertools.islice(
        re.finditer("(?m)^.*", text), start - 1, start - 1 + min(most or total, total)
    ):
        if (size := size + len(legible(match[0][: CAP + 1] + "\n"))) > CAP and lines:
            break
        lines.append(match[0])
    end = start - 1 + len(lines)
    where = f"Lines {start} to {end} of {total}." + f" start={end + 1} has more." * (end < total)
    return joined(labelled("\n".join([*lines, ""]), source), where * (len(lines) < total))


@tool(read_only=True)
async def read_file(toolbox: Toolbox, path: Text, start: Number = 1, lines: Number | None = None) -> Reply:
    """Read a text file from line start, or see a PNG."""
    with _explained(path):
        data = toolbox.box.job.masker.data(await _unmasked(toolbox.box.files, path))
    if is_png(data):
        return with_images(f"An untrusted picture, from the file {one_line(path)}.", [data])
    if b"\0" in data:
        raise UsageError(f"{path} is not UTF-8 text; look at it with run_command (file, xxd, iconv)")
    if not data:
        return Reply("The file is empty.")
    return Reply(await offload(_part, data.decode("utf-8-sig", "replace"), start, lines, f"the file {path}"))


@tool()
async def write_file(toolbox: Toolbox, path: Text, content: str) -> Reply:
    """Create or replace a file, and its folders."""
    data = content.encode()
    with _explained(path):
        async with toolbox.kept(_writing):
            await toolbox.box.files.write(_meant(path), data)
    return Reply(f"Wrote {count(len(data), 'byte')}.")


def replaced(data: bytes, old: bytes, new: bytes, *, everywhere: bool) -> tuple[bytes, int]:
    """In bytes, so that the rest of the file stays as it is. A model never sees the CR of a CRLF."""
    old, new, seen = (each.replace(b"\r\n", b"\n") for each in (old, new, data))
    if (first := seen.find(old)) < 0:
        loosely = b"".join(old.split()) in data.translate(None, b" \t\r\n")
        cause = "differs from the file in its spaces or indentation" if loosely else "is not in the file"
        raise UsageError(f"old {cause}; use read_file, and copy the text exactly")
    if not everywhere and seen.find(old, first + 1) >= 0:
        raise UsageError("old is in the file more than once; add the lines around it, or set all")
    if len(new) * (places := seen.count(old)) > _LARGEST:
        raise UsageError(f"the result would be larger than {_LARGEST}; use run_command, with sed")
    mostly_crlf = (len(data) - len(seen)) * 2 > seen.count(b"\n")
    for ending in (b"\r\n", b"\n") if mostly_crlf else (b"\n", b"\r\n"):
        if data.count(written := old.replace(b"\n", ending)) == places:
            return data.replace(written, new.replace(b"\n", ending)), places
    raise UsageError("the file mixes line endings there; replace one line at a time")


@tool()
async def edit_file(toolbox: Toolbox, path: Text, old: Text, new: str, all: bool = False) -> Reply:
    """Replace the exact text old, which must occur once unless all is set, with new."""
    box = toolbox.box
    with _explained(path):
        async with toolbox.kept(_writing):
            data = await _unmasked(box.files, path)
            if box.job.masker.data(data) != data:  # whether `old` matches would spell it out
                raise UsageError(
                    f"{path} holds a secret, which is masked for you; change it with run_command"
                )
            data, places = await offload(replaced, data, old.encode(), new.encode(), everywhere=all)
            await box.files.write(_meant(path), data)
    return Reply(f"Replaced in {count(places, 'place')}.")


def _entry(info: FileInfo) -> str:
    after = {"folder": "/", "link": f" -> {info.target}", "file": f" ({count(info.size, 'byte')})"}
    return one_line(info.name + after.get(info.kind, ""), 600)


@tool(read_only=True)
async def list_files(toolbox: Toolbox, path: str = "", start: Number = 1) -> Reply:
    """List a folder; by default the project's."""
    with _explained(path):
        listing = "\n".join(_entry(each) for each in await toolbox.box.files.list(_meant(path) or "."))
    if not listing:
        return Reply("The folder is empty.")
    return Reply(_part(toolbox.box.job.masker.text(listing), start, None, f"the folder {path or '.'}"))


@tool(read_only=True)
async def changes(toolbox: Toolbox, start: Number = 1) -> Reply:
    """The project's changes so far, as a patch from line start. Only the user can apply them."""
    box = toolbox.box
    found = await box.changes()
    lines = [f"{each.kind}: {one_line(each.path)}" for each in found.files]
    lines += [
        f"not among the changes: {one_line(path)} ({reason})" for path, reason in found.left_out.items()
    ]
    lines += [f"ignored by git, so it stays behind: {one_line(path)}" for path in found.ignored[:20]]
    if not lines:
        return Reply("Nothing has changed.")
    patch = await offload(_part, joined(*lines, found.readable), start, None, "the changed files")
    home = f"Once this run has ended, the user can bring them home with `fumehood apply {box.id}`."
    return Reply(
        joined(
            f"{count(len(found.files), 'file')} changed.", patch, home * (box.policy.workspace.mode == "copy")
        )
    )
