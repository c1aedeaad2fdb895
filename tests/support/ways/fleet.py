"""Each sandbox is a real fleet's. Its one node shares the tests' network, so that it reaches their servers."""

import contextlib
import os

from fumehood.fleet import Fleet
from support.cluster import HERE, Cluster
from support.ways import server

SUITE = server.SUITE
CANNOT = server.CANNOT | {  # a node is a server too
    "a snapshot can leave the store while a sandbox uses its node's copy": """
        saved/test_snapshots.py::test_forks_start_alike_and_share_nothing
    """,
    "it changes its own process's variables, resolver or cgroups, and the node has its own": """
        sandbox/test_everyday_tools.py::test_uv_run
        sandbox/test_everyday_tools.py::test_https_from[requests*
        sandbox/test_limits.py::test_the_record_says_what_is_enforced_and_what_is_watched
        sandbox/test_python.py::test_plots_and_tables
        gateway/test_allowlist.py::test_the_company_proxy_sees_only_what_is_allowed
        gateway/test_allowlist.py::test_a_wrong_proxy_password_is_explained_and_not_shown
        gateway/test_allowlist.py::test_a_name_at_a_private_address_needs_internal
        gateway/test_allowlist.py::test_the_address_that_was_judged_is_dialled_and_a_refused_name_is_never_looked_up
    """,
    "a node's own addresses and low ports are closed to its sandboxes": """
        gateway/test_allowlist.py::test_a_host_can_be_named_by_its_address
        gateway/test_allowlist.py::test_a_preset_drops_credentials_headers_and_queries
    """,
    "a Pool is local, and does not have the fleet's snapshots": """
        sandbox/test_pool.py::test_imports_a_browser_and_a_folder_are_there_at_once
    """,
}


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
