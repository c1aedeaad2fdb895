"""`fumehood exec`."""

import contextlib
import functools
import os
import select
import shlex
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli import summary, terminal
from fumehood.cli.app import COULD_NOT_RUN
from fumehood.cli.flags import (
    chosen_policy,
    dashboard_flag,
    open_dashboard,
    project_folder,
    project_for,
    sandbox_flags,
    upload_flag,
    uploader,
)
from fumehood.cli.output import say
from fumehood.cli.prompt import Console, point_elsewhere
from fumehood.errors import FumehoodError, UsageError
from fumehood.policy.actions import Spent
from fumehood.policy.model import Policy
from fumehood.record.store import Store
from fumehood.sandbox.blocking import Output, Process, Sandbox

if TYPE_CHECKING:
    from fumehood.harness import Harness

_TERMINAL_VARIABLES = ("TERM", "COLORTERM")


@click.command("exec", context_settings={"allow_interspersed_args": False})
@sandbox_flags
@click.option("--no-workspace", is_flag=True, help="Start with an empty workspace, and keep nothing of it.")
@click.option(
    "--no-tty", is_flag=True, help="Keep the terminal for yourself, and be asked for approvals at it."
)
@click.option(
    "--harness",
    metavar="NAME",
    help="Run this agent: claude, codex, opencode or cursor. COMMAND is then its arguments.",
)
@click.option("--prompt", metavar="TEXT", help="Run the harness on this, with no terminal interface.")
@click.option(
    "--subscription", is_flag=True, help="Use the harness's sign-in on this machine, in place of a key."
)
@click.option(
    "--max-tokens",
    metavar="COUNT",
    type=click.IntRange(min=1),
    help="The harness's cap. Default: 20 million.",
)
@upload_flag
@dashboard_flag
@click.argument("command", nargs=-1, metavar="[--] [COMMAND]...")
def exec_command(
    command: tuple[str, ...],
    policy: str | None,
    workspace: str | None,
    no_workspace: bool,
    no_tty: bool,
    prompt: str | None,
    **flags: Any,
) -> int:
    """Run a command, a shell or an agent in a fresh sandbox over a private copy of the project."""
    if workspace and no_workspace:
        raise UsageError("--workspace and --no-workspace contradict each other; drop one")
    upload = uploader(flags)
    folder = project_folder(workspace)
    chosen, project = chosen_policy(policy, folder), None if no_workspace else project_for(workspace, flags)
    name, choices = flags.pop("harness"), {key: flags.pop(key) for key in ("subscription", "max_tokens")}
    resumed = Store().find(flags["resume"]).project if name and flags["resume"] and not project else None
    harness = _harness(name, chosen, project or resumed, prompt, choices)
    chosen = harness.policy if harness else chosen
    interactive = terminal.is_interactive() and not no_tty and not prompt
    console = None if interactive else Console.if_there()
    flags["approver"] = point_elsewhere if interactive else console and console.ask
    open_dashboard(flags)
    if interactive and not (flags["timeout"] or chosen.limits.timeout):
        flags["timeout"] = "none"
    argv = [name, *command, *filter(None, [prompt])] if harness else list(command or ["bash"])
    with Sandbox(chosen, project, progress=say, title=shlex.join(argv), **flags) as box:
        if console:
            console.pending = box.approvals
        for line in summary.withheld(box.withheld):
            say(line)
        for port, host_port in box.published.items():
            say(f"port {port} inside is at http://127.0.0.1:{host_port}")
        try:
            if harness:
                headless = bool(prompt) or not (interactive or command)
                argv = harness.command(box, command, headless=headless, resume=bool(flags["resume"]))
            code = _attend(box, argv, console, prompt, interactive=interactive)
        except FumehoodError as error:
            if box.is_open:
                say(str(error))
            code = COULD_NOT_RUN
        box.close(exit_code=code)
    for number in (signal.SIGTERM, signal.SIGHUP):  # nothing is left to stop, so now they end us
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    store = Store()
    run = store.find(box.id)
    if tokens := harness and box.job.state.spent.get("", Spent()).tokens:
        say(f"the model used {tokens:,} tokens, of at most {chosen.network.max_tokens:,}")
    for line in summary.after(store, run):
        say(line)
    upload(run.id)
    if run.changes == "pending" and terminal.is_interactive():
        from fumehood.cli.offer import offer

        offer(store, run)
    return (
        code
        if run.exit_code is None or (code == COULD_NOT_RUN and run.status == "finished")
        else run.exit_code
    )


def _harness(
    name: str | None, policy: Policy, project: str | None, prompt: str | None, choices: dict[str, Any]
) -> Harness | None:
    if name is None:
        if prompt is not None or any(choices.values()):
            raise UsageError(
                "--prompt, --subscription and --max-tokens are for an agent; name one with --harness"
            )
        return None
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is empty; say what the harness should do")
    from fumehood.harness import Harness

    harness = Harness(name, policy, project, **choices)
    for caveat in harness.caveats:
        say(caveat)
    return harness


def _attend(
    box: Sandbox, argv: list[str], console: Console | None, prompt: str | None, *, interactive: bool
) -> int:
    """Join the command to our own streams and signals until it ends. A `prompt` is all its input."""
    process = box.spawn(
        argv,
        pty=terminal.size() if interactive else False,
        env=[name for name in _TERMINAL_VARIABLES if interactive and name in os.environ],
        merge_stderr=_same_file(1, 2),
        keep_output=False,
    )
    _forward_signals(box, process, interactive=interactive)
    turn = console.lock if console else contextlib.nullcontext()
    failures: list[OSError] = []
    with terminal.raw() if interactive else contextlib.nullcontext():
        _in_thread(lambda: _give(process, prompt) if prompt else _copy_input(process, turn))
        copiers = [
            _in_thread(
                functools.partial(_copy_output, process, stream, fd, turn, failures, plain=bool(console))
            )
            for fd, stream in ((1, process.stdout), (2, process.stderr))
        ]
        code = process.wait().exit_code
        box.close(exit_code=code)  # whoever reads our output may take their time; the sandbox does not wait
        for copier in copiers:
            copier.join()
    for failure in failures:
        say(f"the command's output could not be written: {failure.strerror}")
    return COULD_NOT_RUN if failures else code


def _same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        return False


def _in_thread(work: Callable[[], object]) -> threading.Thread:
    def quietly() -> None:
        with contextlib.suppress(FumehoodError):  # the main thread reports how the sandbox ended
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def _forward_signals(box: Sandbox, process: Process, *, interactive: bool) -> None:
    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, stop)  # a second Ctrl-C does not ask
        _in_thread(lambda: process.signal(signal.SIGINT))

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        _in_thread(lambda: box.stop(revoke=False))

    for number, handler in ((signal.SIGINT, interrupt), (signal.SIGTERM, stop), (signal.SIGHUP, stop)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, the terminal's input is not ours
    if interactive:
        signal.signal(signal.SIGWINCH, lambda *_: _in_thread(lambda: process.resize(*terminal.size())))


def _give(process: Process, text: str) -> None:
    process.write(text)
    process.close_stdin()


def _copy_input(process: Process, turn: AbstractContextManager[object]) -> None:
    """Keys are read only in our `turn`, so that an answer to a prompt never goes inside."""
    turn = turn if os.isatty(0) else contextlib.nullcontext()
    with contextlib.suppress(OSError):
        while select.select([0], [], []) and process.exit_code is None:
            with turn:
                data = os.read(0, 1 << 18) if select.select([0], [], [], 0)[0] else None
            if data == b"":
                break
            process.write(data or b"")
    process.close_stdin()


def _copy_output(
    process: Process,
    stream: Output,
    fd: int,
    turn: AbstractContextManager[object],
    failures: list[OSError],
    *,
    plain: bool,
) -> None:
    screen = terminal.Screen(plain=plain) if os.isatty(fd) else None
    try:
        while data := stream.read():
            with turn:  # also for a pipe, whose reader may print to the terminal
                pass
            with turn if screen else contextlib.nullcontext():
                _write(fd, screen.filter(data) if screen else data)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # that is only `| head`
            failures.append(error)
        process.signal(signal.SIGPIPE)
        if stream.read():
            process.kill()


def _write(fd: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(fd, left) :]
        except BlockingIOError:
            select.select([], [fd], [])
