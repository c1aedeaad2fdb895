import json
import os
import subprocess

import pytest
from support.shell import cli

from fumehood import HostError, Sandbox
from fumehood.doctor import checks, setup, wall
from fumehood.doctor.lab import open_lab
from fumehood.doctor.probes import NOT_SENT
from fumehood.sandbox import binding


@pytest.mark.by_name
@pytest.mark.timeout(3600)
def test_the_matrix_is_clean_and_leaves_no_run(state, tier, tmp_path, pytestconfig):
    """Under --all --long, with the media extra, it is the whole matrix."""
    whole = all(map(pytestconfig.getoption, ("--all", "--long"))) and tier.name == "process"
    page = tmp_path / "report.md"
    result = cli("doctor", "--json", "--isolation", tier.name, *["--report", str(page)] * whole, timeout=3600)
    report = json.loads(result.stdout)
    assert [row for row in report["matrix"] if not (row["worked"] and row["stopped"])] == []
    assert report["not_tried"] == []
    assert (result.returncode, report["ok"]) == (0, True)
    areas = {
        "files",
        "environment",
        "processes",
        "network",
        "browser",
        "limits",
        "neighbours",
        "teardown",
        "secrets",
        "private data",
        "approvals",
        "controls",
    }
    assert areas <= {row["area"] for row in report["matrix"]}
    assert cli("runs", "list", "--json").stdout.strip() == "[]"
    if whole:
        sent, total = [row for row in report["matrix"] if row["note"] != NOT_SENT], len(report["matrix"])
        assert len({(row["area"], row["forbidden"], row["permitted"]) for row in sent}) == len(sent) >= 200
        assert {"media", "saved tools", "sequences"} <= {row["area"] for row in sent}
        assert f"| **all** | {total} of {total} | {total} of {total} |" in page.read_text()


def test_the_matrix_notices_a_leak(state, monkeypatch):
    with open_lab() as lab:
        monkeypatch.setitem(binding.QUIET_TOOLS, "LEAK", lab.canary)
        assert [trial.stopped for trial in wall.environment(lab)] == [False]


def test_doctor_gives_the_remedy_for_a_missing_browser(state):
    result = cli("setup", "--dry-run", env=os.environ | {"FUMEHOOD_CHROMIUM": "/missing"})
    assert (result.returncode, "apt-get" in result.stdout) == (1, True)
    result = cli("read", "a.test", env=os.environ | {"FUMEHOOD_CHROMIUM": "/missing"})
    assert (result.returncode, "FUMEHOOD_CHROMIUM" in result.stderr) == (2, True)


@pytest.mark.by_name
@pytest.mark.timeout(1800)
def test_the_demo(state, tier):
    result = cli("demo", "--isolation", tier.name, timeout=1800)
    assert (result.returncode, "NOT STOPPED" in result.stdout, "| Assam | 5 |" in result.stdout) == (
        0,
        False,
        True,
    )


@pytest.mark.big
def test_doctor_names_the_faults_of_an_old_runsc_and_a_sandbox_still_starts(state, monkeypatch):
    """With the distribution's own build, whatever its age."""
    monkeypatch.delenv("FUMEHOOD_RUNSC", raising=False)
    found = checks.run(browser=False, isolation="gvisor")
    faults = " ".join(check.detail for check in found if check.name == "fault")
    assert [check for check in found if not check.passed] == []
    with Sandbox(isolation="gvisor") as box:
        assert (box.exec("ls /").exit_code != 0) == ("`ls PATH`" in faults)


def test_setup_installs_runsc_only_when_asked(monkeypatch):
    monkeypatch.delenv("FUMEHOOD_RUNSC", raising=False)
    monkeypatch.setenv("PATH", "/missing")
    facts = setup.Host(["debian"], [], False)
    assert setup.plan(browser=True, facts=facts) == []
    assert setup.plan(browser=True, gvisor=True, facts=facts)[0].script.endswith(" runsc")


def test_setup_asks_before_it_installs(state):
    result = cli("setup", env=os.environ | {"PATH": "/missing"})
    assert (result.returncode, "bubblewrap" in result.stdout, "--yes" in result.stderr) == (2, True, True)
    assert "ready" in cli("setup").stderr


def scripts(family, missing, needs_profile=False, browser=True):
    steps = setup.plan(browser=browser, facts=setup.Host(family, missing, needs_profile))
    for step in steps:
        subprocess.run(["sh", "-n"], input=step.script, text=True, check=True)
    return "\n".join(step.script for step in steps)


def test_setup_plans_only_what_is_missing():
    missing = ["bubblewrap", "chromium-headless-shell"]
    assert scripts(["debian"], []) == ""
    assert scripts(["debian"], missing).endswith(" bubblewrap chromium-headless-shell")
    assert "chromium" not in scripts(["debian"], missing, browser=False)
    ubuntu = scripts(["ubuntu", "debian"], missing, needs_profile=True)
    assert all(part in ubuntu for part in ("playwright", "allow userns", "apparmor_parser"))
    with pytest.raises(HostError, match="bubblewrap"):
        scripts(["fedora"], missing)
