"""Real pydantic-ai agents. Only the model is scripted."""

import asyncio
import runpy
from pathlib import Path

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from support.shell import CANARY, tree

from fumehood import AsyncSandbox
from fumehood.integrations.pydantic_ai import FumehoodToolset
from fumehood.workflows import tools

EXAMPLE = Path(__file__).parents[2] / "examples/frameworks/with_pydantic_ai.py"


def scripted(*turns, offered=None):
    answers = iter([*([ToolCallPart(*call) for call in turn] for turn in turns), [TextPart("All done")]])

    def answer(messages, info):
        if offered is not None:
            offered.update({each.name: each.parameters_json_schema for each in info.function_tools})
        return ModelResponse(next(answers))

    return FunctionModel(answer)


def returns(model, *chosen, workspace=None):
    async def run():
        async with AsyncSandbox(workspace=workspace) as box:
            return await Agent(model, toolsets=[FumehoodToolset(box, *chosen)]).run("Go")

    parts = [part for message in asyncio.run(run()).all_messages() for part in message.parts]
    return [part for part in parts if isinstance(part, ToolReturnPart)]


def test_the_example_and_that_one_turn_s_calls_go_in_order(project, capsys):
    before = tree(project)
    turn = [
        ("run_command", {"command": "sleep 0.2; echo two > app.txt"}),
        ("run_command", {"command": "tr a-z A-Z < app.txt > loud.txt"}),
    ]
    runpy.run_path(EXAMPLE)["main"](scripted(turn), "Go")
    said = capsys.readouterr().out
    assert all(part in said for part in ("All done", "-one\n+two", "+TWO")) and tree(project) == before


def test_failures_reach_the_model_and_do_not_end_the_run(project, tmp_path):
    (tmp_path / "canary").write_text(CANARY)
    given = [{"path": f"{tmp_path}/canary"}, {"path": "absent"}, {"file": 1}, {"path": "app.txt"}]
    said = returns(scripted(*([("read_file", each)] for each in given)), workspace=project)
    assert [each.outcome for each in said] == ["failed", "failed", "failed", "success"]
    assert CANARY not in said[0].content and "takes path" in said[2].content and "one" in said[3].content


def test_the_model_is_offered_the_chosen_tools_as_they_are_defined():
    returns(scripted(offered=(offered := {})), tools.FILES)
    assert offered == {each.name: each.schema for each in tools.FILES}


def test_a_picture_arrives_as_a_picture():
    serve = {"command": "echo '<h1>Hello</h1>' > index.html; python3 -m http.server 8000", "port": 8000}
    turn = [
        ("run_command", serve),
        ("browser_open", {"url": "http://localhost:8000"}),
        ("browser_screenshot", {}),
    ]
    _, page, shot = returns(scripted(turn))
    assert "# Hello" in page.content and shot.files[0].data.startswith(b"\x89PNG")
