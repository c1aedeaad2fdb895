"""fumehood's own agent tools, as a toolset for pydantic-ai."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import FunctionToolset

from fumehood.agents.toolset import adapted
from fumehood.integrations.common import core_of
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.workflows import tools as ours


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
        super().__init__([adapted(toolbox, each) for each in toolbox.tools.values()], id=id)
