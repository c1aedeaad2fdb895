"""`pytest --sandboxes WAY` runs the SDK's tests with sandboxes that are made in another way.

A way is a module of this package, with three names:

- `arranged()`, a context manager that lasts the session. It gives a function from the arguments of
  `Sandbox(policy, workspace, **options)` to the policy, the workspace and the options to use in their place.
  Among those options, `make` stands in for `AsyncSandbox` itself.
- `CANNOT`: for each reason, the tests that cannot apply, as "folder/file.py::name", apart by white space.
  `*` stands for any text.
- `SUITE`: the folders that it is held to.

Only the tests' own sandboxes are redirected, and a test that makes none is left out.
"""

import contextlib
import functools
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import fumehood
from fumehood import AsyncSandbox, Sandbox

TESTS = Path(__file__).parents[2]


def _names(code):
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names(each))
    return {*code.co_names, *inner}


def _makes_sandbox(function, seen):
    function = inspect.unwrap(function)
    if function in seen or not inspect.isfunction(function):
        return False
    seen.add(function)
    if not Path(function.__code__.co_filename).is_relative_to(TESTS):
        return False
    names = _names(function.__code__)
    used = (function.__globals__.get(name) for name in names)
    return bool(names & {"Sandbox", "AsyncSandbox"}) or any(
        _makes_sandbox(each, seen) for each in used if inspect.isfunction(each)
    )


def _is_about_sandboxes(item):
    fixtures = (each.func for found in item._fixtureinfo.name2fixturedefs.values() for each in found)
    return any(_makes_sandbox(each, set()) for each in (item.function, *fixtures))


@functools.cache
def _pattern(name):
    return re.compile(re.escape(f"tests/{name}").replace(r"\*", ".*") + r"(\[.*)?", re.DOTALL)


class Switch:
    def __init__(self, name):
        self.way = import_module(f"{__name__}.{name}")
        self.left_out = {}
        self.made = 0
        self._arrange = None
        switch = self

        class Redirected(Sandbox):
            def __init__(self, policy=None, workspace=None, **options):
                policy, workspace, options = switch._arguments(policy, workspace, options)
                self._core = options.pop("make", AsyncSandbox)(policy, workspace, **options)
                self._start()
                self._adopt(self._core)

        class AsyncRedirected:
            def __new__(cls, policy=None, workspace=None, **options):
                policy, workspace, options = switch._arguments(policy, workspace, options)
                return options.pop("make", AsyncSandbox)(policy, workspace, **options)

        fumehood.Sandbox, fumehood.AsyncSandbox = Redirected, AsyncRedirected

    def _arguments(self, policy, workspace, options):
        self.made += 1
        return self._arrange(policy, workspace, options)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        with contextlib.ExitStack() as held:
            self._arrange = held.enter_context(self.way.arranged())
            return (yield)

    def _applies(self, item):
        if item.path.relative_to(TESTS).parts[0] not in self.way.SUITE or not _is_about_sandboxes(item):
            return False
        for reason, names in self.way.CANNOT.items():
            if any(_pattern(name).fullmatch(item.nodeid) for name in names.split()):
                self.left_out[reason] = self.left_out.get(reason, 0) + 1
                return False
        return True

    def pytest_collection_modifyitems(self, config, items):
        kept = list(filter(self._applies, items))
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.line(f"sandboxes made by {self.way.__name__}: {self.made}")
        for reason, count in self.left_out.items():
            terminalreporter.line(f"{count} cannot apply: {reason}")
