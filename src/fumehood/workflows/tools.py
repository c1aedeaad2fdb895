"""The tools that a model gets over a sandbox, defined once for every front.

    toolbox = Toolbox(box, STANDARD)
    [(each.name, each.description, each.schema) for each in toolbox.tools.values()]
    reply = await toolbox.call("run_command", {"command": "pytest -q"})  # text, images, failed

Another tool is a typed coroutine function. Its docstring is what the model reads:

    @tool(read_only=True)
    async def count_words(toolbox: Toolbox, path: str) -> Reply:
        "Count a file's words."
        result = await toolbox.box.exec(["wc", "-w", path])
        return Reply(labelled(result.stdout, "wc"))

No tool here takes a path of the host, changes the policy, answers an approval, approves a tool or applies a change.
"""

from fumehood.workflows.toolkit.browsing import (
    browser_act,
    browser_observe,
    browser_open,
    browser_screenshot,
    read_page,
)
from fumehood.workflows.toolkit.commands import check_command, run_command, run_python
from fumehood.workflows.toolkit.definition import Tool, Toolbox, report, tool
from fumehood.workflows.toolkit.files import changes, edit_file, list_files, read_file, write_file
from fumehood.workflows.toolkit.lookup import inspect_code, search, skill
from fumehood.workflows.toolkit.output import CAP, Reply, labelled
from fumehood.workflows.toolkit.saved import call_service, run_saved_tool, saved_tool

COMMANDS = (run_command, check_command, run_python)
FILES = (read_file, write_file, edit_file, list_files, changes)
LOOKUP = (search, inspect_code, skill)
CODING = (*COMMANDS, *FILES, *LOOKUP)
BROWSER = (read_page, browser_open, browser_observe, browser_act, browser_screenshot)
SAVED = (saved_tool, run_saved_tool)
STANDARD = (*CODING, *BROWSER, *SAVED)

__all__ = [
    "BROWSER",
    "CAP",
    "CODING",
    "COMMANDS",
    "FILES",
    "LOOKUP",
    "SAVED",
    "STANDARD",
    "Reply",
    "Tool",
    "Toolbox",
    "call_service",
    "labelled",
    "report",
    "tool",
]
