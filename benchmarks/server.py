"""The same calls on a local sandbox and through `fumehood serve` on loopback. An argument scales the rounds."""

import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time

from fumehood import Sandbox

SMALL, LARGE = os.urandom(4 << 10), os.urandom(20 << 20)
PAGE = "<h1>Orders</h1><button onclick='this.textContent++'>0</button>" + "<p>An order</p>" * 200
ADDRESS = "http://localhost:8000/page.html"


@contextlib.contextmanager
def server(home):
    token = secrets.token_hex(16)
    with subprocess.Popen(
        [sys.executable, "-m", "fumehood", "serve", "--port", "0"],
        env=os.environ | {"FUMEHOOD_HOME": home, "FUMEHOOD_TOKEN": token},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield {"server": re.search(r"serving on (\S+);", process.stderr.readline())[1], "token": token}
        finally:
            process.terminate()


def calls(box, options):
    def whole_life():
        with Sandbox(**options) as fresh:
            fresh.exec(["true"])

    box.files.write("page.html", PAGE)
    box.spawn("python3 -m http.server 8000")
    box.wait_for_port(8000)
    page = box.browser.open(ADDRESS)
    button = page.find("0", role="button")[0].ref
    return {
        "start, a command, close": (whole_life, 50),
        "exec true": (lambda: box.exec(["true"]), 500),
        "exec, 10 MB of output": (lambda: box.exec("yes | head -c 10000000"), 10),
        "write 4 KiB": (lambda: box.files.write("small", SMALL), 500),
        "read 4 KiB": (lambda: box.files.read("small"), 500),
        "write 20 MiB": (lambda: box.files.write("large", LARGE), 10),
        "read 20 MiB": (lambda: box.files.read("large"), 10),
        "click": (lambda: page.click(button), 50),
        "load and observe a page": (lambda: (page.goto(ADDRESS), page.observe()), 30),
    }


def milliseconds(call):
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


def main(scale=1):
    with tempfile.TemporaryDirectory() as folder, server(f"{folder}/server") as remote:
        os.environ["FUMEHOOD_HOME"] = f"{folder}/client"
        with Sandbox() as near, Sandbox(**remote) as far:
            local, served = calls(near, {}), calls(far, remote)
            print("| Median, ms | Local | Through the server |\n|---|---|---|")
            for title, (_, rounds) in local.items():
                both = local[title][0], served[title][0]
                # In turns, so that both meet the same load. The first round warms up.
                times = [list(map(milliseconds, both)) for _ in range(max(round(rounds * scale), 1) + 1)][1:]
                here, there = map(statistics.median, zip(*times, strict=True))
                print(f"| {title} | {here:.1f} | {there:.1f} |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
