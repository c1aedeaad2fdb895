"""Each sandbox is a real fleet's. Its one node shares the tests' network, so that it reaches their servers."""

import contextlib
import os
import sys

from fumehood.fleet import Fleet
from support.cluster import HERE, Cluster
from support.ways import server

SUITE = server.SUITE
_OF_A_CLIENT = (
    "a client can",
    "the secrets are",
    "the token fixes",
    "the client publishes",
    "templates, snap",
    "resuming and recovering",
)
# A node is a server too, but its owner has the whole policy, the secrets, the templates and the choice of tenant.
CANNOT = {reason: names for reason, names in server.CANNOT.items() if not reason.startswith(_OF_A_CLIENT)} | {
    "resuming needs the run's home folder and its project on one machine": """
        saved/test_resume.py::*
        workspace/test_commits.py::test_a_new_repository_is_named_and_its_history_can_be_saved
        saved/test_marks.py::test_another_sandboxs_mark_survives_a_kill_and_the_records_removal
    """,
    "it recovers with a shared job or a named workspace; fleet/on_two_tiers.py recovers without": """
        sandbox/test_recovery.py::*
    """,
    "a node's sandbox learns that a secret was not renewed, and not why": """
        gateway/test_secrets.py::test_a_script_that_a_policy_names_is_bound_to_its_content
    """,
    "a node gets a copy of the project, so there is no direct mode": """
        gateway/test_secrets.py::test_a_secrets_file_stays_out_of_the_project[direct]
        gateway/test_secrets.py::test_env_files[direct*
    """,
    "a browser outside is at the owner's, and the gateway that judges it on the node": """
        browser/test_other_drivers.py::test_*_outside_browser_*
        browser/test_other_drivers.py::test_other_tabs_are_left_alone_and_our_context_goes
        browser/test_other_drivers.py::test_a_typed_secret_goes_only_to_its_origin
        browser/test_other_drivers.py::test_read_says_that_the_browser_is_not_confined_and_keeps_the_token
        browser/test_other_drivers.py::test_what_takes_the_gateway_is_refused
        browser/test_other_drivers.py::test_a_bad_endpoint_is_explained_without_its_token
        browser/test_other_drivers.py::test_a_held_request_is_not_let_go_when_the_run_ends
        browser/test_other_drivers.py::test_a_prefetch_*
    """,
    "a sandbox that starts from a snapshot has no project": """
        review/test_planted.py::test_the_flag_goes_with_the_files_and_outlasts_the_record
        saved/test_snapshots.py::test_a_forks_changes_and_commits_count_from_the_project
    """,
    "it ends by resuming, which needs the run's home folder and its project on one machine": """
        saved/test_templates.py::test_set_up_has_its_own_network_runs_once_and_sees_only_its_inputs
    """,
    "the node chooses the backend": """
        saved/test_snapshots.py::*[streams*
    """,
    "a snapshot can leave the store while a sandbox uses its node's copy": """
        saved/test_snapshots.py::test_forks_start_alike_and_share_nothing
    """,
    "it changes its own process's PATH, proxy, resolver, code or cgroups, and the node has its own": """
        browser/test_recording.py::test_frames_are_bounded_and_the_record_says_so
        sandbox/test_everyday_tools.py::test_uv_run
        sandbox/test_everyday_tools.py::test_npm_install
        sandbox/test_everyday_tools.py::test_cargo_build
        sandbox/test_limits.py::test_the_record_says_what_is_enforced_and_what_is_watched
        sandbox/test_python.py::test_plots_and_tables
        lookup/test_inspect.py::test_one_call_tells_all_and_is_current_after_each_edit[pyright*
        lookup/test_inspect.py::test_one_call_tells_all_and_is_current_after_each_edit[typescript*
        lookup/test_inspect.py::test_a_package_that_was_just_installed_is_known[pyright*
        lookup/test_inspect.py::test_a_package_that_was_just_installed_is_known[typescript*
        gateway/test_own_ports.py::test_a_port_that_opens_between_the_decision_and_the_connection
        gateway/test_allowlist.py::test_the_company_proxy_sees_only_what_is_allowed
        gateway/test_allowlist.py::test_a_wrong_proxy_password_is_explained_and_not_shown
        gateway/test_allowlist.py::test_a_name_at_a_private_address_needs_internal
        gateway/test_allowlist.py::test_the_address_that_was_judged_is_dialled_and_a_refused_name_is_never_looked_up
    """,
    "a node's own addresses and low ports are closed to its sandboxes": """
        gateway/test_flow.py::test_with_private_data_a_preset_serves_what_is_locked
        gateway/test_allowlist.py::test_a_host_can_be_named_by_its_address
        gateway/test_allowlist.py::test_a_preset_drops_credentials_headers_and_queries
    """,
    "it damages a snapshot in the owner's state folder, and a fleet's are in its store": """
        saved/test_named.py::test_erasure_takes_a_tenants_templates_and_damaged_snapshots
    """,
    "a named workspace is a folder of one machine": """
        lookup/test_tools.py::test_a_model_saves_a_skill_and_finds_it_in_the_next_sandbox
        lookup/test_skills.py::test_a_saved_skill_outlives_its_sandbox_and_a_project_cannot_replace_it
        review/test_planted.py::test_a_sighting_follows_a_named_workspace_until_the_owner_lifts_it
        saved/test_named.py::*
    """,
    "a write is in the store before it is sent, and in the owner's copy a moment later": """
        gateway/test_traffic.py::test_a_write_is_on_record_before_it_is_sent_and_its_outcome_after
    """,
    "it looks in the owner's state folder for what lies elsewhere": """
        lookup/test_meaning.py::test_vectors_are_kept_for_the_tenant_unless_the_record_keeps_no_content
        saved/test_snapshots.py::test_a_later_snapshot_shares_what_has_not_changed
        workspace/test_changes.py::test_discarding_after_a_conflict_leaves_no_content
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
            tools = (
                "env",
                f"PATH={os.environ['PATH']}:{os.path.dirname(sys.executable)}",
            )  # `python` and `ty`
            cluster.node(HERE, *flags, before=tools).wait_for("Ray runtime started")
            address = cluster.address
        fleets = {}  # one for each state folder

        def arrange(policy, workspace, options):
            if (home := os.environ["FUMEHOOD_HOME"]) not in fleets:
                fleets[home] = held.enter_context(Fleet(address, wait=60, warm=0))
            options.pop("backend", None)  # the node has its own
            return policy, workspace, options | {"make": fleets[home].async_sandbox}

        yield arrange
