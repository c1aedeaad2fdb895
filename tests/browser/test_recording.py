import asyncio
import base64
import contextlib
import io
import json
import re
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, quote_plus

import playwright
import pytest
from aiohttp import web
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.shell import cli, events, soon

from fumehood import FumehoodError, Sandbox
from fumehood.browser import recording
from fumehood.browser.video import Still
from fumehood.record.masker import forms

CHROMIUM = "/usr/lib/chromium/chromium-headless-shell"
VIEWER = Path(playwright.__file__).parent / "driver/package/lib/vite/traceViewer"
PASSWORD = "Dummy p@ss/42"
RED, GREEN, BLUE = (200, 40, 40), (40, 160, 60), (40, 60, 200)
WHITE = (255, 255, 255)  # a slow machine may film a tab before its page has come

# Red, then green for as long as the click's request takes, then blue.
COLOURS = f"""<body style="background: rgb{RED}"><input aria-label=Name><button onclick="
paint('rgb{GREEN}'); fetch('/slow').then(() => paint('rgb{BLUE}'))">Go</button>
<script>const paint = colour => document.body.style.background = colour</script>"""

# Red exactly while it holds the password, so that a picture's colour tells whether it may be kept.
ECHO = f"""<body style="background: rgb{GREEN}"><input type=password aria-label=Password oninput="
document.body.style.background = 'rgb{RED}'; echo.textContent = this.value; console.error(this.value);
history.replaceState(0, '', '?' + new URLSearchParams({{p: this.value}}) + '#' + this.value)"><p id=echo></p>
<button onclick="document.querySelector('input').remove(); fetch('/slow')">Drop the field</button>
<button onclick="echo.remove(); document.body.style.background = 'rgb{BLUE}'">Drop the echo</button>"""

COLOUR_AT = """async ([video, seconds]) => {
  await new Promise(done => { video.onseeked = done; video.currentTime = seconds });
  const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
  canvas.drawImage(video, 0, 0);
  return [...canvas.getImageData(640, 360, 1, 1).data].slice(0, 3);
}"""


@pytest.fixture
def policy(net):
    async def slow(_):
        await asyncio.sleep(1.5)
        return web.Response(text="body-canary", headers={"Set-Cookie": "id=cookie-canary"})

    net.a.routes |= {"/": COLOURS, "/echo": ECHO, "/slow": slow}
    return lambda **sections: net.policy(sections, allow=[net.a.place])


@contextlib.contextmanager
def owners_browser():
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser.new_page()


def ref(page, text):
    return page.find(text)[0].ref


def kept(run, kind):
    return [Path(event["path"]) for event in events(run, f"browser.{kind}")]


def named(pixel):
    """Lossy pictures come close to a colour, never exactly to it."""
    close = (
        each
        for each in (RED, GREEN, BLUE, WHITE)
        if max(map(lambda a, b: abs(a - b), each, pixel, strict=False)) < 12
    )
    return next(close, tuple(pixel))


def colour(picture):
    image = Image.open(io.BytesIO(picture)).convert("RGB")
    return named(image.getpixel((image.width // 2, image.height // 2)))


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def traced(run, kind):
    lines = unpacked(*kept(run, "trace"))["trace.trace"].splitlines()
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def play(net, run):
    """The video's size, its length, and its colour at each twentieth of a second."""
    net.plain_a.routes["/"], net.plain_a.folder = (
        "<video src=video.webm></video>",
        kept(run, "video")[0].parent,
    )
    with owners_browser() as player:
        player.goto(f"http://127.0.0.1:{net.plain_a.port}")
        video = player.wait_for_selector("video")
        video.evaluate("v => { v.muted = true; v.playbackRate = 8; return v.play() }")
        player.wait_for_function("v => v.ended", arg=video)
        *size, seconds = video.evaluate("v => [v.videoWidth, v.videoHeight, v.duration]")
        colours = [named(player.evaluate(COLOUR_AT, [video, at / 20])) for at in range(int(seconds * 20))]
    return size, seconds, colours


def test_the_video_plays_in_real_time(net, policy):
    with Sandbox(policy(), record=True) as box:
        page = box.browser.open(net.a.url)
        started = time.monotonic()
        time.sleep(1)
        page.click(ref(page, "Go"))
        elapsed = time.monotonic() - started
    size, seconds, colours = play(net, box)
    assert size == [1280, 720]
    assert seconds == pytest.approx(elapsed + 1, abs=1)  # the last picture stays for a second
    # Green was there only within the step.
    assert [each for each in dict.fromkeys(colours) if each != WHITE] == [RED, GREEN, BLUE]
    assert colours.count(RED) >= 20


def test_playwrights_viewer_lists_the_steps_with_their_pictures(net, policy):
    with Sandbox(policy(), record=True) as box:
        page = box.browser.open(net.a.url)
        page.fill(field := ref(page, "Name"), "Ada")
        page.click(button := ref(page, "Go"))
        with pytest.raises(FumehoodError):
            page.wait("never", timeout=0.1)
    (trace,) = kept(box, "trace")
    assert not any(b"-canary" in data for data in unpacked(trace).values())

    async def serve_trace(_):
        return web.FileResponse(trace)

    net.plain_a.routes["/trace.zip"], net.plain_a.folder = serve_trace, VIEWER
    place = f"http://127.0.0.1:{net.plain_a.port}"
    with owners_browser() as viewer:
        viewer.goto(f"{place}/index.html?trace={place}/trace.zip")
        steps = viewer.locator(".action-title")
        titles = [f"goto {net.a.url}", f"fill {field} Ada", f"click {button}", "wait never"]
        expect(steps).to_contain_text(titles, timeout=30_000)
        expect(viewer.locator(".film-strip-frame").first).to_be_visible()
        pane = viewer.locator(".snapshot-switcher").bounding_box()
        middle = {
            "x": pane["x"] + pane["width"] / 2,
            "y": pane["y"] + pane["height"] / 2,
            "width": 1,
            "height": 1,
        }
        steps.nth(1).click()
        assert soon(lambda: colour(viewer.screenshot(clip=middle)) == RED, 15)
        steps.nth(2).click()
        assert soon(lambda: colour(viewer.screenshot(clip=middle)) == BLUE, 15)
        viewer.get_by_role("tab", name="Errors").click()
        expect(viewer.get_by_text("did not happen within").first).to_be_visible()


def test_capture_pauses_while_a_secret_is_on_the_page_and_no_file_holds_it(net, policy, state, monkeypatch):
    monkeypatch.setenv("DUMMY", PASSWORD)
    with Sandbox(policy(secrets={"PASSWORD": {"env": "DUMMY", "origins": [net.a.url]}}), record=True) as box:
        page = box.browser.open(f"{net.a.url}/echo")
        echoed = page.fill(ref(page, "Password"), "{{PASSWORD}}")
        assert "*****" in echoed.content
        assert "?p=*****#*****" in page.url
        assert "Console error: *****" in page.problems()
        page.click(ref(page, "Drop the field"))
        with pytest.raises(FumehoodError):
            page.wait("never", timeout=0.6)
        page.click(ref(page, "Drop the echo"))

    assert [bool(each["picture"]) for each in events(box, "browser.result")] == [1, 0, 0, 0, 1]
    trace = unpacked(*kept(box, "trace"))
    pictures = [path.read_bytes() for path in kept(box, "picture")]
    pictures += [data for name, data in trace.items() if name.endswith(".webp")]
    pictures += map(base64.b64decode, re.findall(rb'base64,([^"]+)', trace["trace.trace"]))
    assert set(map(colour, pictures)) - {WHITE} == {GREEN, BLUE}
    assert set(play(net, box)[2]) - {WHITE} == {GREEN, BLUE}
    assert len(traced(box, "before")) == 5

    files = {path: path.read_bytes() for path in state.rglob("*") if path.is_file()} | trace
    encodings = forms(PASSWORD) | {each.encode() for each in (quote(PASSWORD), quote_plus(PASSWORD), "p@ss")}
    assert any(b"{{PASSWORD}}" in data for data in files.values())  # so the search can read them
    assert [name for name, data in files.items() if any(form in data for form in encodings)] == []


def test_without_record_there_is_a_last_picture_and_one_for_each_failed_step(net, policy):
    with Sandbox(policy()) as box:
        page = box.browser.open(net.a.url)
        with pytest.raises(FumehoodError):
            page.wait("never", timeout=0.1)
        page.click(ref(page, "Go"))
    pictures = kept(box, "picture")
    assert {path.name: colour(path.read_bytes()) for path in pictures[0].parent.iterdir()} == {
        "0001-step-2-failed.png": RED,
        "0002-last.png": BLUE,
    }
    assert [each["picture"] for each in events(box, "browser.result")] == ["", str(pictures[0]), ""]


def test_a_record_without_content_keeps_nothing(net, policy, state):
    with Sandbox(policy(record={"content": False}), record=True) as box:
        page = box.browser.open(net.a.url)
        with pytest.raises(FumehoodError):
            page.wait("never", timeout=0.4)
    assert len(events(box, "browser.step")) == 2
    assert [path for path in state.rglob("*") if path.suffix in (".png", ".webm", ".zip")] == []


def test_a_run_that_is_stopped_within_a_step_keeps_its_video_and_trace(net, policy):
    with Sandbox(policy(), record=True) as box, ThreadPoolExecutor() as pool:
        page = box.browser.open(net.a.url)
        waiting = pool.submit(page.wait, "never", timeout=30)
        assert soon(lambda: len(events(box, "browser.step")) == 2)
        assert cli("stop", box.id, timeout=30).returncode == 0
        assert isinstance(waiting.exception(), FumehoodError)
    assert [bool(each.get("error")) for each in traced(box, "after")] == [False, True]
    assert play(net, box)[2][-1] == RED


@pytest.mark.parametrize(
    ("limit", "most", "frames"),
    [("_MOST_FRAMES", 2, 2), ("_MOST_FRAME_BYTES", 100, 0)],
    ids=["count", "size"],
)
def test_frames_are_bounded_and_the_record_says_so(net, policy, monkeypatch, limit, most, frames):
    monkeypatch.setattr(recording, limit, most)
    with Sandbox(policy(), record=True) as box:
        page = box.browser.open(net.a.url)
        for text in "abc":
            page.fill(ref(page, "Name"), text)
    assert len(traced(box, "screencast-frame")) == frames
    assert [(each["steps"], each["cut_short"]) for each in events(box, "browser.trace")] == [(4, True)]


def test_a_video_that_cannot_be_written_is_noted_and_the_trace_is_still_kept(net, policy):
    with Sandbox(policy(), record=True) as box:
        box.browser.open(net.a.url)
        assert soon(lambda: kept(box, "picture"))
        kept(box, "picture")[0].with_name("video.webm").mkdir()
    assert "could not be written" in events(box, "browser.video")[0]["reason"]
    assert len(traced(box, "before")) == 1


def test_only_a_whole_lossy_webp_becomes_a_frame():
    def webp(**options):
        Image.new("RGB", (33, 17), RED).save(file := io.BytesIO(), "webp", **options)
        return file.getvalue()

    for whole in (webp(), webp(icc_profile=b"odd")):
        assert Still.parse(0, whole)[-2:] == (33, 17)
        assert not any(Still.parse(0, whole[:length]) for length in range(len(whole) - 1))
    assert Still.parse(0, webp(lossless=True)) is None
