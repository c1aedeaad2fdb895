"""The application: every front's routes over one `Service`."""

import functools
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException
from starlette.routing import Match

from fumehood.errors import FumehoodError
from fumehood.sandbox.remote import wire
from fumehood.server import projects, runs, sandboxes, uploads
from fumehood.server.api import JSON, Api, refusal
from fumehood.server.e2b.front import Front
from fumehood.server.metrics import Metrics
from fumehood.server.service import Service
from fumehood.server.webhooks import routes as webhooks


async def _refuse(_: Request, error: Exception) -> Response:
    assert isinstance(error, FumehoodError)
    return refusal(error)


async def _fault(_: Request, error: Exception) -> Response:
    """Its text could name the server's files, so that goes to the log alone."""
    message = f"the server failed with {type(error).__name__}; its owner has the details in its log"
    return Response(wire.dumps(wire.Failure("server", message)), 500, media_type=JSON)


async def _no_route(api: Api, request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    headers = dict(error.headers or {})
    routes: list[Any] = [
        each for each in api.router.routes if each.matches(request.scope)[0] is Match.PARTIAL
    ]
    if error.status_code == 405 and routes:  # the framework names one route's methods alone
        headers["Allow"] = ", ".join(method for each in routes for method in each.methods)
    failure = wire.Failure("not_found", f"{error.detail}; /openapi.json lists the routes")
    return Response(wire.dumps(failure), error.status_code, headers, JSON)


def _description(api: Api) -> dict[str, Any]:
    summary = "Sandboxes, runs and approvals, for tenants that have a token."
    document = get_openapi(
        title="fumehood", version=version("fumehood"), summary=summary, routes=api.router.routes
    )
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return document | {"components": {"schemas": api.components(), "securitySchemes": schemes}}


def create_app(service: Service) -> FastAPI:
    """It must be served on the sandboxes' loop, as `running.Running` does."""
    app, api, metrics = (
        FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False),
        Api(service),
        Metrics(service),
    )
    for part in (sandboxes, projects, runs, uploads):
        part.add_routes(api)
    app.router.routes += api.router.routes
    app.openapi = functools.cache(lambda: _description(api))  # type: ignore[method-assign]
    app.add_api_route("/metrics", metrics.page, name="metrics")
    app.add_middleware(Front, service)
    app.add_middleware(metrics.counting)
    app.add_exception_handler(FumehoodError, _refuse)
    app.add_exception_handler(HTTPException, functools.partial(_no_route, api))
    app.add_exception_handler(Exception, _fault)

    # Other fronts join here, each with `app.include_router(routes(service))`.
    app.include_router(uploads.sweeping(service))
    app.include_router(webhooks.routes(service))

    return app
