"""Where a model may click and type by itself. What a click then sends is still the gateway's to decide."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fumehood.errors import UsageError
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.page import AsyncPage

if TYPE_CHECKING:
    from fumehood.browser.frames import Frame
    from fumehood.sandbox.asynchronous import AsyncSandbox


def check_address(box: AsyncSandbox, url: str) -> None:
    from fumehood.browser.authority import action_at
    from fumehood.browser.tab import check_url

    check_url(url)
    box._session.check()
    place, controls = action_at(url), box.policy.browser.controls
    if controls is True or box._session.boundary.gateway.is_inside(place.host, place.port):
        return
    if not any(each.is_at(place.scheme, place.host, place.port) for each in controls or ()):
        raise UsageError(
            f"raw browser controls are for pages served inside the sandbox, and {place.origin} is not. "
            f'Use read_page; or ask the user to add "{place.origin}" to controls under [browser]'
        )


def _address(frame: Frame | None) -> str:
    """A frame with no address of its own was filled by the one around it."""
    while frame:
        for each in (frame.origin, frame.url):
            if each.startswith(("http://", "https://")):
                return each
        frame = frame.parent
    return ""


@on_loop
async def check_page(page: AsyncPage, box: AsyncSandbox, refs: Sequence[str]) -> None:
    """A page inside can frame one outside. An empty ref means the focus, which may be in any frame."""
    frames = [page._tab.frames.main]
    for ref in refs:
        frames += [page._hands.frame_of(ref)] if ref else page._tab.frames.all.values()
    for frame in frames:
        if not (address := _address(frame)):
            raise UsageError("this tab shows no page; use browser_open")
        check_address(box, address)
