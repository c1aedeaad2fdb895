"""Choosing a tier: the minimum, and no fall-back."""

import subprocess

import pytest
from support.serving import serving
from support.shell import ok

from fumehood import HostError, Policy, PolicyError, Pool, Sandbox
from fumehood.sandbox import gitbox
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
