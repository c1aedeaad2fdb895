"""Puts the dashboard together, and serves it from a thread."""

import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from fumehood.dashboard.changes import change_routes
from fumehood.dashboard.guard import guarded
from fumehood.dashboard.owners import Owners
from fumehood.dashboard.replies import Reply
from fumehood.dashboard.runs import control_routes, overview_routes, record_routes
from fumehood.errors import FumehoodError, RecordError
from fumehood.gateway.own_origin import OwnOrigin
from fumehood.record.control import is_watched
from fumehood.sandbox.runs import open_store
from fumehood.workflows.saved_tools.library import ToolLibrary

_STATIC = Path(__file__).with_name("static")
_LAST_LOOK_SECONDS = 1.5  # a page asks each second


def _refused(_: Request, error: Exception) -> Reply:
    if isinstance(
        error, RequestValidationError
    ):  # its own text would quote the input, which may be a password
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return Reply({"error": "; ".join(problems)}, 422)
    return Reply({"error": str(error)}, 404 if isinstance(error, RecordError) else 409)


def make_app(more: Sequence[APIRouter] = ()) -> FastAPI:
    """`more` go under /api, behind the same guard. They should answer with `Reply`, and raise FumehoodError."""
    store = open_store()
    owners = Owners(store.home)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    own = (overview_routes, control_routes, record_routes, change_routes)
    for router in (*(routes(store, owners) for routes in own), *more):
        app.include_router(router, prefix="/api")
    for kind in (FumehoodError, RequestValidationError):
        app.add_exception_handler(kind, _refused)
    app.add_api_route("/api/tools", lambda: Reply(ToolLibrary().list()))
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_api_route("/", lambda: FileResponse(_STATIC / "index.html"))
    return app


class Dashboard:
    """Serves within a `with` block. Its token and its name end with it. Port 0 takes a free one."""

    def __init__(self, port: int = 0, more: Sequence[APIRouter] = ()) -> None:
        self.token = secrets.token_urlsafe(24)
        app = make_app(more)
        self._own = own = OwnOrigin("fumehood", port, "choose another with --port")
        self.address = f"http://127.0.0.1:{own.port}"  # for programs, not all of which can look up its name
        config = uvicorn.Config(
            guarded(app, own.name, self.token),
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=(own.listeners,), daemon=True)

    def link(self, page: str = "") -> str:
        """The token is in the fragment, which a browser sends to no server."""
        return f"http://{self._own.host}/#/{page}?token={self.token}"

    def linger(self) -> None:
        """Let an open page see how the run ended."""
        if is_watched(open_store().home):
            time.sleep(_LAST_LOOK_SECONDS)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._own.close()
