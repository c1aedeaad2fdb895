import json
import shutil
import tarfile

import pexpect
import pytest
from support.shell import FUMEHOOD, cli, sh, write

POLICY = '[network]\nallow = ["a.test"]\nca_files = ["ca.pem"]\n[workspace]\nmounts = [{ source = "../link", target = "/d" }]\n'


@pytest.fixture
def with_policy(project, net, state, tmp_path):
    write(project, {"fumehood.toml": POLICY, "ca.pem": net.authority.cert_pem.bytes()})
    (tmp_path / "link").symlink_to(write(tmp_path / "docs", {"a": ""}))
    return project


def test_a_policy_that_is_merely_found_is_an_error_that_says_what_it_grants(with_policy):
    result = cli("exec", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "read from a.test" in result.stderr
    assert cli("exec", "--policy", "fumehood.toml", "echo", "ran").stdout == "ran\n"
    assert cli("exec", "echo", "ran").returncode == 125
    assert "read from a.test" in cli("trust").stdout
    assert cli("exec", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize("change", ["policy", "named file", "link", "place"])
def test_trust_binds_the_path_and_the_content(with_policy, tmp_path, change):
    cli("trust")
    folder = with_policy
    if change == "policy":
        write(folder, {"fumehood.toml": POLICY.replace("a.test", "b.test")})
    elif change == "named file":
        write(folder, {"ca.pem": (folder / "ca.pem").read_text() * 2})
    elif change == "link":
        (tmp_path / "link").unlink()
        (tmp_path / "link").symlink_to(write(tmp_path / "keys", {"a": ""}))
    else:
        folder = shutil.copytree(folder, tmp_path / "copy")
    assert cli("exec", "true", cwd=folder).returncode == 125
    cli("trust", folder)
    assert cli("exec", "true", cwd=folder).returncode == 0


def test_a_folder_of_a_checkout_has_the_checkouts_policy(project, state):
    write(project, {"fumehood.toml": '[env]\nFROM = "the top"', "sub/a": ""})
    assert cli("exec", "printenv", "FROM", cwd=project / "sub").returncode == 1
    sh("git init -q")
    cli("trust")
    assert cli("exec", "printenv", "FROM", cwd=project / "sub").stdout == "the top\n"


def test_init_fits_the_project_and_never_overwrites(project, state):
    write(project, {"package.json": "{}"})
    assert "presets node" in cli("init").stdout
    assert "valid, and trusted" in cli("policy", "check").stdout
    assert cli("policy", "explain", "GET", "https://registry.npmjs.org/left-pad").returncode == 0
    assert cli("init").returncode == 2
    text = (project / "fumehood.toml").read_text()
    write(project, {"fumehood.toml": text.replace("\n# ", "\n").partition("\n")[2]})
    assert cli("policy", "check").returncode == 0


def test_check_names_the_place(project):
    write(
        project, {"p.toml": '[network]\n\nalow = ["a.test"]', "q.toml": '[network]\nca_files = ["app.txt"]'}
    )
    result = cli("policy", "check", "p.toml")
    assert (
        result.returncode,
        'line 3: network.alow: unknown key; did you mean "allow"' in result.stderr,
    ) == (2, True)
    assert "no PEM certificate" in cli("policy", "check", "q.toml").stderr


@pytest.mark.parametrize(
    ("question", "code", "said"),
    [
        ("GET https://a.test/x?y", 0, "network.allow"),
        ("get A.TEST", 0, "allow: GET https://a.test/"),
        ("POST https://a.test/", 1, "--allow-write a.test"),
        ("GET wss://a.test/", 1, "ask"),
        ("GET https://a.test@b.test/", 1, "--allow b.test"),
        ("CONNECT a.test:22", 1, 'tunnel = ["a.test:22"]'),
        ("GET http://localhost:3000", 1, "--host-port 3000"),
        ("GET http://0xa9fea9fe/", 1, "no rule can allow"),
        ("GET ftp://a.test", 2, ""),
    ],
)
def test_explain(project, question, code, said):
    result = cli("policy", "explain", *question.split(), "--allow", "a.test")
    assert (result.returncode, said in result.stdout) == (code, True)


def test_a_runs_life_at_the_command_line(project, state, tmp_path):
    said = cli("exec", "sh", "-c", "echo two > app.txt; curl -s b.test").stderr
    (run,) = json.loads(cli("runs", "list", "--json").stdout)
    assert f"fumehood diff {run['id']}" in said
    assert "1 pending" in cli("runs", "list").stdout
    assert "--allow b.test" in cli("runs", "show", run["id"][:5]).stdout
    assert json.loads(cli("runs", "show", "last", "--json").stdout)["refusals"][0]["host"] == "b.test"
    assert all(
        {"seq", "time", "run", "type"} <= set(json.loads(line))
        for line in cli("runs", "events", "last").stdout.splitlines()
    )
    assert cli("diff", "--stat", "last").stdout == "modified  app.txt\n"
    cli("runs", "export", "last", "-o", tmp_path / "run.tgz")
    with tarfile.open(tmp_path / "run.tgz") as archive:
        assert archive.extractfile(f"{run['id']}/changes.patch").read().decode() == cli("diff", "last").stdout
    assert cli("runs", "rm", "last").returncode == 2
    (stranger := project.with_name("stranger")).mkdir()
    assert "this project has no run" in cli("discard", "last", cwd=stranger).stderr
    assert (
        cli("apply", "last").returncode
        == cli("apply", "last").returncode
        == cli("runs", "verify").returncode
        == 0
    )
    assert (project / "app.txt").read_text() == "two\n"
    assert cli("runs", "rm", "last").returncode == 0
    assert "no run" in cli("diff", "last").stderr


def test_hostile_names_and_content_cannot_drive_the_terminal(project):
    said = cli(
        "exec", "sh", "-c", r"printf '\033[2Jx\n' > $(printf 'a\033[2Jb'); ln -s / $(printf 'c\033[2J')"
    ).stderr
    assert "\x1b" not in said
    for arguments in (["diff"], ["diff", "--stat"], ["runs", "show"], ["runs", "events"], ["runs", "list"]):
        shown = pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], *arguments]).read()
        assert (b"[2J" in shown, b"\x1b[2J" in shown) == (True, False)
