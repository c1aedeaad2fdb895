"""A trace for Playwright's viewer: steps and pictures. It has no requests and none of the page's markup."""

import base64
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from fumehood.browser.chromium import VIEWPORT
from fumehood.browser.video import Still

_FORMAT = 8  # a viewer converts older formats and refuses newer ones
_PAGE = "page@1"  # all tabs share one strip of pictures, as they share one video
_NO_PICTURE = "No picture: a secret was on the page, the page did not answer, or the recording was full."

_Event = dict[str, object]


class Step(msgspec.Struct):
    """One action. Its text is masked."""

    number: int
    action: str
    arguments: dict[str, object]
    started: float  # as time.time() gives it
    ended: float = 0
    url: str = ""
    error: str = ""
    picture: str = ""  # a path, or nothing while a secret was on the page


def _size(still: Still | None) -> dict[str, int]:
    width, height = (still.width, still.height) if still else VIEWPORT
    return {"width": width, "height": height}


def _title(step: Step) -> str:
    title = " ".join(map(str, (step.action, *step.arguments.values())))[:200]
    # The viewer would take "{name}" for a parameter to fill in.
    return title.replace("{", "\N{FULLWIDTH LEFT CURLY BRACKET}").replace(
        "}", "\N{FULLWIDTH RIGHT CURLY BRACKET}"
    )


def _document(still: Still | None) -> list[object]:
    """The viewer's main pane shows only documents, so this is one that holds the picture."""
    shown: list[object] = ["P", {"style": "font: 24px sans-serif; margin: 2em"}, _NO_PICTURE]
    if still:
        source = "data:image/webp;base64," + base64.b64encode(still.webp).decode()
        shown = ["IMG", {"src": source, "style": "display: block"}]
    return ["HTML", {}, ["BODY", {"style": "margin: 0"}, shown]]


def _step_events(step: Step, still: Still | None, origin: float) -> Iterator[_Event]:
    call, name = f"call@{step.number}", f"after@{step.number}"
    started, ended = (step.started - origin) * 1000, (step.ended - origin) * 1000
    yield {
        "type": "before",
        "callId": call,
        "pageId": _PAGE,
        "startTime": started,
        "title": _title(step),
        "class": "fumehood",
        "method": step.action,
        "params": step.arguments,
    }
    snapshot = {
        "callId": call,
        "snapshotName": name,
        "pageId": _PAGE,
        "frameId": "frame@1",
        "frameUrl": step.url or "about:blank",
        "isMainFrame": True,
        "doctype": "html",
        "html": _document(still),
        "viewport": _size(still),
        "timestamp": ended,
        "collectionTime": 0,
        "resourceOverrides": [],
    }
    failure = {"error": {"name": "Error", "message": step.error}} if step.error else {}
    yield {"type": "after", "callId": call, "endTime": ended, "afterSnapshot": name, **failure}
    yield {"type": "frame-snapshot", "snapshot": snapshot}


def _events(steps: Sequence[Step], stills: Sequence[Still], results: Mapping[int, Still]) -> Iterator[_Event]:
    origin = steps[0].started
    yield {
        "type": "context-options",
        "version": _FORMAT,
        "origin": "library",
        "browserName": "chromium",
        "platform": "linux",
        "sdkLanguage": "python",
        "title": "fumehood",
        "wallTime": origin * 1000,
        "monotonicTime": 0,
        "options": {"viewport": _size(None)},
    }
    for number, still in enumerate(stills):
        yield {
            "type": "screencast-frame",
            "pageId": _PAGE,
            "sha1": f"{number}.webp",  # only a name, despite its own
            "timestamp": (still.taken - origin) * 1000,
            **_size(still),
        }
    for step in steps:
        yield from _step_events(step, results.get(step.number), origin)


def write_trace(
    path: Path, steps: Sequence[Step], stills: Sequence[Still], results: Mapping[int, Still]
) -> None:
    """`results` has the picture after each step, by its number. There must be at least one step."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("trace.trace", "w") as lines:
            for event in _events(steps, stills, results):
                lines.write(msgspec.json.encode(event, enc_hook=str) + b"\n")
        for number, still in enumerate(stills):
            archive.writestr(f"resources/{number}.webp", still.webp, zipfile.ZIP_STORED)
