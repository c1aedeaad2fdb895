"""The four tools behind one interface. `open`, `click` and `fill` each give the observation that follows."""

import itertools
import json
import os
import platform
import re
import select
import subprocess
from pathlib import Path

from stage import PEERS, SECONDS, running

from fumehood import Policy, Sandbox

MODULES = PEERS / "node_modules"
CHROMIUM = "/usr/lib/chromium/chromium-headless-shell"


def lines(process):
    rest = b""
    while select.select([process.stdout], [], [], SECONDS)[0] and (data := process.stdout.read(1 << 20)):
        *whole, rest = (rest + data).split(b"\n")
        yield from whole
    raise SystemExit(f"{process.args} ended, or gave no answer within {SECONDS} s")


class Fumehood:
    name = "fumehood"

    @staticmethod
    def policy(port):
        """`localhost` would be the sandbox's own, so the server gets a name."""
        return Policy(network={"allow": [f"bench.test:{port}"], "resolve": {"bench.test": "127.0.0.1"}})

    def __init__(self, stack, port):
        self.box = stack.enter_context(Sandbox(self.policy(port)))
        self.base, self.page = f"http://bench.test:{port}", None

    def open(self, path):
        if self.page:
            return self.page.goto(self.base + path).text
        self.page = self.box.browser.open(self.base + path)
        return self.page.observe().text

    def whole(self):
        return self.page.observe(cap=None).text

    def ref(self, role, name):
        return self.page.find(name, role=role)[0].ref

    def click(self, ref):
        return self.page.click(ref).text

    def fill(self, ref, text):
        return self.page.fill(ref, text).text


class Peer:
    """All three give an accessibility tree with refs, in much the same form."""

    def __init__(self, port):
        self.base = f"http://127.0.0.1:{port}"

    def ref(self, role, name):
        return re.search(rf'{role} "{name}\s*".*?ref=(\w+)', self.whole())[1]


class AgentBrowser(Peer):
    """Its native program, without the Node wrapper; one call both acts and observes."""

    name = "agent-browser"
    sessions = itertools.count()

    def __init__(self, stack, port):
        super().__init__(port)
        machine = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
        self.program = MODULES / f"agent-browser/bin/agent-browser-linux-{machine}"
        self.environment = os.environ | {
            "AGENT_BROWSER_SESSION": f"s{next(self.sessions)}",  # or a start could meet the last daemon
            "AGENT_BROWSER_EXECUTABLE_PATH": CHROMIUM,
            "AGENT_BROWSER_ARGS": "--no-sandbox",  # as Playwright does by default
            "AGENT_BROWSER_IDLE_TIMEOUT_MS": str(SECONDS * 1000),  # its daemon must not outlive a failed run
        }
        stack.callback(self.call, "close")

    def call(self, *arguments):
        result = subprocess.run(
            [self.program, *arguments],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        if result.returncode:
            raise SystemExit(f"agent-browser {arguments} failed: {result.stdout[:500]}{result.stderr}")
        return result.stdout

    def act(self, command):
        return self.call("batch", "--bail", command, "snapshot")

    def open(self, path):
        return self.act(f"open {self.base}{path}")

    def whole(self):
        return self.call("snapshot")

    def click(self, ref):
        return self.act(f"click @{ref}")

    def fill(self, ref, text):
        return self.act(f"fill @{ref} {text}")


class PlaywrightMcp(Peer):
    name = "Playwright MCP"

    def __init__(self, stack, port):
        super().__init__(port)
        flags = ["--headless", "--isolated", "--no-sandbox", "--executable-path", CHROMIUM]
        self.server = stack.enter_context(running("node", MODULES / "@playwright/mcp/cli.js", *flags))
        self.replies, self.numbers = map(json.loads, lines(self.server)), itertools.count(1)
        client = {"name": "benchmark", "version": "1"}
        self.request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.send(method="notifications/initialized")

    def send(self, **message):
        self.server.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")

    def request(self, method, **params):
        self.send(id=(number := next(self.numbers)), method=method, params=params)
        reply = next(each for each in self.replies if each.get("id") == number)
        if "error" in reply or reply["result"].get("isError"):
            raise SystemExit(f"Playwright MCP failed: {reply}")
        return reply["result"]

    def call(self, tool, **arguments):
        return self.request("tools/call", name=f"browser_{tool}", arguments=arguments)["content"][0]["text"]

    def act(self, tool, **arguments):
        """An action leaves its snapshot in a file, or takes none."""
        link = re.search(r"\[Snapshot\]\((.+)\)", self.call(tool, **arguments))
        return Path(link[1]).read_text() if link else self.whole()

    def open(self, path):
        return self.act("navigate", url=self.base + path)

    def whole(self):
        return self.call("snapshot")

    def click(self, ref):
        return self.act("click", target=ref)

    def fill(self, ref, text):
        return self.act("type", target=ref, text=text)


class Playwright(Peer):
    name = "Playwright"

    def __init__(self, stack, port):
        from playwright.sync_api import sync_playwright  # here, so that it burdens no other row's process

        super().__init__(port)
        driver = stack.enter_context(sync_playwright())
        self.page = stack.enter_context(driver.chromium.launch(executable_path=CHROMIUM)).new_page()

    def open(self, path):
        self.page.goto(self.base + path)
        return self.whole()

    def whole(self):
        return self.page.aria_snapshot(mode="ai")

    def click(self, ref):
        self.page.locator(f"aria-ref={ref}").click()
        return self.whole()

    def fill(self, ref, text):
        self.page.locator(f"aria-ref={ref}").fill(text)
        return self.whole()
