"""E2B's own SDK pauses, forks and takes snapshots."""

import pytest
from support.serving import serving
from support.shell import soon

pytestmark = [pytest.mark.big, pytest.mark.memory]


@pytest.fixture
def served(tier, state):
    with serving(min_isolation=tier.name, tenants={"acme": {"max_sandboxes": 2}}) as running:
        yield running


@pytest.mark.short
def test_a_variable_survives_pause_and_fork(e2b):
    with e2b.Sandbox.create(envs={"KEPT": "yes"}) as sandbox:
        sandbox.run_code("x = 41")
        assert (sandbox.pause(), sandbox.pause(), sandbox.get_info().state) == (True, False, "paused")
        assert not sandbox.is_running()
        with pytest.raises(e2b.SandboxException, match="cannot resize"):
            sandbox.connect(on_resume={"memory_mb": sandbox.get_info().memory_mb + 128})
        assert e2b.Sandbox.connect(sandbox.sandbox_id).run_code("x + 1").text == "42"
        fork, over_the_quota = sandbox.fork(count=2)
        assert "quota" in str(over_the_quota)
        assert (fork.run_code("x += 1; x").text, sandbox.run_code("x").text) == ("42", "41")
        assert (fork.sandbox_id != sandbox.sandbox_id, fork.commands.run("echo $KEPT").stdout) == (
            True,
            "yes\n",
        )
        fork.kill()
        assert soon(lambda: e2b.Sandbox.list_snapshots().next_items() == [], 20)


def test_a_snapshot_is_a_template_for_its_tenant_alone(e2b, served):
    with e2b.Sandbox.create() as sandbox:
        context = sandbox.create_code_context()
        sandbox.run_code("x = 41", context=context)
        name = sandbox.create_snapshot().snapshot_id
    with e2b.Sandbox.create(name) as copy:
        assert copy.run_code("x + 1", context=context).text == "42"
    with pytest.raises(Exception, match="has no template"):
        e2b.Sandbox.create(name, api_key=served.token("other"))
    assert [each.snapshot_id for each in e2b.Sandbox.list_snapshots().next_items()] == [name]
    assert (e2b.Sandbox.delete_snapshot(name), e2b.Sandbox.delete_snapshot(name)) == (True, False)


def test_a_timeout_can_pause(e2b):
    with e2b.Sandbox.create(lifecycle={"on_timeout": "pause"}) as sandbox:
        sandbox.run_code("x = 41")
        sandbox.set_timeout(0)
        assert soon(lambda: sandbox.get_info().state == "paused")
        assert sandbox.connect().run_code("x").text == "41"
