"""Takes the sandbox's credentials off a request to a service, and puts the owner's on."""

import asyncio
import base64
import re
import time
from urllib.parse import quote, quote_plus, unquote_plus, urlencode

import msgspec

from fumehood.errors import SecretError
from fumehood.gateway import client, trades
from fumehood.gateway.messages import Headers
from fumehood.gateway.secrets import Secrets
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy.payload import loose
from fumehood.policy.services import OAuth2, Service
from fumehood.record.masker import SHORTEST, Masker
from fumehood.record.recorder import Recorder

# With a key of its own, an agent could act in an attacker's account and leave data there.
_CREDENTIAL_HEADER = re.compile(
    r".*(authorization|cookie|apikey|accesskey|subscriptionkey|secret|password|credential).*|x?auth(?!or).*|x?token|xkey"
    r"|.*(auth|access|private|session|security|api|bearer|vault)token"
)
_CREDENTIAL_FIELDS = frozenset(
    ("token", "apitoken", "accesstoken", "apikey", "authtoken", "privatetoken", "oauthtoken", "clientsecret")
)
_TOKEN_MARGIN = 0.9  # of its lifetime


class _Token(msgspec.Struct):
    access_token: str
    expires_in: float = 3600


class Credentials:
    def __init__(self, secrets: Secrets, masker: Masker, upstream: Upstream, recorder: Recorder) -> None:
        self.secrets = secrets
        self._masker = masker
        self._upstream = upstream
        self._recorder = recorder
        self._tokens: dict[str, tuple[str, float]] = {}  # by service
        self._traded: dict[str, str] = {}  # by service
        self._fetching = asyncio.Lock()

    async def apply(
        self, service: Service, target: str, headers: Headers, *, trading: bool = False
    ) -> tuple[str, Headers]:
        """The request's body is never touched: a placeholder in it stays a placeholder."""
        try:
            added = {name: await self.secrets.fill(value) for name, value in service.headers.items()}
            fields = {name: await self.secrets.fill(value) for name, value in service.query.items()}
            if service.basic:
                added["Authorization"] = await self._basic(service.basic.username, service.basic.password)
            elif service.oauth2:
                added["Authorization"] = f"Bearer {await self._token(service.url, service.oauth2)}"
        except SecretError as error:
            raise Unreachable(f"the request was not sent: {error}") from None
        if service.url in self._traded and not trading:
            added = {name: value for name, value in added.items() if name.lower() != "authorization"}
            added["Authorization"] = f"Bearer {self._traded[service.url]}"
        strips = service.has_credentials
        ours = set(map(loose, (*added, *service.strip)))
        kept = [
            header
            for header in headers
            if (name := loose(header[0].decode())) not in ours
            and not (strips and _CREDENTIAL_HEADER.fullmatch(name))
        ]
        target = _with_fields(
            target, fields, (_CREDENTIAL_FIELDS if strips else frozenset()).union(map(loose, service.strip))
        )
        return target, kept + [(name.encode(), value.encode()) for name, value in added.items()]

    async def _basic(self, user: str, password: str, *, form_encoded: bool = False) -> str:
        parts = [await self.secrets.fill(template) for template in (user, password)]
        login = ":".join(map(quote_plus, parts) if form_encoded else parts)
        return f"Basic {base64.b64encode(login.encode()).decode()}"

    def traded(self, service: Service, reply: bytearray) -> bytes:
        """Keeps the token for the service's other operations. Returns the reply for the sandbox."""
        assert service.trade
        self._traded[service.url], harmless = trades.split(reply, service.trade.field, self._masker)
        return harmless

    def rejected(self, service: Service) -> None:
        """The next request gets a new token. This one is not repeated."""
        self._tokens.pop(service.url, None)

    async def _token(self, service: str, oauth2: OAuth2) -> str:
        async with self._fetching:
            if service not in self._tokens or time.monotonic() >= self._tokens[service][1]:
                self._tokens[service] = await self._fetch_token(oauth2)
            return self._tokens[service][0]

    async def _fetch_token(self, oauth2: OAuth2) -> tuple[str, float]:
        started = time.monotonic()
        login = await self._basic(oauth2.client_id, oauth2.client_secret, form_encoded=True)
        self._masker.add(login.removeprefix("Basic "))
        form = {"grant_type": "client_credentials"} | ({"scope": oauth2.scope} if oauth2.scope else {})
        headers = [
            (b"Authorization", login.encode()),
            (b"Content-Type", b"application/x-www-form-urlencoded"),
        ]
        headers.append((b"Accept", b"application/json"))
        status, body = await client.post(self._upstream, oauth2.token_url, headers, urlencode(form).encode())
        self._recorder.note("token", url=str(oauth2.token_url), status=status)
        try:
            token = msgspec.json.decode(body, type=_Token, strict=False)
        except msgspec.DecodeError, UnicodeDecodeError:
            token = None
        if status != 200 or token is None or not re.fullmatch(rf"[!-~]{{{SHORTEST},}}", token.access_token):
            raise SecretError(
                f"{oauth2.token_url} gave status {status} and no token; check oauth2 in the policy"
            )
        self._masker.add(token.access_token)
        return token.access_token, started + token.expires_in * _TOKEN_MARGIN


def _with_fields(target: str, fields: dict[str, str], stripped: frozenset[str]) -> str:
    path, _, query = target.partition("?")
    dropped = stripped.union(map(loose, fields))
    pairs = query.split("&") if query else []
    kept = [
        pair
        for pair in pairs
        if dropped.isdisjoint(loose(unquote_plus(part.partition("=")[0])) for part in pair.split(";"))
    ]
    kept += [f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in fields.items()]
    return target if kept == pairs else f"{path}?{'&'.join(kept)}".removesuffix("?")
