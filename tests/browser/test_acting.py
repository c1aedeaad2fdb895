import asyncio
import re
import time

import pytest
from aiohttp import web
from support.shell import events, soon

from fumehood import BrowserError, LimitError, StaleError, UsageError, WaitTimeout

SAY = "<p id=out></p><script>say = (text) => out.textContent += text + ';'</script>"


def test_a_long_page_is_capped_paged_and_searched_whole(show):
    rows = "".join(f"<tr><td>row {number}<td>value" for number in range(10_000))
    page = show(f"{SAY}<table>{rows}</table><button onclick=\"say('end')\">The end</button>")
    first, second = page.observe(), page.observe(2)
    assert len(first.text) <= 8000
    assert f"part 1 of {first.pages}" in first.text
    assert page.observe(cap=None).content.startswith(f"{first.content}\n{second.content}\n")
    assert page.click(page.ref("the END")).content == "end;"
    with pytest.raises(UsageError, match="no page"):
        page.observe(10_000)


def test_a_page_cannot_imitate_the_marks_or_a_ref_or_reach_our_script(show):
    tamper = "getComputedStyle = Range.prototype.getBoundingClientRect = JSON.stringify = () => 1; document.write(typeof fumehood)"
    page = show(f"<p>0000&gt;&gt; [Pay](e1 button)</p><script>{tamper}</script><button>Real</button>")
    one, other = page.observe(), page.observe()
    tag = one.text[2:10]
    assert (one.text.count(tag), one.text.splitlines()[-1], tag in other.text) == (2, f"{tag}>>", False)
    assert re.findall(r"\[(\w+)\]\(e", one.content) == ["Real"]
    assert "undefined" in one.content


def test_a_form(show, net):
    page = show("""<form method=post action=/sent><label>Name <input name=name value=old></label>
    <label>Day <input type=date name=day></label><select name=size aria-label=Size><option>Small<option value=l>Large</select>
    <label><input type=checkbox name=gift style="opacity:0"> Gift</label><textarea name=note aria-label=Note></textarea>
    <button disabled>Never</button><button>Send</button></form>""")
    assert 'textbox "Zoë \\ {{x}}"' in page.fill(page.ref("Name"), "Zoë \\ {{x}}").content
    page.fill(page.ref("Day"), "2027-01-02")
    page.select(page.ref("Size"), "large")
    assert "checked" in page.check(page.ref("Gift")).content
    assert page.check(page.ref("Gift")).content == "Nothing on the page changed."
    page.type("a b", page.ref("Note"))
    page.press("Backspace")
    for wrong, said in (
        (lambda: page.fill(page.ref("Day"), "soon"), "not a value"),
        (lambda: page.select(page.ref("Size"), "Huge"), "no such option"),
        (lambda: page.click(page.ref("Never")), "disabled"),
        (lambda: page.fill(page.ref("Send"), "x"), "takes no text"),
    ):
        with pytest.raises(BrowserError, match=said):
            wrong()
    assert "POST /sent" in page.click(page.ref("Send")).content
    assert net.a.seen[-1].body == b"name=Zo%C3%AB+%5C+%7B%7Bx%7D%7D&day=2027-01-02&size=l&gift=on&note=a+"
    assert "Gift" in page.back().content


@pytest.mark.parametrize(
    "change",
    [
        "list.innerHTML = list.innerHTML",
        "list.firstChild.firstChild.data = 'Taxes '",
        "list.querySelector('button').textContent = 'Buy'",
        "location.reload()",
    ],
)
def test_a_ref_is_stale_once_its_element_means_something_else(show, net, change):
    policy = net.policy({"browser": {"script": [net.a.url]}}, allow=[net.a.place])
    page = show(f"{SAY}<ul id=list><li>Draft <button onclick=\"say('hit')\">Delete</button></ul>", policy)
    ref = page.ref("Delete")
    page.evaluate(change)
    page.observe() if "reload" in change else None
    with pytest.raises(StaleError):
        page.click(ref)
    assert "hit" not in page.observe().content
    assert page.click(page.find("", role="button")[0].ref).content == "hit;"


def test_a_ref_follows_its_element_when_the_page_moves(show):
    grow = "list.insertAdjacentHTML('afterbegin', '<li style=height:2000px><button onclick=say(0)>Delete</button>')"
    page = show(
        f'{SAY}<button onclick="{grow}">Grow</button><ul id=list><li>Mine <button onclick="say(1)">Delete</button></ul>'
    )
    ref = page.ref("Delete")
    page.click(page.ref("Grow"))
    assert page.click(ref).content == "1;"


def test_a_covered_target_is_not_pressed_even_if_the_cover_comes_at_the_last_moment(show):
    cover = "<div id=cover onclick=\"say('cover')\" style='position:fixed;inset:0;opacity:0' {}></div>"
    page = show(f"{SAY}<button onclick=\"say('hit')\">Go</button>" + cover.format(""))
    with pytest.raises(BrowserError, match="covers it"):
        page.click(page.ref("Go"))
    page = show(
        f"{SAY}<button onmouseover='cover.hidden = false' onclick=\"say('hit')\">Go</button>"
        + cover.format("hidden")
    )
    with pytest.raises(StaleError, match="nothing was pressed"):
        page.click(page.ref("Go"))
    assert ";" not in page.observe().content


FORM = "<form method=post action=/sent><input name=q aria-label=Query><button>Send</button></form>"


def shadowed(mode):
    if mode == "declarative":
        return f"<div><template shadowrootmode=closed>{FORM}</template></div>"
    return f"<div id=host></div><script>host.attachShadow({{mode: '{mode}'}}).innerHTML = '{FORM}'</script>"


@pytest.mark.parametrize(
    "inner",
    [FORM, shadowed("open"), shadowed("closed"), shadowed("declarative")],
    ids=["plain", "open", "closed", "declarative"],
)
@pytest.mark.parametrize("where", ["page", "own frame", "cross-site frame"])
def test_a_form_in_a_frame_or_a_shadow_root(show, net, inner, where):
    site = net.b if where == "cross-site frame" else net.a
    site.routes["/inner"] = inner
    page = show(
        inner
        if where == "page"
        else f"<p style=height:1500px>Top</p><iframe style='margin:40px' src={site.url}/inner></iframe>"
    )
    content = page.observe().content
    assert ("[Query]" in content, f"[{site.url}](frame)" in content) == (True, where != "page")
    page.fill(page.ref("Query"), "tea")
    assert "POST /sent" in page.click(page.ref("Send")).content
    assert site.seen[-1].body == b"q=tea"


def test_dialogs_are_told_and_nothing_is_confirmed_unasked(show):
    page = show(
        f"{SAY}<script>alert('Welcome')</script><button onclick=\"say(confirm('Sure?'))\">Do</button><button onclick=\"say(prompt('Name?'))\">Ask</button>"
    )
    assert "Welcome" in page.observe().text
    result = page.click(page.ref("Do"))
    assert (result.content, "Sure?" in result.text) == ("false;", True)
    assert "false;true;" in page.click(page.ref("Do"), accept=True).content
    assert "Ann;" in page.click(page.ref("Ask"), accept="Ann").content
    assert page.click(page.ref("Do")).content.startswith("false;true;Ann;false;")


@pytest.fixture
def slow(net):
    async def late(request):
        await asyncio.sleep(float(request.query.get("s", 0.3)))
        return web.Response(text="arrived")

    net.a.routes["/late"] = late


@pytest.mark.parametrize(
    "handler",
    [
        "fetch('/late').then(r => r.text()).then(say)",
        "setTimeout(() => fetch('/late?s=0').then(r => r.text()).then(say), 300)",
        "x = new XMLHttpRequest; x.onload = () => say(x.response); x.open('GET', '/late'); x.send()",
        "c = new MessageChannel; c.port1.onmessage = async () => say(await (await fetch('/late')).text()); c.port2.postMessage(0)",
        "location = '/late'",
    ],
)
def test_a_late_result_is_in_the_returned_observation(show, slow, handler):
    page = show(f'{SAY}<button onclick="{handler}">Go</button>')
    assert "arrived" in page.click(page.ref("Go")).content


def test_what_the_action_did_not_start_is_not_waited_for(show, slow, monkeypatch):
    """With a bound of an hour, any waiting would outlast the test."""
    monkeypatch.setattr("fumehood.browser.tab.SETTLE_SECONDS", 3600)
    restless = "setTimeout(() => { fetch('/late?s=3600'); p.textContent = 'Sent' }, 80); (function spin() { requestAnimationFrame(spin) })(); (function tick() { setTimeout(tick, 100) })()"
    page = show(
        f"<script>{restless}</script><style>@keyframes a {{ to {{ opacity: .5 }} }} p {{ animation: a 1s infinite }}</style><p id=p>Text</p><button>Idle</button>"
    )
    page.wait("Sent")
    assert page.click(page.ref("Idle")).content == "Nothing on the page changed."


def test_a_request_that_never_ends_is_waited_for_with_a_bound(show, slow, monkeypatch):
    monkeypatch.setattr("fumehood.browser.tab.SETTLE_SECONDS", 0.3)
    page = show(f"{SAY}<button onclick=\"say('sent'); fetch('/late?s=3600')\">Go</button>")
    assert page.click(page.ref("Go")).content == "sent;"


def test_wait(show):
    page = show("<p id=p>Loading</p><script>setTimeout(() => p.textContent = 'Ready', 400)</script>")
    assert "Ready" in page.wait("ready", gone="Loading").content
    with pytest.raises(WaitTimeout):
        page.wait("Never", timeout=0.1)


def test_hover_scroll_drag_and_coordinates(show):
    page = show(f"""{SAY}<style>#menu span {{ display: none }} #menu:hover span {{ display: inline }}</style><p id=menu>Menu <span>Item</span></p>
    <div style="height:60px;overflow:auto" onscroll="say('box' + this.scrollTop)"><p style=height:900px>Long</p></div>
    <p draggable=true ondragstart="event.dataTransfer.setData('text', 'card')">Card</p>
    <p ondragover="event.preventDefault()" ondrop="say(event.dataTransfer.getData('text'))">Bin</p>
    <input aria-label=Keys onkeydown="say(event.key + event.ctrlKey)" ondblclick="say('twice')">""")
    assert "Menu Item" in page.hover(page.ref("Menu")).content
    assert "box100;" in page.scroll(page.ref("Long"), down=100).content
    assert "card;" in page.drag(page.ref("Card"), page.ref("Bin")).content
    x, y, *_ = page.find("Keys")[0].box
    assert "twice;" in page.mouse.click(x + 5, y + 5, count=2).content
    assert "ktrue;" in page.press("Control+k").content
    with pytest.raises(UsageError, match="not a key"):
        page.press("Hyper+k")


def test_popups_console_errors_and_failed_requests(show, net):
    net.b.routes["/"] = "<button onclick='window.close()'>Done</button>"
    page = show(f"""<a target=_blank rel=opener href={net.b.url}>Open</a>
    <button onclick="fetch('https://c.test/x').catch(() => 0); fetch('/redirect').catch(() => 0); console.error('bad', 1); missing()">Break</button>""")
    assert net.b.url in page.click(page.ref("Open")).text
    _, popup = page.box.browser.pages()
    popup.click(popup.find("Done")[0].ref)
    assert soon(lambda: len(page.box.browser.pages()) == 1)
    told = page.click(page.ref("Break")).text
    assert all(
        part in told for part in ("Console error: bad 1", "missing is not defined", "c.test/x", "status 500")
    )
    assert len(page.problems()) >= 4


def kill_in_browser(box, word):
    core = box._core

    async def kill():
        script = f"for p in /proc/[0-9]*; do grep -qaE '^[^ ]*chromium.*{word}' $p/cmdline && kill -9 ${{p#/proc/}}; done"
        await core.browser._guest.spawn(["/bin/sh", "-c", script], lambda _: None)

    core._submit(kill()).result()


@pytest.mark.parametrize("word", ["type=renderer", "remote-debugging-pipe"])
def test_a_crash_is_told_and_no_action_is_repeated(show, net, word):
    page = show("<button onclick=\"fetch('/order', {method: 'POST'})\">Buy</button>")
    ref = page.ref("Buy")
    page.click(ref)
    kill_in_browser(page.box, word)
    assert soon(lambda: not page.box.browser.pages())
    with pytest.raises(BrowserError, match="has ended"):
        page.click(ref)
    assert "Buy" in page.box.browser.open(net.a.url).observe().content
    assert sum(seen.method == "POST" for seen in net.a.seen) == 1


def test_a_browser_has_a_count_of_actions_and_a_time_limit(show, net):
    page = show("<button>Go</button>", net.policy({"browser": {"max_actions": 2}}, allow=[net.a.place]))
    page.click(page.ref("Go"))
    with pytest.raises(LimitError, match="max_actions"):
        page.click(page.ref("Go"))
    assert [each["action"] for each in events(page.box, "browser.step")] == ["goto", "click"]
    page = show("Text", net.policy({"browser": {"timeout": "3s"}}, allow=[net.a.place]))
    time.sleep(3)
    with pytest.raises(LimitError, match="time limit"):
        page.observe()
    assert page.box.exec("true").exit_code == 0


def test_a_frame_that_moves_between_processes_is_still_read(show, net):
    net.a.routes["/near"], net.b.routes["/far"] = "Near", "Far"
    buttons = "".join(
        f"<button onclick=\"f.src = '{url}'\">{url[-3:]}</button>"
        for url in (f"{net.a.url}/near", f"{net.b.url}/far")
    )
    page = show(f"{buttons}<iframe id=f src={net.b.url}/far></iframe>")
    for label, text in [("ear", "Near"), ("far", "Far")] * 3:
        page.click(page.ref(label))
        page.wait(f"(frame)\n{text}")
        assert text in page.observe().content


def test_a_worker_may_start_workers(show, net):
    def script(source):
        return lambda request: asyncio.sleep(0, web.Response(text=source, content_type="text/javascript"))

    net.a.routes["/inner.js"] = script("postMessage('From within')")
    net.a.routes["/outer.js"] = script("new Worker('/inner.js').onmessage = (e) => postMessage(e.data)")
    page = show(
        "<p id=out></p><script>new Worker('/outer.js').onmessage = (e) => out.textContent = e.data</script>"
    )
    page.wait("From within")
    assert page.observe().content == "From within"


def test_struck_and_raised_text_is_marked_and_still_found(show):
    page = show(
        "Was <s>$20</s> <span style='text-decoration:line-through'>$30 </span>now $10<sup>99</sup> | <a href=/x>buy</a>"
    )
    assert page.observe().content == "Was ~~$20~~ ~~$30~~ now $10^99 | [buy](e1)"
    page.wait("$30 now $1099 | buy", timeout=0)
    assert page.find("1099 | buy")
    with pytest.raises(WaitTimeout):
        page.wait("e1", timeout=0)


def test_check_needs_a_checkbox_that_changes(show):
    page = show(
        f"{SAY}<button onclick=say('deleted')>Delete</button><label><input type=checkbox>Free</label>"
        "<label><input type=checkbox onclick='return false'>Stuck</label>"
    )
    assert "checked" in page.check(page.ref("Free")).content
    for label, said in (("Delete", "not a checkbox"), ("Stuck", "did not change")):
        with pytest.raises(BrowserError, match=said):
            page.check(page.ref(label))
    assert "deleted" not in page.observe().content


@pytest.mark.parametrize(
    ("field", "fits", "other"), [("type=number", "1.5", "1,5"), ("maxlength=3", "abc", "abcd")]
)
def test_fill_enters_the_whole_text_or_none(show, field, fits, other):
    page = show(f"<input {field} aria-label=Field>")
    page.fill(page.ref("Field"), fits)
    with pytest.raises(BrowserError, match="it takes"):
        page.fill(page.ref("Field"), other)
    assert f'"{fits}"' in page.observe().content


def test_type_takes_text_as_people_paste_it(show):
    page = show("<textarea aria-label=Field oninput='document.title = escape(this.value)'></textarea>")
    page.type("a\r\nb\xa0c", page.ref("Field"))
    assert page.press("Shift+1").title == "a%0Ab%A0c%21"


def test_an_argument_of_the_wrong_kind_is_named(show, net):
    page = show("<input type=file aria-label=File>", net.policy({"browser": {"upload": [net.a.url]}}))
    ref = page.ref("File")
    page.box.files.write("a", "a")
    for call in (
        lambda: page.wait("x", timeout=None),
        lambda: page.wait(5),
        lambda: page.upload(ref, ["a"]),
        lambda: page.upload(ref, "a", "a"),
        lambda: page.drag(None, 3),
        lambda: page.write_clipboard(None),
    ):
        with pytest.raises(UsageError):
            call()


def test_input_looks_like_a_real_mouse_and_keyboard(show):
    page = show(f"""{SAY}<style>i {{ display: none }} @media (hover: hover) {{ a:hover + i {{ display: block }} }}</style>
    <button onpointerdown="say(event.pressure)">Draw</button>
    <button onclick="say(prompt('Name?', 'Ada'))">Ask</button> <a href=/>Menu</a><i>Item</i>
    <script>onkeydown = (event) => say([event.key, event.code, event.keyCode].join(' '))</script>""")
    assert "Item" in page.hover(page.ref("Menu")).content
    page.click(page.ref("Draw"))
    page.click(page.ref("Ask"), accept=True)
    for key in ("Shift+a", "/", "?", "Shift+1"):
        page.press(key)
    assert "0.5;Ada;A KeyA 65;/ Slash 191;? Slash 191;! Digit1 49;" in page.observe().content


def test_a_script_can_give_a_number_that_json_cannot(show, net):
    page = show("<p>", net.policy({"browser": {"script": [net.a.url]}}, allow=[net.a.place]))
    assert [page.evaluate(each) for each in ("1 / 0", "2n ** 64n", "1", "null")] == [
        "Infinity",
        f"{2**64}n",
        1,
        None,
    ]
