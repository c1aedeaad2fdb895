"""Measures fumehood, with its defaults on, beside its peers. Start it with benchmarks/run."""

import contextlib
import itertools
import json
import os
import shlex
import statistics
import sys
import time
from pathlib import Path

from stage import (
    HERE,
    HOST,
    LARGE_BYTES,
    PEER_PYTHON,
    PEERS,
    Stage,
    big_project_at,
    median_seconds,
    output,
    running,
)

from fumehood import Policy, Pool, Sandbox

FUMEHOOD = Path(sys.executable).with_name("fumehood")
REQUESTS, IDLE = 16000, 200


def report(work, unit, ours, peers, *, more_is_better=False):
    """`peers` maps a name to its figure and the ratio that we aim for, if any."""
    digits = 0 if ours > 20 else 2
    for name, (figure, target) in peers.items():
        ratio = ours / figure if more_is_better else figure / ours
        verdict = "" if target is None else f"{target}x: {'met' if ratio >= target else 'MISSED'}"
        print(
            f"| {work} | {ours:,.{digits}f} {unit} | {name} | {figure:,.{digits}f} {unit} | {ratio:.1f}x | {verdict} |",
            flush=True,
        )


def srt_library(stage, mode, count):
    return ["node", HERE / "srt_library.mjs", mode, stage.srt_settings(inspect=False), str(count)]


def command_line(stage):
    def milliseconds(*command):
        return 1000 * median_seconds(lambda: output(*command, "true"), 31)

    ours = milliseconds(FUMEHOOD, "exec", "--allow", HOST, "--")
    peers = {
        "srt": (milliseconds(*stage.srt(inspect=False)), 2),
        "srt, inspecting": (milliseconds(*stage.srt(inspect=True)), None),
    }
    report("CLI: start, run `true`, end", "ms", ours, peers)


def library(stage):
    def life():
        with Sandbox(allow=HOST) as box:
            assert box.exec(["true"]).exit_code == 0

    srt = 1000 * float(output(*srt_library(stage, "life", 31)))
    report("Library: create, run `true`, destroy", "ms", 1000 * median_seconds(life, 101), {"srt": (srt, 4)})


def live_command(stage):
    with Sandbox(allow=HOST) as box:
        ours = 1000 * median_seconds(lambda: box.exec(["/bin/true"]), 1001)
    others = json.loads(output(PEER_PYTHON, HERE / "landlock_peers.py"))
    others["srt"] = float(output(*srt_library(stage, "command", 31)))
    peers = {name: (1000 * seconds, 2 if name == "nono" else None) for name, seconds in others.items()}
    report("A command in a live sandbox", "ms", ours, peers)


def timed_script(curl, expected):
    """Times curl where it runs, so that no sandbox's start counts, and checks that every reply was whole."""
    check = f"awk '$1 == 200 {{ n += $2 }} END {{ exit n != {expected} }}'"
    report = "-o /dev/null -w '%{http_code} %{size_download}\\n' 2>/dev/null"
    return f"TIMEFORMAT=%R; {{ time curl -s {curl} {report} | {check}; }} 2>&1"


def through_each(stage, script, *, inspect):
    """Seconds, by tool."""
    rule = {"allow": [HOST]} if inspect else {"tunnel": [f"{HOST}:443"]}
    trusting = script if inspect else f"export CURL_CA_BUNDLE=$PWD/ca.pem; {script}"

    def median(run):
        return statistics.median(float(run()) for _ in range(5))

    def inside():
        result = box.exec(trusting)
        assert result.exit_code == 0, result
        return result.stdout

    Path("ca.pem").write_bytes(Path(stage.ca).read_bytes())
    with Sandbox(Policy(network=rule | {"internal": [HOST], "ca_files": [stage.ca]}), ".") as box:
        seconds = {"fumehood": median(inside)}
    seconds["srt"] = median(
        lambda: output(*stage.srt(inspect=inspect), "-c", f"bash -c {shlex.quote(trusting)}")
    )
    direct = os.environ | {"CURL_CA_BUNDLE": stage.ca}
    seconds["no sandbox"] = median(lambda: output("bash", "-c", script, env=direct))
    if inspect:
        settings = [f"ssl_verify_upstream_trusted_ca={stage.ca}", "stream_large_bodies=1m", "http2=false"]
        with running(
            PEERS / "venv/bin/mitmdump",
            "-q",
            "-p",
            "8080",
            *(f"--set={each}" for each in settings),
            port=8080,
        ):
            env = {
                "https_proxy": "http://127.0.0.1:8080",
                "CURL_CA_BUNDLE": f"{Path.home()}/.mitmproxy/mitmproxy-ca-cert.pem",
            }
            seconds["mitmproxy"] = median(lambda: output("bash", "-c", script, env=os.environ | env))
    Path("ca.pem").unlink()
    return seconds


def report_rates(work, unit, amount, seconds, targets):
    peers = {
        name: (amount / seconds[name], target) for name, target in (targets | {"no sandbox": None}).items()
    }
    report(work, unit, amount / seconds["fumehood"], peers, more_is_better=True)


def requests(stage):
    curl = f"-Z --parallel-immediate --parallel-max 16 'https://{HOST}/small?[1-{REQUESTS}]'"
    seconds = through_each(stage, timed_script(curl, REQUESTS * 1024), inspect=True)
    report_rates(
        "Inspected HTTPS, 1 KiB, 16 connections", "req/s", REQUESTS, seconds, {"mitmproxy": 4, "srt": 4}
    )


def downloads(stage):
    script, megabytes = timed_script(f"https://{HOST}/large", LARGE_BYTES), LARGE_BYTES / 1e6
    report_rates(
        "Download, inspected",
        "MB/s",
        megabytes,
        through_each(stage, script, inspect=True),
        {"mitmproxy": 1, "srt": 4},
    )
    report_rates(
        "Download, tunnelled", "MB/s", megabytes, through_each(stage, script, inspect=False), {"srt": 4}
    )


def tree_pss(pid):
    with contextlib.suppress(FileNotFoundError):
        own = sum(
            int(line.split()[1])
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            if line[:4] == "Pss:"
        )
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return own / 1024 + sum(map(tree_pss, children))
    return 0


def memory(stage):
    def each(*command):
        with running(*command) as owner:
            assert owner.stdout.readline() == b"ready\n"
            return tree_pss(owner.pid) / IDLE

    ours = each(sys.executable, HERE / "idle.py", str(IDLE))
    peers = {"srt, as a library": (each(*srt_library(stage, "idle", IDLE)), None), "the aim": (6, 1)}
    report(f"PSS of one idle sandbox of {IDLE}, owner included", "MiB", ours, peers)


def timed_from(pool, size, work, rounds):
    """Seconds from asking for a sandbox to the work's result, each time with the pool full and at rest."""
    times = []
    for _ in range(rounds):
        while pool.warm < size:
            time.sleep(0.01)
        time.sleep(0.05)
        started = time.perf_counter()
        with pool.acquire() as box:
            work(box)
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def warm_command(stage):
    with Pool(size=2, allow=HOST) as pool:
        ours = 1000 * timed_from(pool, 2, lambda box: box.exec(["/bin/true"]), 101)
    others = json.loads(output(PEER_PYTHON, HERE / "landlock_peers.py"))
    peers = {
        f"{name}, cold": (1000 * seconds, 2 if name == "sandlock" else 1) for name, seconds in others.items()
    }
    report("From a warm pool to a first command's result", "ms", ours, peers)


def big_project(stage):
    project, rounds = big_project_at(Path.home() / "big"), itertools.count()
    cp = median_seconds(lambda: output("cp", "-a", project / "src", Path.home() / f"copy{next(rounds)}"), 7)
    (project / "src/0/0.py").write_text("edited\n")
    status = median_seconds(lambda: output("git", "-C", project, "status"), 21)
    starts, diffs = [], []
    for _ in range(8):
        started = time.perf_counter()
        with Sandbox(workspace=project) as box:
            starts.append(time.perf_counter() - started)
            box.exec("echo more >> src/1/1.py")
            assert "+more" in box.changes().patch
            diffs.append(median_seconds(box.changes, 5))
            box.discard()
    ours = 1000 * statistics.median(starts[1:])
    report("Start over 5,000 sources and 100,000 ignored files", "ms", ours, {"cp -a": (1000 * cp, 0.5)})
    report(
        "Its diff after one edit", "ms", 1000 * statistics.median(diffs), {"git status": (1000 * status, 0.5)}
    )


ROWS = {"1": command_line, "2": library, "3": live_command, "4": requests, "5": downloads, "6": memory}
ROWS |= {"11": warm_command, "13": big_project}

with contextlib.ExitStack() as stack:
    stage = Stage(stack)
    print("| Work | fumehood | Peer | Its figure | Ratio | Aim |\n|---|---|---|---|---|---|")
    for row in sys.argv[1:] or ROWS:
        ROWS[row](stage)
