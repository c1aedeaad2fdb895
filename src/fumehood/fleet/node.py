"""The one Ray actor of a node. It serves every owner's sandboxes there, and leaves when it is not needed."""

import contextlib
import os
import secrets
import tempfile
import threading
import time
from pathlib import Path

import ray

from fumehood.errors import FumehoodError, UsageError
from fumehood.fleet import cluster, fence, stock, tunnel
from fumehood.fleet.hosting import Host
from fumehood.fleet.messages import Card
from fumehood.fleet.routes import node_app
from fumehood.fleet.shelf import Shelf
from fumehood.gateway import certificates, own_ports
from fumehood.policy import hosts
from fumehood.record import recorder
from fumehood.record.home import state_home
from fumehood.server.running import Running, Tls

_IDLE_SECONDS = 120  # the autoscaler keeps a node for as long as it has an actor


class Node:
    def __init__(self) -> None:
        if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":  # Ray's own default
            raise UsageError(
                "its Ray runs without token authentication; start it with `fumehood fleet start`"
            )
        # An owner on this machine keeps its copy of a run under the same id.
        os.environ["FUMEHOOD_HOME"] = str(state_home() / "node")
        address, key, self._shelf = ray.util.get_node_ip_address(), secrets.token_hex(32), Shelf()
        self._fence = fence.Fence(fence.port_range(os.environ.get(fence.VARIABLE, "")))
        self._fence.enclose(cluster.machines())
        own_ports.fences.append(self._fence)
        self._host = host = Host(self._shelf, key, address)
        recorder.copiers.append(host.archive.copy)
        with tempfile.TemporaryDirectory(dir=host.home) as name:  # the keys are gone once they are loaded
            certificates.create_authority(folder := Path(name))
            authority = (folder / "root.pem").read_bytes()
            (folder / "chain.pem").write_bytes(certificates.issue(folder, authority, address))
            tls = Tls(f"{folder}/chain.pem", f"{folder}/server.key")
            self._running = Running(host, address, 0, tls, node_app(host)).__enter__()
            port = self._running._submit(tunnel.serve(host, address, tls)).result()
        url = f"https://{hosts.authority(address, self._running.port)}"
        self._card = Card(url, authority.decode(), key, self._shelf.place, port)
        self._wanted = time.monotonic()
        threading.Thread(
            target=self._tend, args=[ray.get_runtime_context().current_actor], daemon=True
        ).start()

    def card(self) -> Card:
        self._wanted = time.monotonic()
        return self._card

    def _tend(self, actor: object) -> None:
        catching_up = None
        while time.monotonic() < self._wanted + _IDLE_SECONDS:
            time.sleep(fence.LOOK_SECONDS)
            if self._host.is_busy or (catching_up and not catching_up.done()):
                self._wanted = time.monotonic()
            if self._host.archive.is_behind and (not catching_up or catching_up.done()):
                catching_up = self._running._submit(self._host.archive.catch_up())
            with contextlib.suppress(FumehoodError):
                self._fence.enclose(cluster.machines())
            with contextlib.suppress(FumehoodError):
                if int(time.monotonic()) % 60 < fence.LOOK_SECONDS:
                    stock.drop_removed(self._shelf, self._host.home)
                    stock.drop_templates(self._host.home, stock.is_unused)
        ray.kill(actor)
