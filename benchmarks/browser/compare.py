"""Measures fumehood's browser, with its defaults on, beside its peers. Start it with benchmarks/browser/run."""

import contextlib
import os
import re
import signal
import statistics
import sys
import time
from pathlib import Path

from tools import AgentBrowser, Fumehood, Playwright, PlaywrightMcp, lines, running

from fumehood import Pool

PEERS = (AgentBrowser, PlaywrightMcp, Playwright)
PAGES = {
    "login form": "/login",
    "200 products": "/products",
    "docs page": "/library/json.html",
    "700 KB of docs": "/library/stdtypes.html",
}
FIELDS = {"login form": "User name", "200 products": "Search", "docs page": "Quick search"}
SIZED = ("200 products", "docs page")
# Few enough for a run of under two minutes on two cores.
ROUNDS, SLOW_ROUNDS, MOST_SECONDS = 5, 3, 120


def median_ms(work, expected, rounds=ROUNDS):
    """After one round that is not counted. Each observation must show `expected`, with the round's number in it."""
    times = []
    for number in range(1, rounds + 2):
        started = time.perf_counter()
        seen = work(number)
        times.append(time.perf_counter() - started)
        if expected.format(number) not in seen:
            raise SystemExit(f"{expected.format(number)!r} is not in this observation:\n{seen[:2000]}")
    return 1000 * statistics.median(times[1:])


def measure_page(tool, page):
    rounds = ROUNDS if page in FIELDS else SLOW_ROUNDS
    found = {"navigate": median_ms(lambda _: tool.open(PAGES[page]), "Not pressed", rounds)}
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


def measure(kind, port):
    """One tool at a time, so that no other's browser is running."""
    print(f"Measuring {kind.name}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        tool = kind(stack, port)
        found = {page: measure_page(tool, page) for page in PAGES}
        tool.open("/late")
        found["late"] = "has arrived" in tool.click(tool.ref("button", "Press here"))
    starts = []
    for _ in range(SLOW_ROUNDS):
        with contextlib.ExitStack() as stack:
            started = time.perf_counter()
            assert "Not pressed" in kind(stack, port).open("/login")
            starts.append(1000 * (time.perf_counter() - started))
    return found | {"cold": statistics.median(starts)}


def from_a_pool(port):
    times = []
    with Pool(Fumehood.policy(port), size=1, browser=True) as pool:
        for _ in range(ROUNDS):
            while not pool.warm:
                time.sleep(0.01)
            time.sleep(0.3)
            started = time.perf_counter()
            with pool.acquire() as box:
                assert "Not pressed" in box.browser.open(f"http://bench.test:{port}/login").observe().text
                times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def row(*cells):
    print("|", " | ".join(cells), "|")


def verdict(aim, met):
    return f"{aim}: {'met' if met else 'MISSED'}"


def compare(work, unit, ours, peers, aim=None, against=None):
    """The ratio is to the peer named, or else to the best."""
    against = against or min(peers, key=peers.get)
    ratio = peers[against] / ours
    figures = (f"{each:,.{0 if each >= 20 else 1}f} {unit}" for each in (ours, *peers.values()))
    row(work, *figures, f"{ratio:.1f}x {against.name}", verdict(f"{aim}x", ratio >= aim) if aim else "")
    return ratio


def summary(work, figure, aim, met):
    row(work, figure, *[""] * len(PEERS), "", verdict(aim, met))


def report_times(title, ours, peers, cells, *, each_aim, mean_aim):
    ratios = [
        compare(
            f"{action.capitalize()} and observe: {page}",
            "ms",
            ours[page][action],
            {kind: found[page][action] for kind, found in peers.items()},
            each_aim,
        )
        for action, page in cells
    ]
    mean = statistics.geometric_mean(ratios)
    summary(f"{title}: geometric mean of the ratios", f"{mean:.2f}x", f"{mean_aim}x", mean >= mean_aim)


def report_sizes(page, ours, peers):
    whole = ours[page]["whole"]
    sizes = {kind: len(found[page]["whole"]) for kind, found in peers.items()}
    compare(f"Whole page: {page}", "chars", len(whole), sizes, 2, PlaywrightMcp)
    words = set(re.findall(r"[^\W_]+", peers[Playwright][page]["rendered"]))
    lost = sorted(word for word in words if word not in whole)
    figure = f"{len(lost)} of {len(words):,} {' '.join(lost[:5])}".strip()
    summary(f"Distinct words of its `innerText` that are lost: {page}", figure, "none", not lost)
    share = len(ours[page]["after a click"]) / len(whole)
    summary(f"After a click, share of the page: {page}", f"{share:.1%}", "a tenth", share <= 0.1)


def report(ours, peers):
    row("Work", Fumehood.name, *(kind.name for kind in peers), "Ratio", "Aim")
    print("|---" * (len(peers) + 4) + "|")
    actions = [(action, page) for action in ("click", "fill") for page in FIELDS]
    report_times("Click or fill", ours, peers, actions, each_aim=1, mean_aim=3)
    late = ("seen" if found["late"] else "not seen" for found in (ours, *peers.values()))
    row("A result fetched 300 ms after a click", *late, "", verdict("seen", ours["late"]))
    report_times("Navigate", ours, peers, [("navigate", page) for page in PAGES], each_aim=None, mean_aim=1.5)
    for page in SIZED:
        report_sizes(page, ours, peers)
    cold = {kind: found["cold"] for kind, found in peers.items()}
    compare("Cold start to the first observation", "ms", ours["cold"], cold, 1, Playwright)
    compare("From a warm pool to the first observation", "ms", ours["warm"], cold, 4, AgentBrowser)


def main():
    # By an exception, so that every browser is closed on the way out.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"over {MOST_SECONDS} s; is something else running?"))
    signal.alarm(MOST_SECONDS)
    with running(sys.executable, Path(__file__).resolve().with_name("pages.py")) as server:
        port = int(next(lines(server)))
        os.chdir(Path.home())  # Playwright MCP writes its snapshots where it runs
        report(
            measure(Fumehood, port) | {"warm": from_a_pool(port)},
            {kind: measure(kind, port) for kind in PEERS},
        )


if __name__ == "__main__":
    main()
