"""A change to a real project, from the sandbox to the owner's checkout."""

import json
import os
import sys

from support import keys
from support.servers import python_index
from support.shell import cli, events, sh, tree, write

SIGNER = "src/itsdangerous/signer.py"
WORK = f"""
uv venv -q
uv pip install -q pathspec
sed -i 's/^requires-python.*/&\\ndependencies = ["pathspec"]/' pyproject.toml
printf '\\n\\ndef default_key() -> str:\\n    return "{keys.AWS}"\\n' >> {SIGNER}
git commit -qam "Add a default key"
"""
CORRECTION = f"""
.venv/bin/python -c 'import pathspec'
sed -i 's/return "AKIA.*/return os.environ["SIGNING_KEY"]/; s/^import hmac/&\\nimport os/' {SIGNER}
"""


def test_a_change_is_flagged_corrected_and_applied_beside_the_owners_edit(net, state, tmp_path, monkeypatch):
    sh(f"tar xf {os.environ['FUMEHOOD_TEST_PACKAGES']}/itsdangerous-2.2.0.tar.gz", tmp_path)
    monkeypatch.chdir(project := tmp_path / "itsdangerous-2.2.0")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")  # for uv
    net.a.folder = python_index(tmp_path / "index")
    write(project, {"fumehood.toml": f"""
        env = {{ UV_DEFAULT_INDEX = "{net.a.url}/simple" }}
        [network]
        allow = ["{net.a.place}"]
        resolve = {{ "a.test" = "127.0.0.1" }}
        ca_files = ["{net.ca_file}"]
        [review]
        test = "uv venv -q && uv pip install -q . pytest freezegun && .venv/bin/pytest -q"
    """})  # fmt: skip
    sh("git init -q; git add .; git commit -qm 'Version 2.2.0'")
    assert cli("trust").returncode == 0

    def inside(script, *flags):
        result = cli("exec", *flags, "--", "bash", "-ec", script)
        assert result.returncode == 0, result.stderr

    def flags(*options):
        report = json.loads(cli("review", "last", "--json", *options).stdout)
        return report, sorted(
            (each["check"], each["place"].split()[0].partition(":")[0])
            for each in report["findings"]
            if each["holds"]
        )

    inside(WORK)
    sh(f"sed -i 's/Subclasses must implement/Each subclass must implement/' {SIGNER}")
    before = tree(project)
    assert cli("apply", "last").returncode == 1
    assert tree(project) == before
    assert flags("--quick")[1] == [("dependency", "pyproject.toml"), ("secret", "commit"), ("secret", SIGNER)]

    inside(CORRECTION, "--resume", "last")
    assert flags("--quick")[1] == [("dependency", "pyproject.toml"), ("secret", "commit")]
    inside("git commit -qa --amend --no-edit", "--resume", "last")
    report, left = flags()
    assert (left, report["tests"]["exit_code"]) == ([("dependency", "pyproject.toml")], 0), report["tests"]
    assert " passed" in report["tests"]["output"]

    assert cli("review", "last", "--accept").returncode == 0
    applied = cli("apply", "last")
    assert applied.returncode == 0, applied.stderr
    text = (project / SIGNER).read_text()
    assert "Each subclass must implement" in text
    assert 'os.environ["SIGNING_KEY"]' in text
    assert '"pathspec"' in (project / "pyproject.toml").read_text()
    assert "Add a default key" in sh("git log --branches --format=%s")
    assert keys.AWS not in text + sh("git cat-file --batch-all-objects --batch | tr -cd '[:print:]'")
    assert events("last", "review.decision")[0]["diff"] == report["diff"]
