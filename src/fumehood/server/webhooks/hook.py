"""One webhook: its queue, its tasks, and the results that it posts."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any

import httpx2
import msgspec

from fumehood.errors import FumehoodError, QuotaError, ServerError, UsageError
from fumehood.policy.model import read_file
from fumehood.record.locks import Lock
from fumehood.record.tenants import check_name
from fumehood.review.secrets import redacted
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.server.service import Service
from fumehood.server.webhooks import signatures
from fumehood.server.webhooks.ledger import Delivery, Ledger
from fumehood.server.webhooks.terms import Terms
from fumehood.text import count
from fumehood.threads import offload
from fumehood.workspace.project import check_project

_PAUSES = (1, 5, 30, 120, 600, *[3600] * 24)  # between tries of the callback
_CALLBACK_SECONDS = 30
_LONGEST_REPORT = 200_000
_PASSED_ON = ("verify", "setup", "model", "max_steps", "max_tokens", "max_cost", "timeout", "pr", "tenant")
_INTERRUPTED = "the server stopped during this task, which is not repeated; send it again under a new id"
_log = logging.getLogger("fumehood.server")


class Hook:
    def __init__(self, name: str, terms: Terms, service: Service) -> None:
        def path(written: str) -> str:
            return os.path.join(service.settings.base, os.path.expanduser(written))

        self.name, self.terms, self._service = check_name(name, "webhook"), terms, service
        secret = (
            read_file(path(terms.secret_file)) if terms.secret_file else os.getenv(terms.secret_env or "")
        )
        self.key = signatures.key_of(secret or "", terms.secret_file or f"${terms.secret_env}")
        self._project = check_project(path(terms.project), service.home)
        self._ledger = Ledger(service.home / "deliveries" / terms.tenant / name)
        self._ledger.folder.mkdir(parents=True, exist_ok=True)
        if not (lock := Lock.if_free(self._ledger.folder)):
            raise UsageError(f"another server has the webhook {name}; stop it, or rename this one")
        self._lock = lock
        self._open = {each.id: each for each in self._ledger.open()}
        self._door, self._turns = asyncio.Lock(), asyncio.Semaphore(terms.at_once)
        self._working: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for delivery in self._open.values():
            self._begin(delivery)

    async def stop(self) -> None:
        for task in self._working:
            task.cancel()
        await asyncio.gather(*self._working, return_exceptions=True)
        self._lock.release()

    async def accept(self, name: str, text: str) -> tuple[Delivery, bool]:
        """The delivery, and whether it is new."""
        async with self._door:
            if known := self._open.get(name) or await offload(self._ledger.closed, name):
                return known, False
            if sum(each.state == "queued" for each in self._open.values()) >= self.terms.queue:
                raise QuotaError(f"the webhook has {count(self.terms.queue, 'task')} waiting; send it later")
            await offload(self._ledger.save, delivery := Delivery(name, time.time(), text))
            self._open[name] = delivery
            self._begin(delivery)
            return delivery, True

    def _begin(self, delivery: Delivery) -> None:
        self._working.add(task := asyncio.create_task(self._see_through(delivery)))
        task.add_done_callback(self._working.discard)

    @contextlib.asynccontextmanager
    async def _room(self) -> AsyncIterator[None]:
        async with self._turns, contextlib.AsyncExitStack() as held:
            while True:
                try:
                    await held.enter_async_context(self._service.registry.place(self.terms.tenant))
                    break
                except QuotaError, ServerError:
                    await asyncio.sleep(1)
            yield

    async def _see_through(self, delivery: Delivery) -> None:
        result: dict[str, Any] = {"status": "error", "summary": _INTERRUPTED}
        if delivery.state == "queued":
            async with self._room():
                delivery.state = "running"
                await offload(self._ledger.save, delivery)
                result = await self._outcome(delivery)
        if delivery.state == "running":
            line = f"The task ended with the status {result['status']}; its run is {delivery.run or 'none'}."
            about = {"webhook": self.name, "delivery": delivery.id, "run": delivery.run, "text": line}
            delivery.state, delivery.status, delivery.result = "ended", result["status"], about | result
            await offload(self._ledger.save, delivery)
        await self._tell(delivery)
        await offload(self._ledger.close, delivery)
        del self._open[delivery.id]

    async def _outcome(self, delivery: Delivery) -> dict[str, Any]:
        def started(box: AsyncSandbox) -> None:
            self._service.store.mark_served(box.id)
            if not delivery.run:  # the later ones are the checks'
                delivery.run = box.id
                self._ledger.save(delivery)

        terms = self.terms
        options = {name: value for name in _PASSED_ON if (value := getattr(terms, name)) is not None}
        options |= {
            "issue": delivery.text,
            "title": f"webhook {self.name} {delivery.id}",
            "on_start": started,
        }
        try:
            await offload(import_module, "fumehood.agents.tasks")  # slow, and the gateway shares this loop
            from fumehood.agents.tasks import run_task_async

            policy = self._service.settings.policy(terms.tenant)
            result = await run_task_async(terms.request, policy, self._project, **options)
        except FumehoodError as error:
            return {"status": "error", "summary": redacted(str(error))}
        except Exception as error:  # noqa: BLE001 - the sender is owed an answer, whatever the fault
            _log.exception("a task of the webhook %s failed", self.name)
            return {"status": "error", "summary": f"the server failed with {type(error).__name__}"}
        told = {name: getattr(result, name) for name in ("status", "summary", "held", "pull_request")}
        files = list(map(redacted, result.files))
        return told | {"files": files, "report": redacted(result.report)[:_LONGEST_REPORT]}

    async def _post(self, delivery: Delivery) -> bool:
        """Under the delivery's own id, so a result that is sent back here starts nothing."""
        if not (callback := self.terms.callback):
            return True
        body = msgspec.json.encode(delivery.result)
        headers = signatures.signed(self.key, delivery.id, body) | {"Content-Type": "application/json"}
        try:
            client = await offload(httpx2.AsyncClient, trust_env=not callback.is_local, timeout=None)
            async with (
                asyncio.timeout(_CALLBACK_SECONDS),
                client,
                client.stream("POST", callback, content=body, headers=headers) as reply,
            ):
                return reply.is_success
        except httpx2.HTTPError, httpx2.InvalidURL, TimeoutError:
            return False

    async def _tell(self, delivery: Delivery) -> None:
        for pause in _PAUSES:
            if await self._post(delivery):
                return
            _log.warning("the callback of the webhook %s did not take %s's result", self.name, delivery.id)
            await asyncio.sleep(pause)
