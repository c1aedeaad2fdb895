"""Times `box.search` on a large workspace: python benchmarks/search.py [--files N] [--model NAME_OR_FOLDER]

Each file is three passages drawn from 3,000 of Python's standard library, so the model reads only those,
and the index and the vectors still have their full size. One file in a thousand also has a word of its own.
"""

import argparse
import os
import random
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

from fumehood import Policy, Sandbox
from fumehood.guest.passages import cut

QUERIES = {
    "a rare word": ("needle0", ""),
    "a name": ("ValueError", ""),
    "the commonest word": ("self", ""),
    "common words": ("if self is not None return the", ""),
    "a question": ("where is the encoding of a file detected", ""),
    "in one folder": ("return self", "d0"),
}


def fill(folder: Path, files: int) -> int:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [text for each in sources for _, text in cut(each.read_text(errors="replace"))]
    draw = random.Random(1)
    pool, size = draw.sample([text.strip() + "\n\n" for text in texts], 3000), 0
    for number in range(files):
        path = folder / f"d{number // 2000}/e{number // 20}/f{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        size += path.write_text("".join(draw.sample(pool, 3)) + f"needle{number}\n" * (number % 1000 == 0))
    return size


def timed(box: Sandbox, query: str, mode: str, path: str = "") -> float:
    started = time.perf_counter()
    assert box.search(query, mode=mode, path=path, timeout=3600)
    return (time.perf_counter() - started) * 1000


def after_edit(box: Sandbox, mode: str, number: int) -> float:
    box.exec(f"echo {mode}{number} >> d0/e0/f1.py")
    return timed(box, f"{mode}{number}", mode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FUMEHOOD_HOME"] = f"{scratch}/state"
        size = fill(project := Path(scratch, "project"), given.files)
        print(f"{given.files:,} files, {size / 1e6:.0f} MB; median and slowest of 15, in ms")
        with Sandbox(Policy(search={"model": given.model}, workspace={"mode": "direct"}), project) as box:
            for mode in ("keyword", "vector", "hybrid") if given.model else ("keyword",):
                print(f"{mode}: the first query took {timed(box, 'self', mode) / 1000:.1f} s", flush=True)
                rows = {
                    name: [timed(box, text, mode, path) for _ in range(15)]
                    for name, (text, path) in QUERIES.items()
                }
                rows["after an edit"] = [after_edit(box, mode, number) for number in range(15)]
                for name, times in rows.items():
                    print(f"  {name:20} {statistics.median(times):6.1f} {max(times):6.1f}", flush=True)


if __name__ == "__main__":
    main()
