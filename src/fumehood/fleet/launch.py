"""Starts Ray on this machine, with its token on and its questions to the outside off."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fumehood.errors import HostError, UsageError
from fumehood.fleet import fence, shelf
from fumehood.gateway import own_ports
from fumehood.isolation.process.host import find_browser
from fumehood.isolation.tiers import backend_for
from fumehood.record.home import state_home

HEAD_PORT = 6379
_REGISTER_SECONDS = 120
_PINNED = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-listen-port",
    "dashboard-agent-grpc-port",
    "metrics-export-port",
)
_PINNED_BY_VARIABLE = ("AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT")  # the head's
_TURNED_OFF = (
    "RAY_enable_worker_prestart",  # a node needs one worker, not one for each core
    "RAY_memory_monitor_refresh_ms",  # it would end that worker, and all sandboxes with it
    # Sandboxes inherit these two. With the first, the kernel would end a supervisor before its greedy command.
    "RAY_worker_oom_score_adjustment",
    "RAY_worker_niceness",
)


def resource(ability: str) -> str:
    """Ray's name for a tier, or for the browser. A sandbox takes one of each that it needs."""
    return f"fumehood-{ability}"


def require_token() -> None:
    """Before Ray is imported."""
    if os.environ.setdefault("RAY_AUTH_MODE", "token").lower() != "token":
        raise UsageError("a fleet needs Ray's token authentication; unset RAY_AUTH_MODE, or set it to token")
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not given and not Path("~/.ray/auth_token").expanduser().exists():
        raise UsageError(
            "a fleet needs Ray's token; set RAY_AUTH_TOKEN to the same `openssl rand -hex 32` on every machine"
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after its shutdown would start a cluster here


def keep_quiet(address: str) -> None:
    """Even when it is given its address, Ray works it out again from the route to a public one.

    This process is told the answer. Those that it starts want it only for their messages, and with this variable
    they say "localhost".
    """
    from ray._private import services

    services.node_ip_address_from_perspective = lambda *_: address
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _be_patient() -> None:
    """Ray gives a new node 30 seconds to register, with no setting, and a busy machine needs more."""
    from ray._private import services

    get_node = services.get_node

    def patiently(*arguments: Any) -> Any:
        deadline = time.monotonic() + _REGISTER_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.1)
        return get_node(*arguments)

    services.get_node = patiently


def _has(find: Callable[[], object]) -> bool:
    try:
        return bool(find())
    except HostError:
        return False


def _check_free(address: str, ports: Sequence[int]) -> None:
    """Or Ray's own process would crash, and its starter wait for minutes without a word."""
    remedy = "give an address of this machine's, and start only one node on it"
    for port in ports:
        own_ports.listen(port, address, remedy).close()


def start(
    address: str,
    join: str | None,
    *,
    store: str | None,
    sandboxes: int,
    tiers: Sequence[str],
    browser: bool,
    memory: int | None,
    cpus: int | None,
    open_ports: str,
) -> None:
    """Blocks until a signal ends this node. Without `join` it is the head."""
    try:
        ip_address(address)
    except ValueError:
        raise UsageError("the node's address is the IP address at which the others reach it") from None
    if HEAD_PORT in fence.port_range(open_ports):
        raise UsageError(f"Ray has the port {HEAD_PORT}; open others")
    require_token()
    for tier in tiers if sandboxes else ():  # or Ray would keep sending sandboxes to a node that fails them
        backend_for(tier).describe(state_home())
    os.environ[shelf.VARIABLE], os.environ[fence.VARIABLE] = shelf.Shelf(store).place, open_ports
    abilities = [*tiers, *["browser"] * (browser and _has(find_browser))] if sandboxes else []
    ports = iter(fence.RAY_PORTS[1:])
    pinned = {name: next(ports) for name in _PINNED}
    _check_free(address, [*pinned.values(), *[HEAD_PORT] * (not join)])
    os.environ.update({name: str(next(ports)) for name in _PINNED_BY_VARIABLE})
    flags: dict[str, object] = {
        **pinned,
        "min-worker-port": next(ports),
        "max-worker-port": fence.RAY_PORTS[-1],
        "node-ip-address": address,
        "resources": json.dumps({resource(each): sandboxes for each in abilities}),
        "num-cpus": cpus if sandboxes else 0,
        "labels": f"{fence.LABEL}={open_ports}" if open_ports else None,
        "num-gpus": 0,
        "memory": memory,
        "object-store-memory": 80 << 20,  # the least that Ray takes; nothing of ours goes there
        "include-log-monitor": "false",
        "temp-dir": os.path.join(
            os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray"
        ),  # not the head's
    }
    if join:
        flags["address"] = join
    else:
        flags |= {"port": HEAD_PORT, "include-dashboard": "false"}
        # Without this file the head asks the clouds' metadata addresses, even with usage statistics off.
        if not (config := Path("~/ray_bootstrap_config.yaml").expanduser()).exists():
            config.write_text("{}\n")
    for name in _TURNED_OFF:
        os.environ.setdefault(name, "0")
    # Ray's agent then reports once, as it starts. Each later report would have every owner's command line.
    os.environ["REPORTER_UPDATE_INTERVAL_MS"] = str(10**12)
    from ray.scripts.scripts import start as start_ray

    keep_quiet(address)
    _be_patient()
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    start_ray.main([*arguments, "--block", "--disable-usage-stats", *["--head"] * (not join)], "ray start")
