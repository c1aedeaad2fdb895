"""nono and sandlock, on the peers' interpreter. Each confines one command at a time."""

import json
import os
import statistics
import time

import nono_py
import sandlock

READABLE = ["/usr", "/lib", "/lib64", "/bin", "/etc"]


def nono():
    capabilities = nono_py.CapabilitySet()
    for path in READABLE:
        capabilities.allow_path(path, nono_py.AccessMode.READ)
    capabilities.allow_path(os.getcwd(), nono_py.AccessMode.READ_WRITE)
    capabilities.block_network()
    return nono_py.sandboxed_exec(capabilities, ["/bin/true"], cwd=os.getcwd()).exit_code == 0


def lock():
    return sandlock.Sandbox(fs_readable=READABLE, fs_writable=[os.getcwd()]).run(["/bin/true"]).success


def timed(run):
    started = time.perf_counter()
    assert run()
    return time.perf_counter() - started


print(
    json.dumps(
        {
            name: statistics.median(timed(run) for _ in range(200))
            for name, run in (("nono", nono), ("sandlock", lock))
        }
    )
)
