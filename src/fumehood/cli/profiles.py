"""`fumehood profile`: saved logins."""

import sys
from pathlib import Path

import click
import msgspec

from fumehood.browser import logins
from fumehood.browser.authority import action_at
from fumehood.browser.site_data import SiteData
from fumehood.browser.tab import check_url
from fumehood.cli.flags import chosen_policy, project_folder
from fumehood.cli.output import say, show_json, table, when
from fumehood.errors import FumehoodError, UsageError
from fumehood.policy.services import Url
from fumehood.record.home import state_home
from fumehood.record.tenants import check_name
from fumehood.text import one_line, some

_tenant_flag = click.option("--tenant", metavar="NAME", default="default", help="Whose login it is.")


def _storage_state(file: Path) -> SiteData:
    try:
        return msgspec.json.decode(file.read_bytes(), type=SiteData)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(
            f"{file} is not a Playwright storage state: {one_line(str(error))}; "
            "write one with context.storage_state(path=...)"
        ) from None


def _sign_in(
    url: str, via: list[str], policy: str | None, tenant: str, name: str, origins: list[str], expires: str
) -> None:
    from fumehood.cli.sign_in import SignIn, policy_for
    from fumehood.sandbox.blocking import Sandbox

    check_url(url)
    try:
        start = action_at(Url.parse(url.partition("#")[0].partition("?")[0])).origin
    except ValueError as error:
        raise UsageError(f"--url: {error}") from None
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("signing in needs a terminal; run this at one, or use --import FILE")
    posted_to = list(dict.fromkeys([start, *origins, *via]))
    chosen = policy_for(chosen_policy(policy, project_folder(None)), posted_to)
    with Sandbox(chosen, tenant=tenant, title=f"profile save {name}") as box:
        SignIn(box, lambda: box.browser.save_login(name, origins, expires=expires)).run(url)


@click.group("profile")
def profile_command() -> None:
    """Save, list and remove the browser's logins."""


@profile_command.command("save")
@click.argument("name")
@click.option("--origin", metavar="URL", multiple=True, required=True, help="An origin that it covers.")
@click.option("--url", metavar="URL", help="Sign in at this page, from the terminal.")
@click.option("--via", metavar="URL", multiple=True, help="Another origin that the sign-in posts to.")
@click.option(
    "--import",
    "file",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Take it from a Playwright storage state.",
)
@click.option("--expires", metavar="TIME", default="7d", show_default=True, help="How long it may be used.")
@_tenant_flag
@click.option("--policy", metavar="FILE", help="Use and trust this file in place of fumehood.toml.")
def save_profile(
    name: str,
    origin: tuple[str, ...],
    url: str | None,
    via: tuple[str, ...],
    file: Path | None,
    expires: str,
    tenant: str,
    policy: str | None,
) -> None:
    """Save a login, in place of any of that name."""
    if (url is None) == (file is None):
        raise UsageError("give either --url URL, to sign in here, or --import FILE")
    if file and (via or policy):
        raise UsageError("--via and --policy are for signing in with --url; drop them")
    # Before the owner has spent a one-time code on it.
    check_name(name, "login")
    check_name(tenant, "tenant")
    logins.check_lifetime(expires)
    home, origins = state_home(), logins.check_origins(origin)
    if url is not None:
        _sign_in(url, logins.check_origins(via) if via else [], policy, tenant, name, origins, expires)
    elif file and (dropped := logins.save(home, tenant, name, origins, expires, _storage_state(file))):
        say(f"dropped the entries for {some(dropped)}, which the login does not cover")
    login = logins.read(home, tenant, name)
    say(f"saved {login.owner} for {some(origins)}, until {when(login.expires)}")


@profile_command.command("list")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_profiles(tenant: str | None, as_json: bool) -> None:
    """List saved logins, without their values."""
    home, found = state_home(), []
    for each in logins.names(home, tenant):
        try:
            found.append(logins.read(home, *each))
        except FumehoodError as error:
            say(str(error))
    if as_json:
        public = ("tenant", "name", "origins", "expires")
        return show_json(
            [{key: getattr(each, key) for key in public} | {"expired": each.has_expired} for each in found]
        )
    if not found:
        return say("there are no saved logins; make one with `fumehood profile save`")
    return table(
        ("NAME", "TENANT", "EXPIRES", "ORIGINS"),
        (
            (
                each.name,
                each.tenant,
                "expired" if each.has_expired else when(each.expires),
                some(each.origins),
            )
            for each in found
        ),
    )


@profile_command.command("rm")
@click.argument("name")
@_tenant_flag
def remove_profile(name: str, tenant: str) -> None:
    """Remove a saved login. The site is not told, so its session goes on."""
    logins.remove(state_home(), tenant, name)
    say(f"removed {tenant}/{name}")
