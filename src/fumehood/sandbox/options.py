"""The options that every way of starting a sandbox takes, and what they add to a policy."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from fumehood.errors import UsageError
from fumehood.gateway.approvals import Approver
from fumehood.gateway.boundary import Owner
from fumehood.gateway.job import Job
from fumehood.gateway.tools import Function, Tools
from fumehood.policy import hosts
from fumehood.policy.model import Policy
from fumehood.policy.sections import check_tier, check_variable
from fumehood.record.tenants import check_name
from fumehood.saved.snapshots import Snapshot
from fumehood.saved.start import Origin

Environment = Mapping[str, str] | Sequence[str]


class Options(TypedDict, total=False):
    """The command line's flags. A list may also be given as its one entry."""

    allow: str | Sequence[str]
    allow_write: str | Sequence[str]
    preset: str | Sequence[str]
    host_port: int | Sequence[int]
    publish: int | str | Sequence[int | str]  # PORT, or "HOST_PORT:PORT"
    env: Environment  # NAME=VALUE, or NAME alone to pass this process's value
    memory: int | str | None
    timeout: float | str | None  # of the sandbox's whole life
    isolation: str | None
    dry_run: bool
    supervised: bool
    approver: Approver | None
    tools: Mapping[str, Function] | Sequence[Function]
    job: Job | None  # to share private-data marks, budgets and grants with other sandboxes
    record: bool  # a picture of every browser step, a video and a trace
    profile: str | None  # a saved login
    tenant: str | None
    snapshot: Snapshot | str | None
    files_only: bool  # leave out the snapshot's memory
    template: str | None
    services: bool  # False: the template's services are not started
    named_workspace: str | None
    resume: str | None  # a run
    progress: Callable[[str], object] | None  # is told what a slow start is doing
    provider: str | None  # "local", or "cdp" for a browser outside
    cdp_endpoint: str | None
    viewport: str | None  # such as "390x844"
    narrow: Policy | Sequence[Policy]  # more policies that each action must pass; the strictest answer wins
    secrets: Mapping[str, str]  # the values of the policy's secrets that have given = true
    title: str  # for `fumehood runs list`


_PLACES = {
    "allow": ("network", "allow"),
    "allow_write": ("network", "write"),
    "preset": ("network", "presets"),
    "host_port": ("network", "host_ports"),
    "memory": ("limits", "memory"),
    "timeout": ("limits", "timeout"),
}


class Browsing(NamedTuple):
    record: bool
    profile: str | None
    cdp_endpoint: str | None  # of a browser outside, which is not confined
    viewport: tuple[int, int] | None = None


def _viewport(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = [int(each) if each.isdecimal() and len(each) < 5 else 0 for each in str(text).lower().split("x")]
    if len(sides) != 2 or not all(100 <= side <= 7680 for side in sides):
        raise UsageError(f"{text!r} is not a viewport; write WIDTHxHEIGHT, each from 100 to 7680: 390x844")
    return sides[0], sides[1]


def _browsing(options: Options) -> Browsing:
    provider, endpoint = options.get("provider") or "local", options.get("cdp_endpoint")
    if provider not in ("local", "cdp") or (provider == "cdp") != bool(endpoint):
        raise UsageError("the provider is local or cdp; cdp, and nothing else, takes --cdp-endpoint URL")
    if endpoint and options.get("profile"):
        raise UsageError(
            "a saved login is never given to a browser outside; drop --auth, or use the local provider"
        )
    return Browsing(
        bool(options.get("record")),
        options.get("profile"),
        endpoint,
        _viewport(options.get("viewport")),
    )


def _origin(options: Options) -> Origin:
    tenant, resume = options.get("tenant"), options.get("resume")
    if not isinstance(resume, str | None):
        raise UsageError("resume takes a run's id")
    return Origin(
        None if tenant is None else check_name(tenant, "tenant"),
        options.get("snapshot"),
        options.get("template"),
        options.get("named_workspace"),
        resume,
    )


class Settings(NamedTuple):
    policy: Policy
    env: dict[str, str]  # kept apart from the policy, which goes into the record with its values
    publish: list[tuple[int, int]]  # the port inside, and the host's
    title: str
    owner: Owner
    browsing: Browsing
    origin: Origin
    progress: Callable[[str], object]
    services: bool
    files_only: bool = False


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def environment(given: Environment | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        variables = dict(given)
    else:
        variables = {}
        for name, has_value, value in (str(entry).partition("=") for entry in _listed(given or [])):
            if not has_value and name not in os.environ:
                raise UsageError(f"the variable {name!r} is not set here; export it, or write {name}=VALUE")
            variables[name] = value if has_value else os.environ[name]
    try:
        for name, value in variables.items():
            check_variable(name, value)
    except ValueError as error:
        raise UsageError(f"env: {error}") from None
    return variables


def port(value: object) -> int:
    try:
        return hosts.parse_port(value)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _published(entry: int | str) -> tuple[int, int]:
    outside, colon, inside = str(entry).rpartition(":")
    return port(inside), 0 if outside == "0" else port(outside if colon else inside)


def settings(policy: Policy | None, options: Options) -> Settings:
    if not isinstance(policy, Policy | None):
        raise UsageError(
            f"the first argument is a Policy, not {type(policy).__name__}; use Policy.load(path)"
        )
    if unknown := sorted(set(options) - set(Options.__annotations__)):
        raise UsageError(
            f"there is no option {unknown[0]!r}; the options are {', '.join(Options.__annotations__)}"
        )
    additions: dict[str, Any] = {}
    for option, value in options.items():
        if option in _PLACES and value not in (None, (), []):
            section, key = _PLACES[option]
            additions.setdefault(section, {})[key] = _listed(value) if section == "network" else value
    if options.get("isolation"):
        additions["isolation"] = options["isolation"]
    whole, approver, job = (
        (policy or Policy()).widened(additions),
        options.get("approver"),
        options.get("job") or Job(),
    )
    if not isinstance(job, Job) or not (approver is None or callable(approver)):
        raise UsageError("job takes a fumehood.Job, and approver a function")
    narrow, secrets = tuple(_listed(options.get("narrow", ()))), options.get("secrets", {})
    if not all(isinstance(each, Policy) for each in narrow) or not isinstance(secrets, Mapping):
        raise UsageError("narrow takes a Policy or a list of them, and secrets a dict of values by name")
    for each in narrow:
        check_tier(whole.isolation, each.sections.min_isolation)
    tools = Tools(options.get("tools", ()), whole)
    return Settings(
        whole,
        environment(options.get("env")),
        [_published(entry) for entry in _listed(options.get("publish", []))],
        str(options.get("title", "")),
        Owner(
            job,
            tools,
            approver,
            bool(options.get("dry_run")),
            bool(options.get("supervised")),
            narrow,
            secrets,
        ),
        _browsing(options),
        _origin(options),
        options.get("progress") or (lambda _: None),
        options.get("services", True),
        bool(options.get("files_only")),
    )
