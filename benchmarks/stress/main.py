"""Runs each case in process and mount namespaces of its own, under a cap on memory, processes and time."""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "alive": "crowds",
    "churn": "crowds",
    "browsers": "crowds",
    "download": "crowds",
    "kills": "kills",
    "full_disk": "full_disk",
    **dict.fromkeys(("output", "connections", "names", "approvals", "record"), "floods"),
}
MOST_MEMORY, MOST_PROCESSES, MOST_SECONDS = 12 << 30, 12_000, 3000
# The shell is the first process, and reaps orphans. Its end is the end of all that a case has left.
APART = ["unshare", "--pid", "--kill-child", "--mount-proc", "bash", "-c", '"$@"; exit $?', "-"]


def inside(name, scale, *entrances):
    for entrance in entrances:
        Path(entrance).write_text("0")
    from ground import Case

    case = Case(float(scale), [Path(entrance).parent for entrance in entrances])
    getattr(importlib.import_module(CASES[name]), name)(case)
    sys.exit(bool(case.misses))


def capped(name, scale):
    from fumehood.isolation.backend import Resources
    from fumehood.isolation.process import cgroups, summon
    from fumehood.record.home import remove_tree

    cap = cgroups.Cgroups(
        cgroups.find_parents(summon.keeper()[0]), Resources(MOST_MEMORY, MOST_PROCESSES, None, 0)
    )
    home = Path(tempfile.mkdtemp(prefix="fumehood-stress-"))
    try:
        if cap.folders.keys() != {"memory", "pids"}:
            sys.exit("no cgroup can be made here, and without a cap the cases could harm this machine")
        command = [*APART, sys.executable, __file__, "--inside", name, str(scale), *cap.entrances]
        environment = os.environ | {"HOME": str(home), "FUMEHOOD_HOME": str(home / "state")}
        return not subprocess.run(command, env=environment, cwd=home, timeout=MOST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"  MISS  it did not end within {MOST_SECONDS} s")
        return False
    finally:
        for _ in range(100):
            for folder in cap.folders.values():
                subprocess.run(["find", folder, "-type", "d", "-delete"], capture_output=True)
            if cap.remove():
                break
            time.sleep(0.2)
        remove_tree(home)


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/stress/run")
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the full size")
    arguments, missed = parser.parse_args(), []
    if not 0 < arguments.scale <= 1:
        parser.error("--scale is above 0 and at most 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("ended"))  # so that the cap is removed
    for name in arguments.cases or CASES:
        print(name, flush=True)
        started = time.monotonic()
        if not capped(name, arguments.scale):
            missed.append(name)
        print(
            f"        {time.monotonic() - started:.0f} s, at a load of {os.getloadavg()[0]:.0f}", flush=True
        )
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    inside(*sys.argv[2:]) if sys.argv[1:2] == ["--inside"] else main()
