"""The command group. Each command's module is imported only when it is called."""

import contextlib
import gc
import signal
import sys
from importlib import import_module

import click

from fumehood.cli.output import say
from fumehood.errors import ApprovalError, ConflictError, FumehoodError, HeldError, RefusedError

_COMMANDS = {
    "exec": "execute",
    "read": "read",
    "run": "run",
    "testmd": "testmd",
    "ask": "ask",
    "task": "task",
    "diff": "changes",
    "review": "review",
    "apply": "changes",
    "pr": "pr",
    "discard": "changes",
    "runs": "runs",
    "approvals": "controls",
    "approve": "controls",
    "deny": "controls",
    "stop": "controls",
    "freeze": "controls",
    "init": "policies",
    "trust": "policies",
    "policy": "policies",
    "snapshot": "stored",
    "template": "stored",
    "workspace": "stored",
    "profile": "profiles",
    "tool": "tool",
    "quarantine": "quarantine",
    "setup": "machine",
    "doctor": "machine",
    "mcp": "mcp",
    "serve": "serve",
    "token": "serve",
    "fleet": "fleet",
    "connect": "connect",
    "dashboard": "dashboard",
    "demo": "demo",
}
NO, ERROR, COULD_NOT_RUN = 1, 2, 125


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f"fumehood.cli.{_COMMANDS[cmd_name]}"), f"{cmd_name}_command"
        )
        gc.freeze()
        gc.enable()
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="fumehood", message="fumehood %(version)s")
def fumehood() -> None:
    """A sandbox for AI agents: one throwaway boundary, one recorded gateway out."""


def run(arguments: list[str]) -> int:
    """The exit code. A command returns its own, or nothing for success."""
    failure = COULD_NOT_RUN if arguments[:1] == ["exec"] else ERROR
    try:
        return int(fumehood.main(arguments, "fumehood", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        say(error.format_message() + (f" See `{context.command_path} --help`." if context else ""))
    except (ApprovalError, ConflictError, HeldError, RefusedError) as error:
        say(str(error))
        return NO
    except FumehoodError as error:
        say(str(error))
    except click.Abort:
        return 128 + signal.SIGINT
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, AttributeError):
                stream.flush()
    return failure
