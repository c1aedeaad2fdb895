"""The owner drives a run's browser, and the agent learns nothing of what was typed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from support.shell import events, record_text, soon

from fumehood import Sandbox
from fumehood.browser import helm
from fumehood.errors import FumehoodError, RefusedError

FORM = """<form action=/in style="margin:0"><input name=code aria-label=Code style="position:fixed;inset:0;width:100%;height:50%"
  oninput="fetch('/hint?so_far=' + this.value); console.error('typed ' + this.value)"></form>"""
CLICK = [{"kind": kind, "x": 50, "y": 50} for kind in ("down", "up")]


@pytest.fixture
def page(state, net):
    net.a.routes["/"] = FORM
    with Sandbox(net.policy({"browser": {"script": [net.a.url]}}, write=[net.a.place])) as box:
        page = box.browser.open(net.a.url)
        page.box = box
        yield page


def steer(api, page, do, *inputs):
    return api.post(f"runs/{page.box.id}/browser/{do}", json={"inputs": inputs})


def test_the_owner_types_a_code_in_the_dashboard_while_the_agent_waits(dashboard, page, net, tab):
    tab.goto(dashboard.link(f"runs/{page.box.id}/browser"))
    screen = tab.get_by_alt_text("The live browser")
    expect(screen).to_have_js_property("naturalWidth", 1280)
    tab.set_viewport_size({"width": 390, "height": 800})
    expect(take := tab.get_by_role("button", name="Take over")).to_be_in_viewport(ratio=1)
    tab.set_viewport_size({"width": 1280, "height": 800})
    take.click()
    expect(tab.get_by_label("Keys for the browser")).to_be_focused()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(page.observe)
        screen.click(position={"x": 50, "y": 50})
        tab.keyboard.type("Tr0ub4dorx")
        tab.keyboard.press("Backspace")
        tab.keyboard.insert_text("-pasted")
        tab.keyboard.press("Enter")
        expect(tab.locator(".address")).to_contain_text("/in?code=*****")
        assert not waiting.done()
        tab.get_by_role("button", name="Hand back").click()
        seen = waiting.result(60).text
    assert "/in?code=Tr0ub4dor-pasted" in [each.target for each in net.a.seen]
    assert "GET /in?code=*****" in seen and "The owner has used the browser" in seen
    page.goto(f"{net.a.url}/after?query=kept")
    told = seen + str(page.problems())
    page.box.close()
    assert "Tr0u" not in told + record_text(page.box) and "query=kept" in record_text(page.box)
    assert [each["state"] for each in events(page.box, "browser.takeover")] == ["taken", "returned"]
    assert [each["source"] for each in events(page.box, "private")] == [net.a.url]


@pytest.mark.parametrize("typed", [True, False])
def test_what_is_left_in_a_field_can_be_neither_read_nor_pictured_nor_scripted(api, page, typed):
    steer(api, page, "take").raise_for_status()
    steer(api, page, "drive", *CLICK, *[{"kind": "text", "text": "qzj"}] * typed).raise_for_status()
    steer(api, page, "release").raise_for_status()
    assert "qzj" not in page.observe().text + str(page.find("")) + str(page.controls()) + str(page.problems())
    for look in (page.screenshot, lambda: page.evaluate("document.forms[0].code.name")):
        if typed:
            with pytest.raises(RefusedError):
                look()
        else:
            assert look()


def test_input_needs_the_helm_and_a_page_that_the_agent_has_not_scripted(api, page):
    key = {"kind": "key", "text": "a"}
    assert "the agent is driving" in steer(api, page, "drive", key).json()["error"]
    page.evaluate("1")
    steer(api, page, "take")
    assert "has run script" in steer(api, page, "drive", *CLICK, key).json()["error"]
    assert "no input" in steer(api, page, "drive", {"kind": "fly"}).json()["error"]
    assert steer(api, page, "drive", *CLICK).is_success


def test_an_owner_who_leaves_or_stops_the_run_does_not_hold_the_agent(api, page, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(helm, "LEASE_SECONDS", 0.2)
        steer(api, page, "take")
        assert "Code" in page.observe().text
    assert soon(lambda: events(page.box, "browser.takeover")[-1]["state"] == "lapsed")
    steer(api, page, "take")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(page.observe)
        assert api.post(f"runs/{page.box.id}/stop").json() == {"problems": []}
        assert isinstance(waiting.exception(60), FumehoodError)
