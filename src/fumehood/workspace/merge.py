"""Merges two edits of one text, with `git merge-file` on copies of its own."""

import tempfile
from pathlib import Path

from fumehood.errors import WorkspaceError
from fumehood.workspace.gitfind import git

_SIDES = ("yours", "start", "run")


def _merge_file(texts: list[bytes], scratch: Path, *, markers: bool) -> bytes | None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for side, text in zip(_SIDES, texts, strict=True):
            Path(folder, side).write_bytes(text)
        arguments = [*(f"-L{side}" for side in _SIDES), *(f"{folder}/{side}" for side in _SIDES)]
        env = {"GIT_DIR": "/nonexistent", "GIT_CONFIG_NOSYSTEM": "1"}
        try:
            merged = git("merge-file", "-p", "-q", *arguments, env=env, check=not markers)
        except WorkspaceError:
            return None
    return merged if merged or not markers else None  # a conflict is never empty; a failure is


def merge(yours: bytes, start: bytes, theirs: bytes, scratch: Path, *, markers: bool = False) -> bytes | None:
    """None for a conflict, unless `markers` may show it. One side's change of line endings is no conflict."""
    texts = [yours, start, theirs]
    windows = [b"\r\n" in text for text in texts]
    if len(set(windows)) == 1 or any(text.count(b"\r\n") not in (0, text.count(b"\n")) for text in texts):
        return _merge_file(texts, scratch, markers=markers)
    if (merged := _merge_file(texts, scratch, markers=False)) is not None:
        return merged
    merged = _merge_file([text.replace(b"\r\n", b"\n") for text in texts], scratch, markers=markers)
    return merged.replace(b"\n", b"\r\n") if merged and not windows[1] else merged
