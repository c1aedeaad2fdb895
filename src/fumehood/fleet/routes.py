"""A node's routes: the server's for a sandbox that runs, and the owner's own."""

from typing import Any

import httpx2
import msgspec
from fastapi import FastAPI

from fumehood.agents.outcome import RunResult
from fumehood.browser import site_data
from fumehood.errors import FumehoodError
from fumehood.fleet import suites
from fumehood.fleet.hosting import Host
from fumehood.fleet.messages import Assignment, Beat, Erasure, Legacy, Piece, Ticket
from fumehood.sandbox import control, ports
from fumehood.sandbox.remote import wire
from fumehood.server import projects, runs, sandboxes, uploads
from fumehood.server.api import Api, Ask
from fumehood.server.app import _fault, _refuse
from fumehood.server.service import Service


class Renewal(msgspec.Struct):
    secrets: dict[str, str]


class Published(msgspec.Struct):
    port: int
    host_port: int


class Origins(msgspec.Struct):
    origins: list[str]


def app_of(service: Service, api: Api) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += api.router.routes
    app.add_exception_handler(FumehoodError, _refuse)
    app.add_exception_handler(Exception, _fault)
    app.include_router(uploads.sweeping(service))
    return app


def node_app(host: Host) -> FastAPI:
    api = Api(host)

    # Before the server's own route of this place, which would start a sandbox without a lease.
    @api.route("POST /sandboxes", "run", body=Ticket, gives=Piece)
    async def open_sandbox(ask: Ask) -> Piece:
        return await host.open(ask.tenant, ask.body)

    @api.route("POST /beat", "run", body=Beat, gives=list[Piece], only_waits=True)
    async def beat(ask: Ask) -> list[Piece]:
        return await host.beat(ask.body)

    @api.route("POST /sandboxes/{id}/watch", "run", body=wire.Watch, gives=wire.Status, only_waits=True)
    async def watch_sandbox(ask: Ask) -> wire.Status:
        """As the server's, but how long a sandbox may idle is its front's to say."""
        hosted = ask.hosted()
        hosted.idle = hosted.extras.setdefault("lease", hosted.idle)
        await sandboxes._news(hosted, ask.body)
        hosted.idle = max(hosted.idle, hosted.extras["longest idle"])
        return sandboxes._status(hosted)

    @api.route("POST /sandboxes/{id}/control", "run", body=control._Request, gives=dict[str, Any])
    async def control_run(ask: Ask) -> dict[str, object]:
        """A dashboard that looks on does not count as use."""
        session = host.registry.find(ask.tenant, ask.path["id"]).box._session
        if ask.body.do != "stop":
            return await control._answer(session, ask.body)
        session.stop(control.STOPPED)
        await session.dead.wait()
        return {"stopped": True}

    @api.route("POST /sandboxes/{id}/secrets", "run", body=Renewal)
    async def renew_secrets(ask: Ask) -> None:
        host.registry.find(ask.tenant, ask.path["id"]).extras["secrets"].renew(ask.body.secrets)

    @api.route("GET /sandboxes/{id}/legacy", "run", gives=Legacy)
    async def read_legacy(ask: Ask) -> Legacy:
        return Legacy.of(host.registry.find(ask.tenant, ask.path["id"]).box.job.state)

    @api.route("POST /sandboxes/{id}/services", "run")
    async def start_services(ask: Ask) -> None:
        """Once the project is there, which they may need."""
        await ask.hosted().box._session.start_services()

    @api.route("POST /sandboxes/{id}/publish", "run", body=Published)
    async def publish_port(ask: Ask) -> None:
        (session := ask.hosted().box._session).check()
        ports.check_publishable(session, ask.body.port, ask.body.host_port)
        session.recorder.commit("publish", port=ask.body.port, host_port=ask.body.host_port)

    @api.route("POST /sandboxes/{id}/endpoint", "run", gives=str)
    async def open_endpoint(ask: Ask) -> str:
        browser = (hosted := ask.hosted()).box.browser
        address = await browser.endpoint()
        hosted.extras["endpoints"][httpx2.URL(address).port] = browser._browser
        return address

    @api.route("POST /sandboxes/{id}/site-data", "run", body=Origins, gives=site_data.SiteData)
    async def take_site_data(ask: Ask) -> site_data.SiteData:
        return await site_data.take(await ask.hosted().box.browser._running(), ask.body.origins)

    @api.route("POST /sandboxes/{id}/test", "run", body=Assignment, gives=RunResult)
    async def run_test(ask: Ask) -> RunResult:
        return await suites.carry_out(ask.hosted().box, ask.body)

    @api.route("DELETE /runs/{run}/project", "run")
    async def drop_project(ask: Ask) -> None:
        await host.archive.drop_changes(runs.own_run(ask).id)

    @api.route("POST /erase", "run", body=Erasure)
    async def erase_tenant(ask: Ask) -> None:
        await host.erase(ask.tenant, ask.body.stamp)

    for part in (sandboxes, projects, runs):
        part.add_routes(api)
    return app_of(host, api)
