import os
import sys

import pytest
from support.serving import serving


@pytest.fixture(scope="module")
def served(_network):
    """The tenant "online" may read a.test and b.test. Every other has the default policy."""
    sites = [_network.plain_a.place, _network.plain_b.place]
    with serving(
        {"online": _network.policy(allow=sites)}, tenants={"small": {"max_sandboxes": 1}}
    ) as running:
        yield running


@pytest.fixture
def pointed(served, monkeypatch):
    """The three variables that a user sets."""
    variables = {"E2B_API_URL": served.url, "E2B_SANDBOX_URL": served.url, "E2B_API_KEY": served.token()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def e2b(pointed, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, f"{os.environ['FUMEHOOD_TEST_E2B']}/python"])
    import e2b_code_interpreter

    return e2b_code_interpreter
