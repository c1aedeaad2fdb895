"""`fumehood mcp`."""

import asyncio
import os
import re
import shlex
import signal
import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli import summary
from fumehood.cli.flags import chosen_policy, project_folder, project_for, sandbox_flags
from fumehood.cli.output import say, show
from fumehood.errors import UsageError
from fumehood.gateway.approvals import Approval
from fumehood.gateway.job import Job
from fumehood.mcp.clients import CLIENTS, TOKEN_VARIABLE, Launch
from fumehood.policy.model import Policy
from fumehood.record.store import Store
from fumehood.sandbox.asynchronous import AsyncSandbox

if TYPE_CHECKING:
    from fumehood.mcp.bench import OwnersBench

# Some clients pass a server only the variables that its set-up names. Without these it would keep its runs
# elsewhere, or go around the company's proxy.
_OUR_VARIABLES = re.compile(
    r"FUMEHOOD_(HOME|CHROMIUM)|XDG_(STATE|CONFIG)_HOME|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
)


@click.command("mcp")
@sandbox_flags
@click.option(
    "--model", metavar="NAME", help="Also offer the browser operations that need one: auto, ollama/NAME, ..."
)
@click.option(
    "--max-tokens", metavar="N", type=int, help="That model's budget, over all calls. Default: 2,000,000."
)
@click.option("--max-cost", metavar="DOLLARS", type=float, help="The same in money. Default: 5.")
@click.option(
    "--http",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    help="Serve clients that have the token at 127.0.0.1:PORT/mcp, not on stdio.",
)
@click.option("--tools", metavar="NAMES", multiple=True, help="Offer only these tools, or groups of them.")
@click.option("--auth", "profile", metavar="PROFILE", help="Start the browser with a saved login.")
@click.option("--record", is_flag=True, help="Keep the browser's video and trace with the run.")
@click.option("--no-workspace", is_flag=True, help="Start with an empty workspace, and keep nothing of it.")
@click.option(
    "--no-elicitation", is_flag=True, help="Take answers only from `fumehood approve`, not the client."
)
@click.option(
    "--print-config", type=click.Choice(list(CLIENTS)), help="Print a client's set-up for these options."
)
def mcp_command(
    policy: str | None,
    workspace: str | None,
    http: int | None,
    tools: tuple[str, ...],
    no_workspace: bool,
    no_elicitation: bool,
    print_config: str | None,
    **flags: Any,
) -> None:
    """Offer a sandbox over a private copy of the project to an MCP client."""
    from fumehood.agents.errands import errands
    from fumehood.agents.models import take_model_options
    from fumehood.mcp.catalogue import offered

    if workspace and no_workspace:
        raise UsageError("--workspace and --no-workspace contradict each other; drop one")
    folder, job = project_folder(workspace), Job()
    chosen = chosen_policy(policy, folder)
    if not (flags["timeout"] or chosen.limits.timeout):
        flags["timeout"] = "none"  # it lasts as long as its client, like an interactive exec

    def make() -> AsyncSandbox:
        project = None if no_workspace else project_for(workspace, flags)
        return AsyncSandbox(chosen, project, title="mcp", job=job, approver=_announce, progress=say, **flags)

    browsing = {name: flags[name] for name in ("profile", "record", "tenant")}
    catalogue = offered(tools, errands(**take_model_options(flags), **browsing))
    if print_config:
        make()  # a bad option is better found now than in a client's log
        return _print_config(print_config, chosen, http)
    from fumehood.mcp.bench import OwnersBench

    bench = OwnersBench(make, catalogue, elicits=not no_elicitation, on_start=_started)
    # Not asyncio.run, which would wait for the thread that reads standard input.
    asyncio.new_event_loop().run_until_complete(_until_stopped(bench, _service(bench, http, job)))
    if bench.has_started:
        store = Store()
        for line in summary.after(store, store.find(bench.toolbox.box.id)):
            say(line)
    return None


def _service(bench: OwnersBench, port: int | None, job: Job) -> Coroutine[Any, Any, None]:
    if port is None:
        from fumehood.mcp.streams import serve_stdio

        if os.isatty(0):
            say("waiting for an MCP client on standard input; --print-config shows how to set one up")
        return serve_stdio(bench)
    from fumehood.mcp import http

    job.masker.add(token := http.owners_token())
    listener = http.listen(port)
    place = f"${TOKEN_VARIABLE}" if TOKEN_VARIABLE in os.environ else http.token_file()
    say(f"serving at {_url(listener.getsockname()[1])} with the Bearer token in {place}")
    return http.serve_http(bench, listener, token)


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}/mcp"


async def _until_stopped(bench: OwnersBench, service: Coroutine[Any, Any, None]) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    serving = asyncio.create_task(service)
    serving.add_done_callback(lambda _: stopped.set())
    try:
        await stopped.wait()
        if serving.done():
            serving.result()
    except* BrokenPipeError:
        pass  # the client has gone
    finally:
        await bench.close()


def _started(box: AsyncSandbox) -> None:
    say(f"run {box.id} has started")
    for line in summary.withheld(box.withheld):
        say(line)
    for port, host_port in box.published.items():
        say(f"port {port} inside is at http://127.0.0.1:{host_port}")


def _announce(approval: Approval) -> str:
    say(f"approval {approval.id} waits; see `fumehood approvals`")
    return "later"


def _given_options() -> Iterator[str]:
    """This command's own, for a client that may start it from any folder."""
    context = click.get_current_context()
    for option in context.command.params:
        value = context.params[str(option.name)]
        if option.name == "print_config" or value is None or value is False:
            continue
        for each in value if isinstance(value, tuple) else [value]:
            yield option.opts[0]
            if each is not True:
                yield os.path.abspath(each) if option.name in ("policy", "workspace") else str(each)


def _print_config(client: str, policy: Policy, port: int | None) -> None:
    if port == 0:
        raise UsageError("a client needs to know the port; give --http one that is not 0")
    # Without -P, a file of the project such as click.py would be imported here, outside the sandbox.
    argv = [sys.executable, "-P", "-m", "fumehood", "mcp", *_given_options()]
    variables = [name for name in os.environ if _OUR_VARIABLES.fullmatch(name)]
    variables += [secret.env for secret in policy.secrets.values() if secret.env]
    given = click.get_current_context().params
    variables += [name for name in given["env"] if "=" not in name]
    variables += _model_variables(given["model"]) if given["model"] else []
    if port:
        from fumehood.mcp.http import token_file

        say(f"start the server in your project: {shlex.join(['fumehood', *argv[4:]])}")
        if TOKEN_VARIABLE not in os.environ:
            say(
                f'give the client its token: export {TOKEN_VARIABLE}="$(cat {shlex.quote(str(token_file()))})"'
            )
    for piece in CLIENTS[client](Launch(argv, variables, _url(port) if port else "")):
        say(f"{piece.advice}:")
        show(piece.text)


def _model_variables(model: str) -> list[str]:
    from fumehood.agents.choice import HOSTED, split

    hosted = [each for name, each in HOSTED.items() if split(model)[0] in (name, "auto")]
    names = [name for each in hosted for name in (*each.keys, each.url_variable)]
    return names + ["OLLAMA_HOST", "OLLAMA_BASE_URL", "OLLAMA_MODEL"] * (
        split(model)[0] in ("ollama", "auto")
    )
