"""Sandbox: the blocking face of AsyncSandbox. It adds no behaviour."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, Unpack

from fumehood.isolation.backend import Backend
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Facade, blocking, wrapping
from fumehood.sandbox.browsing import AsyncBrowser
from fumehood.sandbox.files import AsyncFiles, StrPath
from fumehood.sandbox.options import Options
from fumehood.sandbox.page import AsyncMouse, AsyncPage
from fumehood.sandbox.pool import AsyncPool, PoolOptions
from fumehood.sandbox.process import AsyncOutput, AsyncProcess
from fumehood.sandbox.skills import AsyncSkills

if TYPE_CHECKING:
    from fumehood.sandbox.recovery import Recovery


class Output(Facade[AsyncOutput]):
    read = blocking(AsyncOutput.read)
    readline = blocking(AsyncOutput.readline)

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")


class Process(Facade[AsyncProcess]):
    def __init__(self, core: AsyncProcess) -> None:
        super().__init__(core)
        self.stdout = Output(core.stdout)
        self.stderr = Output(core.stderr)

    @property
    def exit_code(self) -> int | None:
        return self._core.exit_code

    wait = blocking(AsyncProcess.wait)
    kill = blocking(AsyncProcess.kill)
    signal = blocking(AsyncProcess.signal)
    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    resize = blocking(AsyncProcess.resize)


class Files(Facade[AsyncFiles]):
    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    write = blocking(AsyncFiles.write)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    list = blocking(AsyncFiles.list)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    mkdir = blocking(AsyncFiles.mkdir)
    remove = blocking(AsyncFiles.remove)


class Skills(Facade[AsyncSkills]):
    list = blocking(AsyncSkills.list)
    problems = blocking(AsyncSkills.problems)
    load = blocking(AsyncSkills.load)
    save = blocking(AsyncSkills.save)
    remove = blocking(AsyncSkills.remove)


class Mouse(Facade[AsyncMouse]):
    click = blocking(AsyncMouse.click)
    move = blocking(AsyncMouse.move)
    down = blocking(AsyncMouse.down)
    up = blocking(AsyncMouse.up)
    wheel = blocking(AsyncMouse.wheel)


class Page(Facade[AsyncPage]):
    def __init__(self, core: AsyncPage) -> None:
        super().__init__(core)
        self.mouse = Mouse(core.mouse)

    @property
    def url(self) -> str:
        return self._core.url

    @property
    def status(self) -> int | None:
        return self._core.status

    goto = blocking(AsyncPage.goto)
    back = blocking(AsyncPage.back)
    observe = blocking(AsyncPage.observe)
    find = blocking(AsyncPage.find)
    controls = blocking(AsyncPage.controls)
    problems = blocking(AsyncPage.problems)
    screenshot = blocking(AsyncPage.screenshot)
    click = blocking(AsyncPage.click)
    fill = blocking(AsyncPage.fill)
    type = blocking(AsyncPage.type)
    select = blocking(AsyncPage.select)
    check = blocking(AsyncPage.check)
    press = blocking(AsyncPage.press)
    hover = blocking(AsyncPage.hover)
    scroll = blocking(AsyncPage.scroll)
    drag = blocking(AsyncPage.drag)
    upload = blocking(AsyncPage.upload)
    download = blocking(AsyncPage.download)
    wait = blocking(AsyncPage.wait)
    evaluate = blocking(AsyncPage.evaluate)
    read_clipboard = blocking(AsyncPage.read_clipboard)
    write_clipboard = blocking(AsyncPage.write_clipboard)
    close = blocking(AsyncPage.close)


class Browser(Facade[AsyncBrowser]):
    open = wrapping(AsyncBrowser.open, Page)
    pages = wrapping(AsyncBrowser.pages, lambda pages: [Page(page) for page in pages])
    downloads = blocking(AsyncBrowser.downloads)
    endpoint = blocking(AsyncBrowser.endpoint)
    save_login = blocking(AsyncBrowser.save_login)


class Sandbox(Facade[AsyncSandbox]):
    """One throwaway boundary, started at once. Safe to share between threads.

    With no `workspace` it has an empty one, and leaves only its record.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        backend: Backend | None = None,
        server: str | None = None,
        token: str | None = None,
        **flags: Unpack[Options],
    ) -> None:
        super().__init__(
            AsyncSandbox(policy, workspace, backend=backend, server=server, token=token, **flags)
        )
        self._start()
        self._adopt(self._core)

    @classmethod
    def _over(cls, core: AsyncSandbox) -> Self:
        return cls.__new__(cls)._adopt(core)

    def _adopt(self, core: AsyncSandbox) -> Self:
        self._core = core
        self.id = core.id
        self.policy = core.policy
        self.job = core.job
        self.withheld = core.withheld
        self.published = core.published
        self.files = Files(core.files)
        self.skills = Skills(core.skills)
        self.browser = Browser(core.browser)
        return self

    @property
    def is_open(self) -> bool:
        return self._core.is_open

    _start = blocking(AsyncSandbox.start)
    _close = blocking(AsyncSandbox.close)
    stop = blocking(AsyncSandbox.stop)
    approvals = blocking(AsyncSandbox.approvals)
    approve = blocking(AsyncSandbox.approve)
    deny = blocking(AsyncSandbox.deny)
    exec = blocking(AsyncSandbox.exec)
    spawn = wrapping(AsyncSandbox.spawn, Process)
    python = blocking(AsyncSandbox.python)
    interrupt = blocking(AsyncSandbox.interrupt)
    search = blocking(AsyncSandbox.search)
    inspect = blocking(AsyncSandbox.inspect)
    wait_for_port = blocking(AsyncSandbox.wait_for_port)
    publish = blocking(AsyncSandbox.publish)
    snapshot = blocking(AsyncSandbox.snapshot)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    _fork = blocking(AsyncSandbox.fork)
    rollback = blocking(AsyncSandbox.rollback)
    mount = blocking(AsyncSandbox.mount)
    changes = blocking(AsyncSandbox.changes)
    apply = blocking(AsyncSandbox.apply)
    discard = blocking(AsyncSandbox.discard)
    refusals = blocking(AsyncSandbox.refusals)
    _recover = blocking(AsyncSandbox.recover)

    @property
    def is_paused(self) -> bool:
        return self._core.is_paused

    def fork(self, **flags: Unpack[Options]) -> Sandbox:
        """A new sandbox that goes on from this one's files and memory, with its options and these `flags`."""
        return Sandbox._over(self._fork(**flags))

    def recover(self, **flags: Unpack[Options]) -> Recovery[Sandbox]:
        """After a breach: stop, keep the evidence, revoke, discard, and start a replacement with these `flags`."""
        done = self._recover(**flags)
        return done.around(Sandbox._over(done.box))

    def close(self, *, exit_code: int | None = None) -> None:
        """End every process and keep the project's changes with the run. Safe to repeat."""
        if not self._core._is_inherited:
            self._close(exit_code=exit_code)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pool(Facade[AsyncPool]):
    """Warm sandboxes, started at once. See `AsyncPool`."""

    def __init__(
        self, policy: Policy | None = None, workspace: StrPath | None = None, **flags: Unpack[PoolOptions]
    ) -> None:
        super().__init__(AsyncPool(policy, workspace, **flags))
        self._start()

    @property
    def warm(self) -> int:
        return self._core.warm

    @property
    def in_use(self) -> int:
        return self._core.in_use

    @property
    def waiting(self) -> int:
        return self._core.waiting

    _start = blocking(AsyncPool.start)
    _close = blocking(AsyncPool.close)
    acquire = wrapping(AsyncPool._acquire, Sandbox._over)

    def close(self) -> None:
        """End every sandbox, also those in use. Safe to repeat."""
        if not self._core._is_inherited:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
