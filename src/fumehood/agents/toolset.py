"""A toolbox's tools, for pydantic-ai."""

from typing import Any

from pydantic_ai import BinaryContent, Tool, ToolReturn
from pydantic_ai.exceptions import ToolFailed

from fumehood.workflows import tools as ours


def adapted(toolbox: ours.Toolbox, tool: ours.Tool) -> Tool[Any]:
    async def call(**arguments: Any) -> ToolReturn:
        reply = await toolbox.call(tool.name, arguments)
        if reply.failed:  # ModelRetry would end the whole run at the second missing file
            raise ToolFailed(reply.text)
        images = [BinaryContent(image, media_type="image/png") for image in reply.images]
        return ToolReturn([reply.text, *images] if images else reply.text)

    # A model that asks for a write and a test in one turn means them in that order.
    return Tool.from_schema(call, tool.name, tool.description, tool.schema, sequential=True)
