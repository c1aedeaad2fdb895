"""The routes for runs: looking, answering, stopping and driving."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Body, Query
from fastapi import Path as InPath
from starlette.responses import FileResponse

from fumehood.dashboard.owners import Owners
from fumehood.dashboard.replies import Reply
from fumehood.dashboard.rows import Group
from fumehood.dashboard.timeline import Timeline
from fumehood.errors import RecordError, SandboxError
from fumehood.gateway.approvals import Answer
from fumehood.record.control import live_runs, mark_watched, stop_all_marker
from fumehood.record.freeze import is_frozen, set_frozen
from fumehood.record.store import Run, Store
from fumehood.sandbox import runs as own
from fumehood.sandbox.runs import open_store

_MOST_INDEXES = 8
_MOST_ROWS = 500
_STATUS_SECONDS = 1
_Text = Annotated[str, Query(max_length=200)]


def _listed(run: Run, reply: dict[str, Any] | None) -> dict[str, object]:
    return msgspec.structs.asdict(run) | {
        "waiting": len(reply.get("approvals", ())) if reply else 0,
        "driving": bool(reply and reply.get("driving")),
        "silent": reply is None,
    }


def overview_routes(store: Store, owners: Owners) -> APIRouter:
    router = APIRouter()

    @router.get("/overview")
    def overview(q: _Text = "", most: Annotated[int, Query(ge=0)] = 0) -> Reply:
        """All that every page needs, each second. Of the ended runs, the newest `most` that match."""
        mark_watched(store.home)
        every, replies = open_store().runs(), owners.round()
        live = [_listed(run, replies.get(run.id, {})) for run in every if run.ended is None]
        ended = [
            run
            for run in every
            if run.ended and q.lower() in f"{run.id} {run.title} {run.status} {run.project or ''}".lower()
        ]
        approvals = [each for reply in replies.values() if reply for each in reply.get("approvals", ())]
        return Reply(
            {
                "live": sorted(live, key=lambda run: not run["waiting"]),
                "ended": ended[:most],
                "matching": len(ended),
                "approvals": approvals,
                "frozen": is_frozen(store.home),
                "own": [run.id for run in every if run.id in own._ours],
            }
        )

    @router.post("/stop")
    def stop_all() -> Reply:
        stop_all_marker(store.home).touch()
        return Reply({"problems": owners.stop(live_runs(store.home))})

    @router.post("/freeze")
    def freeze(frozen: Annotated[bool, Body(embed=True)]) -> Reply:
        set_frozen(store.home, frozen)
        return Reply({})

    return router


def control_routes(store: Store, owners: Owners) -> APIRouter:
    router = APIRouter(prefix="/runs/{run}")

    @router.post("/approvals/{approval}")
    def answer(run: str, approval: str, answer: Annotated[Answer, Body(embed=True)]) -> Reply:
        return Reply(owners.ask(store.find(run).id, "answer", id=approval, answer=answer))

    @router.post("/stop")
    def stop(run: str) -> Reply:
        return Reply({"problems": owners.stop([store.find(run).id])})

    @router.get("/browser")
    def view(run: str) -> Reply:
        return Reply(owners.ask(store.find(run).id, "view"))

    @router.post("/browser/{do}")
    def steer(
        run: str,
        do: Literal["take", "drive", "release"],
        inputs: Annotated[list[dict[str, Any]], Body(embed=True, default_factory=list, max_length=200)],
    ) -> Reply:
        return Reply(owners.ask(store.find(run).id, do, inputs=inputs))

    return router


def record_routes(store: Store, owners: Owners) -> APIRouter:
    router = APIRouter(prefix="/runs/{run}")

    @functools.lru_cache(_MOST_INDEXES)
    def index(run: str) -> Timeline:
        return Timeline(store, store.find(run))

    @contextlib.contextmanager
    def indexed(run: Run) -> Iterator[Timeline]:
        with (timeline := index(run.id)).lock:
            timeline.catch_up(run)
            yield timeline

    @router.get("")
    def about(run: str) -> Reply:
        found, live = store.find(run), {}
        with contextlib.suppress(SandboxError):  # the record still has its say
            live = owners.ask(found.id, "status", _STATUS_SECONDS) if found.ended is None else {}
        with indexed(found) as timeline:
            tally = timeline.tally
            return Reply(
                {
                    "run": found,
                    "start": tally.start,
                    "reason": tally.end.get("reason", ""),
                    "verdict": tally.verdict,
                    "counts": timeline.counts(),
                    "budgets": [*tally.budgets(found), *live.get("budgets", tally.spent)],
                    "browser": live.get("browser", False),
                    "files": len(tally.files),
                    "picture": next(
                        (each for each in reversed(tally.files) if each["kind"] == "picture"), None
                    ),
                    "private": tally.private,
                    "places": len(tally.places),
                }
            )

    @router.get("/timeline")
    def rows(
        run: str,
        show: Literal["all"] | Group = "all",
        q: _Text = "",
        start: Annotated[int, Query(ge=0)] = 0,
        count: Annotated[int, Query(ge=1, le=_MOST_ROWS)] = 100,
    ) -> Reply:
        with indexed(store.find(run)) as timeline:
            seqs = timeline.matching(show, q)
            return Reply({"total": len(seqs), "rows": timeline.rows(seqs[start : start + count])})

    @router.get("/events/{seq}")
    def event(run: str, seq: Annotated[int, InPath(ge=1, lt=1 << 62)]) -> Reply:
        with indexed(store.find(run)) as timeline:
            return Reply({"row": timeline.rows([seq])[0], "events": list(filter(None, timeline.pair(seq)))})

    @router.get("/places")
    def places(run: str) -> Reply:
        with indexed(store.find(run)) as timeline:
            tally = timeline.tally
            found = sorted(tally.places.values(), key=lambda each: (-each.writes, -each.reads, -each.refused))
            return Reply({"places": found, "unlisted": tally.unlisted, "private": tally.private})

    @router.get("/files")
    def files(run: str) -> Reply:
        with indexed(store.find(run)) as timeline:
            return Reply(timeline.tally.files)

    @router.get("/files/{folder}/{name}")
    def file(run: str, folder: Literal["browser", "downloads"], name: str) -> FileResponse:
        """Whatever it holds, it is bytes to save: no browser makes a page of it."""
        path = store.artifacts(store.find(run).id) / folder / name
        if not re.fullmatch(r"[^/\0]{1,250}", name) or path.is_symlink() or not path.is_file():
            raise RecordError("the run has no such file")
        headers = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox"}
        return FileResponse(path, media_type="application/octet-stream", headers=headers)

    return router
