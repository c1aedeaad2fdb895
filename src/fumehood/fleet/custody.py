"""A sandbox's secrets are read, renewed and revoked at its owner's. Its node gets their values, in memory alone."""

from collections.abc import Mapping
from typing import Any

from fumehood.fleet.messages import Terms
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.secrets import Secrets
from fumehood.policy.model import Policy
from fumehood.record.masker import Masker

_OF_THE_SOURCE = ("env", "file", "command", "json", "ttl", "revoke")


class Custody:
    """Every method blocks."""

    def __init__(self, policy: Policy, project: str | None, given: Mapping[str, str], masker: Masker) -> None:
        self._policy = policy
        self._secrets = Secrets(policy, HostCommands(policy, project, []), masker, given)
        lives = [float(each.ttl) for each in policy.secrets.values() if each.ttl]
        self.renewal = min(lives) / 2 if lives else None
        self.revoke = self._secrets.revoke
        self.placeholders = self._secrets.placeholders

    def values(self) -> dict[str, str]:
        return {name: value for name, (value, _) in self._secrets._values.items()}

    def renewed(self) -> dict[str, str]:
        for name, secret in self._policy.secrets.items():
            if secret.ttl:
                self._secrets._load(name)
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
