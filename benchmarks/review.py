"""Times the quick checks and the full review, and what the watch for planted credentials costs."""

import os
import sysconfig
import tempfile
import timeit
from pathlib import Path

from fumehood import Policy, Review, Sandbox
from fumehood.gateway.planted import WATCHED_BYTES, Planted

LIBRARY = sysconfig.get_path("stdlib")
CHANGES = {
    "one file": "echo 'a = 1' > a.py",
    "the top of Python's library": f"cp {LIBRARY}/*.py .",
    "5,000 small files": "for n in $(seq 5000); do echo $n > $n.txt; done",
}


def show(name, work, *arguments, number=1):
    best = min(timeit.repeat(lambda: work(*arguments), number=number, repeat=7)) / number
    print(f"{name:50} {best * 1000:9.3f} ms")


def start(plant):
    with Sandbox(Policy(review={"plant": plant})) as box:
        box.exec("true")


with tempfile.TemporaryDirectory() as folder:
    os.environ["FUMEHOOD_HOME"] = f"{folder}/state"
    Path(project := f"{folder}/project").mkdir()
    for name, command in CHANGES.items():
        with Sandbox(workspace=project) as box:
            box.exec(command)
        show(f"quick checks, {name}", Review(box.id).report)
        show(f"with the static scan, {name}", Review(box.id).run)
    for size in (300, WATCHED_BYTES):
        show(f"watching a request of {size:,} bytes", Planted(b"").is_in, os.urandom(size), number=100)
    for plant in (True, False):
        show(f"a sandbox's life, plant = {plant}", start, plant, number=5)
