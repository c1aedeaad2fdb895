"""Choosing a tier: the minimum, and no fall-back."""

import subprocess
from types import SimpleNamespace

import pytest
from support.serving import serving
from support.shell import ok

from fumehood import HostError, Policy, PolicyError, Pool, Review, Sandbox, UsageError
from fumehood.agents.tasks.order import Order
from fumehood.cli.public_web import public_web
from fumehood.isolation.gvisor.machine import link_checkpoint
from fumehood.isolation.process.machine import ProcessBackend
from fumehood.sandbox import gitbox, session
from fumehood.server.narrowing import narrowed


def test_a_tier_that_the_host_lacks_is_an_error_with_the_remedy(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_RUNSC", "")
    monkeypatch.setenv("PATH", "/missing")
    with pytest.raises(HostError, match="fumehood setup --gvisor"):
        Sandbox(isolation="gvisor")
    monkeypatch.setenv("FUMEHOOD_RUNSC", "/usr/bin/true")
    with pytest.raises(HostError, match="is not runsc"):
        Sandbox(isolation="gvisor")


def test_a_policy_sets_a_minimum():
    policy = Policy(min_isolation="gvisor")
    assert (policy.isolation, policy.only("isolation").isolation) == ("gvisor", "gvisor")
    assert policy.widened({"isolation": "vm"}).isolation == "vm"
    with pytest.raises(PolicyError, match="min_isolation"):
        Sandbox(policy, isolation="process")
    with pytest.raises(PolicyError, match="min_isolation"):
        Sandbox(narrow=policy)
    Sandbox(Policy(min_isolation="process"), narrow=Policy(), isolation="process").close()


def test_a_policy_that_is_cut_down_keeps_its_minimum():
    reading = public_web(Policy(min_isolation="gvisor"), [])
    assert reading.widened({"isolation": "vm"}).isolation == "vm"
    with pytest.raises(PolicyError, match="min_isolation"):
        Sandbox(reading, isolation="process")


def test_a_tasks_harness_has_at_least_the_tasks_tier():
    def tier(task, harness):
        order = SimpleNamespace(policy=task, worker=SimpleNamespace(policy=harness))
        return Order.agents_policy.fget(order).isolation

    assert tier(Policy(min_isolation="gvisor"), Policy()) == "gvisor"
    assert (tier(Policy(), Policy(isolation="vm")), tier(Policy(), Policy())) == ("vm", "process")


@pytest.fixture
def asked(monkeypatch):
    """The tiers that sandboxes ask for. Each gets the process tier's backend, which every host has."""
    tiers = []
    monkeypatch.setattr(session, "backend_for", lambda tier: tiers.append(tier) or ProcessBackend())
    return tiers


@pytest.mark.parametrize(
    ("run", "flags", "wanted"),
    [("gvisor", {}, "gvisor"), ("process", {}, "process"), ("process", {"isolation": "vm"}, "vm")],
)
def test_a_review_has_at_least_the_runs_tier(project, asked, run, flags, wanted):
    with Sandbox(workspace=project, isolation=run) as box:
        box.files.write("a.py", "print(1)\n")
    assert Review(box.id, Policy(), test="true", **flags).run().tests.exit_code == 0
    assert asked == [run, wanted, wanted]


def test_a_run_is_resumed_on_a_weaker_tier_only_by_name(project, asked):
    with Sandbox(workspace=project, isolation="gvisor") as box:
        box.files.write("a", "one")
    with pytest.raises(UsageError, match="--isolation gvisor"):
        Sandbox(resume=box.id)
    with Sandbox(resume=box.id, isolation="process") as resumed:
        assert ok(resumed, "cat a") == "one"


def test_no_link_in_a_checkpoint_is_followed(tmp_path):
    real, link, kept = tmp_path / "real", tmp_path / "link", tmp_path / "kept"
    real.mkdir()
    kept.mkdir()
    (real / "pages").write_text("canary")
    link.symlink_to(real)
    with pytest.raises(OSError, match="directory"):
        link_checkpoint(link, kept)
    assert not list(kept.iterdir())
    link_checkpoint(real, kept)
    assert (kept / "pages").read_text() == "canary"
    (real / "pages").unlink()
    (real / "other").symlink_to(kept / "pages")
    with pytest.raises(OSError, match="not a file"):
        link_checkpoint(real, kept)


def test_a_server_with_several_tenants_needs_gvisor_unless_the_owner_names_process(state):
    def tiers(served):
        return [served.service.settings.policy(name).isolation for name in ("one", "two")]

    with serving(min_isolation=None) as served:
        served.token("one")
        assert tiers(served) == ["process", "process"]
        served.token("two")
        assert tiers(served) == ["gvisor", "gvisor"]
        with pytest.raises(PolicyError, match="weaker"):
            narrowed(served.service.settings.policy("one"), {"isolation": "process"})
    with serving({"one": Policy(isolation="process")}, min_isolation=None) as served:
        assert tiers(served) == ["process", "gvisor"]
    with serving(min_isolation="process", tenants={"two": {"min_isolation": "vm"}}) as served:
        assert tiers(served) == ["process", "vm"]


def test_a_pool(tier):
    with Pool(size=1, preload=["decimal"], **tier.options) as pool:
        with pool.acquire(files={"a": "one"}, timeout=150) as box:
            assert (ok(box, "cat a"), box.python("import sys; 'decimal' in sys.modules").text) == (
                "one",
                "True",
            )
        with pool.acquire(timeout=150) as box:
            assert not box.files.exists("a")


@pytest.mark.memory
def test_a_servers_sandbox_is_paused_and_copied(tier):
    with serving(min_isolation=tier.name) as served:
        with Sandbox(**served.options()) as box:
            box.python("x = 41")
            box.pause()
            assert box.is_paused
            box.resume()
            snapshot = box.snapshot(memory=True)
        with Sandbox(snapshot=snapshot, **served.options()) as copy:
            assert copy.python("x + 1").text == "42"


@pytest.mark.by_name
def test_a_runs_commits_are_checked_on_its_own_tier(tier, project, monkeypatch):
    subprocess.run("git init -q && git add . && git commit -qm one", shell=True, check=True)
    asked = []
    monkeypatch.setattr(gitbox, "Policy", lambda **given: asked.append(given["isolation"]) or Policy(**given))
    with Sandbox(workspace=project, **tier.options) as box:
        ok(box, "echo two > app.txt && git commit -qam two")
        assert (len(box.apply().branches), asked) == (1, [tier.name])
