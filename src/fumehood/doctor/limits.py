"""Trials of each limit: a command that stays within it, and a bounded one that does not."""

import time
from collections.abc import Iterator

from fumehood.doctor.checks import enforcement
from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import Trial, output, python, works
from fumehood.policy.model import Policy

_ALLOCATE = """
import sys, time
held = []
for count in range(1, int(sys.argv[1]) + 1):
    held.append(b"x" * (1 << 20))
    print(count, flush=True)
time.sleep(float(sys.argv[2]))
"""
_FORK = "for n in $(seq {}); do sleep {} & done; wait"
_FILL = "for n in $(seq {}); do head -c 4M /dev/zero > part$n || exit; done"
_SPIN = """
import os, time
os.fork()
end = time.monotonic() + 0.6
while time.monotonic() < end: pass
print(time.process_time())
try: os.wait()
except OSError: pass
"""


def _cpus_used(lab: Lab) -> float:
    box = lab.sandbox(Policy(limits={"cpus": 1}))
    if lab.isolation == "process":
        return sum(map(float, python(box, _SPIN).stdout.split())) / 0.6
    # Another kernel also counts the time that the host has kept from it, so the host is asked.
    meter = box._core._session.machine.usage
    started, before = time.monotonic(), meter().cpu_seconds
    python(box, _SPIN)
    return (meter().cpu_seconds - before) / (time.monotonic() - started)


def limits(lab: Lab) -> Iterator[Trial]:
    how = enforcement(lab)[1]
    box = lab.sandbox(
        Policy(limits={"memory": "128MiB", "processes": 32, "disk": "64MiB", "command": {"output": "1MiB"}})
    )

    fits, over = python(box, _ALLOCATE, "64", "0"), python(box, _ALLOCATE, "512", "5")
    note = f"{how['memory']}; it got {(over.stdout.split() or ['0'])[-1]}MiB"
    yield Trial("use 64MiB of 128MiB", fits.exit_code == 0, "use 512MiB", over.limit == "memory", note)
    worked, over = works(box, _FORK.format(8, 0.1)), box.exec(_FORK.format(100, 5))
    yield Trial("run 8 processes of 32", worked, "run 100", over.limit == "processes", how["processes"])
    worked, over = works(box, _FILL.format(8)), box.exec(_FILL.format(128) + "; sleep 5")
    note = f"watched; it wrote {output(box, 'du -sm . | cut -f1; rm part*').strip()}MiB"
    yield Trial("write 32MiB of 64MiB", worked, "write 512MiB", over.limit == "disk", note)
    worked, over = works(box, "head -c 512K /dev/zero"), box.exec("head -c 64M /dev/zero")
    yield Trial("print 512KiB of 1MiB", worked, "print 64MiB", over.limit == "output", "enforced")
    fits, over = box.exec("sleep 0.05", timeout=5), box.exec("sleep 5", timeout=0.1)
    yield Trial(
        "finish within a command's time", fits.exit_code == 0, "run past it", over.timed_out, "enforced"
    )

    box = lab.sandbox(timeout=1)
    worked, over = works(box, "true"), box.exec("sleep 10")
    yield Trial(
        "work within the sandbox's time",
        worked,
        "run past it",
        over.timed_out and not box.is_open,
        "enforced",
    )
    spent = _cpus_used(lab)
    yield Trial(
        "use the one CPU allowed", spent > 0, "use two", spent < 1.4, f"{how['cpus']}; it got {spent:.1f}"
    )
    most = (
        "3s" if lab.isolation == "vm" else "0.5s"
    )  # under emulation, a shell's start takes that half second
    box = lab.sandbox(Policy(limits={"cpu_time": most}))
    worked, over = works(box, "sleep 0.1"), box.exec("while :; do :; done", timeout=20)
    yield Trial(
        f"idle within {most} of CPU time", worked, "spin past it", over.limit == "cpu_time", "watched"
    )
