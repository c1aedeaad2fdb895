"""Signing in to Django's admin site, unchanged, on loopback. Only the model is scripted."""

import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from support.models import Fault
from support.shell import cli, soon

from fumehood.record.masker import Masker

pytestmark = pytest.mark.big
EXAMPLES = Path(__file__).parents[2] / "examples/browser-tests"
PASSWORD = "Dummy p@ss/42"
OBJECTIVE = "Sign in as {{user}} with {{password}}, and confirm that the dashboard loads"


@pytest.fixture(scope="module")
def django(tmp_path_factory):
    folder = tmp_path_factory.mktemp("django")
    env = os.environ | {
        "PYTHONPATH": os.environ["FUMEHOOD_TEST_DJANGO"],
        "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
    }
    for command in (
        "-m django startproject shop .",
        "manage.py migrate",
        "manage.py createsuperuser --noinput --username admin --email admin@a.test",
    ):
        subprocess.run(
            [sys.executable, *command.split()], cwd=folder, env=env, check=True, capture_output=True
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "manage.py", "runserver", "--noreload", str(port)]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            assert soon(listens, 60)
            yield f"http://localhost:{port}"
        finally:
            server.kill()


def reads_the_page(asked):
    if "Site administration" in asked.last:
        return {"action": "done", "text": "The dashboard loads.", "proof": "Site administration"}
    if "Please enter the correct" in asked.last:
        return {"action": "fail", "text": "The password was refused."}
    if 'textbox "admin"' not in asked.last:
        return {"action": "fill", "ref": asked.ref("Username"), "text": "admin"}
    if "password filled" not in asked.last:
        return {"action": "fill", "ref": asked.ref("Password"), "text": "{{password}}"}
    return {"action": "click", "ref": asked.ref("Log in")}


def contents(*folders):
    for path in (each for folder in folders for each in folder.rglob("*") if each.is_file()):
        yield path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


def test_a_sign_in_with_no_model_then_in_english_then_from_the_cache(django, model, project, state):
    shutil.copytree(EXAMPLES, project / "tests")
    said = []

    def fumehood(*arguments, password=PASSWORD):
        variables = json.dumps({"user": "admin", "password": {"value": password, "secret": True}})
        flags = [
            "--url",
            f"{django}/admin/",
            "--variables",
            variables,
            "--record",
            "--artifacts",
            "out",
            "--agent",
        ]
        result = cli(*arguments, *flags)
        said.append((result.stdout + result.stderr).encode())
        end = json.loads(result.stdout.splitlines()[-1])
        return result.returncode, end["status"], end["model_calls"], end["cache"]

    assert fumehood("testmd", "run", "tests/sign_in_test.md") == (0, "passed", 0, "off")
    assert fumehood("run", OBJECTIVE) == (2, "error", 0, "miss")  # there is no model yet
    model.use("ollama")
    model.script = reads_the_page
    assert fumehood("run", OBJECTIVE) == (0, "passed", 4, "miss")
    assert fumehood("run", OBJECTIVE) == (0, "passed", 0, "hit")
    assert len(model.asked) == 4
    assert fumehood("run", OBJECTIVE, password="not the password") == (1, "failed", 1, "miss")
    model.says(Fault(503, wait=30))
    assert fumehood("run", OBJECTIVE, "--no-cache", "--timeout", "1")[:2] == (3, "timeout")

    (secret := Masker()).add(PASSWORD)
    assert len(list(project.glob("out/*/video.webm"))) >= 3 and list(state.glob("replays/default/*.json"))
    assert not any(map(secret.finds, [*said, model.received, *contents(project, state)]))


def test_the_workflows_own_command_runs_the_examples(django, project, tmp_path):
    shutil.copytree(EXAMPLES, project / "browser-tests")
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["test"]["steps"]
    (step,) = [each for each in steps if each.get("name") == "Run the tests"]
    env = os.environ | step["env"] | {"URL": django, "SHARD": "1/1", "TEST_PASSWORD": PASSWORD}
    env |= {"RUNNER_TEMP": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    done = subprocess.run(["bash", "-ec", step["run"]], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = ElementTree.parse(project / "results/junit.xml").getroot().attrib
    assert (totals["tests"], totals["failures"], totals["errors"]) == ("2", "0", "0")
