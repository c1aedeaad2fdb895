"""`fumehood serve` and `fumehood token`."""

import contextlib
import os
import signal
import threading
from ipaddress import ip_address

import click

from fumehood.cli.output import say, show, show_json, table, when
from fumehood.errors import UsageError
from fumehood.policy.model import Policy
from fumehood.policy.units import Duration
from fumehood.record.home import state_home
from fumehood.record.tenants import OWNER
from fumehood.sandbox.remote.wire import Right
from fumehood.server import tokens
from fumehood.server.settings import Settings

USUAL_PORT = 4478


def _is_loopback(host: str) -> bool:
    """To listen on 0.0.0.0 is to listen everywhere, though to dial it is to dial this machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=USUAL_PORT, show_default=True, help="0 takes a free one."
)
@click.option("--settings", "settings_file", metavar="FILE", help="Tenants, their policies and the quotas.")
@click.option("--policy", "policy_file", metavar="FILE", help="The most that the owner's own token may do.")
@click.option("--tls-cert", metavar="FILE", help="The certificate and its chain, as PEM.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is in another file.")
@click.option(
    "--behind-proxy", is_flag=True, help="Allow plain HTTP beyond loopback: a proxy in front has the TLS."
)
@click.option("--fleet", metavar="HEAD:PORT", help="Run the sandboxes on this fleet.")
def serve_command(
    host: str,
    port: int,
    settings_file: str | None,
    policy_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    behind_proxy: bool,
    fleet: str | None,
) -> None:
    """Put sandboxes, runs and approvals on HTTP, for clients that have a token."""
    from fumehood.server.running import Running, Tls
    from fumehood.server.service import Service

    if tls_key and not tls_cert:
        raise UsageError("--tls-key goes with --tls-cert; give both")
    if not (tls_cert or behind_proxy or _is_loopback(host)):
        raise UsageError(
            f"on {host}, tokens would travel in the clear; add --tls-cert FILE, or --behind-proxy"
        )
    settings, home = Settings.load(settings_file) if settings_file else Settings(), state_home()
    if policy_file:
        settings.policies[OWNER] = Policy.load(policy_file)
    held, stopping = contextlib.ExitStack(), threading.Event()
    if fleet:  # before the signals are ours, since Ray takes them
        from fumehood.fleet import Fleet, front

        joined = held.enter_context(Fleet(fleet, wait=settings.file.queue_wait))
        service: Service = (served := front.Front(settings, tokens.owners_token(home), joined))
        app = front.front_app(served)
    else:
        service, app = Service(settings, tokens.owners_token(home)), None
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) != signal.SIG_IGN or each != signal.SIGHUP:  # nohup
            signal.signal(each, lambda *_: stopping.set())
    with held, Running(service, host, port, Tls(tls_cert, tls_key) if tls_cert else None, app) as running:
        place = f"${tokens.VARIABLE}" if tokens.VARIABLE in os.environ else tokens.owners_file(home)
        say(f"serving on {running.url}; the owner's token is in {place}")
        stopping.wait()
        say("shutting down")


@click.group("token")
def token_command() -> None:
    """The tokens that `fumehood serve` takes. A change holds at once."""


@token_command.command()
@click.option("--tenant", metavar="NAME", required=True, help="Whose it is.")
@click.option(
    "--can",
    type=click.Choice(tokens.RIGHTS),
    multiple=True,
    default=["run"],
    show_default=True,
    help="A right; repeatable.",
)
@click.option("--expires", metavar="DURATION", default="30d", show_default=True, help='Or "none".')
@click.option("--note", default="", help="For the list.")
def create(tenant: str, can: tuple[Right, ...], expires: str, note: str) -> None:
    """Print a new token. It cannot be shown again."""
    try:
        life = Duration.parse(expires)
    except ValueError as error:
        raise UsageError(str(error)) from None
    token, caller = tokens.Tokens(state_home()).issue(tenant, can, life, note)
    show(token)
    say(
        f"for {tenant}, with the right to {' and '.join(caller.rights)}; to end it: fumehood token revoke {caller.id}"
    )


@token_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_tokens(as_json: bool) -> None:
    """Each token's id, tenant, rights and end."""
    every = tokens.Tokens(state_home()).every()
    if as_json:
        show_json(every)
    elif every:
        rows = (
            (
                each.id,
                each.tenant,
                ",".join(each.rights),
                when(each.expires) if each.expires else "never",
                each.note,
            )
            for each in every
        )
        table(["ID", "TENANT", "CAN", "EXPIRES", "NOTE"], rows)
    else:
        say("there is no token but the owner's; `fumehood token create --tenant NAME` makes one")


@token_command.command()
@click.argument("name", metavar="ID")
def revoke(name: str) -> None:
    """End a token, and the sandboxes that no other token has used."""
    tokens.Tokens(state_home()).revoke(name)
    say(f"the token {name} is revoked")
