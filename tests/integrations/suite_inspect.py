"""Inspect's own self-check, and real evals. Only the model is scripted."""

import asyncio
import contextlib
import shutil
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import (
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from support.shell import tree
from support.shop import STATUS

from fumehood import PolicyError

NEED_ACCOUNTS = ["test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"]
EXAMPLE = Path(__file__).parents[2] / "examples/frameworks/with_inspect.py"
Provider = registry_find_sandboxenv("fumehood")  # by the entry point, since nothing has imported it yet


@contextlib.asynccontextmanager
async def sample(config=None):
    environments = await Provider.sample_init("test", config, {})
    try:
        yield environments
    finally:
        await Provider.sample_cleanup("test", config, environments, False)


def config(**fields):
    return Provider.config_deserialize(fields)


@pytest.fixture(scope="module")
def outcomes():
    """Several at once, since some of them only sleep."""

    async def check(name, room):
        async with room, sample() as environments:
            await getattr(self_check, name)(environments["default"])

    async def check_all():
        room = asyncio.Semaphore(6)
        return await asyncio.gather(*(check(name, room) for name in names), return_exceptions=True)

    names = sorted(self_check.__all__, key=lambda name: "timeout" not in name)
    return dict(zip(names, asyncio.run(check_all()), strict=True))


@pytest.mark.parametrize("name", sorted(set(self_check.__all__) - set(NEED_ACCOUNTS)))
def test_self_check(outcomes, name):
    if outcomes[name]:
        raise outcomes[name]


@pytest.mark.parametrize("name", NEED_ACCOUNTS)
def test_a_check_that_needs_accounts_is_told_so(outcomes, name):
    assert isinstance(outcomes[name], SandboxUserUnsupportedError)


def scripted(*calls, answer="done"):
    outputs = [ModelOutput.for_tool_call("mockllm/model", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm/model", answer))
    for output in outputs:
        output.usage = ModelUsage()  # or the mock would fetch a tokenizer to count with
    return get_model("mockllm/model", custom_outputs=outputs)


def evaluate(task, model, folder):
    (log,) = inspect_ai.eval(task, model=model, log_dir=str(folder / "logs"), display="none")
    assert log.status == "success", log.error
    messages = [message for message in log.samples[0].messages if message.role == "tool"]
    return log, [message.error.message if message.error else message.text.strip() for message in messages]


def test_the_example(project, tmp_path):
    shutil.copy(EXAMPLE, project)
    model = scripted(("bash", {"command": "echo $USER $(($(paste -sd+ numbers.txt)))"}), answer="42")
    log, said = evaluate(EXAMPLE.name, model, tmp_path)
    assert (said, log.results.scores[0].metrics["accuracy"].value) == (["agent 42"], 1)


def test_inspects_tools_work_on_a_copy_of_a_project(project, tmp_path):
    before = tree(project)
    task = Task(
        [Sample("Go", setup="echo set up > note")],
        solver=[use_tools(bash(), python(), text_editor(), bash_session()), generate()],
        sandbox=SandboxEnvironmentSpec("fumehood", config(workspace=str(project))),
    )
    edit = {"command": "str_replace", "path": "/workspace/app.txt", "old_str": "one", "new_str": "two"}
    model = scripted(
        ("python", {"code": "print(open('note').read())"}),
        ("text_editor", edit),
        ("bash", {"command": "cat app.txt"}),
        ("bash", {"command": "echo \0"}),
    )
    log, said = evaluate(task, model, tmp_path)
    assert (said[0], said[2], tree(project)) == ("set up", "two", before), said
    assert "null byte" in said[3]
    assert read_eval_log(log.location).eval.sandbox.config == config(workspace=str(project))


async def test_a_sample_s_sandboxes_share_a_job_and_samples_do_not(net, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(f"""
        [network]
        resolve = {{ "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }}
        ca_files = ["{net.ca_file}"]
        allow = ["{net.b.place}"]
        [services.shop]
        url = "{net.a.url}"
        allow = ["GET /**"]
        private = true
    """)

    async def status(environment, site):
        return (await environment.exec(["sh", "-c", STATUS + site.url])).stdout

    async with (
        sample(config(policy=str(policy), sandboxes=["one", "two"])) as pair,
        sample(str(policy)) as other,
    ):
        assert [await status(pair["two"], net.b), await status(pair["one"], net.a)] == ["200", "200"]
        assert [await status(pair["two"], net.b), await status(other["default"], net.b)] == ["403", "200"]


@pytest.mark.parametrize(("files", "wanted"), [({}, "200"), ({"data.txt": "ours"}, "403")])
def test_with_the_whole_web_a_sample_s_files_are_private(net, tmp_path, files, wanted):
    site, policy = net.plain_b, tmp_path / "policy.toml"
    policy.write_text(f'[network]\nallow = ["*", "{site.place}"]\nresolve = {{ "b.test" = "127.0.0.1" }}')
    solver = [use_tools(bash()), generate()]
    task = Task([Sample("Go", files=files, setup="true")], solver=solver, sandbox=("fumehood", str(policy)))
    assert evaluate(task, scripted(("bash", {"command": STATUS + site.url})), tmp_path)[1] == [wanted]


async def test_a_policy_that_is_merely_there_grants_nothing(net, project):
    text = f'[network]\nallow = ["{net.plain_a.place}"]\nresolve = {{ "a.test" = "127.0.0.1" }}'
    (project / "fumehood.toml").write_text(text)
    for given, wanted in ((config(workspace="."), "403"), ("fumehood.toml", "200")):
        async with sample(given) as environments:
            assert (
                await environments["default"].exec(["sh", "-c", STATUS + net.plain_a.url])
            ).stdout == wanted
    with pytest.raises(PolicyError, match="absent"):
        await Provider.sample_init("test", "absent.toml", {})


async def test_limits_and_endings_arrive_in_inspects_terms(tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[limits.command]\ntimeout = "2s"\noutput = "1MiB"')
    async with sample(str(policy)) as environments:
        box = environments["default"]
        with override_max_exec_output_size(4):
            assert (await box.exec(["seq", "100"], user="agent")).stdout == "100\n"
        assert "output limit" in (await box.exec(["yes"])).stderr
        assert [(await box.exec(cmd)).returncode for cmd in (["absent"], ["sh", "-c", "exit 126"])] == [
            127,
            126,
        ]
        with pytest.raises(SandboxTimeoutError, match="2s") as raised:
            await box.exec(["sh", "-c", "echo so far; sleep 100"], timeout=1000)
        assert (raised.value.reason, raised.value.truncated_output) == ("command", "so far\n")
    with pytest.raises(SandboxUnavailableError):
        await box.exec(["true"])
