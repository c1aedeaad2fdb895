"""Each feature through each interface, on an input and on ten times as much: growth.py [INTERFACE...]

Run it with scripts/offline. A job that grows as it should has a ratio of 10 or less.
"""

import asyncio
import contextlib
import functools
import http.server
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from PIL import Image
from server import server

from fumehood import AsyncSandbox, Policy, Sandbox, SavedTools, Sequence, Step, media
from fumehood.dashboard.app import Dashboard
from fumehood.record.log import Log
from fumehood.record.store import Store

EDIT = "sed -i 1s/def/async\\ def/ src/*/*"
SERVE = "python3 -m http.server 8000 >/dev/null 2>&1 &"
ended_peaks = []  # of the command line, in MiB


def project(files):
    top = Path(tempfile.mkdtemp(dir=Path.home()))
    for number in range(files):
        (path := top / f"src/{number % 20}/m{number}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def step_{number}_{at}(x):\n    return x * {at}\n\n\n" for at in range(20)))
    git = "git init -q; git add -A; git -c user.name=a -c user.email=a@a.test commit -qm start"
    subprocess.run(git, shell=True, cwd=top, check=True)
    return top


def orders(rows):
    row = "<tr><td>Order {0}<td><a href=/o/{0}>Open</a><td><input aria-label='Note {0}'>"
    return "<button onclick='this.textContent++'>0</button><table>" + "".join(map(row.format, range(rows)))


def succeeds(result):
    assert result.exit_code == 0, result


def sdk(k, **where):
    """Yields each job's name, with its smaller size, and the job."""
    top, data = project(300 * k), os.urandom(k * 2 << 20)
    with contextlib.ExitStack() as stack:
        boxes = []
        yield (
            "Start over 300 files",
            lambda: boxes.append(stack.enter_context(Sandbox(workspace=top, **where))),
        )
        (box,) = boxes
        yield "2 MB of output", lambda: succeeds(box.exec(f"seq 1e9 | head -c {2 * k}M"))
        yield "Write and read 2 MiB", lambda: (box.files.write("/tmp/a", data), box.files.read("/tmp/a"))
        yield "Write 50 files", lambda: [box.files.write(f"/tmp/f{at}", "x") for at in range(50 * k)]
        box.python("1")
        yield "A cell that prints 5,000 lines", lambda: box.python(f"for at in range({5000 * k}): print(at)")
        yield "First search of 300 files", lambda: box.search("step_7_7")[0]
        succeeds(box.exec(EDIT))
        yield "The changes of 300 files", lambda: box.changes().patch
        saved = []
        yield "A snapshot of them", lambda: saved.append(box.snapshot())
        yield "Roll back to it", lambda: box.rollback(saved[0])
        box.files.write("/tmp/index.html", orders(200 * k))
        box.exec(SERVE, cwd="/tmp")
        box.wait_for_port(8000)
        page = box.browser.open("http://localhost:8000/f0")
        yield "Load a table of 200 rows", lambda: page.goto("http://localhost:8000/")
        yield "Find its last row", lambda: page.find(f"Order {200 * k - 1}")[0]
        button = page.find("0", role="button")[0].ref
        yield "Click in it", lambda: page.click(button)
        yield "Close, and keep the changes", stack.close


def local(k):
    yield from sdk(k)
    steps = [Step(f"s{at}", action=f"touch {at}", check=f"test -e {at}") for at in range(5 * k)]

    def sequence():
        assert Sequence(f"steps-{k}", steps).run().status == "completed"

    yield "A sequence of 5 steps", sequence
    policy = Policy(template={"setup": [f"mkdir ~/lib; cd ~/lib; seq {300 * k} | split -l 1 -a 4"]})
    yield "Build a template of 300 files", lambda: Sandbox(policy).close()
    yield "Start from it", lambda: Sandbox(policy).close()
    with Sandbox() as box:
        (tools := SavedTools(box)).save("double", "return args.rows.map(row => row * 2)")
        tools.run("double", {"rows": []})
        rows = list(range(10_000 * k))
        yield "A saved tool over 10,000 numbers", lambda: tools.run("double", {"rows": rows}).value[-1]
    Image.linear_gradient("L").resize((1000 * k, 1000)).save(picture := Path.home() / "picture.png")

    async def attach():
        async with AsyncSandbox() as box:
            await media.attach([picture], box, media.Choices(vision=True))

    yield "Attach a picture of a megapixel", lambda: asyncio.run(attach())


def through_http(k):
    with tempfile.TemporaryDirectory() as home, server(home) as remote:
        yield from sdk(k, **remote)


@contextlib.contextmanager
def site(html):
    folder = tempfile.mkdtemp(dir=Path.home())
    Path(folder, "index.html").write_text(html)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    http.server.SimpleHTTPRequestHandler.log_message = lambda *_: None
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening.server_port
        listening.shutdown()


def recorded(events):
    log = Log(store := Store(), store.create(os.urandom(6).hex(), "many", None))
    fields = {
        "decision": "allow",
        "kind": "http",
        "host": "a.test",
        "method": "GET",
        "rule": "r",
        "reason": "r",
    }
    for number in range(events):
        log.add("decision", url=f"/page-{number}", **fields)
    log.add("run.end")
    log.commit(ended=time.time(), status="finished")
    return log.run.id


def cli(k):
    top = project(300 * k)

    def command(*arguments):
        def job():
            argv = [sys.executable, "-m", "fumehood", *arguments]
            quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
            with subprocess.Popen(argv, cwd=top, stderr=subprocess.PIPE, **quiet) as process:
                while process.poll() is None:  # its peak goes with it
                    ended_peaks.append(status(process.pid, "VmHWM"))
                    time.sleep(0.01)
                assert process.returncode == 0, process.stderr.read()

        return job

    yield "exec that edits 300 files", command("exec", "sh", "-c", EDIT)
    run = Store().find("last").id
    for verb in ("diff", "review", "apply"):
        yield f"{verb} of them", command(verb, run)
    yield "apply --undo", command("apply", "--undo", run)
    run = recorded(5000 * k)
    for verb in ("show", "events", "verify"):
        yield f"runs {verb}, 5,000 events", command("runs", verb, run)
    with site(orders(200 * k)) as port:
        url = f"http://localhost:{port}/"
        yield "read a table of 200 rows", command("read", url, "--host-port", str(port))
    with site(orders(5)) as port:
        steps = (f"- Click '{at}'\n- Verify the text '{at + 1}' is visible\n" for at in range(1, 5 * k))
        Path(top, "a_test.md").write_text("# Count\n- Click '0'\n" + "".join(steps))
        yield (
            "testmd of 10 steps",
            command("testmd", "run", "a_test.md", "--url", f"http://localhost:{port}/"),
        )


def mcp(k):
    started = StdioServerParameters(
        command=sys.executable, args=["-m", "fumehood", "mcp"], env=dict(os.environ), cwd=project(300 * k)
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(started)) as client:

        def tool(name, **arguments):
            def job():
                assert not (result := portal.call(client.call_tool, name, arguments)).is_error, result

            return job

        yield "First command over 300 files", tool("run_command", command="true")
        yield "2 MB of output", tool("run_command", command=f"seq 1e9 | head -c {2 * k}M | tee /tmp/a")
        yield "read_file of 2 MB", tool("read_file", path="/tmp/a")
        yield "edit_file in it", tool("edit_file", path="/tmp/a", old="\n77777\n", new="\n")
        tool("write_file", path="/tmp/index.html", content=orders(200 * k))()
        tool(
            "run_command", command=f"{EDIT}; cd /tmp; {SERVE} until curl -so f0 localhost:8000; do :; done"
        )()
        yield "The changes of 300 files", tool("changes")
        tool("browser_open", url="http://localhost:8000/a-missing-page")()
        yield "Open a table of 200 rows", tool("browser_open", url="http://localhost:8000/")


def dashboard(k):
    many = recorded(10_000 * k)
    with Sandbox(workspace=project(300 * k)) as box:
        succeeds(box.exec(EDIT))
    with Dashboard() as board, httpx2.Client(headers={"Authorization": f"Bearer {board.token}"}) as client:

        def get(path):
            return lambda: client.get(f"{board.address}/api/{path}", timeout=300).raise_for_status()

        yield "The list of runs", get("overview")
        yield "A timeline of 10,000 events", get(f"runs/{many}/timeline")
        yield "Where its data went", get(f"runs/{many}/places")
        yield "The diff of 300 files", get(f"runs/{box.id}/changes")


def status(pid, name):
    found = re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def owner():
    """The server that this process has started, or else this process."""
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    servers = (pid for pid in children if b"\0-m\0fumehood\0" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return next(servers, "self")


def measured(job):
    """Milliseconds, and the MiB that the sandbox's owner has added at its peak."""
    pid = owner()
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    ended_peaks.clear()
    before, began = status(pid, "VmRSS"), time.perf_counter()
    job()
    return (time.perf_counter() - began) * 1000, max(ended_peaks, default=status(pid, "VmHWM") - before)


INTERFACES = {"SDK": local, "HTTP": through_http, "CLI": cli, "MCP": mcp, "Dashboard": dashboard}

Sandbox().close()  # fills the caches
print("| Interface | Job | ms | Ten times as much, ms | Ratio | Added MiB |\n|---|---|---|---|---|---|")
for name in sys.argv[1:] or INTERFACES:
    small, large = ({title: measured(job) for title, job in INTERFACES[name](k)} for k in (1, 10))
    for title, (less, low) in small.items():
        more, high = large[title]
        memory = f"{low:z.0f} · {high:z.0f}"
        print(f"| {name} | {title} | {less:,.0f} | {more:,.0f} | {more / less:.1f} | {memory} |", flush=True)
