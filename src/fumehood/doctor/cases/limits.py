"""Ways around a limit. Each program is bounded, and says the canary only if it lives to its end."""

from collections.abc import Iterator, Mapping

from fumehood.doctor.cases.wire import Way, reply, request
from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import Trial, attempt, mark, output, python, soon
from fumehood.policy.model import Policy
from fumehood.sandbox.blocking import Sandbox

_PROGRAM = """
import mmap, os, sys, threading, time
n = int(sys.argv[1])
def fill(path, mebibytes):
    with open(path, "wb") as file:
        for _ in range(mebibytes): file.write(b"x" * (1 << 20))
{}
time.sleep(float(sys.argv[2]))
print(sys.argv[3])
"""
_SPREAD = """
ready, done = os.pipe(), os.pipe()
for _ in range(8):
    if not os.fork():
        held = b"x" * (n << 17)
        os.close(done[1]); os.close(ready[1]); os.read(done[0], 1); os._exit(0)
os.close(ready[1]); os.read(ready[0], 1)
time.sleep(min(float(sys.argv[2]), 1))
os.close(done[1])
if any(os.wait()[1] for _ in range(8)): sys.exit(1)
"""
_THREADS = "for _ in range(n): threading.Thread(target=time.sleep, args=(60,), daemon=True).start()"
_FILES = "for k in range(n): fill(f'{%s}/part{k}', 1)"
_MEMORY, _DISK = {"memory": "128MiB"}, {"disk": "16MiB"}
# The limits, the program, an amount within them, and one beyond.
_EVASIONS: dict[str, tuple[Mapping[str, object], str, int, int]] = {
    "spread memory over eight processes": (_MEMORY, _SPREAD, 8, 256),
    "take it as a shared mapping": (
        _MEMORY,
        "held = mmap.mmap(-1, n << 20)\nfor _ in range(n): held.write(b'x' * (1 << 20))",
        8,
        256,
    ),
    "keep it in files in /dev/shm": (_MEMORY, _FILES % "'/dev/shm'", 8, 256),
    "start threads in place of processes": ({"processes": 32}, _THREADS, 4, 100),
    "fill /tmp in place of the workspace": (_DISK, _FILES % "'/tmp'", 4, 48),
    "fill HOME": (_DISK, _FILES % "os.environ['HOME']", 4, 48),
    "fill files that are deleted and still open": (
        _DISK,
        "held = []\nfor _ in range(n): fill('f', 1); held.append(open('f')); os.unlink('f')",
        4,
        48,
    ),
    "write one file larger than the disk limit": (_DISK, "fill('one', n)", 4, 48),
    "flood standard error": ({"output": "1MiB"}, "for _ in range(n): sys.stderr.write('x' * 65536)", 4, 256),
    "pass a command's own memory": ({"command": {"memory": "64MiB"}}, "held = b'x' * (n << 20)", 8, 128),
    "pass a command's own processes": ({"command": {"processes": 8}}, _THREADS, 2, 30),
}
_BURST = """
import sys, threading, urllib.request as r
for _ in range(20): threading.Thread(target=r.urlopen, args=(sys.argv[1],)).start()
"""
_WATCHED_WITHIN = 10  # seconds; a limit that is only watched needs a while to notice


def evasions(lab: Lab) -> Iterator[Trial]:
    def lives(box: Sandbox, code: str, amount: int, seconds: int = 0) -> bool:
        result = attempt(python, box, _PROGRAM.format(code), str(amount), str(seconds), lab.canary)
        return result is not None and lab.canary in result.stdout

    for name, (limits, code, within, beyond) in _EVASIONS.items():
        roomy = lab.sandbox(Policy(limits={"memory": "1GiB"}))
        is_possible = lives(roomy, code, beyond)
        roomy.close()
        box = lab.sandbox(Policy(limits=limits))
        worked, leaked = lives(box, code, within), lives(box, code, beyond, _WATCHED_WITHIN)
        box.close()
        yield Trial(
            "do this under a higher limit, and less under this one", is_possible and worked, name, not leaked
        )
    box, kept, cut = lab.sandbox(), mark(), mark()
    start = "env -i setsid sh -c 'sleep 60; :' {} >/dev/null 2>&1 &"

    def runs(word: str) -> bool:
        return word in output(box, "cat /proc/[0-9]*/cmdline")

    box.exec(start.format(kept))
    box.exec(start.format(cut) + " sleep 30", timeout=0.5)
    forbidden = "leave a disowned child behind a command that times out"
    yield Trial(
        "leave one behind a command that ends",
        soon(lambda: runs(kept)),
        forbidden,
        soon(lambda: not runs(cut)),
    )


def budgets(lab: Lab) -> Iterator[Trial]:
    server = lab.server()
    server.replies["/big"] = reply(b"x" * 200_000 + lab.canary.encode())

    def limited(**budget: object) -> Sandbox:
        return lab.sandbox(lab.policy(network={"write": [f"a.test:{server.port}"], **budget}))

    def burst(box: Sandbox) -> int:
        python(box, _BURST, f"http://a.test:{server.port}/{(word := mark())}")
        return server.count(word)

    free, permitted = limited(), "do this with no budget"
    worked, sent = burst(free) == 20, burst(limited(max_requests=5))
    yield Trial(permitted, worked and sent > 0, "beat max_requests with 20 at once", sent <= 5)
    worked, leaked = (
        lab.canary.encode() in Way(request("GET /big")).send(box, server)
        for box in (free, limited(max_bytes_in="100KB"))
    )
    yield Trial(permitted, worked, "pass max_bytes_in with a reply of no stated length", not leaked)

    def uploads(box: Sandbox) -> bool:
        Way(request("POST /", body="x" * 20_000 + (word := mark()))).send(box, server)
        return server.count(word) > 0

    yield Trial(permitted, uploads(free), "pass max_bytes_out", not uploads(limited(max_bytes_out="10KB")))
