"""The browser's rows. What several of them share is measured once."""

import contextlib
import functools
import itertools
import re
import statistics
import sys
import time
from pathlib import Path

from browser.tools import AgentBrowser, Fumehood, Playwright, PlaywrightMcp, lines
from stage import POOL_SIZE, median_of, median_seconds, running, timed_from

from fumehood import Pool

TOOLS = (Fumehood, AgentBrowser, PlaywrightMcp, Playwright)
PAGES = {
    "login form": "/login",
    "200 products": "/products",
    "docs page": "/library/json.html",
    "700 KB of docs": "/library/stdtypes.html",
}
FIELDS = {"login form": "User name", "200 products": "Search", "docs page": "Quick search"}
SIZED = ("200 products", "docs page")
MOST_ROUNDS, CELL_SECONDS = 15, 1


@functools.cache
def port_of(stage):
    server = stage.stack.enter_context(running(sys.executable, Path(__file__).with_name("pages.py")))
    return int(next(lines(server)))


def median_ms(work, expected):
    """Each observation must show `expected`, with the round's number in it."""
    numbers = itertools.count(1)

    def checked():
        if expected.format(number := next(numbers)) not in (seen := work(number)):
            raise SystemExit(f"{expected.format(number)!r} is not in this observation:\n{seen[:2000]}")

    return 1000 * median_seconds(checked, MOST_ROUNDS, CELL_SECONDS)


def measure_page(tool, page):
    found = {"navigate": median_ms(lambda _: tool.open(PAGES[page]), "Not pressed")}
    if page in FIELDS:
        found["whole"] = tool.whole()
        if isinstance(tool, Playwright):
            found["rendered"] = tool.page.inner_text("body")
        button = tool.ref("button", "Press here")
        found["click"] = median_ms(lambda _: tool.click(button), "Pressed {} times")
        found["after a click"] = tool.click(button)
        field = tool.ref("textbox", FIELDS[page])
        found["fill"] = median_ms(lambda number: tool.fill(field, f"typed{number}"), "typed{}")
    return found


@functools.cache
def measured(stage, kind):
    """One tool at a time, so that no other's browser is running."""
    # Playwright MCP writes its snapshots where it runs, and the project must stay empty.
    with contextlib.chdir(stage.folder), contextlib.ExitStack() as stack:
        tool = kind(stack, port_of(stage))
        found = {page: measure_page(tool, page) for page in PAGES}
        tool.open("/late")
        return found | {"late": "has arrived" in tool.click(tool.ref("button", "Press here"))}


@functools.cache
def cold_ms(stage, kind):
    def timed():
        with contextlib.chdir(stage.folder), contextlib.ExitStack() as stack:
            started = time.perf_counter()
            assert "Not pressed" in kind(stack, port).open("/login")
            return 1000 * (time.perf_counter() - started)

    port = port_of(stage)
    return median_of(timed, 3, 7, 3)


def by_tool(figure):
    """Ours, and the peers' by name."""
    figures = {kind.name: figure(kind) for kind in TOOLS}
    return figures.pop(Fumehood.name), figures


def report_times(stage, row, cells, *, each_aim, mean_aim):
    def ratio(action, page):
        ours, peers = by_tool(lambda kind: measured(stage, kind)[page][action])
        return row.compare(f"{action.capitalize()} and observe: {page}", "ms", ours, peers, each_aim)

    mean = statistics.geometric_mean(list(itertools.starmap(ratio, cells)))
    row.line("Geometric mean", "", f"{mean_aim}", mean >= mean_aim, ratio=mean)


def actions(stage, row):
    report_times(stage, row, itertools.product(("click", "fill"), FIELDS), each_aim=1, mean_aim=3)
    ours, peers = by_tool(lambda kind: "seen" if measured(stage, kind)["late"] else "not seen")
    others = ", ".join(f"{name} {each}" for name, each in peers.items())
    row.line("A result fetched 300 ms after a click", ours, "seen", ours == "seen", others=others)


def navigation(stage, row):
    report_times(stage, row, itertools.product(["navigate"], PAGES), each_aim=None, mean_aim=1.5)


def sizes(stage, row):
    for page in SIZED:
        size, peers = by_tool(lambda kind, page=page: len(measured(stage, kind)[page]["whole"]))
        row.compare(f"Whole page: {page}", "characters", size, peers, 2, against=PlaywrightMcp.name)
        ours = measured(stage, Fumehood)[page]
        words = set(re.findall(r"[^\W_]+", measured(stage, Playwright)[page]["rendered"]))
        lost = sorted(word for word in words if word not in ours["whole"])
        figure = f"{len(lost)} of {len(words):,} {' '.join(lost[:5])}".strip()
        row.line("Distinct words of its `innerText` that are lost", figure, "none", not lost)
        share = len(ours["after a click"]) / size
        row.line("After a click, share of the page", f"{share:.1%}", "a tenth", share <= 0.1)


def cold_start(stage, row):
    ours, peers = by_tool(functools.partial(cold_ms, stage))
    row.compare("Cold start to the first observation", "ms", ours, peers, 1, against=Playwright.name)


def warm_start(stage, row):
    def observe(box):
        assert "Not pressed" in box.browser.open(f"http://bench.test:{port}/login").observe().text

    port = port_of(stage)
    with Pool(Fumehood.policy(port), size=POOL_SIZE, browser=True) as pool:
        ours = 1000 * timed_from(pool, observe, 7, rest=0.3)
    peers = {AgentBrowser.name: cold_ms(stage, AgentBrowser)}
    row.compare("From a warm pool to the first observation; the peer cold", "ms", ours, peers, 4)
