"""Saved tools, as one sandbox may use them. Nothing here approves or removes one."""

from collections.abc import Sequence

import msgspec

from fumehood.errors import UsageError
from fumehood.policy.actions import Action
from fumehood.policy.payload import is_shallow
from fumehood.sandbox import options
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.bridge import Bound, Facade, blocking, on_loop
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workflows.saved_tools.library import SavedTool
from fumehood.workflows.saved_tools.queue import Queue
from fumehood.workflows.saved_tools.results import ToolResult
from fumehood.workflows.saved_tools.workers import MOST_LEVELS

LARGEST_ARGUMENTS = 1 << 20


def _plain(args: object) -> object:
    try:
        encoded = msgspec.json.encode({} if args is None else args)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"a saved tool's arguments are JSON: {one_line(str(error))}") from None
    if len(encoded) > LARGEST_ARGUMENTS:
        raise UsageError("the arguments are over the limit of 1MiB; let the tool fetch its data")
    if not is_shallow(plain := msgspec.json.decode(encoded), MOST_LEVELS):
        raise UsageError(f"the arguments are JSON of over {MOST_LEVELS} levels; give flatter ones")
    return plain


class AsyncSavedTools(Bound):
    """Those of the sandbox's tenant. Their calls pass that sandbox's gateway, and are on its record."""

    def __init__(self, box: AsyncSandbox) -> None:
        if not isinstance(box, AsyncSandbox):
            raise UsageError("saved tools need a sandbox of this process: SavedTools(Sandbox(policy))")
        super().__init__()
        self._box = box

    @on_loop
    async def save(self, name: str, code: str, description: str = "") -> SavedTool:
        """`code` is the body of an async JavaScript function of `args` and `api`."""
        queue, job = Queue.of(self._box), self._box.job
        code, description = job.masker.value([code, description])
        tool = await offload(
            queue.library.save, name, code, description, run=self._box.id, private=job.private
        )
        queue.take_in(tool)
        recorder = self._box._session.recorder
        content = {"code": tool.code} if recorder.content else {}
        recorder.note("saved_tool.save", tool=tool.label, sha256=tool.sha256, **content)
        return tool

    @on_loop
    async def get(self, name: str) -> SavedTool:
        """The newest version, or NAME@VERSION."""
        queue = Queue.of(self._box)
        queue.take_in(tool := await offload(queue.library.get, name))
        return tool

    @on_loop
    async def list(self) -> Sequence[SavedTool]:
        """Leaves out any that could hold private data from a place which this job has nothing to do with."""
        queue, urls = Queue.of(self._box), [each.url for each in self._box.policy.services.values()]
        near = {Action(kind="http", scheme=url.scheme, host=url.host, port=url.port).origin for url in urls}
        near |= set(self._box.job.private)
        tools = [
            each for each in await offload(queue.library.list) if each.approved or set(each.private) <= near
        ]
        for tool in tools:
            queue.take_in(tool)
        return tools

    @on_loop
    async def run(self, name: str, args: object = None) -> ToolResult:
        """Queue a run and wait for its end. Raises RefusedError if the policy does not let it start."""
        return await Queue.of(self._box).run(name, self._box.job.masker.value(_plain(args)))

    @on_loop
    async def stop(self) -> None:
        """End every run, queued or started. The sandbox goes on."""
        Queue.of(self._box).stop()

    @on_loop
    async def runner_url(self, port: int = 0) -> str:
        """For the owner to open. It holds the page's token, so keep it from the agent."""
        return (await Queue.of(self._box).server(port and options.port(port))).url


class SavedTools(Facade[AsyncSavedTools]):
    """The blocking face of `AsyncSavedTools`."""

    def __init__(self, box: Sandbox) -> None:
        super().__init__(AsyncSavedTools(box._core if isinstance(box, Sandbox) else box))

    save = blocking(AsyncSavedTools.save)
    get = blocking(AsyncSavedTools.get)
    list = blocking(AsyncSavedTools.list)
    run = blocking(AsyncSavedTools.run)
    stop = blocking(AsyncSavedTools.stop)
    runner_url = blocking(AsyncSavedTools.runner_url)
