"""The routes of a tenant's runs and approvals, whichever process owns them."""

import itertools
from typing import Annotated, Any

import msgspec

from fumehood.errors import ApprovalError
from fumehood.gateway.approvals import Approval
from fumehood.record import control
from fumehood.record.refusals import Refusal, refusals_of
from fumehood.record.sightings import Sighting, sightings_of
from fumehood.record.store import Run, Status
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.server.api import Api, Ask
from fumehood.server.performing import without_paths
from fumehood.server.registry import Hosted
from fumehood.text import one_line
from fumehood.threads import offload

_OF_THE_SERVER = ("policy", "policy_source", "mounts", "project")  # in run.start: its files and commands
_Offset = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class RunInfo(msgspec.Struct):
    id: str
    title: str
    status: Status
    started: float
    ended: float | None
    exit_code: int | None
    events: int
    expires: float | None  # of an uploaded run


class _Page(msgspec.Struct):
    after: _Offset = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000


def _info(run: Run) -> RunInfo:
    return RunInfo(*(getattr(run, name) for name in RunInfo.__struct_fields__))


def own_run(ask: Ask) -> Run:
    run = ask.service.store.get(name := one_line(ask.path["run"], 80))
    if run is None or run.tenant != ask.tenant or run.status == "warm":
        raise NotFoundError(f"there is no run {name!r}; give its whole id")
    return run


def hosted_run(ask: Ask) -> Hosted | None:
    try:
        return ask.service.registry.find(ask.tenant, ask.path["run"])
    except NotFoundError:
        return None


def _flushed(ask: Ask) -> Run:
    if (hosted := hosted_run(ask)) and hosted.box.is_open:
        hosted.box._session.recorder.flush()
    return own_run(ask)


def _shown(event: dict[str, Any]) -> dict[str, Any]:
    hidden = _OF_THE_SERVER if event["type"] == "run.start" else ()
    return {name: value for name, value in event.items() if name not in hidden}


async def _tell(ask: Ask, run: str, **request: object) -> dict[str, Any]:
    """A run that is not one of the registry's."""
    return await offload(lambda: control.Call(ask.service.home, run, **request).reply()) or {}


def _add_record(api: Api) -> None:
    @api.route("GET /runs", "run", "approve", query=_Page, gives=list[RunInfo])
    async def list_runs(ask: Ask) -> list[RunInfo]:
        """Newest first, leaving out the first `after`."""
        runs = await offload(ask.service.store.runs, ask.tenant)
        return list(map(_info, runs[ask.query.after :][: ask.query.limit]))

    @api.route("GET /runs/{run}", "run", "approve", gives=RunInfo)
    async def get_run(ask: Ask) -> RunInfo:
        return _info(_flushed(ask))

    @api.route("GET /runs/{run}/events", "run", "approve", query=_Page, gives=list[dict[str, Any]])
    async def list_events(ask: Ask) -> list[dict[str, Any]]:
        """Those whose `seq` is above `after`."""
        run, page = _flushed(ask), ask.query
        lines = itertools.islice(ask.service.store.lines(run), page.after, page.after + page.limit)
        return await offload(lambda: [_shown(msgspec.json.decode(line)) for line in lines])

    @api.route("GET /runs/{run}/refusals", "run", "approve", gives=list[Refusal])
    async def list_refusals(ask: Ask) -> list[Refusal]:
        """What the gateway has refused, each with what would allow it."""
        return await offload(refusals_of, ask.service.store, _flushed(ask))

    @api.route("GET /runs/{run}/sightings", "run", "approve", gives=list[Sighting])
    async def list_sightings(ask: Ask) -> list[Sighting]:
        """Its attempts to disclose a planted credential, for which its changes are to be held."""
        return await offload(sightings_of, ask.service.store, _flushed(ask))


def _add_controls(api: Api) -> None:
    @api.route("POST /runs/{run}/stop", "run", "approve", body=wire.Stopping, frees=True)
    async def stop_run(ask: Ask) -> None:
        """Cut the sandbox off, end it, and run its secrets' `revoke` commands."""
        run = own_run(ask)
        if hosted := hosted_run(ask):
            await hosted.box.stop(revoke=ask.body.revoke)
            await hosted.closed.wait()
        else:
            await _tell(ask, run.id, do="stop")

    @api.route("GET /approvals", "run", "approve", gives=list[Approval])
    async def list_approvals(ask: Ask) -> list[Approval]:
        """The actions of this tenant's runs that wait for an answer."""
        service, found = ask.service, []
        hosted = {each.id: each.box for each in service.registry.every(ask.tenant)}
        for name in control.live_runs(service.home):
            if name in hosted:
                found += await hosted[name].approvals()
            elif (run := service.store.get(name)) and run.tenant == ask.tenant:
                found += msgspec.convert(
                    (await _tell(ask, name, do="list")).get("approvals", []), list[Approval]
                )
        return list(map(without_paths, found))

    @api.route("POST /runs/{run}/approvals/{approval}", "approve", body=wire.Verdict, frees=True)
    async def answer_approval(ask: Ask) -> None:
        run, name, answer = own_run(ask), ask.path["approval"], ask.body.answer
        by = f"token {ask.caller.id}"
        if hosted := hosted_run(ask):
            hosted.box._session.boundary.desk.answer(name, answer, by)
        elif "approval" not in (
            reply := await _tell(ask, run.id, do="answer", id=name, answer=answer, by=by)
        ):
            raise ApprovalError(reply.get("error", f"run {run.id} has ended, and its approvals with it"))


def add_routes(api: Api) -> None:
    @api.route("GET /identity", gives=wire.Identity)
    async def get_identity(ask: Ask) -> wire.Identity:
        """Whose the token is, and what it may do."""
        return wire.Identity(ask.tenant, list(ask.caller.rights), ask.caller.expires)

    _add_record(api)
    _add_controls(api)
