"""A tab's frames, whichever process each is in, and calls into our own script world in them."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from fumehood.browser.devtools import DevTools, ProtocolError, checked
from fumehood.errors import BrowserError, StaleError

WORLD = "fumehood"
_MOST_ROOTS = 2000  # at a time
_SLICE_DEPTH, _MOST_SLICES = 48, 2000
_CLOSED_ROOT = '<template shadowrootmode="closed"'


@functools.cache
def scripts() -> tuple[str, str]:
    """For our own world, and for the page's."""
    folder, signal = Path(__file__).with_name("page"), os.urandom(6).hex()

    def joined(*names: str) -> str:
        parts = "\n".join((folder / f"{name}.js").read_text() for name in names)
        return f'(() => {{"use strict"; const SIGNAL = "{signal}";\n{parts}\n}})()'

    return joined(
        "sight", "masks", "refs", "roots", "rules", "controls", "walk", "lines", "read", "act"
    ), joined("causes")


class Unready(BrowserError):
    """The element is there, but cannot be acted on now. `kind` says why."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class _Reply(msgspec.Struct):
    value: Any = None
    next: int = 0
    problem: str = ""
    message: str = ""


class _Node(msgspec.Struct, rename="camel"):
    backend_node_id: int
    child_node_count: int = 0
    children: list[_Node] | None = None
    shadow_roots: list[_Node] = []
    shadow_root_type: str = ""


class Frame:
    def __init__(self, devtools: DevTools, ident: str, parent: Frame | None, prefix: str) -> None:
        self.id = ident
        self.parent = parent
        self.prefix = prefix
        self.session = ""
        self.own_session = ""  # while it has a process of its own
        self.withheld: deque[tuple[str, dict[str, Any]]] = deque(maxlen=4)  # other sessions' worlds meanwhile
        self.origin = ""
        self.url = ""
        # By unique id: a new process counts from one again, so a number could name another document's world.
        self.context: str | None = None  # ours
        self.page_context: str | None = None
        self.context_number = 0
        self.opened_roots: set[int] = set()  # the closed shadow roots that our world has been given
        self.loading = False
        self.takes_payment = False  # a card's details have been typed into it
        self.adopted_in: tuple[str, str | None] | None = None  # the parent's world that knows its element
        self._devtools = devtools
        self._next_ref = 1  # goes on across documents, so that an old ref can never name a new element

    @property
    def shown_origin(self) -> str:
        return self.origin if "://" in self.origin[1:] else "no origin"

    async def call[T](self, kind: type[T], method: str, *arguments: object) -> T:
        """Raises ProtocolError if the document goes away meanwhile."""
        if self.context is None:
            raise ProtocolError("the frame has no document yet")
        given = msgspec.json.encode([method, self.prefix, self._next_ref, *arguments]).decode()
        answer = await self._devtools.call(
            "Runtime.evaluate",
            self.session,
            expression=f"fumehood.call(...{given})",
            uniqueContextId=self.context,
            awaitPromise=True,
        )
        try:
            reply = msgspec.json.decode(answer["result"]["value"], type=_Reply)
        except KeyError, TypeError, msgspec.DecodeError:
            detail = str(answer.get("exceptionDetails", {}).get("exception", {}).get("description", ""))[:300]
            raise BrowserError(
                f"the page could not be read; try again, or open a new one ({detail!a})"
            ) from None
        if reply.problem:
            ref = arguments[0] if arguments and method != "through" else "the element"
            if reply.problem == "stale":
                raise StaleError(
                    f"{ref} is stale: {reply.message[:200]}. Observe the page again, and use a new ref"
                )
            raise Unready(f"{ref} cannot be used: {reply.message[:200]}", reply.problem)
        self._next_ref = max(self._next_ref, reply.next)
        return checked(reply.value, kind)

    async def _hand_in(self, node: object, function: str, *arguments: str) -> None:
        found = await self._devtools.call(
            "DOM.resolveNode", self.session, backendNodeId=node, executionContextId=self.context_number
        )
        await self._devtools.call(
            "Runtime.callFunctionOn",
            self.session,
            objectId=checked(found.get("object"), dict[str, Any]).get("objectId"),
            functionDeclaration=f"function (...given) {{ fumehood.{function}(this, ...given) }}",
            arguments=[{"value": each} for each in arguments],
        )

    async def adopt(self) -> None:
        """Tell the parent's script which of its elements holds this frame."""
        if (parent := self.parent) and self.adopted_in != (world := (parent.session, parent.context)):
            with contextlib.suppress(ProtocolError):
                owner = await self._devtools.call("DOM.getFrameOwner", parent.session, frameId=self.id)
                await parent._hand_in(owner.get("backendNodeId"), "adoptFrame", self.id)
                self.adopted_in = world

    async def open_closed_roots(self) -> bool:
        """No script can reach a closed shadow root, but the protocol can. Returns whether it found new ones."""
        world = {"uniqueContextId": self.context}
        found = await self._devtools.call(
            "Runtime.evaluate", self.session, expression="fumehood.takeUnchecked()", **world
        )
        roots: list[int] = []
        if top := checked(found.get("result"), dict[str, Any]).get("objectId"):
            # Markup is many times quicker to get than a tree of nodes, and most pages have no such root.
            markup = await self._devtools.call(
                "DOM.getOuterHTML", self.session, objectId=top, includeShadowDOM=True
            )
            if _CLOSED_ROOT in checked(markup.get("outerHTML"), str):
                roots = [each for each in await self._closed_roots(top) if each not in self.opened_roots]
            self._devtools.send("Runtime.releaseObject", self.session, objectId=top)
        batch = roots[:_MOST_ROOTS]
        await asyncio.gather(*(self._hand_in(root, "adoptRoot") for root in batch), return_exceptions=True)
        self.opened_roots.update(batch)
        if batch == roots:
            self._devtools.send(
                "Runtime.evaluate", self.session, expression="fumehood.markChecked()", **world
            )
        return bool(roots)

    async def _closed_roots(self, top: str) -> list[int]:
        """In slices, since the protocol refuses an answer that is nested deeply."""
        roots: dict[int, None] = {}
        slices: list[dict[str, object]] = [{"objectId": top}]
        for start in itertools.islice(slices, _MOST_SLICES):
            tree = await self._devtools.call(
                "DOM.describeNode", self.session, depth=_SLICE_DEPTH, pierce=True, **start
            )
            waiting = [checked(tree.get("node"), _Node)]
            for node in waiting:
                if node.shadow_root_type == "closed":
                    roots[node.backend_node_id] = None
                if node.child_node_count and node.children is None:
                    slices.append({"backendNodeId": node.backend_node_id})
                waiting += [each for each in node.shadow_roots if each.shadow_root_type != "user-agent"]
                waiting += node.children or ()
        return list(roots)


class Frames:
    """Kept current from the events of all the tab's sessions."""

    def __init__(self, devtools: DevTools, main: str) -> None:
        self._devtools = devtools
        self._count = 0
        self.main = Frame(devtools, main, None, "e")
        self.all = {main: self.main}

    def get(self, ident: str, parent: str = "") -> Frame:
        if ident not in self.all:
            self._count += 1
            self.all[ident] = Frame(
                self._devtools, ident, self.all.get(parent, self.main), f"f{self._count}e"
            )
        elif parent in self.all and parent != ident and ident != self.main.id:
            self.all[ident].parent = self.all[parent]
        return self.all[ident]

    def of(self, ref: str) -> Frame:
        prefix = ref.rstrip("0123456789")
        if frame := next(
            (each for each in self.all.values() if each.prefix == prefix and each.context), None
        ):
            return frame
        raise StaleError(f"{ref} is stale: its frame is no longer on the page. Observe the page again")

    def _forget(self, frame: Frame) -> None:
        for child in [each for each in self.all.values() if each.parent is frame]:
            self._forget(child)
            self.all.pop(child.id, None)

    def lose(self, session: str) -> None:
        """A frame that had this session to itself may have moved back into its parent's process."""
        self.hear(session, "Runtime.executionContextsCleared", {})
        for frame in [each for each in self.all.values() if each.own_session == session]:
            frame.own_session = ""
            while frame.withheld:
                other, params = frame.withheld.popleft()
                self.hear(other, "Runtime.executionContextCreated", params)

    def hear(self, session: str, name: str, params: dict[str, Any]) -> None:
        if name == "Runtime.executionContextCreated":
            context = params["context"]
            frame = self.get(context["auxData"]["frameId"])
            if frame.own_session not in ("", session):  # two processes' events come in no fixed order
                frame.withheld.append((session, params))
                return
            if frame.session != session:
                frame.session, frame.context, frame.page_context = session, None, None
            if context["name"] == WORLD:
                frame.context, frame.context_number = str(context["uniqueId"]), int(context["id"])
                frame.opened_roots = set()
            elif context["auxData"]["isDefault"]:
                frame.page_context, frame.origin = str(context["uniqueId"]), str(context["origin"])
        elif name in ("Runtime.executionContextDestroyed", "Runtime.executionContextsCleared"):
            for frame in self.all.values():
                if (
                    frame.session == session
                    and params.get("executionContextUniqueId", frame.context) == frame.context
                ):
                    frame.context = frame.adopted_in = None
        elif name == "Page.frameAttached":
            self.get(params["frameId"], params["parentFrameId"])
        elif (
            name == "Page.frameDetached"
            and params.get("reason") != "swap"
            and params["frameId"] != self.main.id
        ):
            self._forget(self.all.pop(params["frameId"]))
        elif name == "Page.frameNavigated":
            described = params["frame"]
            frame = self.get(described["id"], described.get("parentId", ""))
            frame.url = str(
                described.get("unreachableUrl") or described["url"] + described.get("urlFragment", "")
            )
            frame.takes_payment = False
            self._forget(frame)
        elif name == "Page.navigatedWithinDocument":
            self.get(params["frameId"]).url = str(params["url"])
        elif name == "Page.frameStartedLoading" or (
            name == "Page.frameRequestedNavigation" and params["disposition"] == "currentTab"
        ):
            self.get(params["frameId"]).loading = name == "Page.frameStartedLoading" or str(
                params["url"]
            ).startswith("http")
        elif (
            name in ("Page.frameStoppedLoading", "Browser.downloadWillBegin")
            and params["frameId"] in self.all
        ):
            self.all[params["frameId"]].loading = False
