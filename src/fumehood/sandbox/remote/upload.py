"""A finished run, masked and packed for a server: one JSON object a line, the head first, then files, then events."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fumehood.errors import UsageError
from fumehood.policy.units import Size
from fumehood.record.masker import Masker
from fumehood.record.store import Run, Store
from fumehood.review.secrets import redacted
from fumehood.text import harmless
from fumehood.workspace.kept import Kept

LARGEST = Size(128 << 20)
LARGEST_EVENT = Size(4 << 20)
MOST_LINES = 500_000
PICTURES = ("browser.picture", "browser.video")
FILE_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,100}\.(?:png|webm)"
_LONGEST_PATCH = 500_000
_OF_THE_START = ("type", "time", "title", "isolation", "limits", "enforcement", "dry_run", "supervised")
_Moment = Annotated[float, msgspec.Meta(ge=0, le=1 << 33)]


class Head(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{12}\Z")]
    title: Annotated[str, msgspec.Meta(max_length=4096)]
    status: Literal["finished", "failed", "timeout", "limit", "stopped", "killed"]
    started: _Moment
    ended: _Moment
    exit_code: Annotated[int, msgspec.Meta(ge=-255, le=255)] | None


class Line(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    file: Annotated[str, msgspec.Meta(pattern=rf"^{FILE_NAME}\Z")] | None = None
    data: bytes = b""
    event: msgspec.Raw = msgspec.Raw()


class Receipt(msgspec.Struct):
    """An uploaded run: its id on the server, and when it is removed there."""

    id: str
    expires: float


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(each)


def _masked(value: Any, masker: Masker) -> Any:
    """The record is masked already. This adds what has the shape of a credential, wherever it came from."""
    if (whole := "\n".join(_texts(value))) == redacted(masker.text(whole)):
        return value
    if isinstance(value, dict):
        return {_masked(key, masker): _masked(each, masker) for key, each in value.items()}
    return (
        [_masked(each, masker) for each in value] if isinstance(value, list) else redacted(masker.text(value))
    )


def _patch(store: Store, run: Run) -> Iterator[dict[str, Any]]:
    start = next(store.events(run, "run.start"), {})
    if run.changes not in ("pending", "applied") or not start["policy"]["record"]["content"]:
        return
    data = bytearray()
    for piece in Kept(store, run).patch(binary=0):
        data += piece
        if len(data) > _LONGEST_PATCH:
            break
    is_cut = len(data) > _LONGEST_PATCH
    whole_lines = data[: data.rfind(b"\n", 0, _LONGEST_PATCH) + 1]  # half a secret would not be recognised
    yield {"type": "patch", "patch": whole_lines.decode(errors="replace"), "cut_short": is_cut}


def _events(store: Store, run: Run, files: list[Path]) -> Iterator[dict[str, Any]]:
    """Without what describes this machine: its folders, its mounts, and the policy with its variables."""
    for event in store.events(run):
        if event["type"] == "run.start":
            event = {name: event[name] for name in _OF_THE_START if name in event}
        elif event["type"] in (*PICTURES, "browser.trace", "download") and "path" in event:
            event["path"] = name = Path(event["path"]).name
            path = store.artifacts(run.id) / "browser" / name
            files += [path] * (event["type"] in PICTURES and bool(re.fullmatch(FILE_NAME, name)))
        yield {name: value for name, value in event.items() if name not in ("seq", "run", "hash")}
    yield from _patch(store, run)


def pack(store: Store, run: Run, masker: Masker) -> bytes:
    """Blocks. Pictures are left out once they no longer fit, the earliest first."""
    if run.ended is None or run.expires:
        raise UsageError(
            f"run {run.id} is still going, or is itself an upload; name a finished run of your own"
        )
    facts = {name: getattr(run, name) for name in Head.__struct_fields__[1:]}
    encode, files = msgspec.json.encode, list[Path]()
    lines = [encode({"format": 1} | facts | {"title": _masked(harmless(run.title), masker)})]
    room = LARGEST - len(lines[0]) - 1
    for event in _events(store, run, files):
        lines.append(line := encode({"event": _masked(event, masker)}))
        room -= len(line) + 1
        if room < 0 or len(lines) + len(files) > MOST_LINES:
            raise UsageError(
                f"run {run.id} is too large to upload; `fumehood runs export` writes it to a file"
            )
    for path in filter(Path.is_file, reversed(files)):
        if path.stat().st_size * 4 // 3 + 200 < room:
            lines.insert(1, line := encode({"file": path.name, "data": path.read_bytes()}))
            room -= len(line) + 1
    return b"\n".join(lines)
