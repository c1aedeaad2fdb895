"""`fumehood run`, and what it shares with `testmd run`."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import click

from fumehood.agents import blocking
from fumehood.agents.choice import Choice
from fumehood.agents.outcome import RunResult, Step
from fumehood.cli import summary
from fumehood.cli.flags import (
    chosen_policy,
    dashboard_flag,
    open_dashboard,
    project_folder,
    sandbox_flags,
    upload_flag,
    uploader,
)
from fumehood.cli.output import say, show
from fumehood.cli.prompt import Console
from fumehood.errors import FumehoodError
from fumehood.record.store import Store
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import count, one_line

_MODEL_FLAGS = (
    click.option(
        "--model", metavar="NAME", help="auto (the default), ollama/NAME, anthropic/NAME, openai/NAME, ..."
    ),
    click.option("--local-only", is_flag=True, help="Forbid hosted models, browsers outside and uploads."),
    click.option("--max-tokens", metavar="N", type=int, help="The model's budget. Default: 2,000,000."),
    click.option("--max-cost", metavar="DOLLARS", type=float, help="The same in money. Default: 5."),
)
_RUN_FLAGS = (
    click.option("--url", metavar="URL", help="Where to start."),
    click.option("--max-steps", metavar="N", type=int, help="The model's actions. Default: 30."),
    click.option("--variables", metavar="JSON", help="Values for {{name}}."),
    click.option("--variables-file", metavar="FILE", help="The same, from a file."),
    click.option("--trust", is_flag=True, help="Trust the origins that project files name, for this run."),
    click.option("--agent", is_flag=True, help="Print NDJSON."),
    click.option("--record", is_flag=True, help="Keep a video and a trace with the run."),
    click.option("--artifacts", metavar="DIR", help="Copy the result, the events and the pictures there."),
    click.option("--auth", metavar="PROFILE", help="Use a saved login."),
    click.option("--viewport", metavar="WxH", help="Default: 1280x720."),
    click.option(
        "--provider", metavar="local|cdp", help="cdp drives a browser outside, which is not confined."
    ),
    click.option("--cdp-endpoint", metavar="URL", help="That browser's address."),
    click.option(
        "--attach", metavar="FILE", multiple=True, help="A picture, a sound or a video for the model."
    ),
    click.option("--vision", is_flag=True, help="Give the model pictures and screenshots, not their text."),
    click.option("--direct-audio", is_flag=True, help="Give the model sound, not its transcript."),
    click.option("--whisper-model", metavar="NAME", help="For speech: a folder, or a name to download."),
    click.option("--ocr-language", metavar="CODE", help="For text in pictures. Default: eng."),
    click.option("--no-cache", is_flag=True, help="Neither replay nor keep the model's actions."),
    click.option("--cache-dir", metavar="DIR", help="Keep them there, and not in the state folder."),
    click.option("--headless", is_flag=True, help="The browser always is."),
    dashboard_flag,
    upload_flag,
)
_SIGNS = {"passed": ("ok  ", "green"), "failed": ("FAIL", "red"), "running": ("    ", None)}


def model_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in reversed(_MODEL_FLAGS):
        command = flag(command)
    return command


def run_flags[F: Callable[..., Any]](command: F) -> F:
    command = model_flags(sandbox_flags(command))
    for flag in reversed(_RUN_FLAGS):
        command = flag(command)
    return command


def end_event(result: RunResult, kind: str = "run_end") -> dict[str, Any]:
    more = (
        "run",
        "test",
        "verdict_by",
        "cache",
        "model",
        "model_calls",
        "tokens_in",
        "tokens_out",
        "cost",
        "denials",
    )
    return {
        "type": kind,
        "status": result.status,
        "summary": result.summary,
        "final_state": result.values,
        "duration_ms": result.duration_ms,
        "steps_executed": len(result.steps),
        "provider": result.provider,
    } | {name: getattr(result, name) for name in more}


class Watcher:
    """Tells a person, or with --agent a program, what happens; and asks the person where there is one."""

    def __init__(self, *, agent: bool) -> None:
        self.agent = agent
        self.live = True  # steps are shown as they end
        self._console = Console.if_there()
        self._turn = self._console.lock if self._console else threading.Lock()
        self._boxes: list[AsyncSandbox] = []
        self._told: set[str] = set()
        self._answers: dict[str, bool] = {}  # about trust, so that a suite asks once

    def options(self, flags: dict[str, Any]) -> dict[str, Any]:
        """The flags, as the arguments of `run` and `run_tests`."""
        del flags["headless"]
        flags["policy"] = chosen_policy(flags["policy"], project_folder(flags["workspace"]))
        flags["cache"] = not flags.pop("no_cache")
        if console := self._console:
            console.pending = lambda: [
                each for box in self._boxes if box.is_open for each in blocking.blocking(box.approvals)()
            ]
            flags |= {"approver": console.ask, "trust": flags["trust"] or self._confirm}
        open_dashboard(flags)
        return flags | {"on_step": self.step, "on_choice": self._chose, "on_start": self._boxes.append}

    def _confirm(self, name: str, claims: list[str]) -> bool:
        if new := [claim for claim in claims if claim not in self._answers]:
            assert self._console
            lines = "".join(f"\n  - {one_line(claim, len(claim))}" for claim in new)
            question = f"fumehood: {name} would:{lines}\nTrust that from now on, for all that is being run?"
            self._answers |= dict.fromkeys(new, self._console.confirm(question))
        return all(self._answers[claim] for claim in claims)

    def _chose(self, choice: Choice) -> None:
        if str(choice) not in self._told:
            self._told.add(str(choice))
            say(f"model: {choice}, {'on this machine' if choice.local else f'hosted at {choice.url.host}'}")

    def emit(self, event: dict[str, Any]) -> None:
        with contextlib.suppress(BrokenPipeError):
            click.echo(json.dumps(event))

    def step(self, step: Step) -> None:
        if self.agent:
            fields = {
                name: getattr(step, name) for name in ("step", "status", "action", "remark", "by", "test")
            }
            self.emit({"type": "step", **fields, "cached": step.by == "cache"})
        elif self.live:
            sign, colour = _SIGNS[step.status]
            line = step.remark if step.text and step.action != "done" else f"{step.action} {step.remark}"
            number = "" if step.status == "running" else step.step
            with self._turn, contextlib.suppress(BrokenPipeError):
                click.echo(f"{click.style(sign, fg=colour)} {number:>2} {one_line(line, 400)}")

    def ended(self, result: RunResult) -> None:
        if not self.agent:
            facts = [f"{result.duration_ms / 1000:.1f} s", count(result.model_calls, "model call")]
            facts += [f"${result.cost or 0:.3f}"] * bool(result.cost) + [f"run {result.run}"] * bool(
                result.run
            )
            name = f" {result.test}" * bool(result.test)
            show(f"{result.status.upper()}{name}: {result.summary} ({', '.join(facts)})")
            for key, value in result.values.items():
                show(f"  {key} = {one_line(value, 2000)}")
        elif not result.passed:
            say(result.summary)
        if result.run:
            store = Store()
            for line in summary.after(store, store.find(result.run)):
                if line != result.summary:
                    say(line)

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """A program that reads the last line finds a verdict there, even if nothing could start."""
        try:
            yield
        except BaseException as error:
            if self.agent:
                cause = (
                    str(error) if isinstance(error, FumehoodError) else f"cut short: {type(error).__name__}"
                )
                self.emit(end_event(RunResult(status="error", summary=cause)))
            raise


@click.command("run")
@click.argument("objective")
@run_flags
def run_command(objective: str, agent: bool, **flags: Any) -> int:
    """Have a model do something in a confined browser.

    Exit codes: 0 passed, 1 failed, 2 error, 3 timeout. The time limit is 300 s unless given.
    """
    with (watcher := Watcher(agent=agent)).ending():
        upload = uploader(flags)
        result = blocking.run(objective, **watcher.options(flags))
    watcher.ended(result)
    upload(result.run)
    if agent:
        watcher.emit(end_event(result))
    return result.exit_code
