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

from browser import rows as browser
from stage import (
    HERE,
    HOST,
    LARGE_BYTES,
    PEER_PYTHON,
    PEERS,
    POOL_SIZE,
    Stage,
    big_project_at,
    median_of,
    median_seconds,
    output,
    running,
    timed_from,
)
from table import Row, figure

from fumehood import Policy, Pool, Sandbox

FUMEHOOD = Path(sys.executable).with_name("fumehood")
REQUESTS, IDLE = 8000, 200


def srt_library(stage, mode, count):
    return ["node", HERE / "srt_library.mjs", mode, stage.srt_settings(inspect=False), str(count)]


def command_line(stage, row):
    def milliseconds(*command):
        return 1000 * median_seconds(lambda: output(*command, "true"), 31)

    ours = milliseconds(FUMEHOOD, "exec", "--allow", HOST, "--")
    peers = {"srt": milliseconds(*stage.srt(inspect=False))}
    others = {"srt, inspecting": milliseconds(*stage.srt(inspect=True))}
    row.compare("CLI: start, run `true`, end", "ms", ours, peers, 2, others=others)


def library(stage, row):
    def life():
        with Sandbox(allow=HOST) as box:
            assert box.exec(["true"]).exit_code == 0

    srt = 1000 * float(output(*srt_library(stage, "life", 31)))
    row.compare(
        "Library: create, run `true`, destroy", "ms", 1000 * median_seconds(life, 101), {"srt": srt}, 4
    )


def landlock_peers():
    found = json.loads(output(PEER_PYTHON, HERE / "landlock_peers.py"))
    return {name: 1000 * seconds for name, seconds in found.items()}


def live_command(stage, row):
    with Sandbox(allow=HOST) as box:
        ours = 1000 * median_seconds(lambda: box.exec(["/bin/true"]), 1001)
    peers = landlock_peers() | {"srt": 1000 * float(output(*srt_library(stage, "command", 31)))}
    row.compare("A command in a live sandbox", "ms", ours, peers, 2, against="nono")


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
        return median_of(lambda: float(run()), 1, 7, 3)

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
        with running(sys.executable, HERE / "bare_relay.py", stage.folder, "8443", port=8443):
            relayed = script.replace("curl -s", f"curl -s --connect-to {HOST}:443::8443")
            seconds["bare relay"] = median(lambda: output("bash", "-c", relayed, env=direct))
    Path("ca.pem").unlink()
    return seconds


def report_rates(row, work, unit, amount, seconds, aims):
    """`aims` is by peer, where None stands for the best."""
    rates = {name: amount / each for name, each in seconds.items()}
    ours = rates.pop("fumehood")
    others = {name: rates.pop(name) for name in ("bare relay", "no sandbox") if name in rates}
    for peer, aim in aims.items():
        row.compare(work, unit, ours, rates, aim, against=peer, others=others, more_is_better=True)


def requests(stage, row):
    curl = f"-Z --parallel-immediate --parallel-max 16 'https://{HOST}/small?[1-{REQUESTS}]'"
    seconds = through_each(stage, timed_script(curl, REQUESTS * 1024), inspect=True)
    report_rates(row, "Inspected HTTPS, 1 KiB, 16 connections", "a second", REQUESTS, seconds, {None: 4})


def downloads(stage, row):
    script, megabytes = timed_script(f"https://{HOST}/large", LARGE_BYTES), LARGE_BYTES / 1e6
    inspected = through_each(stage, script, inspect=True)
    report_rates(row, "Download, inspected", "MB/s", megabytes, inspected, {"mitmproxy": 1, "srt": 4})
    tunnelled = through_each(stage, script, inspect=False)
    report_rates(row, "Download, tunnelled", "MB/s", megabytes, tunnelled, {"srt": 4})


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


def memory(stage, row):
    def each(*command):
        with running(*command) as owner:
            assert owner.stdout.readline() == b"ready\n"
            return tree_pss(owner.pid) / IDLE

    ours = each(sys.executable, HERE / "idle.py", str(IDLE))
    others = f"srt, as a library {figure(each(*srt_library(stage, 'idle', IDLE)))}"
    work = f"PSS of one idle sandbox of {IDLE}, owner included"
    row.line(work, f"{figure(ours)} MiB", "under 6", ours < 6, others=others)


def warm_command(stage, row):
    with Pool(size=POOL_SIZE, allow=HOST) as pool:
        ours = 1000 * timed_from(pool, lambda box: box.exec(["/bin/true"]), 101, rest=0.05)
    work = "From a warm pool to a first command's result; peers cold"
    peers = landlock_peers()
    row.compare(work, "ms", ours, peers, 2, against="sandlock")
    row.compare(work, "ms", ours, peers, 1, against="nono")


def big_project(stage, row):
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
    row.compare("Start over 5,000 sources and 100,000 ignored files", "ms", ours, {"`cp -a`": 1000 * cp}, 0.5)
    ours = 1000 * statistics.median(diffs)
    row.compare("Its diff after one edit", "ms", ours, {"`git status`": 1000 * status}, 0.5)


ROWS = {
    "1": command_line,
    "2": library,
    "3": live_command,
    "4": requests,
    "5": downloads,
    "6": memory,
    "7": browser.actions,
    "8": browser.navigation,
    "9": browser.sizes,
    "10": browser.cold_start,
    "11": warm_command,
    "12": browser.warm_start,
    "13": big_project,
}


def main(numbers):
    if unknown := [each for each in numbers if each not in ROWS]:
        sys.exit(f"there is no row {unknown[0]}; give numbers from 1 to {len(ROWS)}, or none for all")
    with contextlib.ExitStack() as stack:
        stage = Stage(stack)
        Row.heading()
        for number in numbers or ROWS:
            ROWS[number](stage, Row(number))


if __name__ == "__main__":
    main(sys.argv[1:])
