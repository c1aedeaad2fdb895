"""The owner's own browser. A conftest imports these, so that other tests do not load Playwright."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = "/usr/lib/chromium/chromium-headless-shell"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0)
