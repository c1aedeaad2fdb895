"""What a policy grants, in words, for the owner who is about to trust it."""

import os
import shlex
from collections.abc import Iterator

from fumehood.policy.base import plain
from fumehood.policy.model import Policy
from fumehood.policy.sections import Limits, Network, Record
from fumehood.text import one_line


def grants(policy: Policy) -> list[str]:
    """Everything that goes beyond the default policy. Nothing is cut, so nothing can hide in a long list."""
    return [
        one_line(line, len(line))
        for line in (
            *_network(policy, policy.network),
            *_services(policy),
            *_files(policy),
            *_template(policy),
            *_rest(policy),
        )
    ]


def _network(policy: Policy, network: Network) -> Iterator[str]:
    for verb, entries in (
        ("read from", network.allow),
        ("read from and write to", network.write),
        ("open uninspected connections to", network.tunnel),
        ("install packages with the presets", network.presets),
        ("reach this machine's ports", network.host_ports),
        ("reach private addresses for", network.internal),
    ):
        if entries:
            names = ("* (the whole public web)" if entry == "*" else str(entry) for entry in entries)
            yield f"{verb} {', '.join(names)}"
    for name, address in network.resolve.items():
        yield f"dial {address} for {name}"
    for file in network.ca_files:
        yield f"trust the certificates in {os.path.realpath(policy.path(file))}"
    if network.max_tokens:
        yield f"spend up to {network.max_tokens:,} tokens of a model"
    if network.unlisted == "ask":
        yield "ask about hosts that are not listed"


def _services(policy: Policy) -> Iterator[str]:
    for name, secret in policy.secrets.items():
        if secret.command:
            yield f"have `{shlex.join(secret.command)}` run on this machine, for the secret {name}"
        elif not secret.given:
            source = f"your ${secret.env}" if secret.env else os.path.realpath(policy.path(secret.file or ""))
            yield f"have {source} read, for the secret {name}"
        if secret.origins:
            yield f"type {name} into pages of {', '.join(secret.origins)}"
        if secret.revoke:
            yield f"have `{shlex.join(secret.revoke)}` run on this machine when it is stopped"
    for service in policy.services.values():
        places = f"{service.url}" + (f" and {service.oauth2.token_url}" if service.oauth2 else "")
        if names := sorted(service.secret_names()):
            yield f"have {', '.join(names)} sent to {places}"
        for verb, operations in (
            ("call", service.allow + service.read + service.sign_in),
            ("ask to call", service.ask),
        ):
            if operations:
                listed = ", ".join(f"{each}{' (on conditions)' * each.has_terms}" for each in operations)
                yield f"{verb} {service.url}: {listed}"
        if service.provider_may:
            yield f"have {service.url} use, beyond the gateway's sight: {', '.join(service.provider_may)}"
        if service.has_credentials and not service.is_private:
            yield f"send what {service.url} answers to any host that is allowed"
    for name, rules in policy.tools.items():
        if rules.allow:
            yield f"call the host tool {name}" + " (on conditions)" * (rules.allow is not True)
    for key in ("sign_in", "submit", "pay", "upload", "download", "clipboard", "script"):
        if places := getattr(policy.browser, key):
            yield f"have its browser's {key} permission for {', '.join(places)}"
    if controls := policy.browser.controls:
        places = "any page that it may open" if controls is True else ", ".join(controls)
        yield f"give a model raw browser controls on {places}"
    if policy.browser.scanner:
        yield f"have `{shlex.join(policy.browser.scanner)}` run on this machine, on each download"
    if policy.flow.share_with:
        yield f"send private data to {', '.join(policy.flow.share_with)}"
    if notify := policy.approvals.notify:
        how = (
            f"posted to {notify}"
            if isinstance(notify, str)
            else f"announced by running `{shlex.join(notify)}` on this machine"
        )
        yield f"have its approvals {how}"


def _files(policy: Policy) -> Iterator[str]:
    workspace = policy.workspace
    if workspace.mode == "direct":
        yield "change the project's files directly, with no review"
    if workspace.show:
        yield f"see the ignored or credential files {', '.join(workspace.show)}"
    for file, names in workspace.env_files.items():
        yield f"see the names in {file}" + f", and the values of {', '.join(names)}" * bool(names)
    if workspace.private is False:
        yield "send the project's content to any host that is allowed"
    for key in ("named_size", "named_keep"):
        if value := getattr(workspace, key):
            yield f"set workspace.{key} to {value}"
    for mount in workspace.mounts:
        source = os.path.realpath(policy.path(mount.source))
        yield f"{'read and write' if mount.writable else 'read'} {source}, at {mount.target}"


def _template(policy: Policy) -> Iterator[str]:
    if not (template := policy.template):
        return
    if template.name:
        yield f"store its template as {template.name}"
    if template.base != "host":
        yield f"read {os.path.realpath(policy.path(template.base))}, as its system"
    for command in (*template.root_setup, *template.setup):
        yield f"be set up with `{command}`, run inside"
    yield from (f"while it is set up, {line}" for line in _network(policy, template.network))
    for name, service in template.services.items():
        yield f"start {name} with `{service.command}`, run inside"


def _rest(policy: Policy) -> Iterator[str]:
    yield from policy.review.grants()
    yield from policy.sections.saved_tools.grants()
    for name, value in policy.env.items():
        yield f"set {name}={value}"
    if model := policy.sections.search.model:
        yield f"have the embedding model {model} run on this machine, for search"
    for name, server in policy.sections.language_servers.items():
        yield f"run `{shlex.join(server.command)}` inside, as the language server for {name}"
    for name, section, default in (("limits", policy.limits, Limits()), ("record", policy.record, Record())):
        usual = plain(default)
        for key, value in plain(section).items():
            parts = value.items() if isinstance(value, dict) else [("", value)]
            for part, each in parts:
                if each != (usual[key][part] if part else usual[key]):
                    yield f"set {'.'.join(filter(None, (name, key, part)))} to {each}"
