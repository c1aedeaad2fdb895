"""A real dashboard over a fresh state folder, and a real Chromium that fails a test by any script error."""

import httpx2
import pytest
from support import chromium as owners

from fumehood.dashboard.app import Dashboard

chromium = owners.chromium


@pytest.fixture
def dashboard(state):
    with Dashboard() as dashboard:
        yield dashboard


@pytest.fixture
def api(dashboard):
    headers = {"Authorization": f"Bearer {dashboard.token}"}
    with httpx2.Client(base_url=f"{dashboard.address}/api/", headers=headers, timeout=60) as client:
        yield client


@pytest.fixture
def tab(chromium):
    with chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        yield page
    assert faults == []
