"""One sandbox floods, while a neighbour with the same owner, and so the same gateway loop and record, works."""

import contextlib
import threading
import time

from ground import MIB, PATIENCE, Site, descriptors, faults_of_store, forget_peak, memory

from fumehood import FumehoodError, LimitError, Sandbox
from fumehood.record import recorder
from fumehood.record.store import Store

LONGEST_WAIT = 5  # seconds, for a neighbour's command and write
MOST_DESCRIPTORS = 2 * 1024 + 64

CONNECTIONS = """
import resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
place, held = (socket.gethostbyname("a.test"), int(sys.argv[2])), []
for number in range(int(sys.argv[1])):
    held.append(sock := socket.socket())
    sock.setblocking(False)
    sock.connect_ex(place)
    try:
        sock.send(b"GET / HTTP/1.1\\r\\nHost: a.test\\r\\nUnfinished: " + b"x" * 30_000)
    except OSError:
        pass
    if len(held) == 5000:
        time.sleep(1)
        while held:
            held.pop().close()
print(number + 1)
"""
NAMES = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def ask(first):
    return sum(bool(socket.gethostbyname(f"{n}.{'x' * 60}.test")) for n in range(first, int(sys.argv[1]), 16))
print(sum(ThreadPoolExecutor(16).map(ask, range(16))))
"""
APPROVALS = """
import asyncio, sys
port, body = int(sys.argv[2]), b"x" * (1 << 20)
head = b"POST /flood HTTP/1.1\\r\\nHost: a.test:%d\\r\\nContent-Length: %d\\r\\n\\r\\n" % (port, len(body))
async def ask(count):
    refused = 0
    for _ in range(count):
        try:
            reader, writer = await asyncio.open_connection("a.test", port)
            writer.write(head + body)
            refused += b" 403 " in await reader.readline()
            writer.transport.abort()
        except ConnectionError:
            refused += 1
    return refused
async def main():
    print(sum(await asyncio.gather(*(ask(int(sys.argv[1]) // 500) for _ in range(500)))))
asyncio.run(main())
"""
RECORD = """
import socket, threading
def flood():
    while True:
        with socket.create_connection(place) as sock:
            sock.sendall(b"GET /%s HTTP/1.1\\r\\nHost: b.test\\r\\n\\r\\n" % (b"x" * 2048))
            sock.recv(1 << 16)
place = socket.gethostbyname("b.test"), 80
for _ in range(16):
    threading.Thread(target=flood).start()
"""


@contextlib.contextmanager
def beside_a_neighbour(case, most_memory, **options):
    site, waits, failures, over, peak = Site(), [], [], threading.Event(), [0]

    def work():
        started = time.monotonic()
        try:
            result = neighbour.exec(["curl", "-sS", "-d", "x", f"{site.url}/neighbour"], timeout=PATIENCE)
            failures.extend([result.stderr + result.message] * (result.stdout != "/neighbour"))
        except FumehoodError as error:
            failures.append(str(error))
        waits.append(time.monotonic() - started)
        peak[0] = max(peak[0], descriptors())

    def keep_working():
        while not over.wait(0.05):
            work()

    with Sandbox(site.policy()) as neighbour:
        work()
        before, own, thread = descriptors(), forget_peak(), threading.Thread(target=keep_working)
        thread.start()
        try:
            with Sandbox(site.policy(**options.pop("policy", {})), **options) as box:
                yield box, site
        finally:
            over.set()
            thread.join()
        work()
    grown = memory("VmHWM") - own
    case.none(failures, f"of the neighbour's {len(waits):,} commands, each with a write, failed")
    case.check(
        max(waits) < LONGEST_WAIT,
        f"the slowest took {max(waits):.2f} s, and the median {sorted(waits)[len(waits) // 2]:.3f}",
    )
    case.check(grown < most_memory, f"the owner's memory grew by at most {grown:.0f} MiB")
    case.check(peak[0] - before < MOST_DESCRIPTORS, f"and its descriptors by {peak[0] - before:,}")
    case.none(faults_of_store(), "faults in the store")


def python(box, code, *arguments):
    result = box.exec(["python3", "-c", code, *map(str, arguments)])
    print(result.stderr[-1000:], end="")
    return int(result.stdout or 0)


def output(case):
    """The first command's output is kept, as bytes and as text; the second's is read and dropped."""
    most = case.scaled(4096)
    with beside_a_neighbour(case, 3 * 256, policy={"limits": {"output": f"{256 + most}MiB"}}) as (box, _):
        result = box.exec("yes")
        case.check(result.limit == "output", f"a command was ended at {len(result.stdout_bytes) // MIB} MiB")
        process = box.spawn("yes", keep_output=False)
        size = sum(map(len, iter(process.stdout.read, b"")))
        case.check(
            process.wait().limit == "output" and not box.is_open,
            f"the sandbox was, {size // MIB:,} MiB later",
        )


def connections(case):
    with beside_a_neighbour(case, 256) as (box, site):
        count = max(case.scaled(100_000), 5000)
        made = python(box, CONNECTIONS, count, site.server_port)
        case.all_of(made, count, "connections were tried, 5,000 at a time, each with an unfinished request")


def names(case):
    with beside_a_neighbour(case, 64) as (box, _):
        count = case.scaled(70_000)  # more than the gateway has addresses for
        case.all_of(python(box, NAMES, count), count, "different names were answered")


def approvals(case):
    shown, count = [], case.scaled(10) * 500
    asking = {"supervised": True, "approver": lambda approval: shown.append(approval.id) or "later"}
    with beside_a_neighbour(case, 512, policy={"approvals": {"wait": "3s"}}, **asking) as (box, site):
        started = time.monotonic()
        case.all_of(
            python(box, APPROVALS, count, site.server_port),
            count,
            "writes of 1 MiB, 500 at a time, were refused",
        )
        case.none([path for path in site.writes if path == "/flood"], "arrived")
        case.check(
            0 < len(shown) <= 33 * ((time.monotonic() - started) // 60 + 1), f"{len(shown)} were shown"
        )


def record(case):
    """With refused requests, and commands of 1 MiB. The neighbour also works while it is verified and removed."""
    recorder.MOST_BYTES, store = case.scaled(recorder.MOST_BYTES), Store()
    with beside_a_neighbour(case, 128) as (box, _):
        refused = box.spawn(["python3", "-c", RECORD])
        with contextlib.suppress(LimitError):
            for _ in range(2 * recorder.MOST_BYTES // MIB):
                box.exec(["true", *["x" * (64 << 10)] * 16])
        result = refused.kill()
        box.close()
        run = store.find(box.id)
        case.check(
            result.limit == "record", f"it was ended at {run.events:,} events and {run.size // MIB:,} MiB"
        )
        case.check(store.verify(run) is None, "its record verifies")
        store.remove(run)
