"""Inputs that once crashed a parser, filled the memory, or took longer than a test may."""

import gzip
import hashlib
import json
import subprocess
import tarfile

import pytest
from support.serving import serving
from support.shell import write

from fumehood import Policy, PolicyError, UsageError, WorkspaceError
from fumehood.agents import forms, schemas, testfile, variables
from fumehood.gateway import replies
from fumehood.gateway.upstream import Unreachable
from fumehood.policy import payload
from fumehood.policy.payload import Ambiguous, Payload
from fumehood.saved import archives
from fumehood.saved.trees import Writer
from fumehood.wire.ignore import Patterns
from fumehood.workspace import lockfiles, patch
from fumehood.workspace.base import FILE, Version
from fumehood.workspace.changes import Change, ChangeSet

SERVICE = '[services.a]\nurl = "https://a.test"\nallow = [{{operation = "GET /{}", query.a.pattern = "{}"}}]'


@pytest.mark.parametrize(
    "text",
    ["a" + ".a" * 900 + " = 1", SERVICE.format("", "(" * 5000), SERVICE.format("", "a{99999999999}")],
    ids=["a deep key", "deep groups", "a huge count"],
)
def test_an_extreme_policy_is_refused(text):
    with pytest.raises(PolicyError, match=r"too deeply|not a regular expression"):
        Policy.parse(text)
    assert Policy.parse(SERVICE.format("{" * 100_000, "(a){9}")).services


def steps(project, text):
    return testfile.read_test(write(project, {"a_test.md": text}) / "a_test.md", project).steps


@pytest.mark.parametrize(
    ("start", "refusal"),
    [
        ('---\nauth: "\\U99999999"\n---\n- a\n', "not valid YAML"),
        ('---\nauth: "\\U00999999"\n---\n- a\n', "not valid YAML"),
        ("---\na:\n" + "- a\n" * 3000 + "---\n- a\n", "8 KB"),
        ("- a\n" + " a\n" * 11_000, "20,000"),
        ("- a\n" + "a\n" * 51, "not indented"),
    ],
    ids=range(5),
)
def test_an_extreme_markdown_test_is_refused(project, start, refusal):
    with pytest.raises(UsageError, match=refusal):
        steps(project, start)
    assert steps(project, '---\nauth: "\\U00000061"\n---\n- a\n' + "a\n" * 50) == [" ".join("a" * 51)]


def test_a_markdown_test_that_is_only_odd_is_read(project):
    write(project, {"b.md": "words\n\n" * 5000})
    text = "@import b.md\n" * 999 + "- a <!-- b -->\n\nc --> " + "<!--" * 200_000
    assert steps(project, text) == ["a"]
    assert forms.parse(f"type a{' ' * 19_000}b  into 'c'").arguments == (f"a{' ' * 19_000}b", "c")


@pytest.mark.parametrize(("count", "size"), [(201, 9), (1, 16385)])
def test_secret_variables_are_few_and_short(project, count, size):
    def gathered(count, size):
        given = {f"a{at}": {"value": "s" * size, "secret": True} for at in range(count)}
        return variables.gather(project, Policy(), given=given)

    with pytest.raises(UsageError, match="200 secrets"):
        gathered(count, size)
    assert len(gathered(200, 16384)) == 200


@pytest.mark.parametrize(("parts", "refusal"), [(15_000, "2,000 parts"), (101, "100 patterns")])
def test_a_schema_has_few_parts(parts, refusal):
    def schema(parts):
        return {"anyOf": [{"pattern": f"a{at}"} if at < 101 else {} for at in range(parts)]}

    with pytest.raises(UsageError, match=refusal):
        schemas.checked(schema(parts))
    assert schemas.checked(schema(100)) == schema(100)


def test_only_the_commas_outside_strings_are_parts(monkeypatch):
    monkeypatch.setattr(payload, "MOST_PARTS", 10)
    assert payload.has_few_parts(json.dumps(['\\",' * 99, "\\", "," * 99]).encode())
    for encoding in ("utf-8", "utf-16"):
        assert not payload.has_few_parts(
            json.dumps(["\\", '"', "∀", *[0] * 9], ensure_ascii=False).encode(encoding)
        )


@pytest.mark.parametrize(
    ("kind", "piece", "end"),
    [("", b"a=%41&", b"%5Fmethod=PUT"), ("multipart/form-data", b"name=a;", b'name="_method"')],
)
def test_a_judged_form_has_few_fields(kind, piece, end):
    assert Payload("", kind, piece * 99_000 + end).overrides_method(in_body=True)
    with pytest.raises(Ambiguous, match="parts"):
        Payload("", kind, piece * 101_000 + end).overrides_method(in_body=True)


def test_json_of_millions_of_parts_is_not_parsed():
    many = b"[" + b"[]," * 1_100_000 + b"0]"
    with pytest.raises(Ambiguous, match="parts"):
        _ = Payload("", "application/json", many).json
    with serving() as served, served.client() as client:
        client.headers["X-API-Key"] = served.token()
        for path in ("/v1/sandboxes", "/sandboxes"):
            assert "2,000,000 parts" in client.post(path, content=many).text
            assert "parts" not in client.post(path, content=b"[[]]").text


def test_an_archives_header_is_not_read_whatever_its_size(tmp_path):
    def unpacked(name, tree):
        (path := tmp_path / "a.tar.gz").write_bytes(
            gzip.compress(tarfile.TarInfo(name).tobuf() + bytes(1024))
        )
        archives.unpack(str(path), writer := Writer(tmp_path / tree, 1 << 20))
        return list(writer.listing)

    assert unpacked("a" * 200, "fits") == [b"a" * 200]
    for name, refusal in (("a" * (2 << 20), "header is over"), ("a/" * 400_000, "too long")):
        with pytest.raises(WorkspaceError, match=refusal):
            unpacked(name, refusal)


def test_odd_lock_files_are_read():
    def names(path, text):
        return {each.name for each in lockfiles.locked_by([path], lambda _: text.encode()).packages}

    assert names("yarn.lock", "a@1:" + "\n" * 500_000 + "  version 1") == {"a"}
    assert names("requirements.txt", "a==1" + ".0" * 200_000 + "1") == {"a"}
    for indexes, wanted in ((100, {"a"}), (101, set())):
        assert names("requirements.txt", "".join(f"-i u{at}\n" for at in range(indexes)) + "a==1") == wanted


def test_a_long_list_of_ignore_rules_is_read():
    rules = Patterns(
        b"[" * 200_000 + b"\n*.bin\n" + b"".join(b"!/data/%d.bin\n" % at for at in range(50_000))
    )
    assert [rules.verdict(b"data/%d.bin" % at) for at in range(49_000, 51_000)] == [False] * 1000 + [
        True
    ] * 1000


@pytest.mark.parametrize("bound", ["_MOST_WORK", "_MOST_LINES"])
@pytest.mark.parametrize(
    ("before", "after"), [(b"a\nb\nc\nd\n\n", b"a\nB\nc\nD"), (b"", b"\n\n"), (b"a\nb", b"")]
)
def test_a_patch_that_is_too_much_to_compare_still_applies(tmp_path, monkeypatch, bound, before, after):
    monkeypatch.setattr(patch, bound, 0)
    versions = [Version(FILE, hashlib.sha256(text).hexdigest(), len(text)) for text in (before, after)]
    for name, text in ((versions[0].digest, before), (versions[1].digest, after), ("a", before)):
        (tmp_path / name).write_bytes(text)
    text = b"".join(patch.patch(ChangeSet([Change(b"a", *versions)]), tmp_path))
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=text, cwd=tmp_path, check=True)
    assert (tmp_path / "a").read_bytes() == after and text.count(b"@@ -") == 1


def test_fields_are_dropped_from_a_reply_of_long_names_and_not_from_one_of_too_many_parts():
    start = b'{"%s":[' % (b"a" * (8 << 20))
    assert replies.without(start + b'{"b":{"c":0}},' * 50_000 + b"0]}", ["a.b.c", "b.c"], 200) == (
        start + b'{"b":{}},' * 50_000 + b"0]}"
    )
    with pytest.raises(Unreachable, match="parts"):
        replies.without(b"[%s0]" % (b"[]," * payload.MOST_PARTS), ["b.c"], 200)
