"""A webhook's table in the settings file. All that a task may do is fixed here, and none of it by a sender."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import msgspec

from fumehood.policy import hosts
from fumehood.policy.base import Count, Misfit, Section, Text, Tokens
from fumehood.policy.units import Duration
from fumehood.record.tenants import OWNER, check_name

_Texts = Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)]


class Callback(str):
    is_local: bool

    @classmethod
    def parse(cls, value: object) -> Self:
        url, callback = urlsplit(str(value)), cls(value)
        callback.is_local = hosts.is_localhost(hosts.canonical(url.hostname or "?"))
        if url.port == 0 or not (url.scheme == "https" or (url.scheme == "http" and callback.is_local)):
            raise ValueError(
                "a result would travel in the clear; write an https address, or one on localhost"
            )
        return callback


class Terms(Section, frozen=True):
    project: Text
    verify: _Texts
    secret_env: Text | None = None
    secret_file: Text | None = None
    scheme: Literal["standard", "github"] = "standard"
    when: dict[str, str] = {}  # what a message's fields must be; any other message is ignored
    text: _Texts = ("text",)  # the fields that are handed to the agent
    callback: Callback | None = None
    tenant: Text = OWNER  # whose policy, quota and record it has
    request: Text = "Change the project so that the issue above is resolved."
    setup: tuple[Text, ...] = ()
    model: Text | None = None
    max_steps: Count | None = None
    max_tokens: Tokens | None = None
    max_cost: Annotated[float, msgspec.Meta(gt=0)] | None = None
    timeout: Duration | None = None
    pr: bool = False
    at_once: Count = 1
    queue: Count = 100

    def __post_init__(self) -> None:
        check_name(self.tenant, "tenant")
        if (self.secret_env is None) == (self.secret_file is None):
            raise Misfit("secret_env", "a webhook needs its secret; give one of secret_env and secret_file")
