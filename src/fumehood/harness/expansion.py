"""Turns a preset into ordinary policy, and into files for the sandbox's HOME."""

import os
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from fumehood.errors import PolicyError, SecretError
from fumehood.gateway.secrets import json_at
from fumehood.harness.preset import Files, Preset, SignIn
from fumehood.policy import hosts
from fumehood.policy.model import Policy, merge
from fumehood.policy.services import Url

# A long day's work, as cached input counts for a tenth.
DEFAULT_TOKENS = 20_000_000
_LISTS = ("allow", "read", "sign_in", "ask")


def filled(value: Any, variables: Mapping[str, str]) -> Any:
    """With each `${name}` replaced, in keys too. A file is filled before it is encoded, so text stays text."""
    if isinstance(value, dict):
        return {filled(key, variables): filled(item, variables) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [filled(item, variables) for item in value]
    return Template(value).safe_substitute(variables) if isinstance(value, str) else value


def variables_of(preset: Preset) -> dict[str, str]:
    """The user's own values, or else the preset's."""
    values = {}
    for name, usual in preset.variables.items():
        value = os.environ.get(name, "").strip() or usual
        if "://" in usual:  # clients disagree on whether /v1 is part of a base URL that usually has no path
            value = value.rstrip("/").removesuffix("/v1" if usual.count("/") == 2 else "")
        values[name] = value
    return values


def _is_at_hand(secret: Mapping[str, Any]) -> bool:
    if "env" in secret:
        return bool(os.environ.get(str(secret["env"])))
    return "file" not in secret or os.path.exists(os.path.expanduser(str(secret["file"])))


def chosen_sign_ins(preset: Preset, policy: Policy, *, subscription: bool) -> list[SignIn]:
    """For each service, the first whose secrets are there. A policy's secret of the same name stands in."""
    variables, chosen, wanted = variables_of(preset), dict[str, SignIn](), []
    for each in preset.sign_ins.values():
        if each.subscription == subscription:
            secrets = filled(each.secrets, variables)
            missing = [
                str(secret.get("env") or secret["file"])
                for name, secret in secrets.items()
                if name not in policy.secrets and not _is_at_hand(secret)
            ]
            wanted += missing
            if not missing:
                chosen.setdefault(each.service, each)
    if chosen:
        return list(chosen.values())
    places = " or ".join(dict.fromkeys(wanted))
    if not subscription:
        has_one = any(each.subscription for each in preset.sign_ins.values())
        other = ", or use your sign-in on this machine with --subscription" * has_one
        raise SecretError(
            f"{preset.title} needs a key, which will stay outside; export {places or 'one'}{other}"
        )
    if places:
        raise SecretError(f"there is no sign-in at {places}; sign in with {preset.title} itself first")
    raise SecretError(f"{preset.title} has no subscription sign-in whose token can stay outside; use a key")


def values_of(sign_ins: list[SignIn], variables: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for name, value in (item for each in sign_ins for item in each.values.items()):
        path = os.path.expanduser(filled(value.file, variables))
        try:
            values[name] = json_at(Path(path).read_text("utf-8-sig"), value.json)
        except OSError, UnicodeDecodeError, SecretError:
            raise SecretError(f"{path} has no {value.json}; sign in again with the harness itself") from None
    return values


def _below(prefix: str, operation: object) -> object:
    if isinstance(operation, dict):
        return operation | {"operation": _below(prefix, operation.get("operation"))}
    return str(operation).replace(" /", f" {prefix}/", 1)


def _service(preset: Preset, sign_in: SignIn, variables: Mapping[str, str]) -> tuple[Url, dict[str, Any]]:
    """A preset's URL may have a path, which its operations follow."""
    written = preset.services[sign_in.service]
    service = filled(merge({"private": False} | written, {"headers": sign_in.headers}), variables)
    try:
        url = Url.parse(service["url"])
        if "?" in url.target:  # it may hold a key, so it is not quoted
            raise ValueError("it cannot have a query, since the operations' paths follow it")
    except ValueError as error:
        raise PolicyError(f"{preset.title}'s address, {written['url']}: {error}") from None
    prefix = url.target.rstrip("/")
    for key in _LISTS:
        if isinstance(service.get(key), list):
            service[key] = [_below(prefix, each) for each in service[key]]
    if "trade" in service:
        service["trade"] = _below(prefix, service["trade"])
    return url, service | {"url": "/".join(url.split("/")[:3])}


def _with_service(policy: Policy, name: str, url: Url, service: dict[str, Any]) -> dict[str, Any]:
    """The policy may add to a service at the same place. It can never move the user's key to another."""
    name, own = policy.service_at(url.host, url.port) or (name, None)
    if not own and name in policy.services:
        name = f"harness-{name}"
    if not own and name in policy.services:
        raise PolicyError(f"{policy.source}: the harness needs the name services.{name}; choose another")
    if own:
        service = {
            key: value
            for key, value in service.items()
            if key not in ("private", "max_requests") or getattr(own, key) is None
        }
    additions: dict[str, Any] = {"services": {name: service}}
    # The model must see what its agent sees. Where its provider could pass that on, private data still asks.
    if (
        service.get("model_api")
        and not (service.get("provider_may") or (own and own.provider_may))
        and not url.is_local
    ):
        additions["flow"] = {"share_with": [hosts.short_authority(url.host, url.port)]}
    return additions


def additions(
    preset: Preset, sign_ins: list[SignIn], policy: Policy, variables: Mapping[str, str]
) -> dict[str, Any]:
    """What to widen `policy` by. Its own variables, secrets and cap win."""
    whole: dict[str, Any] = {"env": dict(preset.env), "secrets": {}}
    for each in sign_ins:
        whole = merge(whole, {"env": each.env, "secrets": each.secrets})
    whole = dict(filled(whole, variables))
    for section, own in (("env", policy.env), ("secrets", policy.secrets)):
        whole[section] = {name: value for name, value in whole[section].items() if name not in own}
    for each in sign_ins:
        whole = merge(whole, _with_service(policy, each.service, *_service(preset, each, variables)))
    return whole | {"network": {"max_tokens": policy.network.max_tokens or DEFAULT_TOKENS}}


def home_files(preset: Preset, sign_ins: list[SignIn], variables: Mapping[str, str]) -> dict[str, str]:
    files: Files = preset.files
    for each in sign_ins:
        files = merge(files, each.files)
    return {name: _encoded(name, content) for name, content in filled(files, variables).items()}


def _encoded(name: str, content: str | dict[str, Any]) -> str:
    if isinstance(content, str):
        return content
    if name.endswith(".json"):
        return msgspec.json.format(msgspec.json.encode(content).decode())
    import tomlkit

    return tomlkit.dumps(content)
