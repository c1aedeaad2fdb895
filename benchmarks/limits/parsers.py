"""The limits of what is read on the host, tried on the function that reads it."""

import gzip
import hashlib
import json
import tarfile
from pathlib import Path

from table import KIB, MIB, Limit, Refusal, filled, numbered, saved

from fumehood.agents import forms, schemas, testfile, variables
from fumehood.lookup import skills
from fumehood.policy.model import Policy
from fumehood.policy.payload import Ambiguous, Payload
from fumehood.saved import archives
from fumehood.saved.trees import Writer
from fumehood.wire import frames
from fumehood.wire.ignore import Patterns
from fumehood.workspace import lockfiles
from fumehood.workspace.base import FILE, Version
from fumehood.workspace.changes import Change, ChangeSet
from fumehood.workspace.patch import patch

HUGE = 64 << 30
_SERVICE = '[services.a]\nurl = "https://a.test"\nallow = ['
_SKILL = "---\nname: a\ndescription: b\n"


def _policy(content):
    Policy.load(saved("fumehood.toml", content))


def _test(content):
    saved("b.md", filled(MIB, "words\n\n"))
    for step in testfile.read_test(saved("a_test.md", content), Path.cwd()).steps:
        _ = forms.parse(step).stores


def _imports(depth):
    for level in range(depth):
        saved(f"{level}.md", f"@import {level + 1}.md")
    testfile.read_test(saved(f"{depth}.md", "- Press Enter").with_name("0.md"), Path.cwd())


def _variables(content):
    variables.Values(variables.gather(Path.cwd(), Policy(), saved("v.json", content)), Policy())


def _nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def _frame(size):
    try:
        assert frames.Decoder().feed(frames.HEADER.pack(size, frames.DONE, 1) + bytes(min(size, 4 * MIB)))
    except frames.FrameError as error:
        raise Refusal(error) from None


def _judged(given):
    kind, body = given
    payload = Payload("", kind, body.encode())
    try:
        _ = payload.graphql if "graphql" in kind else payload.overrides_method(in_body=True)
    except Ambiguous as error:
        raise Refusal(error) from None


def _image(content):
    archives.unpack(str(saved("image.tar", content)), Writer(Path("tree").absolute(), 64 * MIB))


def _member(name, size=0, kind=tarfile.REGTYPE, target=""):
    head = tarfile.TarInfo(name)
    head.size, head.type, head.linkname = size, kind, target
    return head.tobuf()


def _zeros(head, mebibytes):
    return gzip.compress(head) + gzip.compress(bytes(MIB)) * (mebibytes + 1)


def _locked(given):
    name, text = given
    if not lockfiles.locked_by([name], lambda _: text.encode()).packages:
        raise Refusal("it names no package")


def _ignored(text):
    rules = Patterns(text.encode())
    if not all(rules.verdict(b"src/%d/a.log" % number) for number in range(100)):
        raise Refusal("its last rule is not applied")


def _patched(texts):
    versions = [Version(FILE, hashlib.sha256(text.encode()).hexdigest(), len(text)) for text in texts]
    for version, text in zip(versions, texts, strict=True):
        saved(version.digest, text)
    if any(part.startswith(b"Binary") for part in patch(ChangeSet([Change(b"a", *versions)]), Path.cwd())):
        raise Refusal("it is only named")


def _lines(order):
    return "".join(f"{number}\n" for number in order)


LIMITS = [
    Limit(
        "policy file, 1 MiB",
        _policy,
        "1 MiB",
        lambda: numbered(MIB, '"h#.test",', "[network]\nallow = [", "]"),
        lambda: HUGE,
        {
            "nested lists": lambda: filled(MIB, "[", "a = "),
            "dotted keys": lambda: numbered(MIB, "k#" + ".a" * 900 + " = 1\n"),
            "operations": lambda: numbered(MIB, '"GET /#/*",', _SERVICE, "]"),
            "braces in a path": lambda: filled(MIB, "{", _SERVICE + '"GET /', '"]'),
            "groups in a pattern": lambda: filled(
                MIB, "(", _SERVICE + '{operation = "GET /", query.a.pattern = "', '"}]'
            ),
            "a long key": lambda: filled(MIB, "a", end=" = 1"),
            "a long name": lambda: filled(MIB // 2, "ü", '[network]\nallow = ["', '"]'),
        },
        quick=True,
    ),
    Limit(
        "Markdown test, 1 MiB",
        _test,
        "1 MiB",
        lambda: filled(MIB, "words " * 100 + "\n\n", end="- Press Enter"),
        lambda: filled(64 * MIB, "a"),
        {
            "open comments": lambda: filled(MIB, "<!--", "- a --> "),
            "one wrapped step": lambda: filled(MIB, " a\n", "- a\n"),
            "steps wrapped without indent": lambda: filled(MIB, "- type a\n" + "a\n" * 9000),
            "spaces in steps": lambda: filled(MIB, f"- type a{' ' * 19_900}b\n"),
            "quotes in steps": lambda: filled(MIB, f"- type {"a' into '" * 2200}\n"),
            "placeholders in steps": lambda: filled(MIB, f"- open {'{{' * 9900} a\n"),
            "spaces after a mark": lambda: filled(MIB, " ", "-", "\n"),
            "nested quotes": lambda: filled(MIB, "> "),
            "brackets in front matter": lambda: filled(MIB, "[", "---\na: ", "\n---\n- a"),
            "long front matter": lambda: filled(MIB, "- " * 200 + "a\n", "---\na:\n", "---\n- a"),
            "one big file imported often": lambda: "@import b.md\n" * 999 + "- a",
        },
        quick=True,
    ),
    Limit("steps, 2,000", _test, "2,000 steps", lambda: "- a\n" * 2000, lambda: "- a\n" * 20_000, quick=True),
    Limit(
        "a step, 20,000 characters",
        _test,
        "20,000",
        lambda: "- " + "a" * 20_000,
        lambda: filled(MIB, "a", "- "),
        quick=True,
    ),
    Limit("imports, 30 deep", _imports, "30 deep", lambda: 30, lambda: 1000, quick=True),
    Limit(
        "variables, 1 MiB",
        _variables,
        "1 MiB",
        lambda: numbered(MIB, '"a#": "b",', "{", '"z": 1}'),
        lambda: filled(64 * MIB, " "),
        {
            "nested lists": lambda: filled(MIB, "["),
            "secrets": lambda: numbered(MIB, '"a#": {"value": "dummy/#", "secret": true},', "{", '"z": 1}'),
            "one long secret": lambda: filled(MIB, "%<", '{"a": {"secret": true, "value": "', '"}}'),
        },
        quick=True,
    ),
    Limit(
        "schema, 64 KiB",
        schemas.checked,
        "64 KiB",
        lambda: {"description": "a" * 65_000},
        lambda: {"description": "a" * 64 * MIB},
        {
            "many parts": lambda: {"anyOf": [{}] * 16_000},
            "tables in a list of names": lambda: {"required": [{"a": number} for number in range(4500)]},
            "big patterns": lambda: {"anyOf": [{"pattern": rf"\w{{99}}{number}"} for number in range(2000)]},
            "doubling references": lambda: {
                "$ref": "#/$defs/0",
                "$defs": {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 50} for at in range(9)}
                | {"9": {}},
            },
        },
        quick=True,
    ),
    Limit(
        "schema, 32 deep",
        schemas.checked,
        "cannot be used",
        lambda: _nested(32),
        lambda: _nested(900),
        quick=True,
    ),
    Limit(
        "skill's front matter, 8 KB",
        lambda text: skills.parse(text.encode(), "a"),
        "8 KB",
        lambda: filled(8000, "a", _SKILL + "c: ", "\n---\n"),
        lambda: filled(256 * KIB, "a", _SKILL + "c: ", "\n---\n"),
        {
            "brackets": lambda: filled(8000, "[", _SKILL + "c: ", "\n---\n"),
            "nested lists": lambda: filled(8000, "- ", _SKILL + "c:\n", "\n---\n"),
        },
        quick=True,
    ),
    Limit("frame, 4 MiB", _frame, "over the limit", lambda: 4 * MIB, lambda: (1 << 32) - 1, quick=True),
    Limit(
        "GraphQL, 15,000 tokens",
        _judged,
        "too long",
        lambda: ("application/graphql", "{" + "a " * 14_990 + "}"),
        lambda: ("application/graphql", filled(32 * MIB, "a ", "{", "}")),
        {
            "nested fields": lambda: ("application/graphql", "{a" * 7000),
            "one long string": lambda: ("application/graphql", filled(32 * MIB, "a", '{a(b: "', '")}')),
        },
        quick=True,
    ),
    Limit(
        "judged body, its parts",
        _judged,
        "parts",
        lambda: ("application/json", json.dumps({"a": [{"b": "c" * 300}] * 100_000})),
        lambda: ("application/json", filled(32 * MIB, "{},", "[", "{}]")),
        {
            "nested lists": lambda: ("application/json", filled(32 * MIB, "[")),
            "form fields": lambda: ("", filled(32 * MIB, "a&")),
            "escapes in a form": lambda: ("", filled(32 * MIB, "%41")),
            "multipart names": lambda: ("multipart/form-data", filled(32 * MIB, "name=a;")),
        },
    ),
    Limit(
        "image, the disk limit",
        _image,
        "disk limit",
        lambda: _zeros(_member("a", 63 * MIB), 63),
        lambda: _zeros(_member("a", 1024 * MIB), 1024),
        {
            "a header of 2 GiB": lambda: _zeros(_member("a", 2048 * MIB, tarfile.GNUTYPE_LONGNAME), 2048),
            "a path of 500,000 parts": lambda: _member("a/" * 500_000 + "b") + bytes(KIB),
            "a loop of links": lambda: _member("a", 0, tarfile.SYMTYPE, "a") + _member("a/b") + bytes(KIB),
        },
    ),
    Limit(
        "lock file, 64 MiB",
        _locked,
        "no package",
        lambda: ("requirements.txt", numbered(64 * MIB, f"a#==1 --hash=sha256:{'0' * 640}\n")),
        lambda: ("package-lock.json", filled(64 * MIB, "[")),
        {
            "blank lines": lambda: ("yarn.lock", filled(MIB, "\n", "a@1:")),
            "zeros in a version": lambda: ("requirements.txt", filled(MIB, ".0", "a==1", "1")),
            "indexes": lambda: ("requirements.txt", numbered(MIB, "-i u#\na#==1\n")),
            "one long word": lambda: ("yarn.lock", filled(MIB, "file:", end="::")),
            "colons": lambda: ("yarn.lock", filled(MIB, ":", "git:")),
        },
    ),
    Limit(
        "ignore rules",
        _ignored,
        "not applied",
        lambda: numbered(64 * KIB, "*.e#\n", "*.log\n"),
        lambda: numbered(64 * KIB, "*.e#\n"),
        {
            "open brackets": lambda: filled(MIB, "["),
            "4 MiB of rules": lambda: numbered(4 * MIB, "/data/file-#.bin\n", "*.log\n"),
        },
    ),
    Limit(
        "text in a patch, 32 MiB",
        _patched,
        "only named",
        lambda: [numbered(32 * MIB, f"# {word * 60}\n") for word in "ab"],
        lambda: ["a" * 33 * MIB, "b" * 128 * MIB],
        {
            "blank lines": lambda: ["a\n", "\n" * 32 * MIB],
            "short lines": lambda: ["a\n" * 16 * MIB, "b\n" * 16 * MIB],
            "every other line changed": lambda: [
                _lines(range(20_000)),
                _lines(at if at % 2 else -at for at in range(20_000)),
            ],
            "repeated lines": lambda: [_lines(at * step % 101 for at in range(20_000)) for step in (1, 2)],
        },
    ),
]
