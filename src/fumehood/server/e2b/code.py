"""`run_code`: contexts, each a stateful interpreter of its own."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterator

import msgspec

from fumehood.errors import FumehoodError
from fumehood.sandbox import options
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.interpreter import Interpreter, OnOutput
from fumehood.sandbox.results import PythonResult
from fumehood.server.e2b import place
from fumehood.server.e2b.wire import Json, Refusal, awaited, unsupported

_DEFAULT = "default"
_MOST_CONTEXTS = 64


class Cell(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class Wanted(msgspec.Struct):
    language: str | None = None
    cwd: str | None = None


class Context:
    def __init__(self, box: AsyncSandbox, name: str, folder: str) -> None:
        self.shown = {"id": name, "language": "python", "cwd": folder}
        self.cells = 0
        self._box = box
        self._interpreter = Interpreter.named(box._session, name, folder)

    async def run(self, code: str, env: dict[str, str], on_output: OnOutput) -> PythonResult:
        self._box._session.check()
        result = await self._interpreter.run(code, self._box.policy.limits.command, env, on_output)
        self._box._session.check()
        return result

    async def end(self) -> None:
        """The next cell starts a new interpreter."""
        self.cells = 0
        await self._interpreter.end()


def _check_language(language: str | None) -> None:
    if (language or "python").lower() != "python":
        raise unsupported(f"keep a {str(language)[:40]} interpreter, only Python's", "use commands.run")


def _outcome(result: PythonResult) -> Iterator[Json]:
    for image in result.images:
        yield {"type": "result", "png": image, "is_main_result": False}
    if result.text is not None:
        main: Json = {"type": "result", "text": result.text, "is_main_result": True}
        for table in result.tables:
            rows = [row for row in table.rows if len(row) == len(table.columns)]
            main["data"] = {name: [row[at] for row in rows] for at, name in enumerate(table.columns)}
        yield main
    if error := result.error:
        yield {"type": "error", "name": error.name, "value": error.message, "traceback": error.traceback}


class Contexts:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._all = {_DEFAULT: Context(box, _DEFAULT, place.HOME)}
        for name, restored in list(box._session.interpreters.items()):
            if name:  # the nameless one is that of fumehood's own SDK
                self._all[name] = Context(box, name, restored.cwd)

    def find(self, name: str) -> Context:
        if name not in self._all:
            raise Refusal(404, f"there is no context {name[:80]!r}")
        return self._all[name]

    def listed(self) -> list[dict[str, str]]:
        return [each.shown for each in self._all.values()]

    async def create(self, wanted: Wanted) -> dict[str, str]:
        _check_language(wanted.language)
        await self._box.files.list(folder := place.inside(wanted.cwd or ""))
        if len(self._all) >= _MOST_CONTEXTS:
            raise Refusal(429, f"the sandbox has {_MOST_CONTEXTS} contexts; remove one first")
        name = os.urandom(8).hex()
        self._all[name] = Context(self._box, name, folder)
        return self._all[name].shown

    async def remove(self, name: str) -> None:
        context = self.find(name)
        if name != _DEFAULT:
            del self._all[name], self._box._session.interpreters[name]
        await context.end()

    def execute(self, cell: Cell) -> AsyncGenerator[bytes]:
        _check_language(cell.language)
        return _lines(self.find(cell.context_id or _DEFAULT), cell.code, options.environment(cell.env_vars))


async def _lines(context: Context, code: str, env: dict[str, str]) -> AsyncGenerator[bytes]:
    """A client that goes, as after its time limit, interrupts the cell. The variables stay."""
    queue = asyncio.Queue[Json | None]()  # a cell's output has its own limit

    def on_output(stream: str, text: str) -> None:
        queue.put_nowait({"type": stream, "text": text, "timestamp": time.time_ns()})

    running = asyncio.create_task(context.run(code, env, on_output))
    running.add_done_callback(lambda _: queue.put_nowait(None))
    context.cells += 1
    try:
        event: Json | None = {"type": "number_of_executions", "execution_count": context.cells}
        while event:
            yield msgspec.json.encode(event) + b"\n"
            event = await awaited(queue, {"type": "keepalive"})
        try:
            events = list(_outcome(running.result()))
        except FumehoodError as error:
            events = [{"type": "error", "name": type(error).__name__, "value": str(error), "traceback": ""}]
        yield msgspec.json.Encoder().encode_lines([*events, {"type": "end_of_execution"}])
    finally:
        running.cancel()
