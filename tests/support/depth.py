"""What a run leaves out to keep CI within its time. `--long` leaves out nothing."""

from fnmatch import fnmatchcase

# Each repeats, with another program or more rounds, what a test that always runs shows. `?` stands for a bracket.
LONG = [
    "agents/test_django.py::test_the_workflows_own_command_runs_the_examples",
    "cli/test_exec.py::test_twenty_runs_and_one_is_killed?True?",
    "harness/test_real_harnesses.py::test_a_subscriptions_token_stays_outside?opencode?",
    "harness/test_real_harnesses.py::test_the_cap_ends_it_at_a_base_url_of_the_users?codex?",
    "lookup/test_inspect.py::*?pyright*",
    "lookup/test_inspect.py::*?typescript5*",
    "mcp_server/test_clients.py::test_a_real_client_works_inside_and_not_outside?opencode-stdio?",
    "mcp_server/test_clients.py::test_a_real_client_works_inside_and_not_outside?codex-stdio?",
    "media/test_runs.py::test_an_instruction_in_media_grants_nothing?as_film*",
    "media/test_runs.py::test_an_instruction_in_media_grants_nothing?as_sound-direct*",
    "test_install.py::*?git?URL?",
    "workspace/test_changes.py::test_the_same_for_more_trees",
]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="add the repetitions that CI has no time for")
    parser.addoption(
        "--left-to-user",
        action="append",
        default=[],
        metavar="PATH",
        help="an ordinary user's pass has these; run only those of them that are big or about root",
    )


def pytest_collection_modifyitems(config, items):
    elsewhere = [config.rootpath / path for path in config.getoption("--left-to-user")]

    def is_left_out(item):
        only_here = any(map(item.get_closest_marker, ("big", "root")))
        is_long = any(fnmatchcase(item.nodeid, f"tests/{pattern}") for pattern in LONG)
        return is_long or (not only_here and any(map(item.path.is_relative_to, elsewhere)))

    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--long"):
        terminalreporter.line("Left out: the repetitions that tests/support/depth.py names; --long adds them")
