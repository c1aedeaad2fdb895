"""What a passed run did, by meaning. A cache has no more authority than the model that it stands in for."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from fumehood.agents import sight
from fumehood.agents.outcome import Failed
from fumehood.agents.sight import Target
from fumehood.record.home import state_home, write_whole
from fumehood.record.masker import Masker

_FORMAT = 2
_LARGEST, _MOST_FILES, _MOST_SIGNS = 4 << 20, 5000, 3
# What such a step means depends on the day, so it is never replayed.
_FLEETING = re.compile(r"(?i)\b(today|tomorrow|yesterday|next (week|month|year)|random|unique)")
# What such a step picks depends on the whole page.
_RELATIVE = re.compile(
    r"(?i)\b(first|second|third|last|top|best|most|least|(new|old|lat|cheap|low|high|larg|bigg|small)est"
    r"|each|every|all|if|unless)\b(?![ _-]?name)"
)
_JUDGING = re.compile(
    r"(?i)\?|\b(verify|confirm|ensure|assert|expect|check (that|if|whether)|make sure|should|what|which|how|who"
    r"|when|where|tell|summari[sz]e|report|describe|find|list|count|compare|read|get)\b"
)
_ONLY_SEEING = re.compile(r"(?i)\b(is (visible|shown|displayed)|appears|loads|opens)\W*$")
_NEGATED = re.compile(r"(?i)\b(no|not|nothing|none|never|without|only)\b|n't")


class Move(msgspec.Struct, omit_defaults=True):
    action: str
    target: Target | None = None
    text: str = ""
    key: str = ""  # under which "store" keeps its text
    page: str = ""  # the fingerprint of the page that it was made on
    label: tuple[str, str] | None = None  # what stands before and after a stored value on its line


class Entry(msgspec.Struct, omit_defaults=True):
    moves: list[Move]
    place: str  # where it ended
    page: str  # that page's fingerprint
    signs: list[str]  # texts that showed that it had worked
    summary: str
    news: str = ""  # a digest of all the text that it brought up, where no proof singles some out


class _File(msgspec.Struct):
    format: int
    entries: dict[str, Entry]


def is_fleeting(task: str) -> bool:
    return bool(_FLEETING.search(task))


def is_relative(task: str) -> bool:
    return bool(_RELATIVE.search(task))


def is_judging(task: str) -> bool:
    return bool(_JUDGING.search(re.sub(r"https?://\S+", "", task)))


def place_of(url: str) -> str:
    parts = urlsplit(url)
    return parts.netloc + re.sub(r"[^/]*\d[^/]*", "*", parts.path)


def signs_of(before: str, after: str, proof: str) -> list[str]:
    """The model's proof if the page bears it out, and some steady lines that are new."""
    old = set(sight.readable(before))
    new = [each for each in sight.readable(after) if each not in old and re.fullmatch(r"\D{4,120}", each)]
    return [proof] * bool(sight.folded(proof) and sight.shows(after, proof)) + new[:_MOST_SIGNS]


def _news(before: str, after: str) -> str:
    """Blind to numbers, so that the next order is like the last."""
    lines = set(sight.readable(after)) - set(sight.readable(before))
    return sight.fingerprint("\n".join(sorted({re.sub(r"\b(?=\w*\d)\w+", "0", each) for each in lines})))


def entry_of(moves: list[Move], url: str, before: str, after: str, proof: str, summary: str) -> Entry:
    """A proof that was on the page beforehand says nothing of what the moves did."""
    is_proved = sight.shows(after, proof) and not sight.shows(before, proof)
    news = _news(before, after) if moves and not is_proved else ""
    return Entry(
        moves, place_of(url), sight.fingerprint(after), signs_of(before, after, proof), summary, news
    )


def check_end(entry: Entry, task: str, url: str, before: str, content: str) -> None:
    """A judgement holds only for the very page that it was made on, unless it is just that something shows."""
    if place_of(url) != entry.place:
        raise Failed("the step ended at another address than last time")
    if sight.fingerprint(content) == entry.page:
        return
    only_sees = entry.signs and _ONLY_SEEING.search(task) and not (_NEGATED.search(task) or is_relative(task))
    if (is_judging(task) or not entry.moves) and not only_sees:
        raise Failed("the page is not as it was when the model judged it")
    if missing := [each for each in entry.signs if not sight.shows(content, each)]:
        raise Failed(f"the page no longer shows {missing[0]!r}")
    if entry.news and entry.news != _news(before, content):
        raise Failed("the step brought up other text than last time")


def label_of(value: str, task: str, content: str) -> tuple[str, str] | None:
    """Such as "Order number:" before a value, if the step calls it so. By that it can be read afresh."""
    asked, value = set(re.findall(r"\w{4,}", task.casefold())), sight.straight(value)
    for line in sight.readable(content) if value and not is_relative(task) else ():
        before, found, after = line.partition(value)
        words = set(re.findall(r"\w{4,}", before.casefold()))
        if found and before.rstrip().endswith((":", "#")) and words & asked:
            return (before, after) if _labelled((before, after), content) == [value] else None
    return None


def _labelled(label: tuple[str, str], content: str) -> list[str]:
    lines = (
        each for each in sight.readable(content) if each.startswith(label[0]) and each.endswith(label[1])
    )
    return [each.removeprefix(label[0]).removesuffix(label[1]) for each in lines]


def read_again(move: Move, content: str) -> str:
    """A stored value is never taken on trust."""
    if sight.fingerprint(content) == move.page:
        return move.text
    if move.label and len(found := _labelled(move.label, content)) == 1:
        return found[0]
    raise Failed(f"the page that {move.key!r} was read from has changed")


class Cache:
    """One run's entries. Those that a passed run did not use are dropped."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, tenant: str, identity: str, masker: Masker
    ) -> None:
        self._masker = masker
        self._is_ours = folder is None
        name = self.key(f"{tenant} {identity}")  # tenants may be given the same folder
        self._path = Path(folder or state_home() / "replays" / tenant, f"{name}.json")
        self.kept: dict[str, Entry] = {}
        self.used: dict[str, Entry] = {}
        with contextlib.suppress(OSError, ValueError, RecursionError):  # a cache that cannot be read is empty
            if self._path.is_file() and self._path.stat().st_size <= _LARGEST:
                file = msgspec.json.decode(self._path.read_bytes(), type=_File)
                self.kept = file.entries if file.format == _FORMAT else {}

    def key(self, text: str) -> str:
        return hashlib.sha256(self._masker.text(text).encode(errors="replace")).hexdigest()[:32]

    def save(self) -> None:
        if self.used == self.kept:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        whole = self._masker.value(msgspec.to_builtins(_File(_FORMAT, self.used)))
        write_whole(self._path, msgspec.json.format(msgspec.json.encode(whole)))
        if self._is_ours and len(files := list(self._path.parent.glob("*.json"))) > _MOST_FILES:
            min(files, key=lambda each: each.stat().st_mtime).unlink(missing_ok=True)
