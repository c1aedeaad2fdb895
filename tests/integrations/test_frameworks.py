"""Runs each suite_*.py, and mypy, in the environment that has the frameworks."""

import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.big, pytest.mark.timeout(600)]
HERE = Path(__file__).parent
TOP = HERE.parents[1]
PYTEST = "--disable-plugin-autoload -p timeout -p asyncio -p no:cacheprovider --asyncio-mode=auto -q"
MARKERS = "-o addopts=--import-mode=importlib"  # not strict, since langchain-tests has marks of its own
# These want what deepagents 0.6 did, and what its later versions tell a backend not to do.
OUTDATED = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


def run(*arguments, **variables):
    command = [os.environ["FUMEHOOD_TEST_FRAMEWORKS"], "-m", *arguments]
    done = subprocess.run(command, cwd=TOP, env=os.environ | variables, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def suite(tmp_path):
    def check(name, *, passes, failures=frozenset(), **variables):
        options = [*PYTEST.split(), *MARKERS.split(), f"--basetemp={tmp_path}/t"]
        said = run("pytest", HERE / f"suite_{name}.py", *options, **variables)
        assert set(re.findall(r"(?m)^(?:FAILED|ERROR) \S*?([^:\s]+)(?: |$)", said)) == failures, said
        assert re.search(rf"\b{passes} passed", said), said

    return check


def test_inspect(suite):
    suite("inspect", passes=47 + 3 + 7)  # its checks, the refusals of those that need accounts, and ours


def test_the_deepagents_that_langchain_s_tests_describe(suite):
    suite("deepagents", passes=85 + 1 + 4, PYTHONPATH=os.environ["FUMEHOOD_TEST_DEEPAGENTS_06"])


def test_the_newest_deepagents(suite):
    suite("deepagents", passes=85 + 1 + 4 - len(OUTDATED), failures=OUTDATED)


def test_the_openai_agents_sdk(suite):
    suite("openai_agents", passes=10)


def test_the_adapters_fit_the_frameworks_types():
    files = sorted(TOP.glob("src/fumehood/integrations/**/*.py"))
    said = run("mypy", "--config-file", "scripts/needs/frameworks.ini", *files)
    assert f"no issues found in {len(files)} source files" in said, said


@pytest.mark.parametrize("package", ["inspect-ai", "deepagents", "langchain-tests"])
def test_the_manual_names_the_version_that_is_tested(package):
    (version,) = re.findall(rf"(?m)^{package}==(\S+)", (TOP / "scripts/needs/frameworks.lock").read_text())
    assert version in (TOP / "docs/frameworks.md").read_text()


def test_the_lock_file_names_no_registry():
    assert "://" not in (TOP / "scripts/needs/frameworks.lock").read_text()
