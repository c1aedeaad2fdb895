"""Each sandbox is a real fleet's. Its one node shares the tests' network, so that it reaches their servers."""

import contextlib
import os

from fumehood.fleet import Fleet
from support.cluster import HERE, Cluster
from support.ways import server

SUITE = server.SUITE
CANNOT = server.CANNOT  # a node is a server too


@contextlib.contextmanager
def arranged():
    with contextlib.ExitStack() as held:
        if not (address := os.environ.get("FUMEHOOD_TEST_FLEET")):
            cluster = held.enter_context(Cluster())
            flags = ("--sandboxes=1000", "--cpus=64", "--memory=1TiB", "--open-ports=11000-65535")
            cluster.node(HERE, *flags).wait_for("Ray runtime started")
            address = cluster.address
        fleets = {}  # one for each state folder

        def arrange(policy, workspace, options):
            if (home := os.environ["FUMEHOOD_HOME"]) not in fleets:
                fleets[home] = held.enter_context(Fleet(address, wait=60, warm=0))
            options.pop("backend", None)  # the node has its own
            return policy, workspace, options | {"make": fleets[home].async_sandbox}

        yield arrange
