"""LangChain's own tests of a backend, and a real agent. Only the model is scripted."""

import asyncio
import runpy
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from support.shell import CANARY, tree

from fumehood import AsyncSandbox, Policy, Sandbox
from fumehood.integrations.deepagents import FumehoodBackend

EXAMPLE = Path(__file__).parents[2] / "examples/frameworks/with_deepagents.py"


class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox() as box:
            yield FumehoodBackend(box)


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted(*calls):
    steps = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(number)}])
        for number, (name, arguments) in enumerate(calls)
    ]
    return Scripted(messages=iter([*steps, AIMessage("All done")]))


def test_the_example(project, capsys):
    before = tree(project)
    model = scripted(
        ("write_file", {"file_path": "/workspace/new.txt", "content": "two\n"}),
        ("execute", {"command": "mv new.txt app.txt"}),
        ("execute", {"command": "tr a-z A-Z < app.txt > loud.txt"}),
    )
    runpy.run_path(EXAMPLE)["main"](model, "Go")
    said = capsys.readouterr().out
    assert all(part in said for part in ("All done", "-one\n+two", "+TWO")) and tree(project) == before


async def test_an_agent_s_tools_see_the_project_and_nothing_beside_it(project, tmp_path):
    (tmp_path / "canary").write_text(CANARY)
    model = scripted(
        ("read_file", {"file_path": f"{project}/app.txt"}),
        ("read_file", {"file_path": f"{tmp_path}/canary"}),
        ("edit_file", {"file_path": "/workspace/app.txt", "old_string": "one", "new_string": "three"}),
        ("grep", {"pattern": "three", "path": "/workspace"}),
        ("glob", {"pattern": "*.txt", "path": "/workspace"}),
        ("ls", {"path": "/workspace"}),
        ("execute", {"command": "echo \0"}),
    )
    async with AsyncSandbox(workspace=project) as box:
        answer = await create_deep_agent(model, backend=FumehoodBackend(box)).ainvoke({"messages": "Go"})
    said = [message.text for message in answer["messages"] if message.type == "tool"]
    assert "one" in said[0] and "not_found" in said[1] and CANARY not in said[1]
    assert all("app.txt" in each for each in said[3:6]) and "NUL" in said[6], said


def test_a_model_cannot_lengthen_the_policy_s_time_limit():
    with Sandbox(Policy(limits={"command": {"timeout": 0.3}})) as box:
        for timeout in (None, 0, 1000):
            response = FumehoodBackend(box).execute("sleep 100", timeout=timeout)
            assert response.exit_code == 124 and "time limit of 0.3s" in response.output


async def test_cancelling_ends_the_command():
    async with AsyncSandbox() as box:
        task = asyncio.create_task(FumehoodBackend(box).aexecute("echo $$ > p; mv p pid; exec sleep 100"))
        while not await box.files.exists("pid"):
            await asyncio.sleep(0.01)
        assert (await box.exec("kill -0 $(cat pid)")).exit_code == 0
        task.cancel()
        await asyncio.wait([task])
        assert (await box.exec("kill -0 $(cat pid)")).exit_code == 1
