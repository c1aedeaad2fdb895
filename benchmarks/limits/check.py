"""Tries each limit's inputs, each in a process of its own with capped memory and CPU time.

check.py [--quick] [WORD...]
"""

import importlib
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from table import Input, Limit, Refusal

from fumehood.errors import FumehoodError
from fumehood.isolation.process import summon
from fumehood.record.home import remove_tree


def _outcome(limit: Limit, make: Input, must: str) -> tuple[bool, str]:
    given, began = make(), time.process_time()
    try:
        limit.attempt(given)
    except (FumehoodError, Refusal) as error:
        is_right = must != "pass" and (must != "refuse" or limit.refusal in str(error))
        said = f"refused: {str(error)[: 60 if is_right else 200]}"
    else:
        is_right, said = must != "refuse", "passed"
    return is_right, f"{time.process_time() - began:5.2f} s  {said}"


def _in_child(limit: Limit, make: Input, must: str, folder: str, told: int) -> None:
    is_right = False
    try:
        os.chdir(folder)
        os.environ["FUMEHOOD_HOME"] = f"{folder}/state"
        if not limit.quick:
            summon.keeper()  # now, so that no sandbox inherits the caps
        resource.setrlimit(resource.RLIMIT_DATA, (limit.memory, limit.memory))
        resource.setrlimit(resource.RLIMIT_CPU, (limit.seconds, limit.seconds))
        signal.alarm(limit.seconds * 30)
        is_right, said = _outcome(limit, make, must)
    except BaseException as error:  # noqa: BLE001
        traceback.clear_frames(error.__traceback__)
        said = f"{error!r:.100} in {traceback.extract_tb(error.__traceback__)[-1].name}"
    finally:
        os.write(told, said.encode())
        os._exit(not is_right)


def tried(limit: Limit, shape: str, make: Input, must: str) -> bool:
    folder = tempfile.mkdtemp()
    with tempfile.TemporaryFile() as told:
        if not (child := os.fork()):
            _in_child(limit, make, must, folder, told.fileno())
        _, status, usage = os.wait4(child, 0)
        said = os.pread(told.fileno(), 1000, 0).decode() or f"ended by signal {status & 127}"
    remove_tree(Path(folder))
    name = f"{limit.name}: {shape}"
    print(f"{'FAILED' if status else 'ok':6} {name:64} {usage.ru_maxrss >> 10:4} MiB {said}", flush=True)
    return not status


def main(words: list[str]) -> int:
    only_quick, words = "--quick" in words, [each for each in words if each != "--quick"]
    results = []
    tables = ["parsers"] if only_quick else ["parsers", "live", "features"]
    for limit in (limit for table in tables for limit in importlib.import_module(table).LIMITS):
        inputs = [("just under", limit.under, "pass")] + [("far over", limit.over, "refuse")] * bool(
            limit.over
        )
        inputs += [(shape, make, "either") for shape, make in limit.awkward.items() if not only_quick]
        for each in inputs if limit.quick or not only_quick else ():
            if not words or any(word in f"{limit.name}: {each[0]}" for word in words):
                results.append(tried(limit, *each))
    print(f"{sum(results)} of {len(results)} inputs were handled")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
