"""Who a caller is. Only a token's hash is stored, and it is looked up for every request."""

import hashlib
import hmac
import math
import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import msgspec

from fumehood.errors import AccessError, RecordError, UsageError
from fumehood.record.home import building, write_whole
from fumehood.record.tenants import OWNER, check_name
from fumehood.sandbox.remote.problems import TokenError
from fumehood.sandbox.remote.wire import Right
from fumehood.text import one_line

FORMAT = 1
VARIABLE = "FUMEHOOD_TOKEN"
RIGHTS: tuple[Right, ...] = get_args(Right)


class Caller(msgspec.Struct, frozen=True):
    id: str  # names the token, and cannot stand for it
    tenant: str
    rights: tuple[Right, ...]
    expires: float | None = None
    note: str = ""
    format: int = FORMAT

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()

    def need(self, *any_of: Right) -> None:
        if not set(any_of) & set(self.rights):
            raise AccessError(
                f"this token lacks the right {' or '.join(any_of)}; "
                f"the server's owner can issue one with `fumehood token create --can {any_of[0]}`"
            )


_THE_OWNER = Caller("owner", OWNER, RIGHTS)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def owners_file(home: Path) -> Path:
    """Made once, so that a client's set-up outlasts the server."""
    if not (folder := home / "server-1").exists():
        with building(folder) as partial:
            write_whole(partial / "token", f"fh_{secrets.token_hex(24)}".encode())
    return folder / "token"


def owners_token(home: Path) -> str:
    given = os.environ.get(VARIABLE)
    token = (owners_file(home).read_text() if given is None else given).strip()
    if not re.fullmatch(r"[!-~]{16,512}", token):
        place = owners_file(home) if given is None else f"${VARIABLE}"
        raise UsageError(
            f"{place} must hold 16 to 512 ASCII characters and no space; try `openssl rand -hex 32`"
        )
    return token


def _read(path: Path) -> Caller | None:
    try:
        caller = msgspec.json.decode(path.read_bytes(), type=Caller)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        caller = None
    if caller is None or caller.format != FORMAT:
        raise RecordError(f"the token {path.name[:12]} is damaged, or of another version; revoke it")
    return caller


class Tokens:
    def __init__(self, home: Path, owners: str | None = None) -> None:
        self._folder = home / "tokens"
        self._owners = owners and _digest(owners)

    def issue(
        self, tenant: str, rights: Iterable[Right] = ("run",), life: float = 30 * 86400, note: str = ""
    ) -> tuple[str, Caller]:
        """The token, which cannot be had again, and what it stands for."""
        digest = _digest(token := f"fh_{secrets.token_hex(24)}")
        expires = None if math.isinf(life) else time.time() + life
        caller = Caller(
            digest[:12], check_name(tenant, "tenant"), tuple(dict.fromkeys(rights)), expires, one_line(note)
        )
        (self._folder / tenant).mkdir(parents=True, exist_ok=True)
        write_whole(self._folder / tenant / digest, msgspec.json.encode(caller))
        return token, caller

    def every(self) -> list[Caller]:
        return [caller for path in sorted(self._folder.glob("*/[!.]*")) if (caller := _read(path))]

    def holders(self) -> set[str]:
        """The tenants that have a token. Quick, since it reads none."""
        return {each.name for each in self._folder.glob("*") if any(each.glob("[!.]*"))}

    def revoke(self, name: str) -> None:
        found = list(self._folder.glob(f"*/{name}*")) if re.fullmatch("[0-9a-f]{12}", name) else []
        if not found:
            raise UsageError(f"there is no token {one_line(name, 12)!r}; `fumehood token list` shows the ids")
        found[0].unlink()

    def still_stands(self, caller: Caller) -> bool:
        return caller is _THE_OWNER or (
            not caller.has_expired and any((self._folder / caller.tenant).glob(f"{caller.id}*"))
        )

    def identify(self, token: str | None) -> Caller:
        if not token:
            raise TokenError("this server wants a token; send it as `Authorization: Bearer TOKEN`")
        digest = _digest(token)
        if self._owners and hmac.compare_digest(digest, self._owners):
            return _THE_OWNER
        caller = next(map(_read, self._folder.glob(f"*/{digest}")), None)
        if caller is None:
            raise TokenError("the token is unknown, or was revoked; ask the server's owner for a new one")
        if caller.has_expired:
            raise TokenError("the token has expired; ask the server's owner for a new one")
        return caller
