import os
import sys
import threading

import pytest
from support.shell import sh, soon

from fumehood import Policy, Sandbox


def test_values_output_and_state(box):
    assert box.python("x = 1").text is None
    result = box.python("import os, sys\nprint('out', end='')\nos.system('echo child >&2')\n{'x': x + 1}")
    assert (result.text, result.stdout, result.stderr, result.error) == ("{'x': 2}", "out", "child\n", None)
    assert box.python("import asyncio\nawait asyncio.sleep(0, 'awaited')").text == "'awaited'"
    assert (
        box.python("import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A()))) is A").text == "True"
    )


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def f():\n    1 / 0\nf()", "ZeroDivisionError"),
        ("1 +", "SyntaxError"),
        ("exit(3)", "SystemExit"),
        ("input()", "EOFError"),
    ],
)
def test_an_error_is_a_result_with_the_cells_own_traceback(box, code, name):
    box.python("x = 1")
    error = box.python(code).error
    assert error.name == name
    assert "<cell 2>" in error.traceback
    assert "kernel.py" not in error.traceback
    assert box.python("x").text == "1"


def test_plots_and_tables(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    with Sandbox() as box:
        result = box.python(
            "import pandas, matplotlib.pyplot as p\nf = pandas.DataFrame({'a': [1, None]})\nf.plot(); p.show()\nf"
        )
        assert [image[:4] for image in result.images] == [b"\x89PNG"]
        assert (result.tables[0].columns, result.tables[0].rows) == (["a"], [[1.0], [None]])
        assert box.python("1").images == []


def test_variables_survive_a_timeout_and_an_interrupt(box):
    result = box.python("x = 7\nprint('so far')\nwhile True: pass", timeout=1)
    assert (result.timed_out, result.error.name, result.stdout) == (True, "KeyboardInterrupt", "so far\n")
    threading.Thread(target=lambda: soon(lambda: box.files.exists("busy")) and box.interrupt()).start()
    assert box.python("import time\nopen('busy', 'w')\ntime.sleep(100)").error.name == "KeyboardInterrupt"
    box.interrupt()
    assert box.python("x").text == "7"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import os; os._exit(9)", "exit code 9"),
        ("import signal\nsignal.signal(2, signal.SIG_IGN)\nwhile True: pass", "exit code 137"),
        ("while True: print('x' * 9999)", "output limit"),
    ],
)
def test_a_lost_interpreter_is_reported_and_replaced(code, said):
    with Sandbox(Policy(limits={"command": {"output": "1MiB"}})) as box:
        box.python("x = 1")
        error = box.python(code, timeout=0.5).error
        assert (error.name, said in error.message) == ("InterpreterLost", True)
        assert box.python("x").error.name == "NameError"


def test_it_runs_on_the_projects_virtualenv_and_imports_the_project(project):
    sh(f"{sys.executable} -m venv --without-pip .venv; echo 'value = 5' > mine.py")
    with Sandbox(workspace=project) as box:
        assert box.python("import sys, mine; sys.prefix, mine.value").text == repr((f"{project}/.venv", 5))
