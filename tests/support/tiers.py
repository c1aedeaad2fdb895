"""Runs the tests that take the `tier` fixture on each tier.

The process tier runs them all. The others run those marked `short`, under --all. `--tier NAME` runs
them all on that tier alone. A test marked `memory` leaves out the process tier.
"""

import os
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from fumehood.isolation.process.machine import ProcessBackend

KNOWN_FAILURES = Path(__file__).parents[1] / "isolation/known_failures"
IN_THE_SHORT_FORM = ["gvisor", "vm"]


class Tier(NamedTuple):
    name: str
    options: dict  # for Sandbox


_TIERS = {
    "process": Tier("process", {}),
    "streams": Tier("process", {"backend": ProcessBackend(streams_only=True)}),
    "gvisor": Tier("gvisor", {"isolation": "gvisor"}),
    "vm": Tier("vm", {"isolation": "vm"}),
}


def pytest_addoption(parser):
    parser.addoption("--tier", action="append", choices=list(_TIERS), help="the full suites on this tier")


def pytest_configure(config):
    config.addinivalue_line("markers", "short: also runs on the stronger tiers under --all")
    config.addinivalue_line("markers", "memory: needs a tier that stores memory")
    config.addinivalue_line(
        "markers", "by_name: uses only the tier's name, so `streams` would repeat `process`"
    )


def _chosen(config, test):
    usual = ["process"] if test.get_closest_marker("by_name") else ["process", "streams"]
    if config.getoption("--all") and test.get_closest_marker("short"):
        # An emulated guest is too slow to repeat, through E2B's calls, what the memory tests show.
        usual += [name for name in IN_THE_SHORT_FORM if name != "vm" or "e2b" not in test.fixturenames]
    names = config.getoption("--tier") or usual
    return [name for name in names if _TIERS[name].name != "process" or not test.get_closest_marker("memory")]


def pytest_generate_tests(metafunc):
    if "tier" in metafunc.fixturenames:
        metafunc.parametrize("tier", _TIERS.values(), ids=list(_TIERS))


def _key(item):
    tier = getattr(item, "callspec", None) and item.callspec.params.get("tier")
    return next((name for name, each in _TIERS.items() if each is tier), None)


def pytest_collection_modifyitems(config, items):
    unwanted = {item for item in items if _key(item) not in (None, *_chosen(config, item))}
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]
    for item in items:
        if _key(item) == "vm":
            item.add_marker(pytest.mark.timeout(900))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    listed = KNOWN_FAILURES / f"{_key(item)}.toml"
    known = tomllib.loads(listed.read_text()) if listed.exists() else {}
    if not (reason := known.get(item.name) or known.get(item.originalname)):
        return (yield)
    try:
        yield
    except Exception, pytest.fail.Exception:  # noqa: BLE001 - however it fails
        item.config.get_terminal_writer().line(f"\nknown failure: {item.name}: {reason}")
        return None
    pytest.fail(f"it passes now; take it out of {listed}")


@pytest.fixture(scope="session", autouse=True)
def _runsc():
    with pytest.MonkeyPatch.context() as patch:
        if path := os.environ.get("FUMEHOOD_TEST_RUNSC"):
            patch.setenv("FUMEHOOD_RUNSC", path)
        if path := os.environ.get("FUMEHOOD_TEST_VM"):
            patch.setenv("FUMEHOOD_VM", path)
        yield
