"""The server's settings file: its tenants, their policies and the quotas."""

import os
import tomllib
from collections.abc import Callable
from typing import Annotated, Self

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.base import Count, Section, Text
from fumehood.policy.model import Policy, convert, read_file
from fumehood.policy.sections import Tier
from fumehood.policy.units import Duration, Size, Wait
from fumehood.record.tenants import OWNER, check_name
from fumehood.server.webhooks.terms import Terms

_Amount = Annotated[int, msgspec.Meta(ge=0)]


class Tenant(Section, frozen=True):
    policy: Text | None = None  # a path; without one there is no network
    templates: tuple[Text, ...] = ()  # those of the owner's that it may start from
    min_isolation: Tier | None = None  # in place of the server's
    max_sandboxes: Count = 16  # running or queued
    max_requests: Count = 1024  # under way at once
    max_buffered: Size = Size(512 << 20)  # of their bodies and files, in the server's own memory
    max_snapshots: _Amount = 100
    max_workspaces: _Amount = 20
    max_uploads: Size = Size(1 << 30)  # of all its uploaded runs together
    keep_uploads: Duration = Duration(15 * 86400)


class File(Section, frozen=True):
    min_isolation: Tier | None = None  # by default gvisor if there are several tenants
    max_sandboxes: Count = 64  # of all tenants together
    queue: _Amount = 64  # starts that may wait for a place
    queue_wait: Wait = Wait(30)
    idle: Duration = Duration(600)  # without a request, after which a sandbox is ended
    grace: Wait = Wait(10)  # for requests under way at shutdown
    tenants: dict[str, Tenant] = {}
    webhooks: dict[str, Terms] = {}


class Settings:
    """A tenant that the file does not name has the default policy and the default quotas."""

    def __init__(self, file: File | None = None, base: str = ".") -> None:
        self.file = file or File()
        self.base = os.path.abspath(base)  # where the file's relative paths start
        self.token_holders: Callable[[], set[str]] = set  # tenants that the file need not name
        self.policies = {
            name: Policy.load(os.path.join(self.base, os.path.expanduser(tenant.policy)))
            for name, tenant in self.file.tenants.items()
            if check_name(name, "tenant") and tenant.policy
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        text = read_file(path := os.fspath(path))
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise PolicyError(f"{path} is not valid TOML: {error}") from None
        return cls(convert(document, File, path, text), os.path.dirname(path))

    def tenant(self, name: str) -> Tenant:
        usual = Tenant(max_sandboxes=self.file.max_sandboxes) if name == OWNER else Tenant()
        return self.file.tenants.get(name, usual)

    def policy(self, tenant: str) -> Policy:
        """On the tenant's minimum tier, unless its policy has a stronger one."""
        policy = self.policies.get(tenant) or Policy()
        least = self.tenant(tenant).min_isolation or self.file.min_isolation
        if least is None:
            has_several = len({*self.file.tenants, *self.token_holders()} - {OWNER}) > 1
            least = "gvisor" if has_several and "isolation" not in policy._document else "process"
        return policy.at_least(least)
