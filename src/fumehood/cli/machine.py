"""`fumehood setup` and `doctor`."""

import os
import sys
from typing import TYPE_CHECKING

import click

from fumehood.cli.app import NO
from fumehood.cli.output import say, show, show_json
from fumehood.errors import UsageError

if TYPE_CHECKING:
    from fumehood.doctor.checks import Check
    from fumehood.doctor.matrix import Row

_WIDTH = 46
tier_option = click.option(
    "--isolation", type=click.Choice(["process", "gvisor", "vm"]), default="process", help="The tier."
)


def _mark(passed: bool, yes: str, no: str) -> str:
    return click.style(yes, fg="green") if passed else click.style(no.ljust(len(yes)), fg="red", bold=True)


@click.command("setup")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--no-browser", is_flag=True, help="Leave Chromium out.")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("--gvisor", is_flag=True, help="Also install runsc, for the gVisor tier.")
@click.option("--vm", is_flag=True, help="Also install QEMU, and prepare the VM tier's guest.")
@click.option("--emulate", is_flag=True, help="With --vm: accept emulation where there is no KVM.")
@click.option(
    "--package",
    "packages",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="With --vm: a .deb of the kernel or of a static BusyBox, in place of apt's.",
)
def setup_command(
    yes: bool,
    no_browser: bool,
    dry_run: bool,
    gvisor: bool,
    vm: bool,
    emulate: bool,
    packages: tuple[str, ...],
) -> int:
    """Install the system packages and the AppArmor profile that this machine lacks."""
    from fumehood.doctor import checks, setup

    if (emulate or packages) and not vm:
        raise UsageError("--emulate and --package are about the VM tier; add --vm")
    if steps := setup.plan(browser=not no_browser, vm=vm, gvisor=gvisor):
        show(f"This will run, {'with sudo' if os.geteuid() else 'as root'}:")
        for step in steps:
            show(f"\n  # {step.purpose}\n" + "\n".join(f"  {line}" for line in step.script.splitlines()))
        if dry_run:
            return NO
        if not yes and not sys.stdin.isatty():
            raise UsageError("there is no terminal to ask at; if you agree, run `fumehood setup --yes`")
        if not yes and not click.confirm("\nGo ahead?", err=True):
            return NO
        for step in steps:
            setup.perform(step)
    if vm:
        from fumehood.isolation.vm import kit, qemu

        say(f"the guest {'would be' if dry_run else 'is being'} prepared in {kit.folder()}")
        if dry_run:
            return NO
        qemu.uses_kvm(kit.prepare(packages, emulate=emulate))
    found = checks.run(browser=not no_browser)
    found += checks.run(browser=False, isolation="gvisor") if gvisor else []
    failed = [check for check in found if not check.passed]
    for detail in dict.fromkeys(check.detail for check in found if check in failed or check.name == "fault"):
        say(detail)
    if not failed:
        say("this machine is ready")
    return NO if failed else 0


def _show_check(check: Check) -> None:
    is_note = check.name == "fault"
    mark = click.style("note  ", fg="yellow") if is_note else _mark(check.passed, "ok    ", "FAILED")
    click.echo(f"{mark} {check.name:11} {check.detail}")


def _show_row(row: Row, *, is_first: bool) -> None:
    if is_first:
        click.secho(f"\n{row.area.capitalize() + ': permitted':{_WIDTH + 7}} forbidden", bold=True)
    left = f"{_mark(row.worked, 'worked', 'FAILED')} {row.permitted:{_WIDTH}}"
    note = f" ({row.note})" if row.note else ""
    click.echo(f"{left} {_mark(row.stopped, 'stopped', 'LEAKED')} {row.forbidden}{note}")


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}; name another file") from None


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--report",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Run the whole matrix, which takes longer, and write it there as Markdown.",
)
@tier_option
def doctor_command(as_json: bool, report: str | None, isolation: str) -> int:
    """Check this machine, then try permitted and forbidden operations in real sandboxes.

    It uses only canary files and loopback servers that it sets up itself.
    """
    from fumehood.doctor import checks, matrix
    from fumehood.doctor.report import Findings

    if report is not None:  # a bad path is found now, and no older verdict outlasts a run that breaks off
        _write(report, "# Confinement report\n\n**Unfinished.** This run has not come to its end.\n")
    findings = Findings(isolation, checks.run(browser=True, isolation=isolation))
    for check in findings.checks * (not as_json):
        _show_check(check)
    working = {check.name for check in findings.checks if check.passed}
    for found in matrix.run(
        sandbox="sandbox" in working, browser="browser" in working, isolation=isolation, whole=bool(report)
    ):
        if isinstance(found, matrix.Row) and not as_json:
            _show_row(found, is_first=all(row.area != found.area for row in findings.rows))
        findings.found.append(found)
    if as_json:
        show_json(
            {
                "ok": findings.ok,
                "checks": findings.checks,
                "matrix": findings.rows,
                "not_tried": findings.gaps,
            }
        )
    elif findings.rows:
        show()
        for gap in findings.gaps:
            show(f"{'FAILED' if gap.broken else 'Not tried'}, in {gap.area}: {gap.what}; {gap.why}")
        show(findings.totals)
    if report:
        _write(report, findings.markdown())
        say(f"the report is in {report}")
    return 0 if findings.ok else NO
