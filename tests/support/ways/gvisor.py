"""Each sandbox is on the gVisor tier."""

import contextlib

SUITE = ("sandbox", "saved")
CANNOT = {
    "they look for the command among the host's processes, where gVisor shows none": """
        sandbox/test_commands.py::test_kill_ends_one_command_with_all_that_it_started
        sandbox/test_commands.py::test_a_cancelled_command_is_ended
        sandbox/test_commands.py::test_ctrl_c_ends_the_command_and_not_the_sandbox
    """,
    "gVisor refuses a write to /usr as not permitted, where Linux says read-only": """
        sandbox/test_commands.py::test_files
    """,
    "the record's mechanism names runsc too": """
        sandbox/test_limits.py::test_the_record_says_what_is_enforced_and_what_is_watched
    """,
    "CPU time, as seen inside, includes time spent waiting for a CPU": """
        sandbox/test_limits.py::test_cpus
    """,
    "a known failure: a command's own disk limit misses what its ended processes wrote": """
        sandbox/test_limits.py::test_one_commands_own_limits[disk*
    """,
}


@contextlib.contextmanager
def arranged():
    yield lambda policy, workspace, options: (policy, workspace, {"isolation": "gvisor"} | options)
