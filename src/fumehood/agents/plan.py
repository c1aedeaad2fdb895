"""Turns an objective or a test into its steps and the policy that they run under. Nothing starts here."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.agents import forms, origins, trust
from fumehood.agents.files import project_of
from fumehood.agents.forms import Form
from fumehood.agents.testfile import TestFile, find_tests, read_test
from fumehood.agents.trust import Trust
from fumehood.agents.variables import PLACEHOLDER, Values, Variable, gather
from fumehood.errors import UsageError
from fumehood.policy.model import Policy
from fumehood.policy.services import Url
from fumehood.record.masker import SHORTEST
from fumehood.text import one_line


class Plan(NamedTuple):
    title: str
    test: str  # the file; empty for an objective
    steps: list[Form]
    values: Values
    policy: Policy
    url: str | None = None  # where it starts
    secrets: Mapping[str, str] = {}
    profile: str | None = None
    identity: str = ""  # for the cache

    @property
    def needs_browser(self) -> bool:
        return any(step.kind not in ("request", "expect", "stored") for step in self.steps)


class Given(NamedTuple):
    """What the owner says, as on the command line."""

    policy: Policy
    url: str | None = None
    variables: str | Mapping[str, Any] | None = None
    variables_file: str | os.PathLike[str] | None = None
    workspace: str | os.PathLike[str] | None = None
    profile: str | None = None
    trust: Trust = False

    def values(self, project: Path) -> Values:
        return Values(gather(project, self.policy, self.variables_file, self.variables), self.policy)


def _addresses(steps: Sequence[Form], values: Values) -> list[str]:
    """Those that steps go to. One that is only typed or looked for grants nothing."""
    found = []
    for step in steps:
        if step.kind == "model":
            found += origins.addresses_in(values.fill(step.text))
        elif step.address:
            found.append(origins.with_scheme(values.fill(step.address)))
    return found


def _in_variables(variables: Mapping[str, Variable], *, owners: bool) -> list[str]:
    texts = [each.value or "" for each in variables.values() if each.owners == owners and not each.secret]
    return [address for text in texts for address in origins.addresses_in(text)]


def _parsed(texts: Sequence[str], values: Values) -> list[Form]:
    steps, storable = [forms.parse(text, values.fill) for text in texts], list[str]()
    for number, step in enumerate(steps):
        storable += step.stores
        values.check_known(step.text, storable)
        if step.kind == "expect" and not any(each.kind == "request" for each in steps[:number]):
            raise UsageError(f"step {number + 1} expects a status, but no request comes before it")
        rest = step.arguments[step.kind == "type" :]
        if step.kind not in ("navigate", "request") and values.secrets_in(" ".join(rest)):
            raise UsageError(f"step {number + 1} looks for a secret, which can only be typed or sent")
    return steps


def _start(written: str, values: Values) -> str:
    """It is the run's own origin, so no file of the project has a say in it."""
    for name in PLACEHOLDER.findall(written):
        if not (each := values.variables.get(name)) or each.secret or not each.owners:
            raise UsageError(
                f"--url takes only variables that are on the command line and no secret; put {one_line(name)} in a step"
            )
    return origins.with_scheme(values.fill(written))


def _provider(written: str, values: Values) -> Url:
    if not (url := origins.origin_of(origins.with_scheme(values.fill(written)))):
        raise UsageError(
            f"sign_in: {one_line(written)} is not an origin; write one such as https://id.example"
        )
    return url


def _claims(named: Sequence[Url], providers: Sequence[Url] = (), auth: str | None = None) -> list[str]:
    return [
        *(f"read, submit and type its secrets at {url}" for url in named),
        *(f"sign in with its secrets at {url}" for url in providers),
        *([f"use your saved login {auth}"] if auth else []),
    ]


def _unbound(steps: Sequence[Form], values: Values, policy: Policy) -> dict[str, str]:
    """The secrets that the steps use and that have no place yet. A service's key never gets one."""
    of_services = {name for service in policy.services.values() for name in service.secret_names()}
    placed = of_services | {name for name, secret in policy.secrets.items() if secret.origins}
    used = values.secrets_in("\n".join(step.text for step in steps))
    return {name: alias for name, alias in used.items() if alias not in placed}


def _widened(
    policy: Policy, steps: Sequence[Form], values: Values, own: list[Url], providers: list[Url]
) -> tuple[Policy, dict[str, str]]:
    bound, sections, given = origins.for_secrets(policy, own + providers), {}, {}
    for_model = values.secrets_in("\n".join(step.text for step in steps if step.kind == "model"))
    for name, alias in _unbound(steps, values, policy).items():
        section: dict[str, Any] = {"origins": bound}
        if (variable := values.variables[name]).value is not None:
            if len(variable.value) < SHORTEST:
                raise UsageError(f"the secret {name} has under {SHORTEST} characters, too few to mask")
            # A plain step names its field. A model could be talked into choosing a public one.
            section |= {
                "given": True,
                "field": "any" if variable.any_field or name not in for_model else "password",
            }
            given[alias] = variable.value
        sections[alias] = section
    browser = {"sign_in": [str(url) for url in providers]}
    return policy.widened(origins.grants(policy, own) | {"secrets": sections, "browser": browser}), given


def _plan(test: TestFile, source: Path, project: Path, given: Given, said: Sequence[str] = ()) -> Plan:
    """`said` are the addresses in the owner's own objective."""
    values, policy = given.values(project), given.policy
    steps = _parsed(test.steps, values)
    url = given.url and _start(given.url, values)
    if url and not origins.origin_of(url):
        raise UsageError(f"--url: {one_line(values.shown(url))} is not a web address")
    own = origins.origins_of([url or "", *said, *_in_variables(values.variables, owners=True)])
    named = [each for each in origins.origins_of(_addresses(steps, values)) if each not in own]
    providers, auth = [_provider(each, values) for each in test.sign_in], None if given.profile else test.auth
    if given.trust is not True and not _unbound(
        steps, values, policy
    ):  # what the policy allows needs no trust
        known = trust.trusted(source)
        named = [each for each in named if _claims([each])[0] in known or not origins.may_read(policy, each)]
    trust.require(source, _claims(named, providers, auth), given.trust)
    policy, secrets = _widened(policy, steps, values, own + named, providers)
    is_test, profile = source != project, given.profile or auth
    identity = repr((os.path.relpath(source, project) if is_test else test.steps, url, profile))
    name = os.path.relpath(source) if is_test else ""
    return Plan(values.shown(test.title), name, steps, values, policy, url, secrets, profile, identity)


def of_test(path: Path, given: Given) -> Plan:
    project = project_of(path, given.workspace)
    return _plan(read_test(path, project), path, project, given)


def _steps_of(objective: str) -> list[Form]:
    """The model gets its lines together, but never a `Verify` line that can be checked."""
    lines, steps = [forms.parse(line) for line in objective.splitlines() if line.strip()], []
    for _, group in itertools.groupby(lines, lambda line: line.kind in forms.CHECKS):
        part = list(group)
        is_plain = all(each.kind != "model" for each in part)
        steps += part if is_plain else [forms.parse("\n".join(each.text for each in part).strip())]
    return steps


def of_objective(objective: str, given: Given) -> Plan:
    if not isinstance(objective, str) or not objective.strip():
        raise UsageError(
            "give an objective, such as \"Open https://example.com and store its heading as 'h1'\""
        )
    project = Path(os.path.abspath(given.workspace or "."))
    steps = _steps_of(objective)
    said = _addresses(steps, Values({}, given.policy))
    test = TestFile(" ".join(objective.split()), [each.text for each in steps], None, [])
    return _plan(test, project, project, given, said)


def trust_path(written: str) -> dict[str, list[str]]:
    """Trusts what a test names, or all the tests and variable files of a folder. Returns the claims by path."""
    top, found = Path(os.path.abspath(written)), {}
    for path in find_tests([top]):
        project = top if top.is_dir() and not top.is_relative_to(Path.cwd()) else project_of(path, None)
        try:
            test, values = read_test(path, project), Given(Policy()).values(project)
        except UsageError:
            if path == top:
                raise
            continue  # it stays untrusted, and says what is wrong when it is run
        named = origins.origins_of(
            _addresses([forms.parse(each, values.fill) for each in test.steps], values)
        )
        providers = origins.origins_of(origins.with_scheme(values.fill(each)) for each in test.sign_in)
        found[path] = _claims(named, providers, test.auth)
    if top.is_dir() and (listed := _in_variables(gather(top, Policy()), owners=False)):
        found[top] = _claims(origins.origins_of(listed))
    for path, claims in found.items():
        trust.remember(path, claims)
    return {os.path.relpath(path): claims for path, claims in found.items()}
