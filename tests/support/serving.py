"""A real server in the test's own process, on a free port of loopback."""

import contextlib

import httpx2

from fumehood.policy.model import convert
from fumehood.server.running import Running
from fumehood.server.service import Service
from fumehood.server.settings import File, Settings

OWNERS_TOKEN = "dummy-owners-token-0123456789"


class Served:
    def __init__(self, running):
        self.url, self.port, self.service = running.url, running.port, running.service

    def token(self, tenant="acme", rights=("run",), **more):
        return self.service.tokens.issue(tenant, rights, **more)[0]

    def options(self, *whose, **more):
        """For `Sandbox(**options)`, with a new token."""
        return {"server": self.url, "token": self.token(*whose, **more)}

    def client(self, token=OWNERS_TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)


@contextlib.contextmanager
def serving(policies=None, /, **file):
    """`policies` are by tenant, and the keywords are the keys of the settings file."""
    settings = Settings(convert({"grace": 0, "min_isolation": "process"} | file, File, "settings"))
    settings.policies |= policies or {}
    with Running(Service(settings, OWNERS_TOKEN)) as running:
        yield Served(running)
