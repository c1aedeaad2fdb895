"""Real runs of the Agents SDK, with tracing off. Only the model is scripted."""

import io
import json
import runpy
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner, RunState, function_tool, set_tracing_disabled
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File, LocalDir
from agents.sandbox.errors import ExecTimeoutError, InvalidManifestPathError, WorkspaceReadNotFoundError
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall
from support.shell import CANARY, tree, write
from support.shop import STATUS

from fumehood import Policy, UsageError
from fumehood.integrations.openai_agents import FumehoodSandboxClient

EXAMPLE = Path(__file__).parents[2] / "examples/frameworks/with_openai_agents.py"
set_tracing_disabled(True)


def shell(command, **more):
    return "exec_command", {"cmd": command, **more}


def patch(text):
    return "apply_patch", f"*** Begin Patch\n{text}\n*** End Patch\n"


def scripted(*calls):
    def item(name, given, ident):
        if name == "apply_patch":
            return ResponseCustomToolCall(type="custom_tool_call", name=name, input=given, call_id=ident)
        return function_call(name, given, call_id=ident)

    steps = [[item(*call, f"call-{id(calls)}-{number}")] for number, call in enumerate(calls)]
    return ScriptedModel([*steps, [assistant_message("All done")]])


async def run(agent, client, given="Go"):
    config = RunConfig(sandbox=SandboxRunConfig(client=client), tracing_disabled=True)
    return await Runner.run(agent, given, run_config=config, max_turns=20)


def outputs(result):
    items = [item for item in result.new_items if item.type == "tool_call_output_item"]
    return [str(item.output) for item in items]


async def test_the_example(project, capsys):
    before = tree(project)
    model = scripted(
        patch("*** Update File: app.txt\n@@\n-one\n+two"), shell("tr a-z A-Z < app.txt > loud.txt")
    )
    await runpy.run_path(EXAMPLE)["main"](model, "Go")
    said = capsys.readouterr().out
    assert all(part in said for part in ("All done", "-one\n+two", "+TWO")) and tree(project) == before


async def test_a_manifest_furnishes_the_sandbox(tmp_path):
    write(tmp_path, {"given/run.sh": "echo ran", "canary": CANARY})
    (tmp_path / "given/run.sh").chmod(0o755)
    manifest = Manifest(
        entries={"a.txt": File(content=b"kept"), "given": LocalDir(src=Path("given"))},
        environment=Environment(value={"COLOUR": "teal"}),
    )
    model = scripted(
        patch("*** Add File: a.txt\n+lost"),
        patch("*** Add File: new/b.txt\n+made"),
        shell("[[ -f a.txt ]] && echo $(cat a.txt) $(cat new/b.txt) $(given/run.sh) $COLOUR $PWD"),
        shell(f"cat {tmp_path}/canary"),
    )
    client = FumehoodSandboxClient()
    with pytest.MonkeyPatch.context() as patched:
        patched.chdir(tmp_path)
        said = outputs(await run(SandboxAgent(name="A", model=model, default_manifest=manifest), client))
    assert "already exists" in said[0] and "\nkept made ran teal /workspace\n" in said[2]
    assert "No such file" in said[3] and not client.sandboxes[0].is_open


async def test_a_command_goes_on_between_calls():
    model = scripted(
        shell("read name; echo hello $name; exit 3", tty=True, yield_time_ms=1),
        ("write_stdin", {"session_id": 1000, "chars": "world\n", "yield_time_ms": 30_000}),
        shell("sleep 100", yield_time_ms=1),
        ("write_stdin", {"session_id": 1001, "chars": "x"}),
        ("write_stdin", {"session_id": 1000}),
        shell("seq 1000000", yield_time_ms=30_000),
        shell("true", shell="absent"),
        shell("echo \0"),
    )
    said = outputs(await run(SandboxAgent(name="A", model=model), FumehoodSandboxClient()))
    assert "session ID 1000" in said[0] and "hello world" in said[1] and "code 3" in said[1]
    assert "tty=true" in said[3] and "write_stdin failed" in said[4] and "command not found" in said[6]
    assert "NUL" in said[7]
    assert "bytes cut" in said[5] and "\n1000000\n" in said[5]


async def test_the_agents_of_a_run_share_a_job(net, shop):
    second = SandboxAgent(name="Second", model=scripted(shell(STATUS + net.b.url)))
    calls = shell(STATUS + net.b.url), shell(STATUS + net.a.url), ("transfer_to_second", {})
    client = FumehoodSandboxClient(shop())
    said = outputs(await run(SandboxAgent(name="First", model=scripted(*calls), handoffs=[second]), client))
    assert [each.splitlines()[-2] for each in said] == ["200", "200", "403"]
    assert len({box.id for box in client.sandboxes}) == 2


@pytest.mark.parametrize("place", [{}, {"workspace": "."}, {"named_workspace": "notes"}])
async def test_a_paused_run_resumes_with_its_files_and_its_marks(net, shop, project, place):
    @function_tool(needs_approval=True)
    def pause() -> str:
        return "go on"

    model = scripted(
        shell(f"echo kept > note; {STATUS}{net.a.url}"),
        ("pause", {}),
        shell(f"cat note; {STATUS}{net.b.url}"),
    )
    manifest = Manifest(entries={"note": File(content=b"as given")})
    agent = SandboxAgent(name="A", model=model, tools=[pause], default_manifest=manifest)
    paused = await run(agent, FumehoodSandboxClient(shop(), **place))
    state = await RunState.from_json(agent, json.loads(json.dumps(paused.to_state().to_json())))
    state.approve(state.get_interruptions()[0])
    said = outputs(await run(agent, FumehoodSandboxClient(shop(), **place), state))
    assert "\nkept\n403\n" in said[-1]


async def test_a_session_by_hand():
    client = FumehoodSandboxClient(Policy(limits={"command": {"timeout": "20s"}}), exposed_ports=[8000])
    async with await client.create() as session:
        await session.write(Path("site/index.html"), io.BytesIO(b"hi"))
        assert (await session.read(Path("site/index.html"))).read() == b"hi"
        assert [entry.path for entry in await session.ls("site")] == ["/workspace/site/index.html"]
        await session.pty_exec_start("python3 -m http.server -d site 8000", yield_time_s=0)
        await client.sandboxes[0].wait_for_port(8000)
        assert (
            urllib.request.urlopen((await session.resolve_exposed_port(8000)).url_for("http")).read() == b"hi"
        )
        with pytest.raises(WorkspaceReadNotFoundError):
            await session.read(Path("absent"))
        await session.exec("ln -s /etc/passwd out")
        with pytest.raises(InvalidManifestPathError):
            await session.read(Path("out"))
        with pytest.raises(ExecTimeoutError):
            await session.exec("sleep 100", timeout=0.1)
        assert (await session.exec("whoami", user="agent")).stdout == b"agent\n"
        with pytest.raises(UsageError, match="one user"):
            await session.exec("whoami", user="root")
    assert not await session.running()


async def test_a_snapshot_fills_an_empty_sandbox_and_never_a_project(project, tmp_path):
    manifest = Manifest(entries={"passing": File(content=b"", ephemeral=True)})
    spec = LocalSnapshotSpec(base_path=tmp_path / "snapshots")
    async with await FumehoodSandboxClient().create(snapshot=spec, manifest=manifest) as first:
        await first.exec("ln -s /usr/bin/ls made")
    async with await FumehoodSandboxClient().create(snapshot=first.state.snapshot) as second:
        assert (await second.exec("./made -A")).stdout == b"made\n"
    with pytest.raises(UsageError, match="replace the workspace"):
        await FumehoodSandboxClient(workspace=project).create(snapshot=first.state.snapshot)
    with pytest.raises(UsageError, match="had no workspace"):
        await FumehoodSandboxClient(workspace=project).resume(first.state)


async def test_what_a_manifest_cannot_have_is_refused():
    with pytest.raises(UsageError, match="one user"):
        await FumehoodSandboxClient().create(manifest=Manifest(users=[User(name="other")]))
    client = FumehoodSandboxClient()
    with pytest.raises(UsageError, match="leave it at /workspace"):
        await (await client.create(manifest=Manifest(root="/srv/app"))).start()
    assert not client.sandboxes[0].is_open
    async with await client.create(manifest=Manifest(root="/workspace/app")) as session:
        assert (await session.exec("pwd")).stdout == b"/workspace/app\n"
