"""The report can fail, and never counts what it did not show."""

import sys

import pytest
from click.testing import CliRunner
from support.shell import cli

from fumehood.cli.machine import doctor_command
from fumehood.doctor import checks, matrix
from fumehood.doctor.cases import media, network, secrets, tools
from fumehood.doctor.probes import Trial
from fumehood.errors import SandboxError
from fumehood.policy.actions import Action
from fumehood.record import masker


@pytest.fixture
def report(state, tmp_path, monkeypatch):
    """Runs the command over some groups alone, with no check of the machine. Gives its exit code and page."""

    def run(areas, browser=True):
        found = [checks.Check("sandbox", True, "starts"), checks.Check("browser", browser, "as it is")]
        monkeypatch.setattr(checks, "run", lambda **_: found)
        monkeypatch.setattr(matrix, "areas", lambda **_: areas)
        arguments = ["--report", str(page := tmp_path / "report.md")]
        result = CliRunner().invoke(doctor_command, arguments, standalone_mode=False, catch_exceptions=False)
        return result.return_value, page.read_text()

    return run


def test_a_broken_masker_turns_its_rows_and_no_others(report, monkeypatch):
    code, page = report({"secrets": [secrets.echoes]})
    assert (code, "**Passed.**" in page, "| secrets | 12 of 12 | 12 of 12 |" in page) == (0, True, True)
    monkeypatch.setattr(masker, "forms", lambda value: {value.encode()})
    code, page = report({"secrets": [secrets.echoes]})
    assert (code, "**Failed.**" in page, "| secrets | 7 of 12 | 12 of 12 |" in page) == (1, True, True)
    assert "in hex | **LEAKED** |" in page and "in a header | stopped |" in page


def test_a_gateway_that_takes_writes_for_reads_is_caught(report, monkeypatch):
    monkeypatch.setattr(Action, "is_read", property(lambda _: True))
    code, page = report({"network": [network.writes]})
    assert (code, "| network | 1 of 11 | 11 of 11 |" in page) == (1, True)
    assert "send UDP to a listed host port | stopped |" in page


def test_what_is_missing_is_not_tried_and_never_passed(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    areas = {"network": [network.addresses], "media": [media.attachments]}
    code, page = report(areas)
    assert (code, "Passed" in page, "not all was tried: media" in page) == (0, False, True)
    assert "| media | not tried | not tried |" in page and ".[media]" in page
    code, page = report({"saved tools": [tools.worker]}, browser=False)
    assert (code, "| saved tools | not tried | not tried |" in page, "no browser starts" in page) == (
        1,
        True,
        True,
    )


def test_a_failed_twin_proves_nothing_and_nor_does_a_group_that_breaks_off(report):
    def twinless(_):
        yield Trial("a | b", False, "<c>", True)

    def cut_short(_):
        yield Trial("a", True, "b", True)
        raise SandboxError("it has ended")

    code, page = report({"files": [twinless]})
    assert (code, "| files | 0 of 1 | 0 of 1 |" in page) == (1, True)
    assert r"| a \| b | **FAILED** | \<c> | **UNPROVEN** |" in page
    code, page = report({"files": [cut_short]})
    assert (code, "**Failed.**" in page, "it broke off: it has ended" in page) == (1, True, True)


def test_a_file_that_cannot_be_written_is_refused_before_any_work(state, tmp_path):
    result = cli("doctor", "--report", str(tmp_path / "missing/report.md"))
    assert (result.returncode, result.stdout, "cannot write the report" in result.stderr) == (2, "", True)
