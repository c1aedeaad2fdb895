"""Each sandbox is a real server's. What a client may not say in a policy, its tenant's policy says."""

import contextlib
import os

from fumehood import Policy
from fumehood.record.tenants import OWNER
from fumehood.sandbox import options as sandbox_options
from fumehood.server.narrowing import ALLOWED
from support.serving import serving

SUITE = ("sandbox", "browser", "gateway", "workspace", "saved", "lookup", "record", "review")
CANNOT = {}

_AT_THE_CLIENT = {("workspace", "show"), ("workspace", "env_files"), ("review",)}


def _clients_part(table, above=()):
    found = {}
    for name, value in table.items():
        if (key := (*above, name)) in ALLOWED | _AT_THE_CLIENT:
            found[name] = value
        elif isinstance(value, dict) and (part := _clients_part(value, key)):
            found[name] = part
    return found


def _like(policy, document):
    return Policy.__new__(Policy)._fill(document, policy.source, policy.base)


class _Servers:
    """One for each state folder, which it shares with the tests so that they can read the record."""

    def __init__(self):
        self._running = {}

    def current(self):
        home = os.environ["FUMEHOOD_HOME"]
        if home not in self._running:
            self.close(even_busy=False)
            held = contextlib.ExitStack()
            self._running[home] = held.enter_context(serving()), held
        return self._running[home][0]

    def close(self, *, even_busy=True):
        for home, (served, held) in list(self._running.items()):
            if even_busy or not served.service.registry.places.total():
                held.close()
                del self._running[home]

    def arrange(self, policy, workspace, options):
        whole = sandbox_options.settings(policy, options).policy
        served, tenant = self.current(), options.pop("tenant", None) or OWNER
        document = {name: value for name, value in whole._document.items() if name != "review"}
        document["workspace"] = {
            key: value
            for key, value in document.get("workspace", {}).items()
            if key not in ("show", "env_files")
        }
        if whole.sections.services:  # a client that has a policy of its own gives up its tenant's services
            policy = None
            options = {name: value for name, value in options.items() if name not in sandbox_options._PLACES}
        else:
            policy = policy and _like(policy, _clients_part(policy._document))
        served.service.settings.policies[tenant] = _like(whole, document)
        return policy, workspace, options | served.options(tenant, ("run", "approve"))


@contextlib.contextmanager
def arranged():
    with contextlib.closing(_Servers()) as servers:
        yield servers.arrange
