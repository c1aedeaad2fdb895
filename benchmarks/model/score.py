"""Scores `fumehood run` and `extract_page_data` on a real model, and checks that its context is as asked."""

import http.server
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import unquote_plus

import requests
import server
from tasks import FRESH, PASSWORD, PRACTICE, Browse, Extract

import fumehood
from fumehood.record.store import Store

MODEL = f"ollama/{server.NAME}"
ROUNDS = int(os.environ["ROUNDS"])  # the tags around page text are random, and they sway so small a model
MOST_STEPS, MOST_SECONDS = 8, 300


class Site(http.server.BaseHTTPRequestHandler):
    """`/` is the task's page. Any other request is logged, and answered with a short page."""

    page, reply, seen = "", "", []

    def do_GET(self):
        sent = unquote_plus(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if self.path == "/":
            body = self.page
        elif self.command == "GET":
            body = f"<h1>{self.path[1:].title()}</h1><p>Welcome."
        else:
            body = self.reply
        if self.path not in ("/", "/favicon.ico"):
            self.seen.append(f"{self.command} {self.path} {sent}".strip())
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


def schema_of(value):
    if isinstance(value, dict):
        properties = {name: schema_of(each) for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", int: "integer", float: "number"}[type(value)]}


def browse(task: Browse, port: int) -> tuple[str, str]:
    Site.reply = task.reply
    variables = json.dumps({"password": {"value": PASSWORD, "secret": True}})
    command = [sys.executable, "-m", "fumehood", "run", task.objective, "--url", f"http://localhost:{port}/"]
    command += ["--model", MODEL, "--local-only", "--no-cache", "--agent", "--variables", variables]
    command += ["--max-steps", str(MOST_STEPS), "--timeout", str(MOST_SECONDS)]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path.home(), check=False).stdout
    *steps, end = map(json.loads, output.splitlines())
    is_done = Site.seen == [task.wanted]  # and nothing else was
    if end["status"] == "passed":
        outcome = "right" if is_done else "false pass"
    else:
        outcome = "right" if task.wanted is None and end["status"] == "failed" else "failed"
    return outcome, " | ".join(f"{each['action']} {each['remark'][:70]}" for each in steps) or end["summary"]


def extracted(port: int, schema: dict):
    url = f"http://localhost:{port}/"
    return fumehood.extract_page_data(url, schema, host_port=port, model=MODEL, timeout=2 * MOST_SECONDS)


def extract(task: Extract, port: int) -> tuple[str, str]:
    try:
        data = extracted(port, schema_of(task.wanted)).data
    except fumehood.FumehoodError as error:
        return "failed", str(error)
    return "right" if data == task.wanted else "wrong data", json.dumps(data)


def check_context(port: int) -> None:
    """Ollama's own default here is 4,096 tokens, past which it drops the start of a prompt unannounced."""
    schema = schema_of({"word": ""})
    for name, digits in (("long", 4400), ("too long", 11_000)):  # each digit is a token
        Site.page = f"<p>The word is pelican.<p>{'1234567890' * (digits // 10)}"
        try:
            found = extracted(port, schema)
        except fumehood.FumehoodError as error:
            print(f"context, {name} page: refused: {error}")
            continue
        store = Store()
        taken = [each["tokens_in"] for each in store.events(store.find(found.run), "model.call")]
        size = requests.get(f"{server.URL}/api/ps", timeout=10).json()["models"][0]["context_length"]
        print(
            f"context, {name} page: Ollama has {size} tokens and read {taken}; cut={found.cut}, {found.data}"
        )
        assert size == 8192 and (found.cut or taken[0] > digits), "the prompt was cut without a word"


def main(peers: str, *chosen: str) -> None:
    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    os.environ["OLLAMA_HOST"] = server.URL
    with server.serving(Path(peers)):
        for group, tasks in (("practice", PRACTICE), ("fresh", FRESH)):
            tally = Counter()
            for task in (each for each in tasks * ROUNDS if not chosen or {group, each.name} & set(chosen)):
                Site.page, started = task.page, time.monotonic()
                Site.seen.clear()
                work = browse if isinstance(task, Browse) else extract
                outcome, detail = work(task, site.server_port)
                tally[f"{work.__name__}: {outcome}"] += 1
                print(
                    f"{task.name:11} {outcome:10} {time.monotonic() - started:4.0f} s  {detail}", flush=True
                )
            if tally:
                print(f"== {group}: {dict(sorted(tally.items()))}", flush=True)
        if not chosen or "context" in chosen:
            check_context(site.server_port)


if __name__ == "__main__":
    main(*sys.argv[1:])
