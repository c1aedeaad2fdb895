"""`fumehood read`."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click

from fumehood.browser.controls import Control
from fumehood.browser.tab import check_url
from fumehood.cli import summary
from fumehood.cli.app import NO
from fumehood.cli.flags import chosen_policy, project_folder, sandbox_flags
from fumehood.cli.output import say, show
from fumehood.cli.public_web import public_web
from fumehood.errors import UsageError
from fumehood.policy import hosts
from fumehood.policy.model import Policy
from fumehood.record.store import Store
from fumehood.sandbox.blocking import Sandbox
from fumehood.text import one_line


def _for_reading(policy: Policy, url: str) -> Policy:
    try:
        parts = urlsplit(url)
        host, port = hosts.parse_authority(parts.netloc.rpartition("@")[2], hosts.WEB_PORTS[parts.scheme])
    except ValueError as error:
        raise UsageError(f"{one_line(url)} is not a web address: {error}") from None
    return public_web(policy, [(host, port)])


def _with_addresses(text: str, controls: list[Control]) -> str:
    """In place of the links' refs, which a page's own text cannot imitate."""
    known = {
        each.ref: quote(each.href, safe="%/:?#@!$&'*+,;=")
        for each in controls
        if each.href.startswith(("http://", "https://"))
    }
    return re.sub(r"(?<=\]\()(?:f\d+)?e\d+(?=[ )])", lambda ref: known.get(ref[0], ref[0]), text)


@click.command("read")
@click.argument("url")
@click.option(
    "--screenshot", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="Save a PNG too."
)
@click.option("--links", is_flag=True, help="Give each link's address, which a person would not see.")
@click.option("--record", is_flag=True, help="Keep a video and a trace with the run.")
@click.option("--auth", "profile", metavar="PROFILE", help="Use a saved login.")
@click.option("--provider", metavar="local|cdp", help="cdp drives a browser outside, which is not confined.")
@click.option("--cdp-endpoint", metavar="URL", help="That browser's address.")
@sandbox_flags
def read_command(
    url: str, screenshot: Path | None, links: bool, policy: str | None, workspace: str | None, **flags: Any
) -> int:
    """Print a web page as Markdown, from a browser in a sandbox that holds no data.

    A localhost URL means this machine's port.
    """
    if "://" not in url and not url.startswith(("file:", "data:", "javascript:", "about:")):
        url = ("http://" if url.startswith(("localhost", "127.", "[::1]")) else "https://") + url
    check_url(url)
    chosen = _for_reading(chosen_policy(policy, project_folder(workspace)), url)
    with Sandbox(chosen, title=f"read {url}", **flags) as box:
        page = box.browser.open(url)
        if page.url == "about:blank":
            say(
                f"{one_line(url)} gives a file or nothing, not a page; fetch it with curl under `fumehood exec`"
            )
            return NO
        text = page.observe(cap=None).text
        show(_with_addresses(text, page.controls()) if links else text)
        if screenshot:
            screenshot.write_bytes(page.screenshot())
    store = Store()
    for line in summary.after(store, store.find(box.id)):
        say(line)
    if (page.status or 0) >= 400:
        say(f"the server answered with status {page.status}")
        return NO
    return 0
