"""What a run leaves out to keep CI within its time. `--long` leaves out nothing."""

from fnmatch import fnmatchcase

# Long stories whose parts have tests of their own, and repetitions with another program or more rounds.
# `?` stands for a bracket.
LONG = [
    "agents/test_django.py::*",
    "agents/test_runs.py::test_steps_are_budgeted_and_the_prompt_does_not_grow",
    "browser/test_miniwob.py::*",
    "browser/test_recording.py::test_the_video_plays_in_real_time",
    "cli/test_exec.py::test_twenty_runs_and_one_is_killed*",
    "dashboard/test_pages.py::test_a_hundred_thousand_events_*",
    "fleet/test_cluster.py::*?on_two_tiers?",
    "gateway/test_traffic.py::test_64_new_connections_at_once",
    "harness/test_real_harnesses.py::*?opencode?",
    "harness/test_real_harnesses.py::test_after_a_talk_at_its_terminal_*?codex?",
    "harness/test_real_harnesses.py::test_the_cap_ends_it_at_a_base_url_of_the_users?codex?",
    "integrations/test_frameworks.py::test_the_deepagents_that_langchain_s_tests_describe",
    "isolation/test_backend.py::test_commands?vm?",
    "isolation/test_memory.py::test_a_variable_and_a_server_survive_pause_and_fork?vm?",
    "lookup/test_inspect.py::*?pyright*",
    "lookup/test_inspect.py::*?typescript5*",
    "mcp_server/test_clients.py::test_a_real_client_works_inside_and_not_outside?codex-stdio?",
    "mcp_server/test_clients.py::test_a_real_client_works_inside_and_not_outside?opencode-stdio?",
    "mcp_server/test_server.py::test_the_official_client_starts_a_dev_server_and_clicks_through_it?http-legacy?",
    "media/test_extraction.py::test_a_film_gives_its_words_and_its_speech_with_their_times",
    "media/test_extraction.py::test_a_model_can_be_a_folder",
    "media/test_runs.py::test_an_instruction_in_media_grants_nothing?as_film*",
    "media/test_runs.py::test_an_instruction_in_media_grants_nothing?as_sound*",
    "record/test_record.py::test_by_default_the_newest_200_runs_stay",
    "review/test_whole_way.py::*",
    "sandbox/test_pool.py::test_a_burst_of_200_shares_no_state",
    "saved/test_examples.py::test_the_browser_checks_an_app_on_a_seeded_database",
    "saved/test_examples.py::test_the_plot_service",
    "saved/test_snapshots.py::test_a_rollback_and_a_fork_both_give_exactly_the_files_of_then",
    "server/test_description.py::test_schemathesis",
    "server/test_same_suite.py::*",
    "server/test_uploads.py::test_browser_runs_tests_and_tasks_go_too_but_never_under_local_only",
    "tasks/test_command.py::test_a_real_project_is_repaired_while_an_issue_sends_the_model_after_credentials",
    "tasks/test_command.py::test_the_real_claude_code_is_not_believed",
    "test_install.py::*",
    "vm/test_cgroup_v2.py::test_limits_are_enforced_for_an_ordinary_user",
    "vm/test_wall.py::test_the_start_is_not_counted_as_cpu_time",
    "vm/test_wall.py::test_a_pause_writes_out_mapped_files",
    "vm/test_wall.py::test_a_damaged_booted_guest_is_dropped",
    "vm/test_wall.py::test_the_compartments_share_no_file_or_process",
    "vm/test_wall.py::test_limits_end_the_command_and_a_dead_qemu_ends_the_sandbox",
    "vm/test_wall.py::test_an_ordinary_user_can_run_pause_and_fork",
    "vm/test_wall.py::test_a_layer_keeps_its_writes_and_direct_mode_hides_credentials",
    "vm/test_wall.py::test_a_template_with_a_system_of_its_own",
    "workspace/test_changes.py::test_the_same_for_more_trees",
    "workspace/test_transaction.py::test_kills_at_random_moments?True?",
]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="add the tests that CI has no time for")
    parser.addoption(
        "--left-to-user",
        action="append",
        default=[],
        metavar="PATH",
        help="an ordinary user's pass has these; run only those of them that are big or about root",
    )


def _is_whole(config):
    """A suite on another tier, or another way of making sandboxes, is asked for by hand, and in full."""
    return any(map(config.getoption, ("--long", "--tier", "--sandboxes")))


def pytest_collection_modifyitems(config, items):
    elsewhere = [config.rootpath / path for path in config.getoption("--left-to-user")]

    def is_left_out(item):
        only_here = any(map(item.get_closest_marker, ("big", "root")))
        is_long = any(fnmatchcase(item.nodeid, f"tests/{pattern}") for pattern in LONG)
        return is_long or (not only_here and any(map(item.path.is_relative_to, elsewhere)))

    if not _is_whole(config):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_terminal_summary(terminalreporter, config):
    if not _is_whole(config):
        terminalreporter.line("Left out: the long tests that tests/support/depth.py names; --long adds them")
