"""The sections about secrets, services, host tools, private data and approvals."""

import re
from typing import Annotated, Literal, Self

import msgspec

from fumehood.policy import hosts
from fumehood.policy.base import Count, Misfit, Section, Text, Tokens
from fumehood.policy.conditions import Condition
from fumehood.policy.hosts import HostPattern
from fumehood.policy.operations import Operation, readings
from fumehood.policy.units import Duration, Size, Wait

REFERENCE = r"\{\{\s*(\w+)\s*\}\}"
_HEADER_NAME = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_FRAMING = ("host", "content-length", "transfer-encoding", "connection", "upgrade")
MediaType = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9.+-]+/([a-z0-9.+-]+|\*)\Z")]


def placeholder(name: str) -> str:
    """What the sandbox holds in place of a secret. It is worth nothing anywhere."""
    return f"fumehood-placeholder-{name}"


class Url(str):
    scheme: str
    host: str
    port: int
    target: str

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(r"(?i)(https?)://([^/?#@*]+)([/?][!-~]*)?", str(value).strip())
        if not match:
            raise ValueError(
                'this is not a URL with one host and no login; write one such as "https://api.example.com"'
            )
        url = cls(match[0])
        url.scheme, url.target = match[1].lower(), "/" + (match[3] or "").removeprefix("/")
        url.host, url.port = hosts.parse_authority(match[2], hosts.WEB_PORTS[url.scheme])
        return url

    @property
    def is_local(self) -> bool:
        return hosts.is_localhost(self.host)

    def governs(self, host: str, port: int) -> bool:
        """Ports 80 and 443 of one host are usually the same server."""
        if self.is_local:
            return port == self.port and hosts.is_localhost(host)
        return host == self.host and (port == self.port or {port, self.port} == {80, 443})


class Secret(Section, frozen=True):
    env: Text | None = None
    file: Text | None = None
    command: tuple[Text, ...] = ()
    given: bool = False  # by the program that starts the sandbox
    json: Text | None = None  # the source holds JSON, and the secret is at this dotted path
    ttl: Duration | None = None
    revoke: tuple[Text, ...] = ()
    origins: tuple[Url, ...] = ()  # where the browser may type it
    field: Literal["password", "any"] = "password"
    totp: bool = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.env, self.file, self.command, self.given))) != 1:
            raise Misfit("env", "a secret has exactly one source: env, file or command")
        if any(origin.target != "/" for origin in self.origins):
            raise Misfit("origins", 'an origin has no path; write one such as "https://staging.example.com"')
        if self.ttl and self.env:
            raise Misfit("ttl", "a variable cannot change during a run; use file or command, or remove ttl")


class Basic(Section, frozen=True):
    username: str
    password: str = ""


class OAuth2(Section, frozen=True):
    token_url: Url
    client_id: Text
    client_secret: Text
    scope: str = ""


class Trade(Section, frozen=True):
    """The operation in which a client trades the key for a token, and the reply's field that holds it."""

    operation: Operation
    field: Text


class Service(Section, frozen=True):
    url: Url
    headers: dict[str, str] = {}
    query: dict[Text, str] = {}
    basic: Basic | None = None
    oauth2: OAuth2 | None = None
    allow: tuple[Operation, ...] = ()
    read: tuple[Operation, ...] = ()
    sign_in: tuple[Operation, ...] = ()
    ask: tuple[Operation, ...] = ()
    private: bool | None = None
    idempotency_key: Text | None = None
    max_requests: Count | None = None
    max_bytes_in: Size | None = None
    max_bytes_out: Size | None = None
    content_types: tuple[MediaType, ...] | None = None
    request_types: tuple[MediaType, ...] | None = None
    strip: tuple[Text, ...] = ()  # more headers and query fields that carry a client's own key
    drop_fields: tuple[Text, ...] = ()
    trade: Trade | None = None
    model_api: bool = False  # each body and WebSocket message is a call to a model
    provider_may: tuple[Text, ...] = ()
    max_tokens: Tokens | None = None

    def __post_init__(self) -> None:
        if self.url.target != "/":
            raise Misfit("url", f"a service is an origin; move {self.url.target} into each operation's path")
        for name in (*self.headers, *filter(None, [self.idempotency_key])):
            if not re.fullmatch(_HEADER_NAME, name) or name.lower() in _FRAMING:
                raise Misfit("headers", f"{name!r} is not a header that a service can set")
        if any(re.search(r"[\x00-\x1f\x7f]", value) for value in self.headers.values()):
            raise Misfit("headers", "a header's value cannot hold a line break or a control character")
        if bool(self.basic) + bool(self.oauth2) + ("authorization" in map(str.lower, self.headers)) > 1:
            raise Misfit(
                "headers", "basic, oauth2 and an Authorization header are three ways to one header; keep one"
            )
        for key in ("provider_may", "max_tokens"):
            if getattr(self, key) and not self.model_api:
                raise Misfit(key, "this is for a model's API; add model_api = true")
        listed = map(str, (*self.allow, *self.read, *self.sign_in, *self.ask))
        if self.trade and (self.oauth2 or str(self.trade.operation) not in listed):
            raise Misfit("trade", "list its operation in sign_in as well, and do not use it with oauth2")
        asked = {str(each) for each in self.ask if not each.has_terms}
        for each in (*self.allow, *self.read, *self.sign_in):
            if not each.has_terms and str(each) in asked:
                raise Misfit("ask", f'"{each}" is both allowed and asked about; keep it in one list')

    def _templates(self) -> list[str]:
        basic = [self.basic.username, self.basic.password] if self.basic else []
        oauth2 = [self.oauth2.client_id, self.oauth2.client_secret] if self.oauth2 else []
        return [*self.headers.values(), *self.query.values(), *basic, *oauth2]

    def secret_names(self) -> set[str]:
        return {name for template in self._templates() for name in re.findall(REFERENCE, template)}

    @property
    def has_credentials(self) -> bool:
        return bool(self.basic or self.oauth2 or self.secret_names())

    @property
    def is_private(self) -> bool:
        return self.has_credentials if self.private is None else self.private

    @property
    def reads_bodies(self) -> bool:
        listed = (*self.allow, *self.read, *self.sign_in, *self.ask)
        return self.model_api or any(each.has_terms for each in listed)

    def trades_at(self, method: str, path: str) -> bool:
        """However the path is spelt, since its reply must not go in as it is."""
        trade = self.trade
        return bool(trade and any(trade.operation.may_match(method, each) for each in readings(path) or ()))


class ToolRules(Section, frozen=True):
    """A list holds alternatives. In each, every argument that it names must meet its condition."""

    allow: bool | tuple[dict[str, Condition], ...] = False
    ask: bool | tuple[dict[str, Condition], ...] = False
    read: bool = False  # it changes nothing
    private: bool = False  # its results are private data
    share: bool = False  # it may be given private data

    def alternatives(self) -> list[dict[str, Condition]]:
        return [each for rules in (self.allow, self.ask) if not isinstance(rules, bool) for each in rules]


class Flow(Section, frozen=True):
    share_with: tuple[HostPattern, ...] = ()


class Approvals(Section, frozen=True):
    wait: Wait | None = None
    notify: str | tuple[Text, ...] = ()

    def __post_init__(self) -> None:
        try:
            if isinstance(self.notify, str):
                Url.parse(self.notify)
        except ValueError:
            raise Misfit(
                "notify", 'write a webhook\'s URL, or a command as a list: ["notify-send", "fumehood"]'
            ) from None
