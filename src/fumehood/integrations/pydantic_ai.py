"""fumehood's own agent tools, as a toolset for pydantic-ai."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import BinaryContent, FunctionToolset, Tool, ToolReturn
from pydantic_ai.exceptions import ToolFailed

from fumehood.integrations.common import core_of
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.workflows import tools as ours


def _adapted(toolbox: ours.Toolbox, tool: ours.Tool) -> Tool[Any]:
    async def call(**arguments: Any) -> ToolReturn:
        reply = await toolbox.call(tool.name, arguments)
        if reply.failed:  # ModelRetry would end the whole run at the second missing file
            raise ToolFailed(reply.text)
        images = [BinaryContent(image, media_type="image/png") for image in reply.images]
        return ToolReturn([reply.text, *images] if images else reply.text)

    # A model that asks for a write and a test in one turn means them in that order.
    return Tool.from_schema(call, tool.name, tool.description, tool.schema, sequential=True)


class FumehoodToolset(FunctionToolset[Any]):
    """Over a started sandbox of either kind, which stays yours to close."""

    def __init__(
        self,
        box: Sandbox | AsyncSandbox,
        tools: Iterable[ours.Tool] = ours.STANDARD,
        *,
        id: str | None = None,
    ) -> None:
        toolbox = ours.Toolbox(core_of(box), tools)
        super().__init__([_adapted(toolbox, each) for each in toolbox.tools.values()], id=id)
