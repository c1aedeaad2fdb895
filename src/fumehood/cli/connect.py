"""`fumehood connect`, and `--upload`, which is the only thing that uses the connection."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from fumehood.cli.app import NO
from fumehood.cli.output import say, show, when
from fumehood.errors import AccessError, FumehoodError, ServerError, UsageError
from fumehood.record.home import state_home, write_whole
from fumehood.record.masker import Masker
from fumehood.sandbox.remote import upload, wire
from fumehood.sandbox.remote.connection import Connection
from fumehood.sandbox.runs import open_store
from fumehood.text import one_line

_GREETING_SECONDS, _UPLOAD_SECONDS = 30, 600


class Target(msgspec.Struct):
    url: str
    token: str
    tenant: str = ""
    format: Literal[1] = 1

    def _ask(self, path: str, content: bytes | None, kind: Any) -> Any:
        async def body() -> AsyncIterator[bytes]:
            yield content or b""

        async def ask() -> Any:
            connection = Connection(self.url, self.token)
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS if content else _GREETING_SECONDS):
                    return await connection.ask(
                        "POST" if content else "GET", path, body() if content else None, kind
                    )
            except TimeoutError:
                raise ServerError(f"the server at {self.url} did not answer in time; try again") from None
            finally:
                await connection.retire()

        return asyncio.run(ask())

    def send(self, name: str) -> None:
        store, masker = open_store(), Masker()
        masker.add(self.token)
        run = store.find(name)
        receipt = self._ask("/uploads", upload.pack(store, run, masker), upload.Receipt)
        until = when(min(max(receipt.expires, 0), 1 << 35))
        say(f"uploaded run {run.id} to {self.url}, where it is {one_line(receipt.id, 40)} until {until}")

    def send_after(self, run: str) -> None:
        """A failed upload does not change a run's verdict. A test that could not start has no run."""
        try:
            if run:
                self.send(run)
        except FumehoodError as error:
            say(f"run {run} was not uploaded: {error}. To try again: fumehood connect --send {run}")


def _file() -> Path:
    return state_home() / "connection.json"


def target(*, local_only: bool = False) -> Target:
    """Asked for before a run starts, so that no work is spent on one that cannot be sent."""
    if local_only:
        raise UsageError("--local-only forbids --upload; drop one")
    try:
        return msgspec.json.decode(_file().read_bytes(), type=Target)
    except FileNotFoundError, msgspec.DecodeError:
        raise UsageError("there is no server to upload to; name one with `fumehood connect URL`") from None


def _token() -> str:
    """Never an argument, which other users could read."""
    if token := os.environ.get("FUMEHOOD_TOKEN"):
        return token
    if sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True))
    return sys.stdin.buffer.readline(1024).decode("utf-8-sig", "replace")


def _connect(url: str) -> None:
    wanted = Target(url.strip().rstrip("/"), _token().strip())
    identity = wanted._ask("/identity", None, wire.Identity)
    if "run" not in identity.rights:
        raise AccessError("this token lacks the right run, which an upload needs; ask for another")
    wanted.tenant = one_line(identity.tenant, 64)
    write_whole(_file(), msgspec.json.encode(wanted))
    say(f"connected to {wanted.url} as {wanted.tenant}. Nothing is sent there unless you add --upload")


@click.command("connect")
@click.argument("url", required=False)
@click.option("--send", metavar="RUN", help="Upload a run that has ended.")
@click.option("--forget", is_flag=True, help="Remove the server and its token from this machine.")
def connect_command(url: str | None, send: str | None, forget: bool) -> int:
    """Name the server that --upload sends runs to, or show it.

    The token is $FUMEHOOD_TOKEN, or is asked for, or is read from standard input.
    """
    if forget and (url or send):
        raise UsageError("--forget takes nothing else; drop one")
    if forget:
        _file().unlink(missing_ok=True)
        say("no server is connected now")
    if url:
        _connect(url)
    if send:
        target().send(send)
    if url or send or forget:
        return 0
    if not _file().exists():
        say("no server is connected; name one with `fumehood connect URL`")
        return NO
    show(f"{target().url} as {target().tenant}")
    return 0
