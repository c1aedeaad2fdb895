"""What each tier costs, as the rows of the table in docs/tiers.md. Usage: tiers.py [ROUNDS] [TIER...]"""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from fumehood import Sandbox
from fumehood.isolation.process.summon import PYTHON
from fumehood.record.home import state_home

FILES = (
    "import pathlib\nfor n in range(2000): p = pathlib.Path(str(n)); p.write_text('x' * 1000); p.read_text()"
)
LOOP = "sum(n * n for n in range(5_000_000))"


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1000, result


def run(box: Sandbox, *argv: str) -> Sandbox:
    result = box.exec(argv, timeout=900)
    assert result.exit_code == 0, result
    return box


def mebibytes(box: Sandbox) -> float:
    """The proportional set sizes of all its processes on the host."""
    waiting, total = (state_home() / "live" / box.id / "handles").read_text().split()[::2], 0
    while waiting:
        process = Path("/proc", waiting.pop())
        total += sum(int(line.split()[1]) for line in (process / "smaps_rollup").open() if line[:4] == "Pss:")
        for children in process.glob("task/*/children"):
            waiting += children.read_text().split()
    return total / 1024


def one_round(tier: str) -> Iterator[tuple[str, float]]:
    took, box = timed(lambda: run(Sandbox(isolation=tier), "true"))
    with box:
        yield "Start and first command, ms", took
        yield "Memory when idle, MiB", mebibytes(box)
        yield (
            "A further command, ms",
            statistics.median(timed(lambda: run(box, "true"))[0] for _ in range(20)),
        )
        if tier != "process":
            box.python("x = 41")
            yield "Pause, ms", timed(box.pause)[0]
            yield "Resume, ms", timed(box.resume)[0]
            took, fork = timed(box.fork)
            with fork:
                assert fork.python("x").text == "41"
            yield "Fork, ms", took
        yield "Writing and reading 2,000 small files, ms", timed(lambda: run(box, PYTHON, "-c", FILES))[0]
        yield "A loop in Python, ms", timed(lambda: run(box, PYTHON, "-c", LOOP))[0]
        box.spawn([PYTHON, "-m", "http.server", "--directory", "/tmp", "8000"])
        box.wait_for_port(8000, timeout=300)
        yield (
            "The browser's first page, ms",
            timed(lambda: box.browser.open("http://localhost:8000").observe())[0],
        )


def main() -> None:
    rounds, tiers = int((sys.argv[1:] or ["5"])[0]), sys.argv[2:] or ["process", "gvisor", "vm"]
    seen: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for tier in tiers:
        with Sandbox(isolation=tier) as box:  # fills the caches
            run(box, "true")
        for _ in range(rounds):
            for name, value in one_round(tier):
                seen[name][tier].append(value)
    print(f"| Median of {rounds} | {' | '.join(tiers)} |\n|---|{'---|' * len(tiers)}")
    for name, values in seen.items():
        cells = (f"{statistics.median(values[tier]):,.1f}" if values[tier] else "" for tier in tiers)
        print(f"| {name} | {' | '.join(cells)} |")


with tempfile.TemporaryDirectory() as home:
    os.environ["FUMEHOOD_HOME"] = home
    main()
