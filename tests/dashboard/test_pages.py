"""Drives the dashboard in a browser. Only the model is scripted."""

import contextlib
import re
import subprocess

import pytest
from playwright.sync_api import expect
from support.models import Call
from support.shell import FUMEHOOD, events, ok, write

from fumehood import Sandbox
from fumehood.dashboard.app import Dashboard
from fumehood.dashboard.chat import chat_routes
from fumehood.errors import HeldError
from fumehood.record.log import Log
from fumehood.record.store import Store

HOSTILE = "<img src=x onerror=alert(1)><b>bold</b>\u202e"
SHOWN = "<img src=x onerror=alert(1)><b>bold</b>\\u202e"


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


@contextlib.contextmanager
def started(*arguments):
    """Gives the process, and the link that it printed."""
    command = [*FUMEHOOD, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield (
                process,
                next(filter(None, (re.search(r"http\S+token=\S+", line) for line in process.stderr)))[0],
            )
        finally:
            process.kill()


def policy_file(project, net):
    place = net.plain_a.place
    text = f'[network]\nallow = ["{place}"]\nresolve = {{ "a.test" = "127.0.0.1" }}\n'
    return write(project, {"p.toml": text}) / "p.toml"


def test_a_live_run_of_another_process_an_approval_a_denial_and_a_stop(state, project, net, tab):
    url = net.plain_a.url
    script = f"echo two >> app.txt; curl -s {url}/read; curl -s b.test; curl -s -d price=7 {url}/yes; curl -s -d price=0 {url}/no; sleep 600"
    with started("dashboard", "--port", 0) as (dashboard, link):
        tab.goto(link)
        expect(tab.get_by_text("No runs yet")).to_be_visible()
        assert "token" not in tab.url
        # It has no terminal and no approver: it waits because the dashboard is open.
        command = [*FUMEHOOD, "exec", "--policy", policy_file(project, net), "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as run:
            try:
                card = tab.locator(".approval")
                expect(card).to_contain_text(f"POST {url}/yes")
                expect(card.locator(".fields")).to_contain_text("price7")
                expect(tab).to_have_title(re.compile(r"\(1\) Approval waiting"))
                tab.locator(".runs .what > a").click()
                expect(tab.locator(".row.denials")).to_contain_text("b.test")
                assert [each.target for each in net.plain_a.seen] == ["/read"]
                press(tab, "Approve")
                expect(card).to_contain_text(f"POST {url}/no")
                press(tab, "Deny")
                expect(tab.locator(".row", has_text="sent · 200")).to_contain_text("/yes")
                expect(card).to_have_count(0)
                tab.keyboard.press("4")
                expect(tab.locator(".line.added")).to_contain_text("+two")
                press(tab, "Stop")
                expect(tab.locator(".run-head .pill")).to_have_text("Stopped")
                assert run.wait(60) == 137
            finally:
                run.kill()
        expect(tab.locator(".review")).to_contain_text("fumehood apply")
        tab.keyboard.press("5")
        expect(tab.locator("tr", has_text="a.test").first).to_contain_text(f"{net.plain_a.place}11")
        tab.keyboard.press("6")
        expect(tab.locator(".meter", has_text="Requests")).to_have_text("Requests2")
        assert not tab.context.cookies()
        dashboard.terminate()
        assert dashboard.wait(60) == 0
        expect(tab.locator(".notice")).to_contain_text("The dashboard has ended")
    assert [(each.target, each.body) for each in net.plain_a.seen] == [("/read", b""), ("/yes", b"price=7")]
    assert [(each["outcome"], each["by"]) for each in events("last", "approval.end")] == [
        ("yes", "dashboard"),
        ("no", "dashboard"),
    ]


def test_the_flag_opens_on_its_run_and_is_answered_by_keyboard(state, project, net, tab):
    flags = "--dashboard", "--tenant", "acme", "--policy", policy_file(project, net)
    with started("exec", *flags, "curl", "-s", "-d", "x=1", f"{net.plain_a.url}/w") as (run, link):
        tab.goto(link)
        expect(tab.get_by_role("button", name="Approve", exact=True)).to_be_enabled()
        expect(tab).to_have_url(re.compile(r"#/runs/\w{12}$"))
        expect(tab.locator(".approval .pill")).to_have_text("tenant acme")
        tab.keyboard.press("a")
        while tab.evaluate("document.activeElement.textContent") != "Approve":
            tab.keyboard.press("Tab")
        tab.keyboard.press("Enter")
        assert "a.test POST /w" in run.communicate(timeout=60)[0]
        assert run.returncode == 0


@pytest.mark.big
def test_the_flag_on_markdown_tests_and_their_video(dashboard, project, net, tab):
    net.plain_a.routes["/"] = "<h1>Hello</h1>"
    url = f"http://localhost:{net.plain_a.port}"
    write(project, {"a_test.md": "# Greets\n- Verify 'Hello' is visible\n"})
    with started("testmd", "run", "a_test.md", "--dashboard", "--record", "--url", url) as (run, _):
        assert run.wait(120) == 0
    tab.goto(dashboard.link("runs/last/pictures"))
    expect(tab.locator(".verdict")).to_contain_text("Passed")
    expect(tab.locator(".tile img").first).to_have_js_property("naturalWidth", 1280)
    expect(tab.locator("video")).to_have_js_property("videoWidth", 1280)


def test_hostile_text_stays_text_and_a_held_diff_is_accepted(dashboard, project, tab):
    with Sandbox(workspace=project, title=HOSTILE) as box:
        ok(box, ["echo", HOSTILE])
        box.files.write("<b>.html", HOSTILE + "\n")
        box.files.write(".github/workflows/ci.yml", "on: push\n")
    tab.goto(dashboard.link())
    expect(tab.locator(".runs .what > a")).to_have_text(SHOWN)
    tab.keyboard.press("j")
    tab.keyboard.press("Enter")
    tab.locator(".row.commands").click()
    expect(tab.locator(".details pre").first).to_have_text(SHOWN)
    assert tab.locator("main b, main img").count() == 0
    tab.keyboard.press("4")
    expect(tab.locator(".file", has_text="<b>.html")).to_contain_text(SHOWN)
    assert tab.locator("main b, main img").count() == 0
    assert "TrustedHTML" in tab.evaluate(
        "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.message } }"
    )
    expect(tab.locator(".review")).to_contain_text("Held: 1 flag")
    with pytest.raises(HeldError):
        box.apply()
    press(tab, "Accept")
    expect(tab.locator(".review")).to_contain_text("Accepted by")
    assert "<b>.html" in box.apply().files


def test_a_hundred_thousand_events_make_few_elements_and_all_can_be_reached(dashboard, tab):
    log = Log(store := Store(), store.create("a" * 12, "long", None))
    for number in range(100_000):
        verdict = "deny" if number == 77_777 else "allow"
        log.add(
            "decision",
            decision=verdict,
            kind="http",
            host="a.test",
            method="GET",
            url=f"/page-{number}",
            rule="r",
            reason="r",
        )
    log.commit(ended=log.run.started + 1, status="finished")
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto(dashboard.link("runs/last"))
    texts, lines = tab.locator(".row .text"), tab.get_by_role("listbox")
    expect(texts.first).to_have_text("/page-0")
    lines.press("End")
    expect(texts.last).to_have_text("/page-99999")
    lines.evaluate("list => { list.scrollTop = 36 * 50000 }")
    expect(tab.get_by_text("/page-50000")).to_be_in_viewport()
    assert texts.count() < 50
    assert tab.evaluate("document.querySelector('main').scrollWidth") <= 390
    tab.get_by_role("button", name="Denials").click()
    expect(texts).to_have_text(["/page-77777"])
    tab.get_by_role("button", name="All").click()
    tab.get_by_role("searchbox").fill("PAGE-4242")
    expect(texts).to_have_count(11)
    tab.get_by_role("searchbox").fill("no such")
    expect(tab.get_by_text("Nothing matches")).to_be_visible()


def test_with_no_token_or_no_such_run_the_page_says_what_to_do(dashboard, tab):
    tab.goto(dashboard.address)
    expect(tab.get_by_text("Open the link that fumehood printed")).to_be_visible()
    tab.goto(dashboard.link("runs/abc"))
    expect(tab.get_by_text("There is no run 'abc'")).to_be_visible()
    press(tab, "Freeze writes")
    expect(tab.locator(".notice")).to_contain_text("Writes are frozen")
    press(tab, "Lift the freeze")
    expect(tab.locator(".notice")).to_have_count(0)


def test_a_service_worker_of_a_sandbox_that_had_its_port_is_not_in_its_way(state, tab):
    worker = "onfetch = (event) => event.respondWith(new Response('the worker answers'))"
    with Sandbox() as box:
        box.files.write("worker.js", worker)
        box.spawn("python3 -m http.server 8000")
        box.wait_for_port(8000)
        port = box.publish(8000, 0)
        for name in ("127.0.0.1", "localhost"):
            tab.goto(f"http://{name}:{port}/")
            tab.evaluate(
                "navigator.serviceWorker.register('worker.js').then(() => navigator.serviceWorker.ready)"
            )
    with Dashboard(port) as dashboard:
        tab.goto(dashboard.address)
        expect(tab.get_by_text("the worker answers")).to_be_visible()
        tab.goto(dashboard.link())
        expect(tab.locator(".runs .what > a")).to_have_count(1)


def test_the_chat_saves_a_tool_and_asks_inline(state, net, shop, model, tab):
    policy = shop(ask=["POST /prices"])
    model.says(
        Call("saved_tool", {"name": "spend", "code": "return '<b>'", "description": "Adds up the spend"}),
        Call("run_saved_tool", {"name": "spend"}),
        Call("call_service", {"service": "shop", "operation": "POST /prices", "json": {"price": 12}}),
        "The price is now 12. " + HOSTILE,
    )
    with Dashboard(0, [chat_routes(lambda: policy, {"model": model.use()})]) as dashboard:
        tab.goto(dashboard.link("chat"))
        expect(tab.get_by_text("It can use shop")).to_be_visible()
        tab.get_by_label("Your question").fill("Set the price to 12")
        tab.keyboard.press("Enter")
        expect(tab.locator(".log .approval")).to_contain_text("price12")
        tab.reload()
        expect(tab.locator(".log .approval")).to_be_visible()
        expect(tab.locator(".approval")).to_have_count(1)
        assert not net.a.seen
        press(tab, "Approve")
        expect(tab.locator(".said").last).to_have_text("The price is now 12. " + SHOWN)
        expect(tab.locator(".settled")).to_contain_text("Approved")
        assert [each.target for each in net.a.seen] == ["/prices"]
        tab.get_by_role("link", name="Tools").click()
        tab.get_by_text("Adds up the spend").click()
        expect(tab.locator(".tool pre")).to_have_text("return '<b>'")
        tab.locator(".tool footer a").click()
        expect(tab.locator(".row.commands")).to_contain_text("toolspend@1done")
    assert Store().find("last").status == "finished"
