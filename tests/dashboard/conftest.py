"""A real dashboard over a fresh state folder, and a real Chromium that fails a test by any script error."""

import os

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from fumehood.dashboard.app import Dashboard
from fumehood.gateway import own_ports

CHROMIUM = "/usr/lib/chromium/chromium-headless-shell"
expect.set_options(timeout=30_000)


@pytest.fixture
def dashboard(state):
    with Dashboard(own_ports.listen(0)) as dashboard:
        yield dashboard


@pytest.fixture
def api(dashboard):
    headers = {"Authorization": f"Bearer {dashboard.token}"}
    with httpx2.Client(base_url=f"{dashboard.origin}/api/", headers=headers, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def _chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def tab(_chromium):
    with _chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        yield page
    assert faults == []
