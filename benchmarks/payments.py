"""Runs examples/payment.py against a loopback payment service that misbehaves, and counts what came of it.

Each owner is a process of its own, and a kill is SIGKILL. The counts are from the service's ledger.
With --short, a few cases of each kind. Exits with 1 if a payment was made twice or an outcome was wrong.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from fumehood import Policy, Sandbox

DELAY, PATIENCE = 0.3, 1  # seconds: a late payment arrives within the time that the probe is given
FAULTS = ("lost reply", "lost request", "504 after paying", "late arrival", "slow settlement")
KILLS = ("killed before it is booked", "killed after it is booked")
DEAD_ENDS = ("never settles", "lost reply, and no status", "declined")
TRANSITIONS = 15  # five for each step; a refund takes the place of the last step


class Case(NamedTuple):
    kind: str
    keyed: bool  # whether the service honours idempotency keys
    fault: str = ""
    kill_at: int = 0  # a transition
    refund: bool = False  # the fault strikes the refund


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://pay.test:{self.server_port}"
        self.ledger = defaultdict(list)  # by book and order: when each entry settles, its key, and its amount
        self.cases, self.struck, self.owner = {}, set(), None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def book(self, place, key, cents, delay=0):
        if not (key and self.cases[place[1]].keyed and any(key == each[1] for each in self.ledger[place])):
            self.ledger[place].append((time.monotonic() + delay, key, cents))

    def fault_at(self, book, order):
        case = self.cases[order]
        return case.fault if (book == "refunds") == case.refund else ""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, text=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        service, (book, order, *asked) = self.server, self.path.split("/")[1:]
        entries, fault = service.ledger[book, order], service.fault_at(book, order)
        if book == "stock":
            self.answer(409 if service.cases[order].refund else 200)
        elif asked == ["amount"]:
            self.answer(200, str(sum(each[2] for each in entries)))
        elif fault == "lost reply, and no status":
            self.answer(503)
        elif not entries:
            self.answer(200, "rejected" if fault == "declined" else "absent")
        else:
            self.answer(200, "settled" if entries[0][0] <= time.monotonic() else "pending")

    def do_POST(self):
        service, place = self.server, tuple(self.path.split("/")[1:])
        cents = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["cents"]
        fault = service.fault_at(*place) * (place[1] not in service.struck)
        entry = place, self.headers["Idempotency-Key"], cents
        if fault:
            service.struck.add(place[1])
        if fault == "late arrival":
            threading.Timer(DELAY, service.book, entry).start()
        elif fault not in ("lost request", "declined", KILLS[0]):
            service.book(*entry, delay={"slow settlement": DELAY, "never settles": 1e6}.get(fault, 0))
        if fault in KILLS:
            service.owner.kill()
        elif not fault.startswith(("lost", "late")):  # for these, the connection just closes
            self.answer({"504 after paying": 504, "declined": 402}.get(fault, 202))


def policy_for(url):
    return Policy(network={"write": [url.removeprefix("http://")], "resolve": {"pay.test": "127.0.0.1"}})


def own(order, url, keyed, patience, kill_at):
    seen = []

    def watch(transition):
        seen.append(transition)
        if len(seen) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    checkout = runpy.run_path(Path(__file__).parents[1] / "examples/payment.py")["checkout"]
    sequence = checkout(order, url, policy_for(url), keyed=keyed, patience=patience, on_transition=watch)
    print(sequence.run().status)


def attempt(service, order, case, kill_at):
    """The sequence's status, or nothing if its owner was killed."""
    patience = PATIENCE if case.fault in DEAD_ENDS else 3 * PATIENCE
    arguments = json.dumps([order, service.url, case.keyed, patience, kill_at])
    command = [sys.executable, __file__, "--own", arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service.owner:
        said = service.owner.stdout.read().strip()
    return said or ("" if service.owner.returncode == -signal.SIGKILL else "crashed")


def outcome(service, order, case):
    service.cases[order] = case
    first = attempt(service, order, case, case.kill_at)
    status = first or attempt(service, order, case, 0)
    time.sleep(DELAY * (case.fault == "late arrival"))
    booked = tuple(len(service.ledger[book, order]) for book in ("payments", "refunds"))
    was_injected = (order in service.struck) == bool(case.fault) and not (case.kill_at and first)
    if max(booked) > 1:
        return "paid twice"
    if was_injected and (status, booked) == (
        ("compensated", (1, 1)) if case.refund else ("completed", (1, 0))
    ):
        return "completed" if case.kind == "clean" else "recovered"
    has_stopped = status == "handed_over" or (status, booked) == ("failed", (0, 0))
    return "stopped" if was_injected and has_stopped else "wrong"


def cases(short):
    if short:
        yield Case("clean", True)
        yield from (Case(fault, False, fault) for fault in ("lost reply", "slow settlement", KILLS[1]))
        yield Case("lost request", True, "lost request")
        yield Case(DEAD_ENDS[1], False, DEAD_ENDS[1])
        yield Case("a kill at a transition", True, kill_at=6)
        yield Case("the same faults in a refund", False, "lost reply", refund=True)
        return
    for keyed in (True, False):
        yield from [Case("clean", keyed)] * 10
        yield from (Case(fault, keyed, fault) for fault in FAULTS + KILLS + DEAD_ENDS)
        yield from (Case("a kill at a transition", keyed, kill_at=at + 1) for at in range(TRANSITIONS))
        yield from (
            Case("the same faults in a refund", keyed, fault, refund=True) for fault in FAULTS + KILLS
        )
        for at in range(TRANSITIONS - 5, TRANSITIONS):
            yield Case("a kill in a refund", keyed, kill_at=at + 1, refund=True)


def plain_retry(service):
    """The control: the same lost reply, and a client that just tries again, with the owner's approval."""
    service.cases["control"] = Case("control", False, "lost reply")
    with Sandbox(policy_for(service.url), approver=lambda _: True) as box:
        box.exec(
            f"""curl -sf --retry 1 --retry-all-errors --json '{{"cents": 1200}}' {service.url}/payments/control"""
        )
    return len(service.ledger["payments", "control"])


def main(short):
    service, counts = Service(), defaultdict(Counter)
    for number, case in enumerate(cases(short)):
        counts[case.kind][outcome(service, str(number), case)] += 1
    columns = ("completed", "recovered", "stopped", "wrong", "paid twice")
    print(f"{'':30}" + "".join(f"{name:>12}" for name in ("runs", *columns)))
    for kind, found in counts.items():
        print(
            f"{kind:30}"
            + "".join(f"{each:12}" for each in (found.total(), *(found[name] for name in columns)))
        )
    clean, faulty = counts.pop("clean"), sum(counts.values(), Counter())
    print(f"\nclean runs completed: {clean['completed']} of {clean.total()}")
    print(
        f"injected failures: {faulty.total()}; recovered: {faulty['recovered']}; stopped: {faulty['stopped']}"
    )
    print(f"payments made twice: {(clean + faulty)['paid twice']}")
    print(f"payments for one order by a plain retry after a lost reply: {plain_retry(service)}")
    return int(any((clean + faulty)[name] for name in ("wrong", "paid twice")))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--own"]:
        own(*json.loads(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FUMEHOOD_HOME"] = f"{folder}/state"
            code = main("--short" in sys.argv)
        sys.exit(code)
