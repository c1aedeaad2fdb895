"""Drafts a service's lists from an OpenAPI 3 or Swagger 2 description."""

import fnmatch
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from fumehood.errors import PolicyError
from fumehood.policy.actions import toml
from fumehood.policy.model import Policy
from fumehood.policy.operations import METHODS, Operation
from fumehood.text import one_line

_DEEPEST_REFERENCE = 10


class _Entry(NamedTuple):
    line: str
    plain: bool  # a GET that takes no body
    names: list[str]  # what --read can match, beside the line
    summary: str


def _load(text: str, source: str) -> dict[str, Any]:
    import yaml

    try:
        # Not the C loader: deep nesting would overflow its stack, where this one raises.
        document = json.loads(text) if text.lstrip().startswith("{") else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PolicyError(
            f"{source} is neither JSON nor YAML: {one_line(' '.join(str(error).split()), 300)}"
        ) from None
    if not isinstance(document, dict) or not isinstance(document.get("paths"), dict):
        raise PolicyError(f"{source} is not an OpenAPI description: it has no paths")
    return document


def _followed(document: dict[str, Any], value: Any) -> Any:
    for _ in range(_DEEPEST_REFERENCE):
        if not isinstance(value, dict) or "$ref" not in value:
            return value
        reference, value = value["$ref"], document
        if not reference.startswith("#/"):
            raise PolicyError(
                f"it refers to another file, {one_line(reference)}; bundle the description into one"
            )
        for part in reference[2:].split("/"):
            value = value[part.replace("~1", "/").replace("~0", "~")]
    raise PolicyError("its references go round in a circle")


def _address(document: dict[str, Any]) -> str:
    if "host" in document or "basePath" in document:
        schemes = document.get("schemes") or ["https"]
        origin = (
            f"{'https' if 'https' in schemes else schemes[0]}://{document['host']}"
            if "host" in document
            else ""
        )
        return origin + str(document.get("basePath", ""))
    server = (document.get("servers") or [{"url": ""}])[0]
    return re.sub(r"\{(\w+)\}", lambda match: str(server["variables"][match[1]]["default"]), server["url"])


def _entries(document: dict[str, Any], base: str) -> Iterator[_Entry]:
    for path, item in document["paths"].items():
        if not path.startswith("/"):
            continue  # an extension
        item = _followed(document, item) or {}
        literal = re.split(r"(?:\{[^}]*\})+", base + re.split(r"[?#]", path)[0])
        pattern = "*".join(quote(part, safe="/:@$,=+!;'()") for part in literal).replace("/:", "/%3A")
        for method in METHODS:
            if isinstance(operation := item.get(method.lower()), dict):
                parameters = [
                    _followed(document, each)
                    for each in (*item.get("parameters", ()), *operation.get("parameters", ()))
                ]
                has_body = "requestBody" in operation or any(
                    each.get("in") in ("body", "formData") for each in parameters
                )
                names = [
                    str(operation.get("operationId", "")),
                    *(f"tag:{tag}" for tag in operation.get("tags", ())),
                ]
                yield _Entry(
                    f"{method} {pattern}",
                    method == "GET" and not has_body,
                    names,
                    str(operation.get("summary") or names[0]),
                )


def _is_marked(entry: _Entry, mark: str) -> bool:
    method, _, path = entry.line.partition(" ")
    if " /" in mark:
        return Operation.parse(mark).matches(method, tuple(path.split("/")[1:]))
    # A name or a tag is a loose net, so it takes only the methods that APIs read by.
    return method in ("GET", "HEAD", "POST") and any(fnmatch.fnmatchcase(name, mark) for name in entry.names)


def _credentials(document: dict[str, Any], secret: str) -> str:
    schemes = (
        document.get("components", {}).get("securitySchemes") or document.get("securityDefinitions") or {}
    )
    scheme, reference = _followed(document, next(iter(schemes.values()), {})), f"{{{{{secret}}}}}"
    if scheme.get("type") == "apiKey" and scheme.get("in") in ("header", "query"):
        key = "headers" if scheme["in"] == "header" else "query"
        return f"{key} = {{ {toml(scheme['name'])} = {toml(reference)} }}"
    if "basic" in (scheme.get("type"), scheme.get("scheme")):
        return f'basic = {{ username = "your user name", password = "{reference}" }}'
    return f'headers = {{ Authorization = "Bearer {reference}" }}' if scheme else ""


def _lists(entries: list[_Entry], reads: Sequence[str]) -> dict[str, list[_Entry]]:
    for mark in reads:
        if not any(_is_marked(entry, mark) for entry in entries):
            raise PolicyError(f"--read {mark!r} matches no operation; run without it to see them")
    order = ("allow", "read", "ask")
    keys: dict[str, tuple[str, _Entry]] = {}
    for entry in entries:
        key = "allow" if entry.plain else "read" if any(_is_marked(entry, mark) for mark in reads) else "ask"
        # Two paths can differ only in their parameters' names; then the stricter list takes both.
        if entry.line not in keys or order.index(key) > order.index(keys[entry.line][0]):
            keys[entry.line] = key, entry
    return {key: [entry for each, entry in keys.values() if each == key] for key in order}


def draft(text: str, source: str, name: str, url: str | None, reads: Sequence[str]) -> str:
    document, secret = _load(text, source), re.sub(r"\W|^(?=\d)", "_", name.upper()) + "_KEY"
    try:
        own = urlsplit(_address(document))
        given = urlsplit(url) if url else own
        entries = list(_entries(document, (given.path.rstrip("/") or own.path).rstrip("/")))
        credentials, lists = _credentials(document, secret), _lists(entries, reads)
    except PolicyError as error:
        raise PolicyError(f"{source}: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise PolicyError(f"{source} is not a valid OpenAPI description ({one_line(repr(error))})") from None
    if not given.netloc:
        raise PolicyError(f"{source} does not say where its server is; give --url https://HOST")
    lines = [f"[secrets.{secret}]", f'env = "{secret}"', ""] if credentials else []
    lines += [
        f"[services.{name}]",
        f"url = {toml(f'{given.scheme}://{given.netloc}')}",
        *filter(None, [credentials]),
    ]
    for key, listed in lists.items():
        rows = [
            f"    {toml(entry.line)}," + f"  # {one_line(entry.summary, 70)}" * bool(entry.summary)
            for entry in listed
        ]
        lines += [f"{key} = [", *rows, "]"] if rows else []
    Policy.parse(result := "\n".join(lines), source=f"the draft from {source}")
    return result
