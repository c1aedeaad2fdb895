"""Each sandbox is a real server's. What a client may not say in a policy, its tenant's policy says."""

import contextlib
import os
import threading

from fumehood import Policy
from fumehood.record.tenants import OWNER
from fumehood.sandbox import options as sandbox_options
from fumehood.server.narrowing import ALLOWED
from support.serving import serving

SUITE = ("sandbox", "browser", "gateway", "workspace", "saved", "lookup", "record", "review")
CANNOT = {
    "host tools and jobs are objects of the owner's own process": """
        gateway/test_tools.py::test_a_page_cannot_call_a_tool
        gateway/test_tools.py::test_a_rule_can_go_by_where_a_value_came_from
        gateway/test_tools.py::test_a_tool_with_no_rule_asks_and_any_language_can_call_it
        gateway/test_tools.py::test_arguments_are_typed_and_rules_go_by_them
        gateway/test_tools.py::test_only_a_tool_error_reaches_the_sandbox_and_results_are_masked
        gateway/test_tools.py::test_private_results_dry_runs_and_shared_tools
        gateway/test_flow.py::test_a_job_shares_its_marks_and_budgets
        gateway/test_model_apis.py::test_hanging_up_does_not_make_a_call_free
        gateway/test_model_apis.py::test_one_cap_counts_streams_documents_and_messages
    """,
    "a client can neither open a port of the server's machine nor name a browser there": """
        browser/test_other_drivers.py::*
        gateway/test_own_ports.py::test_a_browsers_endpoint_is_a_port_of_our_own
    """,
    "a client cannot go above its tenant's limits, as an owner can above their own": """
        sandbox/test_limits.py::test_output
    """,
    "the secrets are the server's and the project is the client's, so neither can refer to the other": """
        gateway/test_secrets.py::test_a_script_that_a_policy_names_is_bound_to_its_content
        gateway/test_secrets.py::test_a_secrets_file_stays_out_of_the_project
        gateway/test_secrets.py::test_env_files
        gateway/test_secrets.py::test_every_output_and_artifact_is_masked_if_a_secret_gets_in_all_the_same
    """,
    "the project is a copy at /workspace on another machine": """
        sandbox/test_everyday_tools.py::test_the_projects_own_virtualenv_and_node_modules_run
        sandbox/test_python.py::test_it_runs_on_the_projects_virtualenv_and_imports_the_project
        workspace/test_copy.py::test_a_mount_within_the_project_is_no_change
        workspace/test_copy.py::test_direct_mode_writes_the_project_and_still_hides_credentials_and_git
        workspace/test_copy.py::test_read_only_mode
        lookup/test_skills.py::test_skills_are_listed_briefly_and_loaded_on_demand
        lookup/test_search.py::test_the_owners_own_edit_counts_in_direct_mode
        workspace/test_copy.py::test_the_project_is_at_its_host_path_with_its_times_and_modes
    """,
    "the server does not look into the big dependency trees for changes": """
        workspace/test_changes.py::test_ignored_changes_are_named_and_come_home_only_when_asked_for
    """,
    "resuming and recovering need the run's home folder and its project on one machine": """
        sandbox/test_recovery.py::*
        saved/test_resume.py::*
        workspace/test_commits.py::test_a_new_repository_is_named_and_its_history_can_be_saved
        saved/test_marks.py::test_another_sandboxs_mark_survives_a_kill_and_the_records_removal
    """,
    "templates, snapshots and named workspaces are the server's, and know nothing of a client's project": """
        saved/test_named.py::test_erasing_a_tenant_leaves_no_byte_of_it_and_all_of_the_others
        saved/test_named.py::test_erasure_takes_a_tenants_templates_and_damaged_snapshots
        saved/test_named.py::test_one_writer_at_a_time_and_each_tenant_its_own
        lookup/test_skills.py::test_a_saved_skill_outlives_its_sandbox_and_a_project_cannot_replace_it
        review/test_planted.py::test_a_sighting_follows_a_named_workspace_until_the_owner_lifts_it
        review/test_planted.py::test_the_flag_goes_with_the_files_and_outlasts_the_record
        saved/test_snapshots.py::test_a_folder_mounted_in_a_project_is_a_change_like_any_other
        saved/test_snapshots.py::test_a_forks_changes_and_commits_count_from_the_project
        saved/test_templates.py::test_a_changed_input_builds_again_and_many_starts_build_once
        saved/test_templates.py::test_an_input_that_is_saved_during_the_start_is_not_cached_under_the_old_hash
        saved/test_templates.py::test_set_up_has_its_own_network_runs_once_and_sees_only_its_inputs
    """,
    "it reaches into a compartment, which only the owner's process can": """
        lookup/test_search.py::test_an_index_that_misbehaves_is_an_error_and_no_more
        browser/test_pages.py::test_chromiums_own_sandbox_is_on
        browser/test_pages.py::test_the_compartments_share_no_file_process_or_gateway_channel
    """,
    "an argument of the wrong type is refused as well, but in the API's words": """
        lookup/test_search.py::test_a_bad_query_is_explained[a-options3-*
        lookup/test_search.py::test_a_bad_query_is_explained[a-options5-*
    """,
    "the client publishes under its run's policy, which cannot pin the test's host name": """
        review/test_pr.py::test_a_folder_of_a_larger_checkout
    """,
    "the image has no tar, which unpacks a project": """
        saved/test_templates.py::test_an_archive_is_the_whole_system
    """,
    "the token fixes the tenant, and the server chooses the backend": """
        saved/test_snapshots.py::test_the_private_mark_and_the_tenant_follow_a_snapshot
        saved/test_snapshots.py::*[streams*
    """,
    "it expects one record, and the server has the commands' and the client the changes'": """
        record/test_record.py::test_old_runs_go_but_waiting_changes_stay
        record/test_record.py::test_the_record_has_the_policy_mounts_limits_commands_decisions_and_changes
        gateway/test_flow.py::test_the_mark_stays_with_the_changes
        workspace/test_changes.py::test_a_finished_run_keeps_only_its_changes_and_their_originals
        workspace/test_changes.py::test_discarding_drops_what_was_kept_for_resuming
    """,
}

_AT_THE_CLIENT = {("workspace", "show"), ("workspace", "env_files"), ("review",)}


def _clients_part(table, above=()):
    found = {}
    for name, value in table.items():
        if (key := (*above, name)) in ALLOWED | _AT_THE_CLIENT:
            found[name] = value
        elif isinstance(value, dict) and (part := _clients_part(value, key)):
            found[name] = part
    return found


def _like(policy, document):
    return Policy.__new__(Policy)._fill(document, policy.source, policy.base)


class _Servers:
    """One for each state folder, which it shares with the tests so that they can read the record."""

    def __init__(self):
        self._running = {}
        self._lock = threading.Lock()

    def current(self):
        home = os.environ["FUMEHOOD_HOME"]
        if home not in self._running:
            self.close(even_busy=False)
            held = contextlib.ExitStack()
            self._running[home] = held.enter_context(serving()), held
        return self._running[home][0]

    def close(self, *, even_busy=True):
        for home, (served, held) in list(self._running.items()):
            if even_busy or not served.service.registry.places.total():
                held.close()
                del self._running[home]

    def arrange(self, policy, workspace, options):
        options.pop("backend", None)  # the server has its own
        whole = sandbox_options.settings(policy, options).policy
        tenant = options.pop("tenant", None) or OWNER
        with self._lock:
            served = self.current()
        document = {name: value for name, value in whole._document.items() if name != "review"}
        document["workspace"] = {
            key: value
            for key, value in document.get("workspace", {}).items()
            if key not in ("show", "env_files")
        }
        if whole.services or whole.network.internal:  # a client has these only if it brings no policy
            policy = None
            options = {name: value for name, value in options.items() if name not in sandbox_options._PLACES}
        else:
            policy = policy and _like(policy, _clients_part(policy._document))
        served.service.settings.policies[tenant] = _like(whole, document)
        return policy, workspace, options | served.options(tenant, ("run", "approve"))


@contextlib.contextmanager
def arranged():
    with contextlib.closing(_Servers()) as servers:
        yield servers.arrange
