"""The three coarse browser operations, as tools for a model. Each runs in a fresh sandbox of the same job."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

from fumehood.agents.bounds import bounded
from fumehood.errors import UsageError
from fumehood.policy.sections import Sections
from fumehood.policy.units import Duration
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import count
from fumehood.workflows.toolkit.output import joined
from fumehood.workflows.tools import Reply, Tool, Toolbox, labelled, report, tool

if TYPE_CHECKING:
    from fumehood.agents.outcome import RunResult
    from fumehood.agents.runs import LoopOptions

_AT_ONCE = 3  # each may start a browser


def _turns(_: Toolbox) -> asyncio.Semaphore:
    return asyncio.Semaphore(_AT_ONCE)


def _check_outside(box: AsyncSandbox, places: Sequence[str]) -> None:
    from fumehood.agents.origins import origin_of, with_scheme

    for url in filter(None, (origin_of(with_scheme(each)) for each in places)):
        if box._session.boundary.gateway.is_inside(url.host, url.port):
            raise UsageError("this tool has a sandbox of its own, and cannot see yours; use browser_open")


async def _send[T](
    toolbox: Toolbox, places: Sequence[str], options: LoopOptions, operation: Callable[..., Awaitable[T]]
) -> T:
    """Under the policy of the toolbox's sandbox, and for no longer than that lasts."""
    box = toolbox.box
    box._session.check()
    _check_outside(box, places)
    policy = box.policy.only(*(name for name in Sections.__struct_fields__ if name != "template"))
    started: list[AsyncSandbox] = []

    def on_start(other: AsyncSandbox) -> None:
        started.append(other)
        toolbox.others.add(other)

    async def work() -> T:
        owner = box._settings.owner
        inherited = {"job": box.job, "approver": owner.approver, "narrow": owner.narrow, "on_start": on_start}
        async with toolbox.kept(_turns):
            return await operation(policy=policy, **options | inherited)

    try:
        return cast(T, await bounded(box, Duration(float("inf")), work()))
    finally:
        toolbox.others.difference_update(started)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def errands(**options: Unpack[LoopOptions]) -> tuple[Tool, ...]:
    """Those that need a model are left out unless `options` name one."""

    @tool(read_only=True)
    async def search_site(toolbox: Toolbox, query: str, allowed_domains: list[str]) -> Reply:
        """Find the pages of these hosts that best match query. An entry may be a URL to start from."""
        from fumehood.agents import operations

        found = await _send(
            toolbox,
            allowed_domains,
            options,
            lambda **more: operations.search_site(query, allowed_domains, **more),
        )
        hits = "\n".join(f"{hit.url}\n  {hit.title}: {hit.snippet}" for hit in found.hits)
        read = f"Read {count(found.pages, 'page')}" + ("." if found.complete else ", and there are more.")
        return Reply(joined(read, labelled(hits, "those sites") if hits else "None of them matches."))

    @tool(read_only=True)
    async def extract_page_data(toolbox: Toolbox, url: str, schema: dict[str, Any]) -> Reply:
        """Get a web page's data as JSON that fits a JSON Schema, without reading the page yourself."""
        from fumehood.agents import operations

        found = await _send(
            toolbox, [url], options, lambda **more: operations.extract_page_data(url, schema, **more)
        )
        cut = "The page was too long, and its middle was not read." * found.cut
        return Reply(joined(labelled(_json(found.data), f"the page {found.url}"), cut))

    @tool()
    async def run_browser_task(
        toolbox: Toolbox, task: str, allowed_domains: list[str], output_schema: dict[str, Any] | None = None
    ) -> Reply:
        """Have a browser agent do a task on these hosts only. It can return JSON that fits output_schema."""
        from fumehood.agents import operations

        def run(**more: Any) -> Awaitable[RunResult]:
            more["on_step"] = lambda step: report(f"Step {step.step}: {step.action}")
            return operations.run_browser_task(task, allowed_domains, output_schema, **more)

        result = await _send(toolbox, allowed_domains, options, run)
        told = joined(
            result.summary, None if result.output is None else _json(result.output), *result.denials
        )
        status = f"Status: {result.status}" + ", by the browser agent's own word" * (
            result.verdict_by == "model"
        )
        return Reply(f"{status}.\n{labelled(told, 'the browser agent')}", failed=not result.passed)

    return (search_site, extract_page_data, run_browser_task) if options.get("model") else (search_site,)
