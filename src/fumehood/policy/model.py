"""A checked policy."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy import toml
from fumehood.policy.base import decode
from fumehood.policy.sections import TIERS, Network, Sections, Tier, check_tier
from fumehood.policy.services import Service

FILE_NAME = "fumehood.toml"
LARGEST_FILE = 1 << 20


def merge(base: Any, extra: Any) -> Any:
    """Tables are joined, lists grow, and any other value is replaced."""
    if isinstance(base, Mapping) and isinstance(extra, Mapping):
        return {**base, **{key: merge(base.get(key), value) for key, value in extra.items()}}
    if isinstance(base, list | tuple) and isinstance(extra, list | tuple):
        return [*base, *extra]
    return extra


def read_file(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}; `fumehood init` writes one") from None
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > LARGEST_FILE:
        raise PolicyError(f"{path} is over the limit of 1 MiB; use patterns such as *.example.com")
    return text


def convert[T](document: object, kind: type[T], source: str, text: str = "") -> T:
    try:
        return msgspec.convert(document, kind, dec_hook=decode)
    except msgspec.ValidationError as error:
        from fumehood.policy.problems import describe

        raise PolicyError(describe(error, document, source, text)) from None


class Policy:
    """What a sandbox may do. `Policy()` is the default: no network, a private copy, default limits.

    The keywords are the file's sections: `Policy(network={"allow": ["example.com"]})`.
    """

    def __init__(self, **sections: Any) -> None:
        self._fill(sections, "policy", os.getcwd())

    def _fill(self, document: dict[str, Any], source: str, base: str, text: str = "") -> Self:
        self.sections: Sections = convert(document, Sections, source, text)
        if "min_isolation" in document and "isolation" not in document:
            return self._fill(document | {"isolation": self.sections.min_isolation}, source, base, text)
        check_tier(self.sections.isolation, self.sections.min_isolation)
        self.isolation = self.sections.isolation
        self.env = self.sections.env
        self.workspace = self.sections.workspace
        self.limits = self.sections.limits
        self.network = self.sections.network
        self.record = self.sections.record
        self.template = self.sections.template
        self.secrets = self.sections.secrets
        self.services = self.sections.services
        self.tools = self.sections.tools
        self.browser = self.sections.browser
        self.flow = self.sections.flow
        self.approvals = self.sections.approvals
        self.review = self.sections.review
        network = self.network
        self.opens_the_web = any(
            each.host == "*" for each in (*network.allow, *network.write, *network.tunnel)
        )
        budgets: list[Network | Service] = [network, *self.services.values()]
        self.limits_bytes = any(each.max_bytes_in or each.max_bytes_out for each in budgets)
        self.source = source
        self.base = base
        self.text = text
        self._document = document
        return self

    @classmethod
    def parse(cls, text: str, *, source: str = "policy", base: str | os.PathLike[str] = ".") -> Self:
        """Read a policy from TOML. Relative paths start at `base`."""
        try:
            document = toml.loads(text)
        except tomllib.TOMLDecodeError as error:
            curly = any(quote in text for quote in "\u201c\u201d\u2018\u2019")
            hint = '; it has curly quotes, and TOML needs straight ones (")' if curly else ""
            raise PolicyError(f"{source} is not valid TOML: {error}{hint}") from None
        except RecursionError, ValueError:
            raise PolicyError(f"{source} is nested too deeply, or holds a huge number") from None
        return cls.__new__(cls)._fill(document, source, os.path.abspath(base), text)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy file. Naming it is trusting it."""
        path = os.fspath(path)
        return cls.parse(read_file(path), source=os.path.abspath(path), base=os.path.dirname(path))

    def widened(self, additions: Mapping[str, Any]) -> Self:
        """This policy with more entries in its lists and other values replaced, as flags do."""
        if not additions:
            return self
        merged = merge(self._document, additions)
        wider = type(self).__new__(type(self))._fill(merged, "the options", self.base)
        wider.source = self.source
        return wider

    def at_least(self, tier: Tier) -> Self:
        """On this tier, unless its own is stronger."""
        return self.widened({"isolation": tier} if TIERS.index(tier) > TIERS.index(self.isolation) else {})

    def kept_to(self, patterns: Sequence[str]) -> Self:
        """This policy with every other host denied. Decided beside this one, it can only narrow it."""
        network = {**self._document.get("network", {}), "only": list(patterns)}
        return (
            type(self)
            .__new__(type(self))
            ._fill(self._document | {"network": network}, self.source, self.base)
        )

    def only(self, *sections: str) -> Self:
        """The minimum tier always stays, or a flag could go below it."""
        rest = {name: value for name, value in self._document.items() if name in (*sections, "min_isolation")}
        return type(self).__new__(type(self))._fill(rest, self.source, self.base)

    def for_setup(self) -> Self:
        """What the template's set-up runs under: its own rules, with this one's way to a host, and no secret."""
        inherited = {
            section: {key: value for key, value in self._document.get(section, {}).items() if key in keys}
            for section, keys in (
                ("network", ("deny", "internal", "resolve", "ca_files")),
                ("workspace", ("private",)),
            )
        }
        own = {"network": self._document["template"].get("network", {})}
        return self.only("isolation", "limits", "record", "flow").widened(merge(inherited, own))

    def service_at(self, host: str, port: int) -> tuple[str, Service] | None:
        return next((item for item in self.services.items() if item[1].url.governs(host, port)), None)

    def commands(self) -> list[tuple[str, ...]]:
        """All that this policy would run on the host."""
        notify = self.approvals.notify
        listed = [each for secret in self.secrets.values() for each in (secret.command, secret.revoke)]
        return [
            command
            for command in (*listed, self.browser.scanner, () if isinstance(notify, str) else notify)
            if command
        ]

    def path(self, written: str) -> str:
        """Where a path in this policy points."""
        return os.path.normpath(os.path.join(self.base, os.path.expanduser(written)))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in self._document.items())})"
