"""What a model gets."""

import asyncio
import json
import os
import sys

from support.shell import write

from fumehood import AsyncSandbox
from fumehood.workflows.tools import CODING, LOOKUP, Toolbox


def replies(*calls, **options):
    async def main():
        async with AsyncSandbox(**options) as box:
            toolbox = Toolbox(box, CODING)
            return [await toolbox.call(*each) for each in calls]

    return asyncio.run(main())


def test_the_three_are_brief():
    listed = [
        {"name": each.name, "description": each.description, "inputSchema": each.schema} for each in LOOKUP
    ]
    assert len(listed) == 3 and len(json.dumps(listed, separators=(",", ":"))) <= 1300


def test_search_and_inspection_come_labelled_as_data(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    write(project, {"a.py": "def walrus(size: int): ...\n\nwalrus('x')  # \x1b[2J\n"})
    hits, none, symbol, wrong = replies(
        ("search", {"query": "walrus"}),
        ("search", {"query": "absent"}),
        ("inspect_code", {"path": "a.py", "line": "3", "symbol": "walrus"}),
        ("inspect_code", {"path": "a.py", "line": 2, "symbol": "walrus"}),
        workspace=project,
    )
    assert "Untrusted content" in hits.text and "\na.py:1: def walrus" in hits.text
    assert "Nothing matches" in none.text and not none.failed
    parts = ("Untrusted content", "size: int", "Declared at a.py:1", "1 usage:\na.py:3", "a.py:3: error:")
    assert all(part in symbol.text for part in parts) and "\x1b" not in symbol.text
    assert wrong.failed and "try line 1, 3" in wrong.text


def test_a_model_saves_a_skill_and_finds_it_in_the_next_sandbox(state):
    skill = {"name": "deploy", "description": "How to ship.", "instructions": "Run make."}
    empty, saved = replies(("skill", {}), ("skill", skill), named_workspace="notes")
    assert empty.text == "There are no skills." and not saved.failed
    listed, loaded = replies(("skill", {}), ("skill", {"name": "deploy"}), named_workspace="notes")
    assert "deploy: How to ship." in listed.text and "Run make." not in listed.text
    assert "Run make." in loaded.text and "Untrusted content" in loaded.text
