"""Listens, serves and shuts down."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import uvicorn
from starlette.types import ASGIApp

from fumehood.errors import UsageError
from fumehood.gateway import own_ports
from fumehood.policy import hosts
from fumehood.sandbox.bridge import Bound
from fumehood.server import projects
from fumehood.server.app import create_app
from fumehood.server.service import Service

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed under a request
_LAST_REPLIES_SECONDS = 3
_TOKEN_SECONDS = 1  # how long a sandbox can outlive its last token


class Tls(NamedTuple):
    certificate: str
    key: str | None  # None: it is in the certificate's file


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's


class Running(Bound):
    """Serves, on the sandboxes' loop, for as long as its `with` block lasts."""

    def __init__(
        self,
        service: Service,
        host: str = "127.0.0.1",
        port: int = 0,
        tls: Tls | None = None,
        app: ASGIApp | None = None,
    ) -> None:
        super().__init__()
        self.service = service
        config = uvicorn.Config(
            app or create_app(service),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
            ssl_certfile=tls and tls.certificate,
            ssl_keyfile=tls and tls.key,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise UsageError(
                f"cannot use the certificate and its key: {error.strerror}; give a matching pair of PEM files"
            ) from None
        self._server = _Server(config)
        self._listener = own_ports.listen(port, host)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{hosts.authority(host, self.port)}"

    def __enter__(self) -> Self:
        self._serving = self._submit(self._serve())
        return self

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._listener]))
        while not serving.done():
            self.service.end_orphans()
            await asyncio.wait([serving], timeout=_TOKEN_SECONDS)
        await serving

    async def _grace(self, is_needed: Callable[[], object]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(self.service.settings.file.grace, 1e9)):
                while is_needed():
                    await asyncio.sleep(0.02)

    async def _drain(self) -> None:
        self.service.registry.is_closing = True
        await self._grace(lambda: self.service.working)
        ended = await self.service.registry.close()
        await self._grace(lambda: any(projects.awaits_client(self.service, each) for each in ended))

    def __exit__(self, *_: object) -> None:
        """No new sandbox starts, requests get time to finish, every sandbox ends, and clients fetch their changes."""
        self._submit(self._drain()).result()
        self._server.should_exit = True
        with self._listener:
            self._serving.result()
