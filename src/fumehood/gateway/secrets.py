"""Holds a run's secrets, outside the sandbox."""

import asyncio
import functools
import math
import operator
import os
import re
import time
import warnings
from collections.abc import Mapping

import msgspec

from fumehood.errors import SecretError
from fumehood.gateway.commands import HostCommands
from fumehood.policy.model import Policy
from fumehood.policy.services import REFERENCE, placeholder
from fumehood.record.masker import SHORTEST, Masker
from fumehood.threads import offload

_LONGEST = 16 << 10
_LONGEST_JSON = 1 << 20


def json_at(text: str, path: str) -> str:
    try:
        value = functools.reduce(operator.getitem, path.split("."), msgspec.json.decode(text))
    except msgspec.DecodeError, KeyError, TypeError, RecursionError:
        value = None
    if not isinstance(value, str):
        raise SecretError(f"its source is not JSON with text at {path}; check json, or sign in again")
    return value


class Secrets:
    def __init__(
        self, policy: Policy, commands: HostCommands, masker: Masker, given: Mapping[str, str] = {}
    ) -> None:
        """Blocks while it reads every secret, so that one which is missing stops the run before it starts."""
        self._policy = policy
        self._commands = commands
        self._masker = masker
        self._given = given
        self._values: dict[str, tuple[str, float]] = {}  # with the time until which each is good
        self._typed: dict[str, Masker] = {}
        self._ever: dict[str, dict[str, None]] = {}  # a renewed secret's earlier values may still be valid
        self._renewing = asyncio.Lock()
        for name in policy.secrets:
            self._load(name)

    @property
    def placeholders(self) -> dict[str, str]:
        """The variables that the sandbox gets."""
        by_source = {each.env: placeholder(name) for name, each in self._policy.secrets.items() if each.env}
        return by_source | {name: placeholder(name) for name in self._policy.secrets}

    def replaced(self, text: str) -> str:
        """With each secret's placeholder in its place."""
        for name, (value, _) in sorted(self._values.items(), key=lambda item: -len(item[1][0])):
            text = text.replace(value, placeholder(name))
        return self._masker.text(text)

    def _read(self, name: str) -> str:
        secret = self._policy.secrets[name]
        if secret.given:
            if not isinstance(self._given.get(name), str):
                raise SecretError(f'nothing was given for it; pass secrets={{"{name}": ...}} to the sandbox')
            return self._given[name].encode(errors="surrogatepass").decode()
        if secret.env:
            if secret.env not in os.environ:
                raise SecretError(f"the variable {secret.env} is not set; export it")
            return os.fsencode(os.environ[secret.env]).decode()
        if secret.command:
            return self._commands.run(secret.command).decode()
        try:
            with open(path := self._policy.path(secret.file or ""), encoding="utf-8-sig") as file:
                return file.read(_LONGEST_JSON if secret.json else _LONGEST + 1)
        except OSError as error:
            raise SecretError(f"{path} cannot be read: {error.strerror}") from None

    def _load(self, name: str) -> None:
        started = time.monotonic()
        try:
            value, secret = self._read(name), self._policy.secrets[name]
            value = json_at(value, secret.json) if secret.json else value
            value = value if secret.given else value.strip()
            if len(value) < SHORTEST:
                raise SecretError(f"it has under {SHORTEST} characters, too few to mask; use a longer one")
            if len(value) > _LONGEST or re.search(r"[\x00-\x1f\x7f]", value):
                raise SecretError("it must be one line of at most 16 KiB, with the value alone")
        except UnicodeDecodeError:
            raise SecretError(f"the secret {name} is not UTF-8 text; save it as UTF-8") from None
        except SecretError as error:
            raise SecretError(f"the secret {name}: {error}") from None
        self._masker.add(value)
        self._ever.setdefault(name, {})[value] = None
        self._values[name] = value, started + (self._policy.secrets[name].ttl or math.inf)

    async def fill(self, template: str) -> str:
        for name in re.findall(REFERENCE, template):
            if time.monotonic() >= (seen := self._values[name])[1]:
                async with self._renewing:
                    if self._values[name] is seen:
                        await offload(self._load, name)
        return re.sub(REFERENCE, lambda match: self._values[match[1]][0], template)

    async def typed(self, name: str) -> str:
        """What the browser types: the secret, or the present one-time code that it stands for."""
        text = await self.fill(f"{{{{{name}}}}}")
        if self._policy.secrets[name].totp:
            import pyotp

            try:
                with warnings.catch_warnings(action="ignore"):  # of a short key, which the site chose
                    text = pyotp.TOTP(text.replace(" ", "")).now()
            except ValueError:
                raise SecretError(f"the secret {name} is not a Base32 key for one-time codes") from None
            self._masker.add(text)
        self._typed.setdefault(name, Masker()).add(text)
        return text

    @property
    def were_typed(self) -> bool:
        return bool(self._typed)

    def typed_in(self, data: bytes) -> tuple[str, ...]:
        return tuple(name for name, known in self._typed.items() if known.finds(data))

    def newer_than(self, old: Secrets) -> list[str]:
        """The secrets whose value `old` has never had."""
        return [name for name, (value, _) in self._values.items() if value not in old._ever.get(name, ())]

    def revoke(self) -> dict[str, str | None]:
        """Blocks. Each command gets its secret on standard input. Returns, by secret, what went wrong."""
        outcomes: dict[str, str | None] = {}
        for name, secret in self._policy.secrets.items():
            for value in reversed(self._ever[name]) if secret.revoke else ():
                try:
                    self._commands.run(secret.revoke, stdin=value.encode())
                    outcomes.setdefault(name, None)
                except SecretError as error:
                    outcomes[name] = str(error)
        return outcomes
