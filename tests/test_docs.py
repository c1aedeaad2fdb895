import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.shell import tree

from fumehood import Policy
from fumehood.server.settings import Settings

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]


def test_the_tour_runs(project):
    before = tree(project)
    said = subprocess.check_output([sys.executable, TOP / "examples/tour.py"], text=True)
    assert all(part in said for part in ("0 14 site/index.html", "42", "# Hello", "+<h1>Hello</h1>"))
    assert tree(project) == before


def test_every_policy_in_the_docs_and_examples_loads():
    texts = [
        block for page in PAGES for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    for path in TOP.glob("examples/**/*.toml"):
        if path.name == "server.toml":
            Settings.load(path)
        else:
            texts.append(path.read_text())
    assert len([Policy.parse(text) for text in texts]) >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_lock_file_names_no_registry():
    assert "://" not in (TOP / "requirements.lock").read_text()
