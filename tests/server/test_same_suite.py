"""A share of the SDK's own tests, through a server. `scripts/test --sandboxes server` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SHARE = {
    "sandbox/test_commands.py": """a_list_is_not_read_by_a_shell streaming_and_stdin unkept_output_makes_the_command_wait
        a_closed_sandbox_says_so files a_cancelled_command_is_ended
        async_commands_overlap_and_the_blocking_sdk_works_inside_a_loop""",
    "sandbox/test_python.py": "values_output_and_state",
    "sandbox/test_limits.py": "the_sandboxs_time_limit_keeps_its_work",
    "gateway/test_approvals.py": "a_request_is_held_shown_and_sent_once_as_it_was an_async_approver_runs_on_its_owners_loop",
    "gateway/test_flow.py": "locked_packages_go_and_others_ask_and_each_is_recorded",
    "gateway/test_secrets.py": "the_service_sees_only_the_owners_key_and_the_body_is_untouched",
    "workspace/test_changes.py": "a_conflict_can_be_skipped_and_applied_later",
    "workspace/test_commits.py": "every_kind_of_checkout[plain]",
    "saved/test_snapshots.py": "forks_start_alike_and_share_nothing[process]",
    "browser/test_acting.py": "type_takes_text_as_people_paste_it",
    "browser/test_authority.py": "a_download_in_a_new_tab_leaves_none_open",
    "lookup/test_skills.py": "the_owners_skills_can_be_mounted",
    "review/test_planted.py": "an_attempt_to_disclose_them_is_seen_and_holds_the_run[command3-request-refused.test]",
}


@pytest.mark.timeout(600)
def test_a_share_of_the_suite_passes_through_a_server(tmp_path):
    chosen = [f"{TESTS / file}::test_{name}" for file, names in SHARE.items() for name in names.split()]
    flags = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, "--sandboxes", "server"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *flags, *chosen], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "deselected" not in result.stdout
    assert int(re.search(r"sandboxes made by \S+ (\d+)", result.stdout)[1]) >= len(chosen)
