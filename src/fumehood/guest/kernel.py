"""The stateful interpreter. A script of its own, because it runs on the project's Python (3.8 or newer).

A cell arrives as a JSON line on descriptor 3 and its result leaves the same way. The cell's marker,
written to stdout and stderr, tells the host that all of its output has been sent.
"""

from __future__ import annotations

import ast
import base64
import contextlib
import inspect
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
import warnings
from typing import Any

MOST_TEXT = 1 << 20
MOST_ROWS = 1000


class Kernel:
    def __init__(self) -> None:
        # A real __main__, so that classes defined in a cell can be pickled.
        self._module = sys.modules["__main__"] = types.ModuleType("__main__")
        self._cells = 0
        self._running = False
        self._loop: Any = None

    def interrupt(self, *_: object) -> None:
        if self._running:
            raise KeyboardInterrupt

    def run(self, source: str) -> dict[str, Any]:
        result: dict[str, Any] = {"text": None, "error": None, "images": [], "tables": []}
        try:
            try:
                self._running = True
                _describe(self._evaluate(source), result)
                result["images"] += _figures()
            finally:
                self._running = False
        except BaseException as error:  # noqa: BLE001 - whatever a cell raises is its result
            result["error"] = _failure(error)
        return result

    def _evaluate(self, source: str) -> object:
        self._cells += 1
        name = f"<cell {self._cells}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            return self._execute(tree, name, "exec")
        tree.body.pop()
        self._execute(tree, name, "exec")
        return self._execute(ast.Expression(last.value), name, "eval")

    def _execute(self, tree: ast.Module | ast.Expression, name: str, mode: str) -> object:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self._module))
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(value)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()


def _describe(value: Any, result: dict[str, Any]) -> None:
    if value is None:
        return
    result["text"] = repr(value)[:MOST_TEXT]
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        frame = pandas.DataFrame(value.head(MOST_ROWS))
        table = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str))
        columns = [str(column) for column in frame.columns]
        result["tables"].append(
            {"columns": columns, "index": table["index"], "rows": table["data"], "total_rows": len(value)}
        )
    elif hasattr(type(value), "_repr_png_") and isinstance(png := value._repr_png_(), bytes):
        result["images"].append(base64.b64encode(png).decode())


def _figures() -> list[str]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return []
    images = []
    try:
        for number in pyplot.get_fignums():
            png = io.BytesIO()
            pyplot.figure(number).savefig(png, format="png")
            images.append(base64.b64encode(png.getvalue()).decode())
    finally:
        pyplot.close("all")
    return images


def _failure(error: BaseException) -> dict[str, str]:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    return {
        "name": type(error).__name__,
        "message": str(report)[:MOST_TEXT],
        "traceback": "".join(report.format())[-MOST_TEXT:],
    }


def _valid(value: Any) -> Any:
    """Lone surrogates, as in an undecodable file name, are not valid in JSON."""
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "replace")


def _reseed() -> None:
    """Or every fork would draw the same numbers, and make the same TLS keys."""
    seeders = {
        "random": lambda module: module.seed(),
        "numpy.random": lambda module: module.seed(),
        "torch": lambda module: module.seed(),
        "_ssl": lambda module: module.RAND_add(os.urandom(48), 48.0),
    }
    for name, seed in seeders.items():
        if name in sys.modules:
            with contextlib.suppress(Exception):
                seed(sys.modules[name])  # type: ignore[no-untyped-call]


def main() -> None:
    sys.path[0] = ""
    os.environ.setdefault("MPLBACKEND", "Agg")
    warnings.filterwarnings("ignore", message=".*non-interactive.*cannot be shown")
    # Private copies, which still work after a cell has closed or redirected the originals.
    requests, results = open(os.dup(3), "rb"), open(os.dup(4), "wb")  # noqa: SIM115
    outputs = os.dup(1), os.dup(2)
    os.closerange(3, 5)
    pid = os.getpid()
    kernel = Kernel()
    for line in requests:
        signal.signal(signal.SIGINT, kernel.interrupt)
        request = json.loads(line)
        if request.get("forked"):
            _reseed()
        before = {name: os.environ.get(name) for name in request["env"]}
        os.environ.update(request["env"])
        result = kernel.run(request["code"])
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != pid:  # the cell forked
            os._exit(0)
        for fd in outputs:
            os.write(fd, request["marker"].encode())
        results.write(_valid(result) + b"\n")
        results.flush()


if __name__ == "__main__":
    main()
