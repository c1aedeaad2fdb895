"""Saved tools and the policy's services, for a model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import BrowserError
from fumehood.policy.actions import toml
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import on_loop
from fumehood.text import one_line
from fumehood.workflows.toolkit.definition import Toolbox, tool
from fumehood.workflows.toolkit.output import CAP, Reply, joined, labelled

if TYPE_CHECKING:
    from fumehood.workflows.saved_tools.library import SavedTool
    from fumehood.workflows.saved_tools.sdk import AsyncSavedTools

_MOST_WRITES = 20


def _saved(toolbox: Toolbox) -> AsyncSavedTools:
    from fumehood.workflows.saved_tools.sdk import AsyncSavedTools

    return AsyncSavedTools(toolbox.box)


def operations(policy: Policy) -> Iterator[str]:
    for name, service in policy.services.items():
        yield f"The service {name}, at {service.url}:"
        for kind, listed in (
            ("reads", service.read),
            ("allowed", service.allow),
            ("asks the user", service.ask),
        ):
            for each in listed:
                yield f"  {kind}: {toml(each.written) if each.has_terms else each}"


def _heading(saved: SavedTool) -> str:
    approved = f" (version {saved.approved_version} is approved)" * bool(saved.approved_version)
    return f"{saved.label}{approved}: {one_line(saved.description, 300)}"


@tool()
async def saved_tool(toolbox: Toolbox, name: str = "", code: str = "", description: str = "") -> Reply:
    """No arguments: list saved tools and services. name: show one. With code: save a version. code is the body of
    an async JavaScript function(args, api) that returns JSON. Its only I/O: api.call(service, "POST /path",
    {json, query}) and api.fetch(url), which give {status, body}; api.tool(name, args), for approved tools."""
    tools = _saved(toolbox)
    if code or description:
        return Reply(f"Saved as {(await tools.save(name, code, description)).label}.")
    if name:
        found = await tools.get(name)
        return Reply(labelled(f"{_heading(found)}\n{found.code}", "a saved tool", cap=5 * CAP))
    lines = "\n".join(map(_heading, await tools.list()))
    listed = labelled(lines, "the saved tools") if lines else "There are no saved tools."
    return Reply(joined(listed, *operations(toolbox.box.policy)))


@tool()
async def run_saved_tool(toolbox: Toolbox, name: str, args: dict[str, Any] | None = None) -> Reply:
    """Run a saved tool: name, or name@version."""
    result = await _saved(toolbox).run(name, args)
    said = joined(*result.logs, msgspec.json.encode(result.value).decode() if result.ok else result.error)
    sent = "\n".join(map(str, result.writes[-_MOST_WRITES:]))
    wrote = f"Writes sent: {len(result.writes)}. Do not repeat them.\n{labelled(sent, 'its requests')}"
    text = joined(f"{result.tool}: {result.status}.", labelled(said, "the tool"), wrote * bool(sent))
    return Reply(text, failed=not result.ok)


@on_loop
async def _call(box: AsyncSandbox, /, service: str, operation: str, options: object) -> dict[str, Any]:
    from fumehood.workflows.saved_tools.calls import Caller

    box._session.check()
    return await Caller(box._session).call(service, operation, options)


@tool()
async def call_service(
    toolbox: Toolbox,
    service: str,
    operation: str,
    json: dict[str, Any] | None = None,
    query: dict[str, Any] | None = None,
) -> Reply:
    """Make one request to a service. operation is such as "GET /v1/orders". The key is added for you."""
    options = {"query": query or {}} | ({} if json is None else {"json": json})
    try:
        reply = await _call(toolbox.box, service, operation, options)
    except BrowserError as error:
        said = toolbox.box.job.masker.text(str(error))
        return Reply(f"The request did not succeed:\n{labelled(said, 'the gateway')}", failed=True)
    body = reply["body"] if isinstance(reply["body"], str) else msgspec.json.encode(reply["body"]).decode()
    return Reply(f"Status {reply['status']}.\n{labelled(body, f'the service {service}')}")
