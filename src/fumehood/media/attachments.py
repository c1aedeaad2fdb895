"""One run's media: what its model is shown, what the record says of that, and quarantine after a denial."""

import hashlib
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fumehood.errors import MediaError, RefusedError
from fumehood.media import files, reading, whisper
from fumehood.media.quarantine import Held, Quarantine, id_of, is_the_agents
from fumehood.media.reading import Choices
from fumehood.media.types import Attachment, Part, Piece
from fumehood.policy.actions import Action, Decision
from fumehood.record.home import remove_tree, tree_size
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.page import AsyncPage
from fumehood.text import one_line
from fumehood.threads import offload

_MOST_ATTACHMENTS = 32
_MOST_TEXT = 6000  # characters for all attachments, which leaves a small model room for the page


class Media(Bound):
    def __init__(self, box: AsyncSandbox, choices: Choices | None = None) -> None:
        super().__init__()
        choices = choices or Choices()
        self.choices = replace(
            choices, whisper_model=choices.whisper_model or os.environ.get(whisper.VARIABLE)
        )
        self.attachments: list[Attachment] = []
        self._session = session = box._session
        self._run = box.id
        store = session.recorder.log.store
        self._folder = store.artifacts(box.id) / "media"
        self._quarantine = Quarantine(store.home)
        self._screenshot: Attachment | None = None
        self._seen: list[Attachment] = []  # in the latest model call
        session.boundary.judge.denial_watchers.append(self._denied)

    @on_loop
    async def attach(self, path: StrPath) -> Attachment:
        name = one_line(self._session.masker.text(os.path.basename(path)), 100)
        try:
            if len(self.attachments) >= _MOST_ATTACHMENTS:
                raise MediaError(f"a run takes at most {_MOST_ATTACHMENTS} attachments")
            self.attachments.append(found := await self._take(Path(path), f"attachment {name}"))
        except MediaError as error:
            raise MediaError(f"cannot attach {one_line(os.fspath(path))}: {error}") from None
        if self._session.policy.opens_the_web:  # as with a workspace: any host could be sent what it holds
            self._session.boundary.judge.mark_private(f"the {found.source}")
        return found

    @on_loop
    async def look(self, page: AsyncPage) -> None:
        """With `vision`, the next model call has a screenshot, unless the page shows a secret."""
        self._screenshot = None
        if not self.choices.vision:
            return
        try:
            picture = await page.screenshot()
        except RefusedError:
            return
        source = f"screenshot of {one_line(self._session.masker.text(page.url))}"
        found = Attachment(source=source, kind="screenshot", sha256=hashlib.sha256(picture).hexdigest())
        work = self._workplace()
        await offload((original := work / "original.png").write_bytes, picture)
        size = files.png_size(picture)
        if size and max(size) <= reading.LONGEST_SIDE and len(picture) <= reading.LARGEST_PICTURE:
            found.parts = [Part(picture, "image/png", size)]
        else:
            found = replace(await self._read(original, source, found.sha256), kind="screenshot")
        await self._record(found, original, keep_original=True)
        self._screenshot = found

    def pieces(self) -> list[Piece]:
        """For the next model call. All of it is data from outside, and belongs under its label."""
        self._seen = [*self.attachments, *filter(None, [self._screenshot])]
        texts = sum(bool(each.passages) for each in self.attachments) or 1
        return [piece for each in self._seen for piece in _pieces(each, _MOST_TEXT // texts)]

    def _workplace(self) -> Path:
        """In the run's scratch folder, which goes however the run ends."""
        self._session.check()
        assert self._session.run
        (work := self._session.run.scratch / f"media-{os.urandom(4).hex()}").mkdir()
        return work

    async def _read(self, original: Path, source: str, sha256: str) -> Attachment:
        session = self._session
        return await reading.read(original, source, sha256, session.policy, self.choices, session.masker)

    async def _take(self, path: Path, source: str) -> Attachment:
        masker = self._session.masker
        suffix = path.suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,5}", path.suffix) else ""
        original = self._workplace() / f"original{suffix}"
        sha256, holds_secret = await offload(files.copy_in, path, original, masker)
        if held := self._quarantine.get(self._session.tenant, id_of(self._session.tenant, sha256)):
            raise MediaError(
                f"it is in quarantine: in run {held.run}, a model that had seen it tried {held.action}, which was "
                f"denied. If you trust it, release it with `fumehood quarantine release {held.id}`"
            )
        found = await self._read(original, source, sha256)
        passages, found.passages = found.passages, reading.masked(found.passages, masker)
        holds_secret |= passages != found.passages
        await self._record(found, original, keep_original=not holds_secret)
        return found

    async def _record(self, found: Attachment, original: Path, *, keep_original: bool) -> None:
        self._session.check()
        recorder, folder = self._session.recorder, self._folder / found.sha256
        about = {"source": found.source, "sha256": found.sha256}
        kept = {part.data: original.name for part in found.parts if not found.decoder}
        for number, part in enumerate(found.parts, 1):
            kept.setdefault(part.data, f"sent-{number}{mimetypes.guess_extension(part.media_type) or '.wav'}")

        def place(name: str) -> str | None:
            return str(folder / name) if recorder.content else None

        is_kept = (
            recorder.content and not folder.exists()
        )  # a page that has not changed gives the same picture
        size = await offload(_keep, original, keep_original, kept, folder if is_kept else None)
        recorder.keep(
            "media.original",
            size,
            **about,
            **{name: getattr(found, name) for name in ("kind", "decoder", "seconds", "interval")},
            path=place(original.name) if keep_original else None,
            **({} if keep_original else {"reason": "it holds a secret, so it was not kept"}),
        )
        if found.processors:
            content = {"passages": found.passages} if recorder.content else {}
            recorder.note("media.text", **about, processors=found.processors, **content)
        for part in found.parts:
            fields = msgspec.to_builtins(replace(part, data=b""))
            del fields["data"]
            digest = hashlib.sha256(part.data).hexdigest()
            recorder.note("media.part", **about, part=digest, path=place(kept[part.data]), **fields)

    def _denied(self, action: Action, decision: Decision) -> None:
        """Nobody can tell which of its inputs moved a model, so all the media of its latest call are held."""
        if not is_the_agents(action):
            return
        tried = one_line(self._session.masker.text(str(action)))
        for each in (each for each in self._seen if not each.quarantined):
            each.quarantined = True
            about = {"sha256": each.sha256, "source": each.source, "action": tried, "rule": decision.rule}
            try:
                held = msgspec.convert(about | {"run": self._run, "tenant": self._session.tenant}, Held)
                self._quarantine.hold(held, self._folder / each.sha256)
                about["path"] = str(self._quarantine.place(held.tenant, held.id))
            except OSError as error:
                about["reason"] = f"it could not be stored: {error.strerror}"
            self._session.recorder.note("media.quarantine", **about)


def _keep(original: Path, keep_original: bool, sent: dict[bytes, str], folder: Path | None) -> int:
    """Moves the workplace into the run's artifacts, or with no `folder` drops it. Returns the bytes kept."""
    work = original.parent
    if folder is None:
        remove_tree(work)
        return 0
    if not keep_original:
        original.unlink()
    for data, name in sent.items():
        (work / name).write_bytes(data)
    folder.parent.mkdir(parents=True, exist_ok=True)
    return tree_size(work.rename(folder))


def _pieces(each: Attachment, most: int) -> Iterator[Piece]:
    if each.quarantined:
        yield Piece(each.source, "(withdrawn, because an action was denied after it was shown)")
        return
    if len(text := each.text) > most:
        text = f"{text[:most]}\n(cut: {len(text) - most:,} more characters)"
    if text or not each.parts:
        yield Piece(each.source, text or "(no text or speech was found in it)")
    yield from (Piece(each.source, part.caption, part) for part in each.parts)


async def attach(paths: Iterable[StrPath], box: AsyncSandbox, choices: Choices | None = None) -> Media:
    """Take the owner's files into a started sandbox's run. They are decoded in other sandboxes, never in that one."""
    media = Media(box, choices)
    for path in paths:
        await media.attach(path)
    return media
