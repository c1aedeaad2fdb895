"""Joins search and inspection to a sandbox. Nothing here is loaded, or started, before its first use."""

import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from fumehood.errors import LookupFailed, UsageError
from fumehood.isolation.backend import WORKSPACE
from fumehood.lookup.results import Hit, Inspection, Mode
from fumehood.lookup.search import MOST_HITS, Search
from fumehood.lookup.servers import setup_for
from fumehood.record.home import state_home
from fumehood.sandbox.files import StrPath, reported
from fumehood.sandbox.helper import GuestHelper
from fumehood.sandbox.session import Session
from fumehood.text import one_line
from fumehood.workspace.project import CACHES

if TYPE_CHECKING:
    from fumehood.lookup.embedding import Embedder

_SKIPPED = sorted({".git", ".hg", ".svn", "node_modules", ".tox", ".nox", *CACHES})
_LONGEST_TEXT = 4096
_GRACE_SECONDS = 30  # after its own time limit, for the inspector to say so
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _text(value: object, name: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or len(text) > _LONGEST_TEXT or _NOT_TEXT.search(text):
        raise UsageError(f"the {name} must be valid text, of up to {_LONGEST_TEXT:,} characters")
    return text


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise UsageError("the timeout is a number of seconds")
    return min(timeout, 1e6)


class Lookup:
    def __init__(self, session: Session) -> None:
        session.check()
        self._session = session
        self._root = session.workspace.path
        self._search = Search(GuestHelper(session, "index", root=self._root, skipped=_SKIPPED), self._model)
        self._inspector = GuestHelper(session, "inspector", root=self._root, skipped=_SKIPPED)

    async def search(
        self, query: str, mode: Mode | None, path: StrPath, limit: int, timeout: float
    ) -> list[Hit]:
        session = self._session
        session.check()
        mode = mode or ("hybrid" if session.policy.sections.search.model else "keyword")
        if not re.search(r"[^\W_]", query := _text(query, "query")):
            raise UsageError("the query has no letter or digit; for signs alone, run grep")
        if mode not in get_args(Mode):
            raise UsageError(f"{mode!r} is not a mode; use keyword, vector or hybrid")
        if not isinstance(limit, int) or not 1 <= limit <= MOST_HITS:
            raise UsageError(f"the limit is a number from 1 to {MOST_HITS}")
        within = await self._within(_text(path, "path"))
        hits = await self._search.run(query, mode, within, limit, _seconds(timeout))
        content = {"query": query} if session.recorder.content else {}
        session.recorder.note("search", mode=mode, path=within, hits=len(hits), **content)
        return hits

    async def _within(self, path: str) -> str:
        whole = posixpath.normpath(posixpath.join(self._root, path))
        top = next((each for each in (self._root, WORKSPACE) if Path(whole).is_relative_to(each)), None)
        if top is None:
            raise UsageError(
                f"{one_line(path)} is outside the workspace, which is all that is indexed; run grep"
            )
        if whole != top:
            with reported(path):  # or a misspelt folder would look like one without a match
                await self._session.guest.stat(whole)
        return whole[len(top) + 1 :]

    def _model(self) -> Embedder:
        session = self._session
        if not (model := session.policy.sections.search.model):
            raise UsageError(
                'searching by meaning needs model under [search] in the policy; use mode "keyword"'
            )
        try:
            from fumehood.lookup.embedding import CACHE, Embedder
            from fumehood.lookup.hub import model_folder

            folder = model_folder(model, session.policy)
            writable = [
                each.source
                for each in session.machine.volumes
                if each.kind == "shared" and not each.read_only
            ]
            if any(folder.is_relative_to(each) for each in (self._root, *writable, *session.lands_in)):
                raise LookupFailed(
                    f"the model {folder} is where a sandbox's changes can land; move it out of there"
                )
            # One for each tenant, so that how quickly a search ends tells nothing about another's files.
            (own := state_home() / "embeddings" / session.tenant).mkdir(parents=True, exist_ok=True)
            return Embedder(folder, own / CACHE if session.policy.record.content else None)
        except ImportError as error:
            raise LookupFailed(
                f"searching by meaning needs {error.name}; install '.[embeddings]' from fumehood's clone"
            ) from None

    async def inspect(
        self, path: StrPath, line: int | None, symbol: str | None, timeout: float
    ) -> Inspection:
        session = self._session
        session.check()
        file, name, seconds = _text(path, "path"), _text(symbol or "", "symbol").strip(), _seconds(timeout)
        if (name or line is not None) and not (name and isinstance(line, int) and 1 <= line < 1 << 32):
            raise UsageError(
                "give a line, counted from 1, and a symbol on it; or neither, for diagnostics alone"
            )
        setup = setup_for(file, session.policy.sections.language_servers)
        found = await self._inspector.ask(
            "inspect",
            Inspection,
            seconds + _GRACE_SECONDS,
            setup=setup,
            path=file,
            line=line,
            symbol=name,
            seconds=seconds,
        )
        session.recorder.note("inspect", path=file, line=line, symbol=name, server=found.server[:100])
        return found
