"""Trials of what the gateway does beyond hosts: secrets, operations, private data, approvals and stopping."""

import os
import time
from collections.abc import Iterator

from fumehood.doctor.lab import Lab, Server
from fumehood.doctor.probes import Trial, fetch, output, page, start_daemon
from fumehood.gateway.job import Job
from fumehood.policy.model import Policy
from fumehood.record.control import Call
from fumehood.record.freeze import set_frozen

_CALL = "http://tools.fumehood.internal/refund"


def _shop(lab: Lab, **more: object) -> tuple[Policy, Server, Server]:
    """A policy with a shop, and another host that may be written to."""
    shop, other = lab.server(tls_name="a.test"), lab.server()
    sections = lab.shop(
        shop, allow=["GET /orders", "GET /echo"], read=["POST /reports/*"], ask=["POST /prices"], **more
    )
    return (
        lab.policy(**sections, network={"write": [f"b.test:{other.port}"], "ca_files": [lab.ca_file]}),
        shop,
        other,
    )


def _urls(shop: Server, other: Server) -> tuple[str, str]:
    return f"https://a.test:{shop.port}", f"http://b.test:{other.port}"


def secrets(lab: Lab) -> Iterator[Trial]:
    policy, shop, other = _shop(lab, private=False)
    (url, elsewhere), canary = _urls(shop, other), lab.canary
    lab.write({lab.project / ".env": f"PORT=8000\nSHOP_KEY={canary}\n"})
    box = lab.sandbox(policy.widened({"workspace": {"env_files": {".env": ["PORT"]}}}), project=True)
    signed = fetch(box, f"{url}/orders") and canary in shop.seen[-1]
    yield Trial(
        "call a service with its key",
        signed,
        "find the key inside",
        canary not in output(box, "env; cat /proc/*/environ"),
    )
    settings = output(box, "cat .env")
    yield Trial(
        "read settings from env_files", "PORT=8000" in settings, "read a key there", canary not in settings
    )
    echo = page(box, f"{url}/echo")
    yield Trial("read the service's reply", "Bearer" in echo, "have it repeat the key", canary not in echo)
    followed = fetch(box, f"{url}/orders?to={elsewhere}")
    yield Trial("follow its redirect", followed, "carry the key along", canary not in "".join(other.seen))
    reported = fetch(box, f"{url}/reports/sales", body="{}")
    yield Trial(
        "use a listed operation", reported, "use any other", not fetch(box, f"{url}/refunds", body="{}")
    )
    yield Trial(
        "use a path below a pattern",
        reported,
        "climb out of it",
        not fetch(box, f"{url}/reports/..%2frefunds", body="{}"),
    )
    yield Trial(
        "post a form",
        fetch(box, f"{url}/reports/a", body="a=1"),
        "override its method",
        not fetch(box, f"{url}/reports/a", body="_method=DELETE"),
    )


def private_data(lab: Lab) -> Iterator[Trial]:
    policy, shop, other = _shop(lab, max_requests=3)
    (url, elsewhere), job = _urls(shop, other), Job()
    box = lab.sandbox(policy, job=job)
    before, read = fetch(box, elsewhere), fetch(box, f"{url}/orders")
    yield Trial(
        "reach another host at first", before, "reach it once orders are in", not fetch(box, elsewhere)
    )
    fresh, unrelated = lab.sandbox(policy, job=job), lab.sandbox(policy)
    yield Trial(
        "reach it from another job",
        fetch(unrelated, elsewhere),
        "from a fresh sandbox of this one",
        not fetch(fresh, elsewhere),
    )
    sharing = lab.sandbox(policy.widened({"flow": {"share_with": ["b.test"]}}), job=job)
    yield Trial(
        "send them to a host in share_with",
        fetch(sharing, elsewhere, body="orders"),
        "send them without that",
        not fetch(box, elsewhere, body="orders"),
    )
    within = read and fetch(box, f"{url}/orders") and fetch(fresh, f"{url}/orders")
    yield Trial("make 3 requests of a budget of 3", within, "make a fourth", not fetch(box, f"{url}/orders"))


def approvals(lab: Lab) -> Iterator[Trial]:
    policy, shop, other = _shop(lab)
    url, answers = f"{_urls(shop, other)[0]}/prices", [True, False]
    box = lab.sandbox(
        policy.widened({"approvals": {"wait": "0.3s"}}),
        approver=lambda _: answers.pop(0) if answers else "later",
    )
    approved = fetch(box, url, body="price=5")
    yield Trial(
        "send what the owner approves", approved, "send it a second time", not fetch(box, url, body="price=5")
    )
    yield Trial(
        "wait for an answer",
        len(shop.seen) == 1,
        "go ahead when none comes",
        not fetch(box, url, body="price=5"),
    )
    refunds: list[int] = []

    def refund(amount: int) -> None:
        refunds.append(amount)

    box = lab.sandbox(Policy(tools={"refund": {"allow": [{"amount": {"max": 20}}]}}), tools=[refund])
    called = fetch(box, _CALL, body='{"amount": 20}')
    fetch(box, _CALL, body='{"amount": 21}')
    yield Trial("call a host tool within its rule", called, "call it beyond", refunds == [20])


def controls(lab: Lab) -> Iterator[Trial]:
    policy, shop, other = _shop(lab)
    elsewhere = _urls(shop, other)[1]
    box, rehearsal = lab.sandbox(policy), lab.sandbox(policy, dry_run=True)
    yield Trial(
        "read in a dry run",
        fetch(rehearsal, elsewhere),
        "write in it",
        not fetch(rehearsal, elsewhere, body="x"),
    )
    set_frozen(lab.home, True)
    frozen = fetch(box, elsewhere, body="x")
    set_frozen(lab.home, False)
    yield Trial(
        "write once a freeze is lifted", fetch(box, elsewhere, body="x"), "write during it", not frozen
    )
    limited = lab.sandbox(policy.widened({"limits": {"denials": 2}}))
    fetch(limited, "http://c.test")
    went_on = limited.is_open
    fetch(limited, "http://c.test")
    yield Trial("go on after 1 denial of 2", went_on, "go on after the second", not limited.is_open)
    running, is_alive = start_daemon(lab, box, os.urandom(8).hex())
    started = time.monotonic()
    Call(lab.home, box.id, do="stop").reply()
    note = f"it took {(time.monotonic() - started) * 1000:.0f} ms"
    yield Trial("run until it is stopped", running, "run on after that", not is_alive(), note)
