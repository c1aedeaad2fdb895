"""The application: every front's routes over one `Service`."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from fumehood.errors import FumehoodError
from fumehood.sandbox.remote import problems, wire
from fumehood.server.service import Service

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


async def _refuse(_: Request, error: Exception) -> Response:
    assert isinstance(error, FumehoodError)
    status = problems.status_of(error)
    return Response(wire.dumps(problems.problem_of(error)), status, _HEADERS.get(status), "application/json")


def create_app(service: Service) -> FastAPI:
    """It must be served on the sandboxes' loop, as `running.Running` does."""
    app = FastAPI(title="fumehood", version=version("fumehood"), docs_url=None, redoc_url=None)
    app.add_exception_handler(FumehoodError, _refuse)

    # Other fronts join here, each with `app.include_router(routes(service))`.

    return app
