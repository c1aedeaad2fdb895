"""With real language servers, which the sandbox finds on the owner's PATH."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.shell import decisions, ok, write

from fumehood import LookupFailed, Policy, Sandbox, UsageError, WaitTimeout
from fumehood.isolation.process.machine import ProcessBackend

PYTHON = {
    "shop/__init__.py": "",
    "shop/prices.py": 'def total(count: int) -> int:\n    """Adds it up."""\n    return count * 2\n',
    "main.py": 'from shop.prices import total\n\nprint("😀 total", total(1))\nsum_: int = total(2)\n',
    "other file.py": "from shop import prices\n\nprices.total(3)\n",
}
TYPESCRIPT = {
    "tsconfig.json": '{"compilerOptions": {"strict": true}}',
    "shop/prices.ts": "/** Adds it up. */\nexport function total(count: number): number { return count * 2; }\n",
    "main.ts": 'import { total } from "./shop/prices";\n\nconsole.log("😀 total", total(1));\nconst sum: number = total(2);\n',
    "other file.ts": 'import * as prices from "./shop/prices";\n\nprices.total(3);\n',
}
SERVERS = [
    ("ty", "ty", "py"),
    pytest.param("pyright", "pyright-langserver", "py", marks=pytest.mark.big),
    pytest.param("typescript7", "tsc", "ts", marks=pytest.mark.big),
    pytest.param("typescript5", "typescript-language-server", "ts", marks=pytest.mark.big),
]


@pytest.fixture
def install(monkeypatch):
    def put_on_path(name):
        own = name in ("ty", "jedi")
        folder = Path(sys.executable).parent if own else Path(os.environ["FUMEHOOD_TEST_LOOKUP"], name, "bin")
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    return put_on_path


def calls(found):
    """Servers differ on whether an import is a usage."""
    return [(each.path, each.line) for each in found.usages if "import" not in each.text]


def errors(found):
    return [(each.path, each.line) for each in found.diagnostics if each.severity == "error"]


@pytest.mark.parametrize(("package", "server", "kind"), SERVERS)
def test_one_call_tells_all_and_is_current_after_each_edit(project, install, package, server, kind):
    install(package)
    write(project, PYTHON if kind == "py" else TYPESCRIPT)
    main, other, prices = f"main.{kind}", f"other file.{kind}", f"shop/prices.{kind}"
    number, text, line = ("int", "str", 1) if kind == "py" else ("number", "string", 2)
    with Sandbox(workspace=project, backend=ProcessBackend(streams_only=True)) as box:
        found = box.inspect(main, 3, "total")
        assert found.server == server
        assert f"count: {number}" in found.type and "Adds it up." in found.documentation
        assert (found.declaration.path, found.declaration.line) == (prices, line)
        assert (calls(found), errors(found)) == ([(main, 3), (main, 4), (other, 3)], [])
        assert all(each.text[each.column - 1 :].startswith("total") for each in found.usages)

        ok(box, f"sed -i -E '1s/^/\\n/; s/(\\) ->|\\):) {number}/\\1 {text}/' {prices}")
        found = box.inspect(main, 3, "total")
        assert text in found.type and found.declaration.line == line + 1
        assert errors(found) == [(main, 4)] and text in found.diagnostics[0].message

        ok(box, f"mv '{other}' moved.{kind}; sed -i '4s/{number}/{text}/' {main}")
        found = box.inspect(f"moved.{kind}", 3, "prices.total")
        assert calls(found) == [(main, 3), (main, 4), (f"moved.{kind}", 3)]
        assert errors(box.inspect(main)) == []

        ok(box, f"mv {prices} /tmp")
        assert (main, 1) in errors(box.inspect(main))
        ok(box, f"mv /tmp/prices.{kind} shop; mkdir new; cp moved.{kind} new.{kind}")
        found = box.inspect(main, 4, "total")
        assert (errors(found), calls(found)[-1]) == ([], (f"new.{kind}", 3))
        assert server in ok(box, "cat /proc/[0-9]*/cmdline")  # it runs inside
        assert decisions(box, "deny") == []


@pytest.mark.parametrize(("package", "server", "kind"), SERVERS)
def test_a_package_that_was_just_installed_is_known(install, package, server, kind):
    install(package)
    with Sandbox() as box:
        if kind == "py":
            ok(box, "python3 -m venv --without-pip .venv; echo 'from fresh import size' > a.py")
            installing = "echo 'size: int = 1' > $(echo .venv/lib/*/site-packages)/fresh.py"
        else:
            ok(box, """echo {} > tsconfig.json; echo 'import { size } from "fresh"; size' > a.ts""")
            installing = "mkdir -p node_modules/fresh; echo 'export const size: number' > node_modules/fresh/index.d.ts"
        assert errors(box.inspect(f"a.{kind}")) == [(f"a.{kind}", 1)]
        ok(box, installing)
        found = box.inspect(f"a.{kind}", 1, "size")
        assert errors(found) == [] and "fresh" in found.declaration.path


@pytest.mark.big
@pytest.mark.parametrize("package", ["ty", "pyright"])
def test_the_first_answer_has_every_usage_in_a_larger_project(project, install, package):
    install(package)
    write(project, PYTHON | {f"part{each}/use.py": PYTHON["other file.py"] for each in range(1200)})
    with Sandbox(workspace=project) as box:
        found = box.inspect("main.py", 4, "total")
        assert len(found.usages) == 1000 and found.total_usages in (1203, 1204)


@pytest.mark.big
def test_another_server_is_configuration(project, install):
    """This one sends its diagnostics unasked."""
    install("jedi")
    write(project, PYTHON)
    policy = Policy(language_servers={"snake": {"command": ["jedi-language-server"], "extensions": [".py"]}})
    with Sandbox(policy, project) as box:
        found = box.inspect("main.py", 4, "total")
        assert (found.server, found.declaration.path, errors(found)) == (
            "jedi-language-server",
            "shop/prices.py",
            [],
        )
        ok(box, "echo 'def (' >> main.py")
        assert errors(box.inspect("main.py")) == [("main.py", 5)]


def test_mistakes_are_explained_and_a_server_that_was_ended_comes_back(project, install):
    install("ty")
    with Sandbox(workspace=write(project, PYTHON)) as box:
        for arguments, cause in [
            (("main.py", 2, "total"), "not on line 2; try line 1, 3, 4"),
            (("main.py", 99, "tota"), "no line of the file has it"),
            (("main.py", 0, "total"), "counted from 1"),
            (("main.py", 3), "and a symbol"),
            (("absent.py",), "not a source file"),
            (("app.txt",), r"\[language_servers\]"),
        ]:
            with pytest.raises(UsageError, match=cause):
                box.inspect(*arguments)
        assert box.inspect("/workspace/main.py", 4, "total").declaration.line == 1
        ok(box, "kill -9 $(grep -lx ty /proc/[0-9]*/comm | cut -d/ -f3)")
        assert box.inspect("main.py", 4, "total").declaration.line == 1


@pytest.mark.parametrize(
    ("command", "error", "cause"),
    [
        (["absent"], LookupFailed, "none is installed; install absent"),
        (["sh", "-c", "echo no licence >&2"], LookupFailed, "saying: no licence"),
        (["sleep", "60"], WaitTimeout, "has not answered"),
    ],
)
def test_a_server_that_does_not_work_is_explained(command, error, cause):
    with Sandbox(Policy(language_servers={"python": {"command": command}})) as box:
        box.files.write("a.py", "")
        with pytest.raises(error, match=cause):
            box.inspect("a.py", timeout=0.3 if error is WaitTimeout else 60)


def test_the_example_runs(install):
    install("ty")
    said = subprocess.check_output(
        [sys.executable, Path(__file__).parents[2] / "examples/lookup.py"], text=True
    )
    assert all(part in said for part in ("prices.py:1: def net_price", "'till.py:3'", "till.py:3: error"))
