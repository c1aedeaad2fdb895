"""schemathesis, from the OpenAPI description alone, against a live sandbox with a command and a page.

FUMEHOOD_TEST_EXAMPLES=N gives the long form: N examples for each operation, and the boundary values too.
"""

import os
import subprocess
import sys

import pytest
from support.serving import serving

from fumehood import Policy

pytestmark = pytest.mark.big
LONG = os.environ.get("FUMEHOOD_TEST_EXAMPLES")
# What fits the description can still be impossible (409), unusable (422) or over a quota (429).
CONFIG = """
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "403", "404", "409", "422", "429"]

[parameters]
"path.id" = "{id}"
"path.run" = "{id}"
"path.handle" = "1"
"""
# Each of these would end what the others work on, or wait for as long as it is told to.
ENDING = "close_sandbox stop_run pages_close rollback"
WAITING = "watch_sandbox wait_for_port pages_wait"


def fuzz(served, token, folder, name, *flags):
    (folder / "schemathesis.toml").write_text(CONFIG.format(id=name))
    place = os.environ["FUMEHOOD_TEST_SCHEMATHESIS"]
    result = subprocess.run(
        [
            *(sys.executable, f"{place}/bin/schemathesis", "run", f"{served.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {token}", "--checks", "all", "--seed", "1"),
            *("--phases", "coverage,fuzzing" if LONG else "fuzzing", "--max-examples", LONG or "3"),
            *("--suppress-health-check", "all", "--generation-database", "none", "--request-timeout", "120"),
            *("--no-shrink", "--warnings", "off", *flags),
        ],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": place},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)


@pytest.mark.timeout(3600 if LONG else 600)
def test_schemathesis(state, tmp_path):
    last = f"^({'|'.join([*ENDING.split(), *WAITING.split()])})$"
    policy = Policy(limits={"command": {"timeout": "10s"}})
    with (
        serving({"acme": policy}, tenants={"acme": {"max_sandboxes": 4}}) as served,
        served.client(token := served.token("acme", ["run", "approve"])) as client,
    ):
        name = client.post("/v1/sandboxes").json()["id"]
        box = f"/v1/sandboxes/{name}"
        assert client.post(f"{box}/spawn", json={"command": "echo one"}).json()["result"]["handle"] == 1
        client.post(f"{box}/spawn", json={"command": "python3 -m http.server 8000", "stdin": False})
        client.post(f"{box}/wait_for_port", json={"port": 8000})
        opened = client.post(f"{box}/browser/open", json={"url": "http://localhost:8000"})
        assert opened.json()["result"]["handle"] == 1
        fuzz(served, token, tmp_path, name, "--exclude-operation-id-regex", last)
        assert client.post(f"{box}/close").is_success
        fuzz(served, token, tmp_path, name, "--include-operation-id-regex", last)
