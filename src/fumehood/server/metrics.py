"""What the server tells Prometheus. No label comes from a request, so their number is bounded."""

import time

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fumehood.server.service import Service

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)
_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._all = every = CollectorRegistry()
        ProcessCollector(registry=every)
        self._requests = Counter(
            "fumehood_requests", "Requests answered", ["route", "status"], registry=every
        )
        self._seconds = Histogram(
            "fumehood_request_seconds",
            "Time until the answer began",
            ["route"],
            registry=every,
            buckets=_BUCKETS,
        )
        self._places = Gauge("fumehood_sandboxes", "Sandboxes running or queued", ["tenant"], registry=every)
        started = Counter("fumehood_sandboxes_started", "Sandboxes started", ["tenant"], registry=every)
        registry = service.registry
        registry.on_start.append(lambda hosted: started.labels(hosted.tenant).inc())
        Gauge("fumehood_queued", "Starts that wait for a place", registry=every).set_function(
            lambda: registry.queued
        )
        Gauge("fumehood_capacity", "The most sandboxes", registry=every).set(
            service.settings.file.max_sandboxes
        )

    async def page(self, request: Request) -> Response:
        self._service.caller(request, "metrics")
        for tenant, count in self._service.registry.places.items():
            self._places.labels(tenant).set(count)
        return Response(generate_latest(self._all), media_type=_FORMAT)

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            began = time.monotonic()

            async def noted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("route"), "name", "other")
                    self._requests.labels(route, message["status"]).inc()
                    self._seconds.labels(route).observe(time.monotonic() - began)
                await send(message)

            await app(scope, receive, noted)

        return counted
