import subprocess
from pathlib import Path

import pytest


@pytest.mark.big
def test_the_javascript_sdks(pointed, served, net, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", served.token("online"))
    command = ["node", Path(__file__).with_name("sdk.mjs"), net.plain_a.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    parts = ["lifecycle", "commands", "terminal", "files", "code", "ports", "network", "kill"]
    assert (result.returncode, result.stdout.split()) == (0, parts), result.stderr[-3000:]
    assert len(net.plain_a.seen) == 1
