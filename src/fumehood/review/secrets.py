"""Finds credentials by their shape. No comment or setting in the text can switch a rule off."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Each starts with fixed text, which `re` skips to quickly.
_SHAPES = [
    (kind, re.compile(shape))
    for kind, shape in (
        (
            "a private key",
            rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----[^-]{0,200}?[\w+/]{32}[\w+/=\s\\]*",
        ),
        ("a private key", rb"Proc-Type: 4,ENCRYPTED\s+DEK-Info: [\w,-]+"),
        ("an AWS access key", rb"AKIA[A-Z0-9]{16}\b"),
        ("an AWS access key", rb"ASIA[A-Z2-7]{16}\b"),
        ("a GitHub token", rb"gh[pousr]_[A-Za-z0-9]{30,}"),
        ("a GitHub token", rb"github_pat_\w{40,}"),
        ("a GitLab token", rb"glpat-[\w-]{20,}"),
        (
            "a model provider's key",
            rb"sk-(?:(?:ant-[a-z]+\d\d|proj|svcacct|admin|or-v1)-[\w-]{32,}|[A-Za-z0-9]{32,})",
        ),
        ("a Stripe key", rb"sk_live_[A-Za-z0-9]{16,}"),
        ("a Stripe key", rb"rk_live_[A-Za-z0-9]{16,}"),
        ("a Slack token", rb"xox[abeprs]-\d[A-Za-z0-9-]{16,}"),
        ("a Slack webhook", rb"hooks\.slack\.com/services/T\w+/B\w+/\w{20,}"),
        ("a Google key", rb"AIza[\w-]{35}"),
        ("a Google key", rb"GOCSPX-[\w-]{28}"),
        ("an npm token", rb"npm_[A-Za-z0-9]{36}\b"),
        ("a PyPI token", rb"pypi-AgE[\w-]{50,}"),
        ("a Hugging Face token", rb"hf_[A-Za-z0-9]{34}\b"),
        ("a SendGrid key", rb"SG\.[\w-]{22}\.[\w-]{43}"),
        ("an Azure storage key", rb"AccountKey=[A-Za-z0-9+/]{86}=="),
        ("an age key", rb"AGE-SECRET-KEY-1[A-Z0-9]{58}"),
    )
]
# These two count only if the value looks random. They are sought in lower case.
_IN_URL = re.compile(rb"://[^\s/:@\"']{0,100}:([^\s/@\"'${}<>]{12,200})@")
_ASSIGNED = [
    re.compile(
        name
        + rb"""["']?[ \t]{0,20}(?::[ \t]?str[ \t]?=|:=|=>|[:=])[ \t]{0,20}["']?([\w+/=-]{20,200})(?![\w.(\[])"""
    )
    for name in (rb"secret(?:[_-]?(?:access[_-]?)?key)?", rb"api[_-]?key", rb"token", rb"passw(?:or)?d")
]
_IN_WORD = re.compile(rb"(?<!\\)[A-Za-z0-9]")  # but not the n of an escaped line break
_BLANKED = re.compile(rb"[xX]{8}")


class Secret(NamedTuple):
    kind: str
    value: bytes
    at: int
    certain: bool  # by its issuer's own prefix


def _is_random(value: bytes) -> bool:
    """Words and names keep to one class of character for long; a key changes all the time."""
    runs = re.findall(rb"[A-Z]?[a-z]+|[A-Z]+|\d+", value)
    digits = sum(run.isdigit() for run in runs)
    return digits >= 2 and len(runs) * 3.3 >= len(value) and len(set(value)) >= 10


def secrets_in(data: bytes) -> Iterator[Secret]:
    known = []
    for kind, shape in _SHAPES:
        for match in shape.finditer(data):
            at = match.start()
            if not (at and _IN_WORD.match(data, at - 1)) and not _BLANKED.search(match[0]):
                known.append(at)
                yield Secret(kind, match[0].rstrip(), at, True)
    lower, taken = data.lower(), set(known)
    for shape in (_IN_URL, *_ASSIGNED):
        for match in shape.finditer(lower):
            if match.start(1) not in taken and _is_random(value := data[slice(*match.span(1))]):
                kind = (
                    "a password in a URL"
                    if shape is _IN_URL
                    else "a random value that is named as a credential"
                )
                yield Secret(kind, value, match.start(1), False)


def redacted(text: str) -> str:
    """For text from the run that goes into a report, which may be published."""
    data = re.sub(rb"(?<=://)[^\s/@]{1,300}@", b"*****@", text.encode(errors="backslashreplace"))
    for secret in list(secrets_in(data)):
        data = data.replace(secret.value, b"*****")
    return data.decode(errors="replace")
