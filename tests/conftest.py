"""Every test runs real sandboxes against canary files and loopback servers of its own."""

import os
import socket
import subprocess

import hypothesis
import pytest
from support import servers, ways
from support.shell import write

import fumehood

pytest_plugins = ["support.depth", "support.models", "support.shop", "support.tiers"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],  # it times the machine
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the tests that need big programs")
    parser.addoption("--sandboxes", metavar="WAY", help="make them as tests/support/ways/WAY.py does")


def pytest_configure(config):
    if way := config.getoption("--sandboxes"):
        config.pluginmanager.register(ways.Switch(way))


def pytest_sessionstart(session):
    routes = subprocess.run(["ip", "route", "show", "default"], capture_output=True, check=True).stdout
    if routes or "FUMEHOOD_TEST_PACKAGES" not in os.environ:
        pytest.exit(f"{socket.gethostname()} has a route out, or is not set up; run scripts/test", 2)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        big, root = (item.get_closest_marker(name) for name in ("big", "root"))
        return (not big or config.getoption("--all")) and (not root or os.geteuid() == 0)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a skipped test proves nothing; make it run"
    return report


@pytest.fixture(scope="session", autouse=True)
def owner(tmp_path_factory):
    """A scratch HOME with a git identity, and one state folder for the tests that need no fresh one."""
    home = tmp_path_factory.mktemp("home")
    write(
        home,
        {".gitconfig": "[user]\nname = Test Owner\nemail = owner@a.test\n[init]\ndefaultBranch = main\n"},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("FUMEHOOD_HOME", str(tmp_path_factory.mktemp("state")))
        yield home


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = write(tmp_path / "project", {"app.txt": "one\n"})
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def box():
    with fumehood.Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def _network(tmp_path_factory):
    with servers.Network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture
def net(_network):
    """a.test and b.test, each by HTTP and by HTTPS, with empty logs."""
    _network.forget()
    return _network
