import contextlib

import pytest
from playwright.sync_api import expect
from support import chromium as owners
from support.seller import KEY

from fumehood import Sandbox, SavedTools

chromium = owners.chromium


@pytest.fixture
def opened(net, state):
    """Starts a sandbox with the service shop; gives it, its tools, and a function that runs some code."""
    with contextlib.ExitStack() as stack:

        def start(rules=None, **flags):
            shop = {
                "url": net.a.url,
                "headers": {"Api-Key": "{{KEY}}"},
                "allow": ["GET /**", "POST /notes"],
                "ask": ["POST /prices"],
            }
            sections = {
                "secrets": {"KEY": {"given": True}},
                "services": {"shop": shop},
                "saved_tools": rules or {},
            }
            box = stack.enter_context(
                Sandbox(net.policy(sections, allow=[net.b.place]), secrets={"KEY": KEY}, **flags)
            )
            tools = SavedTools(box)
            return box, tools, lambda code, args=None: tools.run(tools.save("trial", code).label, args)

        yield start


@pytest.fixture
def open_runner(chromium):
    """Opens the runner page in a new tab of the owner's browser."""
    with chromium.new_context() as context:

        def open_tab(tools):
            (tab := context.new_page()).goto(tools.runner_url())
            expect(tab.get_by_role("status")).to_contain_text("Taking the saved tools")
            return tab

        yield open_tab
