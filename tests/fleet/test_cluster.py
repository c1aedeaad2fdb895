"""Each file's tests run in one process with a network of its own, so that they share one cluster."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.big
@pytest.mark.root
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["on_a_cluster", "on_two_tiers"])
def test_the_promises_hold(name):
    command = [
        HERE.parents[1] / "scripts/offline",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
    ]
    result = subprocess.run([*command, HERE / f"{name}.py"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
