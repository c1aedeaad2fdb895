"""The sections of a policy file, and the checks that refuse a rule which could never work."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal, Self, get_args

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy import addresses, hosts
from fumehood.policy.base import STORED_NAME, STORED_NAME_RULE, Count, Misfit, Port, Section, Text, Tokens
from fumehood.policy.browsing import BrowserRules
from fumehood.policy.hosts import HostPattern
from fumehood.policy.lookup import LanguageServer, Search, check_servers
from fumehood.policy.presets import PresetName
from fumehood.policy.reviewing import ReviewRules
from fumehood.policy.saved_tools import SavedToolRules
from fumehood.policy.services import Approvals, Flow, Secret, Service, ToolRules
from fumehood.policy.units import Duration, Size

_LEAST_MEMORY = Size(32 << 20)  # the supervisor and a shell
_LEAST_PROCESSES = 8


class Mount(Section, frozen=True):
    source: Text
    target: Text
    writable: bool = False

    def __post_init__(self) -> None:
        parts = [part for part in self.target.split("/") if part]
        if not self.target.startswith("/") or not parts or {".", ".."} & set(parts):
            raise Misfit("target", f'{self.target!r} must be an absolute path, such as "/reference"')
        if parts[0] in ("proc", "dev", "sys", "etc", "run", "workspace"):
            raise Misfit("target", f'/{parts[0]} is the sandbox\'s own; choose a path such as "/reference"')


class Workspace(Section, frozen=True):
    mode: Literal["copy", "direct", "read-only"] = "copy"
    show: tuple[Text, ...] = ()
    env_files: dict[Text, tuple[Text, ...]] = {}
    mounts: tuple[Mount, ...] = ()
    private: bool | None = None
    named_size: Size | None = None  # None: as the named workspace has it
    named_keep: Duration | None = None


class CommandLimits(Section, frozen=True):
    timeout: Duration | None = None
    output: Size | None = None  # None: 256MiB where it is held in memory
    memory: Size | None = None
    processes: Count | None = None
    cpu_time: Duration | None = None
    disk: Size | None = None

    @property
    def watches_usage(self) -> bool:
        return bool(self.memory or self.processes or self.cpu_time or self.disk)

    def timeout_within(self, asked: float | None) -> float | None:
        """For a time that a model or a client chose: it can shorten this one, and never lengthen it."""
        return min((seconds for seconds in (asked, self.timeout) if seconds and seconds > 0), default=None)


class Limits(Section, frozen=True):
    memory: Size | None = None  # None: a share of the machine's
    processes: Count = 4096
    cpus: Annotated[float, msgspec.Meta(ge=0.01, le=4096)] | None = None
    cpu_time: Duration | None = None
    disk: Size = Size(32 << 30)
    output: Size = Size(4 << 30)
    timeout: Duration | None = None  # None: depends on whether a person is there
    denials: Count | None = None
    command: CommandLimits = CommandLimits()

    def __post_init__(self) -> None:
        if self.memory is not None and self.memory < _LEAST_MEMORY:
            problem = f"{self.memory} is too little to start in; write at least {str(_LEAST_MEMORY)!r}"
            raise Misfit("memory", problem)
        if self.processes < _LEAST_PROCESSES:
            raise Misfit("processes", f"that is too few to start with; write at least {_LEAST_PROCESSES}")


class Name(str):
    @classmethod
    def parse(cls, value: object) -> Self:
        name = hosts.canonical(str(value))
        if hosts.is_address(name) or hosts.is_localhost(name):
            raise ValueError(f"{value!r} cannot be pinned; only a name other than localhost can")
        return cls(name)


class Pin(str):
    @classmethod
    def parse(cls, value: object) -> Self:
        try:
            address = str(ip_address(str(value)))
        except ValueError:
            raise ValueError(f'{value!r} is not an IP address; write one such as "127.0.0.1"') from None
        if addresses.kind_of(address) == "forbidden":
            raise ValueError(f"{value} is a link-local, metadata or reserved address, and is never reached")
        return cls(address)


class Network(Section, frozen=True):
    allow: tuple[HostPattern, ...] = ()
    write: tuple[HostPattern, ...] = ()
    unlisted: Literal["deny", "ask"] = "deny"
    deny: tuple[HostPattern, ...] = ()
    only: tuple[HostPattern, ...] | None = None  # grants nothing; every other host is denied
    tunnel: tuple[HostPattern, ...] = ()
    presets: tuple[PresetName, ...] = ()
    packages: Literal["any", "locked"] = "any"
    host_ports: tuple[Port, ...] = ()
    internal: tuple[HostPattern, ...] = ()
    resolve: dict[Name, Pin] = {}
    ca_files: tuple[Text, ...] = ()
    max_requests: Count | None = None
    max_bytes_in: Size | None = None
    max_bytes_out: Size | None = None
    max_tokens: Tokens | None = None  # of all the services that are a model's API

    def __post_init__(self) -> None:
        for key in ("allow", "write", "tunnel"):
            for index, pattern in enumerate(getattr(self, key)):
                if problem := self._unreachable(key, pattern):
                    raise Misfit(f"{key}[{index}]", problem)
        if any(pattern.host == "*" for pattern in self.internal):
            raise Misfit("internal", '"*" would open your whole network; name the hosts')

    def pin(self, host: str) -> str | None:
        return next((str(pin) for name, pin in self.resolve.items() if name == host), None)

    def _unreachable(self, key: str, pattern: HostPattern) -> str | None:
        host, port = pattern.host, pattern.port
        if hosts.is_localhost(host):
            return (
                f'"{pattern}" is the sandbox\'s own loopback, which needs no rule; to reach this '
                f"machine's, use --host-port {port or 'PORT'} or host_ports = [{port or 'PORT'}]"
            )
        if key == "tunnel" and not port:
            return f'a tunnel needs a port; write "{pattern}:22", for example'
        kind = addresses.kind_of(host) if hosts.is_address(host) else "public"
        if kind == "forbidden":
            return f"{host} is a link-local, metadata or reserved address, and is never reached"
        if kind == "private" and not any(entry.names(host) for entry in self.internal):
            return f'{host} is a private address; add internal = ["{hosts.authority(host, None)}"] as well'
        return None


class TemplateService(Section, frozen=True):
    command: Text
    port: Port | None = None
    ready: Text | None = None
    timeout: Duration = Duration(60)

    def __post_init__(self) -> None:
        if self.port is None and self.ready is None:
            raise ValueError('a service needs a readiness check; add port = 8000, or ready = "COMMAND"')


class Template(Section, frozen=True):
    name: Text | None = None
    base: Text = "host"
    inputs: tuple[Text, ...] = ()
    root_setup: tuple[Text, ...] = ()
    setup: tuple[Text, ...] = ()
    network: Network = Network()
    env: dict[str, str] = {}
    path: tuple[Text, ...] = ()
    services: dict[str, TemplateService] = {}

    def __post_init__(self) -> None:
        if self.name and not re.fullmatch(STORED_NAME, self.name):
            raise Misfit("name", STORED_NAME_RULE)
        if self.root_setup and self.base == "host":
            raise Misfit(
                "root_setup", "the host's system is read-only inside; name an archive as base, or use setup"
            )
        _check_variables(self.env)


class Keep(Section, frozen=True):
    runs: Count = 200
    age: Duration | None = None
    size: Size = Size(5 << 30)
    resumable: Annotated[int, msgspec.Meta(ge=0)] = 10


class Record(Section, frozen=True):
    keep: Keep = Keep()
    content: bool = True


def check_variable(name: object, value: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^=\x00\s]+", name):
        raise ValueError(f"{name!r} is not a variable's name")
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"the value of {name} must be text with no NUL in it")


def _check_variables(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        try:
            check_variable(name, value)
        except ValueError as error:
            raise Misfit("env", str(error)) from None


Tier = Literal["process", "gvisor", "vm"]
TIERS: tuple[Tier, ...] = get_args(Tier)  # the weakest first


def check_tier(tier: Tier, least: Tier) -> None:
    if TIERS.index(tier) < TIERS.index(least):
        raise PolicyError(
            f'isolation "{tier}" is below the policy\'s min_isolation; use "{least}" or a stronger tier'
        )


class Sections(Section, frozen=True):
    isolation: Tier = "process"  # if it is not given, min_isolation
    min_isolation: Tier = "process"
    env: dict[str, str] = {}
    workspace: Workspace = Workspace()
    limits: Limits = Limits()
    network: Network = Network()
    record: Record = Record()
    template: Template | None = None
    secrets: dict[str, Secret] = {}
    services: dict[str, Service] = {}
    tools: dict[str, ToolRules] = {}
    saved_tools: SavedToolRules = SavedToolRules()
    browser: BrowserRules = BrowserRules()
    flow: Flow = Flow()
    approvals: Approvals = Approvals()
    review: ReviewRules = ReviewRules()
    search: Search = Search()
    language_servers: dict[str, LanguageServer] = {}

    def __post_init__(self) -> None:
        check_servers(self.language_servers)
        _check_variables(self.env)
        for section in ("secrets", "services", "tools"):
            for name in getattr(self, section):
                if not re.fullmatch(
                    r"[A-Za-z_]\w{0,63}" if section == "secrets" else r"[\w-]{1,64}", name, re.ASCII
                ):
                    raise Misfit(
                        f"{section}.{name}",
                        "a name has letters, digits and underscores, and starts with no digit",
                    )
        for name, secret in self.secrets.items():
            for url in secret.origins:
                if url.scheme == "http" and not hosts.is_localhost(self.network.pin(url.host) or url.host):
                    raise Misfit(
                        f"secrets.{name}.origins", f"{url} would get the secret in the clear; use https"
                    )
        if (token := self.review.github.token) and token not in self.secrets:
            raise Misfit(
                "review.github.token", "this is the name of a secret; add its [secrets.NAME] section"
            )
        for name, service in self.services.items():
            if problem := self._service_problem(name, service):
                raise Misfit(f"services.{name}", problem)

    def _service_problem(self, name: str, service: Service) -> str | None:
        url, network = service.url, self.network
        if unknown := sorted(service.secret_names() - set(self.secrets)):
            return f"it uses {{{{{unknown[0]}}}}}, but there is no [secrets.{unknown[0]}]"
        twin = next(other for other, each in self.services.items() if each.url.governs(url.host, url.port))
        if twin != name:
            return f"the service {twin} is at the same place; list all operations in one service"
        for each in (url, *([service.oauth2.token_url] if service.oauth2 else [])):
            on_loopback = hosts.is_localhost(network.pin(each.host) or each.host)
            if service.has_credentials and each.scheme == "http" and not on_loopback:
                return (
                    f"{each} would get a secret in the clear; use https, as plain HTTP is for loopback alone"
                )
        if url.is_local:
            return (
                f"host_ports has {url.port}, a way around its list; remove it"
                if url.port in network.host_ports
                else None
            )
        if hosts.is_localhost(network.pin(url.host) or "") and url.port in network.host_ports:
            return f"host_ports has {url.port}, a way around its list; remove it"
        if any(url.governs(each.host, each.port or 0) for each in network.tunnel):
            return f"a tunnel to {url.host} would be a way around its list; remove the tunnel"
        return network._unreachable("allow", HostPattern.parse(hosts.authority(url.host, url.port)))
