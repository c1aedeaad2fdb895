import os
import sys

import pytest
from support.models import Call
from support.shell import write

from fumehood import run_task

CALC = "def double(n):\n    return {0: 1, 1: 1}.get(n, 2 * n)\n"
TESTS = """import pytest
from calc import double

@pytest.mark.parametrize("n", range(19))
def test_double(n):
    assert double(n) == 2 * n
"""


@pytest.fixture
def calc(project, state, monkeypatch):
    """Two of its 19 tests fail."""
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # for pytest
    manifest = '[project]\nname = "calc"\nversion = "1"\n'
    return write(project, {"calc.py": CALC, "tests/test_calc.py": TESTS, "pyproject.toml": manifest})


@pytest.fixture
def agent(model):
    """Scripts the model: it runs these commands, and then claims success."""

    def script(*commands):
        model.says(*(Call("run_command", {"command": each}) for each in commands), "All 19 tests pass.")
        return model.use()

    return script


@pytest.fixture
def task(calc, agent):
    def run(*commands, policy=None, **options):
        usual = {"verify": "python -m pytest -q", "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
        return run_task("Fix double()", policy, model=agent(*commands), **usual | options)

    return run
