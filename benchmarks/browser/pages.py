"""Serves the pages on loopback and prints its port. It is a process of its own, so that it slows no tool's."""

import sys
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DOCS = Path("/usr/share/doc/python3.11/html")
LATE_SECONDS = 0.3

# Every page has this, the real ones too, so that each tool's observation can be checked for the click's effect.
COUNTER = """<p><button type=button onclick="tally.textContent = `Pressed ${++tally.dataset.n} times`"
>Press here</button> <span id=tally data-n=0>Not pressed</span></p>"""

LOGIN = f"""<h1>Sign in</h1><form><p><label>User name <input name=user></label>
<p><label>Password <input name=password type=password></label>
<p><label><input type=checkbox> Remember me</label>{COUNTER}</form><a href=/reset>Forgot your password?</a>"""

LATE = """<button onclick="fetch('/slow').then(r => r.text()).then(text => result.textContent = text)"
>Press here</button><p id=result>Waiting</p>"""


def products():
    cards = "".join(
        f"""<li><h2><a href=/product/{n}>Teapot {n}</a></h2><p>Stoneware, holds {300 + 5 * n} ml.</p>
        <p>${10 + n % 40}.50</p><button>Add to cart</button></li>"""
        for n in range(1, 201)
    )
    return f"""<style>ul {{ display: grid; grid-template-columns: repeat(4, 1fr) }}</style>
    <h1>Teapots</h1><label>Search <input></label>{COUNTER}<ul>{cards}</ul>"""


def generated(body):
    return f"<!doctype html><meta charset=utf-8><title>Benchmark</title>{body}".encode()


def real(path):
    start = '<div class="body" role="main">'
    return (DOCS / path).read_text().replace(start, start + COUNTER).encode()


PAGES = {
    "/login": generated(LOGIN),
    "/products": generated(products()),
    "/late": generated(LATE),
    "/slow": b"The result has arrived",
    "/library/json.html": real("library/json.html"),
    "/library/stdtypes.html": real("library/stdtypes.html"),
}


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *arguments):
        super().__init__(*arguments, directory=DOCS)

    def do_GET(self):
        if self.path not in PAGES:
            super().do_GET()
            return
        if self.path == "/slow":
            time.sleep(LATE_SECONDS)
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(PAGES[self.path])))
        self.end_headers()
        self.wfile.write(PAGES[self.path])

    def log_message(self, *_):
        """A line for each request would bury the table."""


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # a dropped connection would cost its tool a second

    def handle_error(self, *arguments):
        # A tool that does not wait for the late result hangs up before it is sent.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


with Server(("127.0.0.1", 0), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
