"""The blocking faces of runs, tests and the coarse operations. They add no behaviour."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from fumehood.agents import operations, runs
from fumehood.sandbox.bridge import Bound

_P = ParamSpec("_P")
_T = TypeVar("_T")


def blocking(function: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        future = Bound()._submit(function(*args, **kwargs))
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the work must not go on unseen

    return call


run = blocking(runs.run)
run_tests = blocking(runs.run_tests)
extract_page_data = blocking(operations.extract_page_data)
search_site = blocking(operations.search_site)
run_browser_task = blocking(operations.run_browser_task)
