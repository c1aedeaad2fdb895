"""A sandbox's secrets are read, renewed and revoked at its owner's. Its node gets their values, in memory alone."""

import time
from collections.abc import Mapping
from typing import Any

from fumehood.errors import SecretError
from fumehood.fleet.messages import Terms
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.secrets import Secrets
from fumehood.policy.model import Policy
from fumehood.record.masker import Masker

_OF_THE_SOURCE = ("env", "file", "command", "json", "ttl", "revoke")


class Lent(dict[str, str]):
    """The values at the node."""

    def get(self, name: str, *_: Any) -> Any:
        if name not in self:
            raise SecretError("it has run out, and its owner could not renew it; check its source")
        return self[name]

    def renew(self, values: Mapping[str, str]) -> None:
        self.update(values)
        for name in self.keys() - values.keys():
            del self[name]


class Custody:
    """Every method blocks."""

    def __init__(self, policy: Policy, project: str | None, given: Mapping[str, str], masker: Masker) -> None:
        self._policy = policy
        self.secrets = Secrets(policy, HostCommands(policy, project, []), masker, given)
        self._lapsed: set[str] = set()
        lives = [float(each.ttl) for each in policy.secrets.values() if each.ttl]
        self.renewal = min(lives) / 2 if lives else None

    def values(self) -> dict[str, str]:
        return {name: value for name, (value, _) in self.secrets._values.items() if name not in self._lapsed}

    def renewed(self) -> dict[str, str]:
        """Without those that have run out and cannot be read, which a local sandbox could not use either."""
        for name in (name for name, secret in self._policy.secrets.items() if secret.ttl):
            try:
                self.secrets._load(name)
                self._lapsed.discard(name)
            except SecretError:
                if time.monotonic() >= self.secrets._values[name][1]:
                    self._lapsed.add(name)
        return self.values()

    def terms(self) -> Terms:
        """The policy, with each secret as one that is given. The node looks for a new value at each use."""

        def given(table: Mapping[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in table.items() if key not in _OF_THE_SOURCE}
            return kept | {"given": True} | ({"ttl": 0.01} if "ttl" in table else {})

        terms = Terms.of(self._policy)
        if secrets := terms.document.get("secrets"):
            terms.document = terms.document | {
                "secrets": {name: given(each) for name, each in secrets.items()}
            }
        return terms
