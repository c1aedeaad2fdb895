"""The blocking faces of runs, tests and the coarse operations. They add no behaviour."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any

from fumehood.agents import operations, runs
from fumehood.sandbox.bridge import Bound


def blocking[**P, T](function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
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
