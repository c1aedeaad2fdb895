"""Runs that clients upload. All of one is a claim: it is stored to be read, and nothing here acts on it."""

import asyncio
import contextlib
import hashlib
import io
import re
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
from fastapi import APIRouter

from fumehood.errors import QuotaError, RecordError
from fumehood.policy.payload import is_shallow
from fumehood.record.home import write_whole
from fumehood.record.log import Log
from fumehood.record.store import Run, Store
from fumehood.sandbox.remote import upload
from fumehood.sandbox.remote.upload import Head, Line, Receipt
from fumehood.server.api import Api, Ask, content_of
from fumehood.server.service import Service
from fumehood.text import one_line
from fumehood.threads import offload

_SWEEP_SECONDS = 60
_DEEPEST = 32
_BATCH = 2000  # events in one transaction, which live runs wait for
_UNFINISHED_SECONDS = 3600  # after which what a killed server had half stored is removed
_LEAST_COUNTED = 64 << 10  # so that the quota bounds the number of runs too
_MAGIC = {"png": b"\x89PNG\r\n\x1a\n", "webm": b"\x1a\x45\xdf\xa3"}
# These keep their type, given these fields. Any other event is stored as `uploaded.TYPE`, which no code reads.
_KEPT = {
    "command.start": "argv",
    "decision": "decision host rule reason kind",
    **dict.fromkeys(upload.PICTURES, "path"),
    **dict.fromkeys(("command.end", "python.start", "python.end", "browser.step", "browser.result"), ""),
    **dict.fromkeys(("file.read", "file.write", "file.remove", "approval", "approval.end", "outcome"), ""),
    **dict.fromkeys(("failure", "limit", "model", "model.call", "agent.step", "agent.end"), ""),
}
_TEXTS = "decision host rule reason kind method url model permission path name code action remark summary id"
_NUMBERS = "command step port tokens_in tokens_out"
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_TEXTS.split(), str),
    **dict.fromkeys(_NUMBERS.split(), int),
    **dict.fromkeys(("cost", "seconds"), float | None),
    **dict.fromkeys(("stdout", "stderr", "reply", "error", "limit"), str | None),
    "argv": list[str],
    "exit_code": int | None,
    "status": str | int | None,
}
_Known = msgspec.defstruct("_Known", [(name, kind, None) for name, kind in _TYPES.items()])
_DROPPED = ("seq", "run", "hash", "remedy", "picture")  # `policy suggest` would grant a remedy


class _Copy(Log):
    """Its events have the times that the client gave."""

    moment = ""

    def _now(self) -> str:
        return self.moment or super()._now()


def _fits(kind: str, fields: dict[str, Any]) -> bool:
    try:
        msgspec.convert(fields, _Known)
    except msgspec.ValidationError:
        return False
    is_whole = "method" in fields or "url" not in fields or kind != "decision"
    return kind in _KEPT and is_whole and set(_KEPT[kind].split()) <= fields.keys()


def _add_event(log: _Copy, raw: msgspec.Raw) -> None:
    if len(raw) > upload.LARGEST_EVENT:
        raise ValueError(f"an event is over {upload.LARGEST_EVENT}")
    event = msgspec.json.decode(raw, type=dict[str, Any])
    kind, moment = event.pop("type", None), event.pop("time", log.moment)
    if (
        not isinstance(kind, str)
        or not re.fullmatch(r"[a-z][a-z0-9_.-]{0,60}", kind)
        or not is_shallow(event, _DEEPEST)
    ):
        raise ValueError("an event has no proper type, or is nested too deeply")
    if not isinstance(moment, str) or not re.fullmatch(
        r"(?a)(\d{4}(-\d\d){2}T\d\d(:\d\d){2}\.\d{6}Z)?", moment
    ):
        raise ValueError("an event has no proper time")
    log.moment, fields = moment, {name: value for name, value in event.items() if name not in _DROPPED}
    if kind in upload.PICTURES:
        path = log.store.artifacts(log.run.id) / "browser" / (name := str(fields.pop("path", "")))
        fields |= {"path": str(path)} if re.fullmatch(upload.FILE_NAME, name) and path.exists() else {}
    log.add(kind, **fields) if _fits(kind, fields) else log.add(f"uploaded.{kind}", fields=fields)


def _add_file(log: Log, name: str, data: bytes) -> None:
    if not data.startswith(_MAGIC[name.rpartition(".")[2]]):
        raise ValueError(f"{name} is not what its name says")
    (folder := log.store.artifacts(log.run.id) / "browser").mkdir(parents=True, exist_ok=True)
    write_whole(folder / name, data)
    log.artifact_bytes += max(len(data), 4096)


def _fill(log: _Copy, head: Head, lines: Iterator[bytes], expires: float, room: int) -> None:
    about = {"title": log.run.title, "tenant": log.run.tenant, "isolation": "unconfirmed"}
    log.add("run.start", **about, uploaded=True, uploaded_as=head.id)
    for number, text in enumerate(lines, 1):
        line, before = msgspec.json.decode(text, type=Line), log.artifact_bytes
        _add_file(log, line.file, line.data) if line.file else _add_event(log, line.event)
        room -= log.artifact_bytes - before + 100  # an event's number and hash
        if log.size > room:
            raise QuotaError("the tenant's uploads are at their quota; wait for some to expire")
        if number % _BATCH == 0:
            log.commit()
    log.add("run.end", status=head.status, exit_code=head.exit_code, private=[])
    ended = max(head.ended, head.started, 1)
    log.commit(
        status=head.status, exit_code=head.exit_code, started=head.started, ended=ended, expires=expires
    )


def receive(store: Store, tenant: str, data: bytes, keep: float, quota: int) -> Run:
    """Blocks. A run that the tenant has sent before stays as it is."""
    try:
        if data.count(b"\n") >= upload.MOST_LINES:
            raise ValueError(f"it has over {upload.MOST_LINES:,} lines")
        lines = io.BytesIO(data)
        head = msgspec.json.decode(next(lines, b""), type=Head)
        name = hashlib.sha256(f"{tenant} {head.id}".encode()).hexdigest()[:12]
        if known := store.get(name):
            if known.tenant != tenant or not known.expires:
                raise ValueError("its id is taken")
            if known.ended:
                return known
            store.remove(known)
        used = sum(max(run.size, _LEAST_COUNTED) for run in store.runs(tenant) if run.expires)
        if used + _LEAST_COUNTED > quota:
            raise QuotaError("the tenant's uploads are at their quota; wait for some to expire")
        log = _Copy(store, store.create(name, f"uploaded: {head.title}", None, tenant, "warm"))
        try:
            log.commit(expires=time.time() + _UNFINISHED_SECONDS)
            _fill(log, head, lines, time.time() + min(keep, 1e10), quota - used)
        except BaseException:
            store.remove(log.run)
            raise
    except (ValueError, RecursionError) as error:
        raise RecordError(
            f"the upload is not a run that can be stored: {one_line(str(error))}; check both sides' versions"
        ) from None
    return store.find(name)


def add_routes(api: Api) -> None:
    turns: dict[str, asyncio.Lock] = {}

    @api.route("POST /uploads", "run", body=bytes, gives=Receipt)
    async def upload_run(ask: Ask) -> Receipt:
        """Store a run that `--upload` has packed. It then appears among the tenant's runs."""
        terms = ask.service.settings.tenant(ask.tenant)
        async with turns.setdefault(ask.tenant, asyncio.Lock()):  # which bounds memory, and keeps the quota
            data = await content_of(ask.request, upload.LARGEST, "`fumehood runs export` writes it to a file")
            run = await offload(
                receive, ask.service.store, ask.tenant, data, terms.keep_uploads, terms.max_uploads
            )
        return Receipt(run.id, run.expires or 0)


def sweeping(service: Service) -> APIRouter:
    async def sweep() -> None:
        while True:
            with contextlib.suppress(RecordError):  # it is tried again
                await offload(service.store.expire)
            await asyncio.sleep(_SWEEP_SECONDS)

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    return APIRouter(lifespan=lifespan)
