"""A run's variables: where they come from, and how `{{name}}` is filled for a person, a model and a page."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.agents.files import read_text
from fumehood.errors import UsageError
from fumehood.policy.model import Policy
from fumehood.record.masker import MASK, SHORTEST, Masker
from fumehood.text import one_line, some

PLACEHOLDER = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
_MOST_SECRETS, _LONGEST_SECRET = 200, 16 << 10  # all text is searched for each, in some twenty spellings
_FOLDERS = (".browserbash", ".fumehood")
_STRAIGHT = str.maketrans("\u201c\u201d\u201e\xa0", '""" ')


class Variable(NamedTuple):
    value: str | None  # None for a secret of the policy, which only the gateway reads
    secret: bool = False
    any_field: bool = False  # a secret that may go into other fields than a password's
    owners: bool = False  # the owner gave it, and not a file that was found in the project


def loads(text: str) -> Any:
    """JSON with its numbers digit for digit, also as a word processor leaves it."""
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except json.JSONDecodeError:
        return json.loads(text.translate(_STRAIGHT), parse_float=str, parse_int=str)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _variable(given: object, place: str, *, owners: bool) -> Variable:
    entry = given if isinstance(given, Mapping) else {"value": given}
    secret, value = entry.get("secret", False), entry.get("value")
    # A misspelt "secret" must not leave a password in the open.
    known = not set(entry) - {"value", "secret", "field", "description"} and isinstance(secret, bool)
    if not known or not isinstance(value, str | int | float):
        raise UsageError(f'{place} is not a variable; write "text", or {{"value": "text", "secret": true}}')
    if re.search("[\ud800-\udfff]", text := as_text(value)):
        raise UsageError(f"{place} is not valid text; save it as UTF-8")
    return Variable(text, bool(secret), entry.get("field") == "any", owners)


def _table(given: str | Mapping[str, Any], source: str, *, owners: bool) -> dict[str, Variable]:
    try:
        table = loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{source} is not valid JSON: {error}; write it as {{"user": "qa"}}') from None
    if not isinstance(table, Mapping):
        raise UsageError(f'{source} is not a JSON object; write it as {{"user": "qa"}}')
    return {
        name: _variable(each, f"{source}: {one_line(name)}", owners=owners) for name, each in table.items()
    }


def gather(
    project: Path,
    policy: Policy,
    file: str | os.PathLike[str] | None = None,
    given: str | Mapping[str, Any] | None = None,
) -> dict[str, Variable]:
    found: dict[str, Variable] = {}

    def add(later: dict[str, Variable]) -> None:
        """A new value for a secret is a secret, also where it is given as bare text."""
        for name, each in later.items():
            found[name] = each._replace(secret=each.secret or (name in found and found[name].secret))

    for folder in _FOLDERS:
        for path in sorted((project / folder / "variables").glob("[!.]*.json")):
            add(_table(read_text(path, within=project), one_line(os.path.relpath(path)), owners=False))
    add(dict.fromkeys(policy.secrets, Variable(None, secret=True)))
    if file is not None:
        add(_table(read_text(Path(file)), one_line(os.fspath(file)), owners=True))
    if given is not None:
        add(_table(given, "--variables", owners=True))
    secrets = [each.value for each in found.values() if each.secret and each.value]
    if len(secrets) > _MOST_SECRETS or any(len(each) > _LONGEST_SECRET for each in secrets):
        raise UsageError(
            f"the variables can hold {_MOST_SECRETS} secrets, of 16 KiB each; give fewer or shorter"
        )
    return found


class Values:
    """The variables of one run, and what its steps have stored."""

    def __init__(self, variables: Mapping[str, Variable], policy: Policy) -> None:
        self.variables = variables
        self.stored: dict[str, str] = {}
        self.hidden = [
            each.value
            for each in variables.values()
            if each.secret and each.value and len(each.value) >= SHORTEST
        ]
        self.masker = Masker()
        for value in self.hidden:
            self.masker.add(value)
        self.secrets = {
            name: name if each.value is None else self._alias(name, number, policy)
            for number, (name, each) in enumerate(variables.items())
            if each.secret
        }

    def _alias(self, name: str, number: int, policy: Policy) -> str:
        """Its name in the policy and for the model, where the password "password" would mask its own."""
        fits = re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII) and self.masker.text(name) == name
        return name if fits and name not in policy.secrets else f"KEY_{number}"

    def check_known(self, text: str, storable: Iterable[str]) -> None:
        known = {*self.variables, *storable}
        for name in PLACEHOLDER.findall(text):
            if name not in known:
                others = f"; there are {some(sorted(known))}" * bool(known)
                raise UsageError(f"there is no variable {one_line(name)}{others}. Give it with --variables")

    def secrets_in(self, text: str) -> dict[str, str]:
        """Their names in the policy, by their names as variables."""
        return {name: self.secrets[name] for name in PLACEHOLDER.findall(text) if name in self.secrets}

    def value(self, name: str) -> str | None:
        """Never a secret's."""
        if name in self.secrets:
            return None
        return self.stored.get(name, self.variables[name].value if name in self.variables else None)

    def fill(self, text: str, secret: Callable[[str], str] | None = None, *, stored: bool = True) -> str:
        """In one pass, so that no value is read as a placeholder. A secret stays one, by its name in the policy."""

        def filled(match: re.Match[str]) -> str:
            if (name := match[1]) in self.secrets:
                return secret(name) if secret else f"{{{{{self.secrets[name]}}}}}"
            value = self.value(name) if stored or name not in self.stored else None
            return match[0] if value is None else value

        return PLACEHOLDER.sub(filled, text)

    def shown(self, text: str) -> str:
        return self.masker.text(self.fill(text, lambda _: MASK.decode()))
