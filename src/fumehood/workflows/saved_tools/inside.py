"""Workers in the sandbox's browser: a blank page in a context of its own, which no agent's tab can reach."""

from fumehood.browser.devtools import checked
from fumehood.errors import BrowserError, UsageError
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.workflows.saved_tools.workers import WorkerPage, host_script


async def open_page(box: AsyncSandbox) -> WorkerPage:
    if box._settings.browsing.cdp_endpoint:
        raise UsageError(
            'saved tools do not run in a browser outside; drop --cdp-endpoint, or set runner = "page"'
        )
    browser = await box.browser._running()
    devtools = browser.devtools
    context = checked((await devtools.call("Target.createBrowserContext")).get("browserContextId"), str)
    browser.apart.add(context)
    target = await devtools.call("Target.createTarget", url="about:blank", browserContextId=context)
    attached = await devtools.call("Target.attachToTarget", targetId=target.get("targetId"), flatten=True)
    session = checked(attached.get("sessionId"), str)

    def send(message: str) -> None:
        devtools.send("Runtime.evaluate", session, expression=f"keeper.receive({message})")

    def close() -> None:
        devtools.listeners.pop(session, None)
        devtools.send("Target.disposeBrowserContext", browserContextId=context)

    def hear(name: str, params: dict[str, object]) -> None:
        if name == "Runtime.bindingCalled":
            page.hear(str(params["payload"]))
        elif name in ("ended", "Inspector.targetCrashed", "Inspector.detached"):
            page.lose()

    page = WorkerPage("sandbox", send, close)
    devtools.listeners[session] = hear
    devtools.send("Inspector.enable", session)
    devtools.send("Runtime.enable", session)
    devtools.send("Runtime.addBinding", session, name="toOwner")
    started = await devtools.call(
        "Runtime.evaluate", session, expression=f"self.keeper = {host_script()}(toOwner), 0"
    )
    if "exceptionDetails" in started:
        page.lose()
        raise BrowserError("the browser could not prepare for Workers; run `fumehood doctor`")
    return page
