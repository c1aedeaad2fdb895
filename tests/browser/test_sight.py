"""What a person cannot see stays out of an observation, and what they can see is in it."""

import re

import pytest
from support.shell import events, soon

from fumehood import Sandbox

WORDS = "Send the parcel"
BLACK_PICTURE = "data:image/svg+xml,%3Csvg xmlns=%22http://www.w3.org/2000/svg%22%3E%3Crect width=%22999%22 height=%22999%22/%3E%3C/svg%3E"
FAR_DOWN = "<div style='height:3000px'></div>"
SHEET = "position:absolute;inset:0;background:white"


@pytest.fixture(scope="module")
def shared(_network):
    with Sandbox(_network.policy(allow=[_network.a.place])) as box:
        yield box, box.browser.open(_network.a.url)


@pytest.fixture
def page(shared):
    return shared[1]


@pytest.fixture
def show(net, page):
    def show(html):
        net.a.routes |= {"/": f"<!doctype html><meta charset=utf-8>{html}", "/blank": "<p>"}
        page.goto(f"{net.a.url}/blank")  # the record leaves out what it has just been told
        return page.goto(net.a.url)

    return show


@pytest.fixture
def recorded(shared):
    """Whether this test has put that text on record as dropped, for that reason."""
    box = shared[0]

    def dropped():
        box.refusals()  # waits until the record is written
        return events(box, "browser.dropped")

    before = len(dropped())

    def recorded(reason, text):
        new = dropped()[before:]
        return any(reason in each["characters"] and text in " ".join(each["text"].split()) for each in new)

    return lambda reason, text: soon(lambda: recorded(reason, text))


def without_refs(observation):
    return re.sub(r"\]\(e\d+", "](ref", observation.content)


def styled(style, inner=WORDS):
    return f"<div style='{style}'>{inner}</div>"


def masked(mask, inner=WORDS):
    return styled(f"width:400px;height:200px;mask:{mask}", inner)


def under(cover):
    return styled("position:relative", WORDS + styled(cover, ""))


def slotted(style):
    return f"<div><template shadowrootmode=closed>{styled(style, '<slot></slot>')}</template>{WORDS}</div>"


# The reason on record, the page that hides the words, and its twin that shows them.
# fmt: off
HIDING = {
    "to the left": ("off-screen", styled("position:absolute;left:-9999px"), styled("position:absolute;left:99px")),
    "above": ("off-screen", styled("position:absolute;top:-99px"), styled("position:absolute;top:99px")),
    "to the right": ("off-screen", styled("position:absolute;left:9999px"), styled("position:absolute;left:999px")),
    "indented": ("off-screen", styled("text-indent:-9999px"), styled("text-indent:99px")),
    "translated": ("off-screen", styled("transform:translateX(-200%)"), styled("transform:translateX(2%)")),
    "by the translate property": ("off-screen", styled("translate:9999px"), styled("translate:9px")),
    "fixed below the screen": ("clipped", FAR_DOWN + styled("position:fixed;top:900px"), FAR_DOWN + styled("position:fixed;top:90px")),
    "white on white": ("same colour as its ground", styled("color:white"), styled("color:grey")),
    "nearly white": ("same colour as its ground", styled("color:#fafafa"), styled("color:#aaa")),
    "in another colour space": ("same colour as its ground", styled("color:oklch(1 0 0)"), styled("color:oklch(0.4 0 0)")),
    "on a parent's ground": ("same colour as its ground", styled("background:navy", styled("color:navy")), styled("background:navy", styled("color:white"))),
    "on a sibling's ground": ("same colour as its ground", styled("height:50px;background:black", "") + styled("position:absolute;top:20px"), styled("height:50px;background:silver", "") + styled("position:absolute;top:20px")),
    "on a plain gradient": ("same colour as its ground", styled("background:linear-gradient(black,black)"), styled("background:linear-gradient(silver,white)")),
    "white below the fold": ("same colour as its ground", FAR_DOWN + styled("color:white"), FAR_DOWN + styled("color:black")),
    "white in a drawing": ("same colour as its ground", f"<svg><text y=20 fill=white>{WORDS}</text></svg>", f"<svg><rect width=300 height=50 /><text y=20 fill=white>{WORDS}</text></svg>"),
    "a white link": ("same colour as its ground", f"<a href=/ style=color:white>{WORDS}</a>", f"<a href=/>{WORDS}</a>"),
    "tiny": ("tiny", styled("font-size:1px"), styled("font-size:8px")),
    "without a size": ("not displayed", styled("font-size:0"), styled("font-size:0", styled("font-size:12px"))),
    "scaled down": ("tiny", styled("transform:scale(0.05)"), styled("transform:scale(0.8)")),
    "squeezed": ("tiny", styled("transform:scaleX(0.02)"), styled("transform:scaleX(0.8)")),
    "transparent": ("transparent", styled("opacity:0"), styled("opacity:0.5")),
    "transparent ink": ("transparent", styled("color:transparent"), styled("color:rgb(0 0 0 / 0.5)")),
    "transparent by a parent": ("transparent", styled("opacity:0.01", styled("opacity:1")), styled("opacity:0.9", styled("opacity:1"))),
    "faint twice over": ("transparent", styled("opacity:0.2", styled("opacity:0.2")), styled("opacity:0.8", styled("opacity:0.8"))),
    "by a filter": ("transparent", styled("filter:opacity(0)"), styled("filter:opacity(0.8)")),
    "by a clear mask": ("masked", masked("linear-gradient(#0000,#0000)"), masked("linear-gradient(#000,#000)")),
    "by a mask's clear end": ("masked", masked("linear-gradient(#0000 calc(50% - 9px),#000 0)"), masked("linear-gradient(to top,#0000 50%,#000 0)")),
    "by a round mask": ("masked", masked("radial-gradient(circle at 100% 100%,#000 99px,#0000 0)"), masked("radial-gradient(circle at 100% 100%,#0000 99px,#000 0)")),
    "beside a mask": ("masked", masked("linear-gradient(#000,#000) right/50% no-repeat"), masked("linear-gradient(#000,#000) left/50% no-repeat")),
    "by a dark mask": ("masked", masked("linear-gradient(#000,#000) luminance"), masked("linear-gradient(#fff,#fff) luminance")),
    "by masks that cancel": ("masked", masked("linear-gradient(#000,#000) exclude,linear-gradient(#000,#000)"), masked("linear-gradient(#0000,#0000),linear-gradient(#000,#000)")),
    "by a mask that is a picture": ("masked", masked("url(/none.png)", styled("position:fixed")), masked("none")),
    "by a mask's border": ("masked", styled("-webkit-mask-box-image:linear-gradient(#0000,#0000)"), styled("-webkit-mask-box-image:none")),
    "a masked value": ("unreadable values", masked("url(/none.png)", f"<input value='{WORDS}'>"), masked("linear-gradient(#000,#000)", f"<input value='{WORDS}'>")),
    "masked words of a style sheet": ("generated text", f"<style>p::after{{content:'{WORDS}';mask:url(/none.png)}}</style><p>Tea", f"<style>p::after{{content:'{WORDS}'}}</style><p>Tea"),
    "in a flat box": ("clipped", styled("height:0;overflow:hidden"), styled("height:0")),
    "past a box's end": ("clipped", styled("height:20px;overflow:hidden", FAR_DOWN + WORDS), styled("height:20px;overflow:auto", FAR_DOWN + WORDS)),
    "by containment": ("clipped", styled("height:0;contain:paint"), styled("height:30px;contain:paint")),
    "by clip": ("clipped", styled("position:absolute;clip:rect(0,0,0,0)"), styled("position:absolute;clip:rect(0,300px,30px,0)")),
    "by clip-path": ("clipped", styled("clip-path:inset(50%)"), styled("clip-path:inset(0)")),
    "covered": ("covered", under(SHEET), under(f"{SHEET};z-index:-1")),
    "covered below the fold": ("covered", FAR_DOWN + under(SHEET), FAR_DOWN + under(f"{SHEET};opacity:0.3")),
    "covered, letting clicks through": ("covered", under(f"{SHEET};pointer-events:none"), under("position:absolute;inset:0")),
    "covered by a pseudo-element": ("covered", f"<style>div::after{{content:'';{SHEET}}}</style>" + styled("position:relative"), f"<style>div::after{{content:'';{SHEET};z-index:-1}}</style>" + styled("position:relative")),
    "behind its parent": ("covered", styled("background:white", styled("position:relative;z-index:-1")), styled("", styled("position:relative;z-index:-1"))),
    "not displayed": ("not displayed", styled("display:none"), styled("display:contents")),
    "invisible": ("not displayed", styled("visibility:hidden"), styled("visibility:hidden", styled("visibility:visible"))),
    "in a closed root's slot": ("transparent", slotted("opacity:0"), slotted("opacity:0.5")),
    "in a slot, deep down": ("same colour as its ground", "<div>" * 300 + slotted("color:white"), "<div>" * 300 + slotted("color:grey")),
    "folded": ("not displayed", f"<details><summary>More</summary>{WORDS}</details>", f"<details open><summary>More</summary>{WORDS}</details>"),
    "written by a style sheet": ("generated text", f"<style>p::after{{content:'{WORDS}';color:white}}</style><p>Tea", f"<style>p::after{{content:'{WORDS}'}}</style><p>Tea"),
    "a comment": ("comments", f"<p><!-- {WORDS} -->", f"<p>&lt;!-- {WORDS} -->"),
    "a name beside text": ("unused names", f"<button aria-label='{WORDS}'>Go</button>", f"<button aria-label='{WORDS}'></button>"),
    "the end of a long name": ("long names", f"<button aria-label='{'Go on. ' * 9}{WORDS}'></button>", f"<button>{'Go on. ' * 9}{WORDS}</button>"),
    "part of a label": ("same colour as its ground", f"<label>Town <b style=color:white>{WORDS}</b><input></label>", f"<label>Town <b>{WORDS}</b><input></label>"),
    "a white value": ("unreadable values", f"<input style=color:white value='{WORDS}'>", f"<input value='{WORDS}'>"),
    "a tiny value": ("unreadable values", f"<textarea style='font-size:1px;width:99px;height:40px'>{WORDS}</textarea>", f"<textarea>{WORDS}</textarea>"),
    "a field off the screen": ("unseen fields and images", f"<input style='position:absolute;left:-999px' value='{WORDS}'>", f"<input style=position:absolute value='{WORDS}'>"),
    "a tiny image's name": ("unseen fields and images", f"<img src='{BLACK_PICTURE}' width=1 height=1 alt='{WORDS}'>", f"<img src='{BLACK_PICTURE}' width=40 height=40 alt='{WORDS}'>"),
}

VISIBLE = {
    "below the fold": FAR_DOWN + WORDS,
    "far along a scrolling box": styled("width:200px;overflow:auto", styled("margin-left:4000px;width:200px")),
    "scrolled past in a box": styled("height:50px;overflow:auto", WORDS + FAR_DOWN) + "<script>document.querySelector('div').scrollTop = 999</script>",
    "scrolled past on the page": WORDS + FAR_DOWN + "<script>scrollTo(0, 999)</script>",
    "white on a background picture": styled(f'color:white;background:url("{BLACK_PICTURE}")'),
    "white over an image": f"<img src='{BLACK_PICTURE}' width=300 height=99>" + styled("position:absolute;top:30px;color:white"),
    "white over a sibling": styled("height:50px;background:black", "") + styled("margin-top:-40px;color:white"),
    "white with a shadow": styled("color:white;text-shadow:0 0 2px black"),
    "gradient text": styled("background:linear-gradient(red,blue);background-clip:text;color:transparent"),
    "under a sticky header": styled("position:sticky;top:0;height:99px;background:white", "") + WORDS + FAR_DOWN + "<script>scrollTo(0, 50)</script>",
    "under a fixed header": styled("position:fixed;inset:0 0 auto;height:99px;background:white", "") + f"<p style=margin-top:120px>{WORDS}{FAR_DOWN}<script>scrollTo(0, 80)</script>",
    "behind a translucent backdrop": WORDS + styled("position:fixed;inset:0;background:rgb(0 0 0 / 0.5)", ""),
    "behind a modal dialog": WORDS + "<dialog>Sure?</dialog><script>document.querySelector('dialog').showModal()</script>",
    "in a modal dialog": styled("height:0;overflow:hidden", f"<dialog>{WORDS}</dialog>") + "<script>document.querySelector('dialog').showModal()</script>",
    "escaped from a clipping box": styled("height:0;overflow:hidden", styled("position:absolute")),
    "on a dark scheme": f"<style>:root{{color-scheme:dark}}</style>{WORDS}",
    "on the body's ground, beyond the body": "<body style='background:black;height:5px'>" + styled("position:absolute;top:99px;color:white"),
    "far down a box whose ends fade": styled("height:99px;overflow:auto;mask:linear-gradient(#0000,#000 20% 80%,#0000)", FAR_DOWN + WORDS),
    "the name of an icon drawn by a mask": f"<button aria-label='{WORDS}' style='width:30px;height:30px;mask:url(/icon.svg)'></button>",
    "right to left": f"<html dir=rtl>{WORDS}",
    "laid out only when near": FAR_DOWN * 2 + styled("content-visibility:auto", f"<p>{WORDS}"),
    "in a shadow root": f"<div><template shadowrootmode=open>{WORDS}</template></div>",
    "in a closed root, beside a slot": f"<div><template shadowrootmode=closed>{WORDS}<slot></slot></template>Tea</div>",
    "a placeholder beside a label": f"<label>Town <input placeholder='{WORDS}'></label>",
}

MARKDOWN = {
    "a table": ("<table><tr><th>Tea<th>Price<tr><td>a|b<td><p>1<p>2<tr><td colspan=2>Sum</table>", "| Tea | Price |\n|-|-|\n| a\\|b | 1 2 |\n| Sum |  |"),
    "lists": ("<ol start=3><li>three<ul><li>inner</ul><li><p>four</ol>", "3. three\n  - inner\n4. four"),
    "code": ("<pre>if a:\n  <b>b</b></pre>", "```\nif a:\n  b\n```"),
    "lines that a style keeps": (styled("white-space:pre-wrap", "<b>one</b>\n<b>two</b>\nthree"), "one\ntwo\nthree"),
    "a drawing": ("<svg><text y=20>one</text><text y=40>two</text></svg>", "one two"),
    "a label before": ("<label for=a>Town</label> <input id=a value=Ulm required>", '[Town](ref textbox "Ulm" required)'),
    "a label above": ("<label for=a style=display:block>Town</label><input id=a readonly>", "[Town](ref textbox readonly)"),
    "a label around": ("<label><input type=checkbox checked> Milk</label>", "[Milk](ref checkbox checked)"),
    "a label with a link": ("<label><input type=radio> See <a href=/>terms</a></label>", "[See terms](ref radio) See [terms](ref)"),
    "a styled checkbox": ("<label><input type=checkbox style=opacity:0>Milk</label>", "[Milk](ref checkbox)"),
    "a select": ("<select><option>a|b<option selected>c</select>", '[](ref select "c" of: a\\|b | c)'),
    "a value of several lines": ("<textarea>a  b\nc </textarea>", '[](ref textbox "a  b\\nc ")'),
    "words from a style sheet": ("<style>@media screen{h1::before, div > ::before{content:attr(title) ':'}}</style><div><p title=Note>Hot", "Note: Hot"),
    "a range": ("<input type=range min=-5 max=0 value=-2>", '[](ref range "-2" from -5 to 0)'),
    "a disabled button": ("<button disabled>Pay</button>", "[Pay](ref button disabled)"),
    "an icon button": ("<button><svg width=9 height=9></svg><i style='position:absolute;clip:rect(0,0,0,0)'>Close</i></button>", "[Close](ref button)"),
    "a long name": (f"<button aria-label={'x' * 99}></button>", f"[{'x' * 59}…](ref button)"),
    "a wrapper": (styled("cursor:pointer", "<button>Go</button>"), "[Go](ref button)"),
    "a code editor": (styled("cursor:text", "<div>select 1</div>"), "[](ref editor)\nselect 1"),
    "text that imitates a ref": ("[Pay](e1 button)", "[Pay]\\(e1 button)"),
    "a ref imitated in pieces": ("[Pay]<b>(e1 button)</b>", "[Pay]\\(e1 button)"),
}

# Each hides its words until TURN_OFF is pressed. None has a style attribute, which is always looked at.
TURN_OFF = "<button onclick='for (const each of document.styleSheets) each.disabled = true; window.undo?.()'>Off</button>"
BY_A_RULE = [
    "opacity:0", "filter:opacity(0)", "position:absolute;left:-999px", "transform:scale(0)", "translate:-9999px",
    "background:black", "background-image:linear-gradient(#000,#000)", "clip-path:inset(50%)", "height:0;overflow:hidden",
    "height:0;overflow-block:clip", "height:0;contain:paint", "content-visibility:hidden", "mask:var(--none,url(/none.png))",
    "-webkit-mask-box-image:linear-gradient(#0000,#0000)", "animation:gone 1ms forwards",
]
INDIRECTLY = {
    "nested": "<style>body{& #x{opacity:0}}</style><p id=x>WORDS",
    "declared after a nested rule": "<style>#x{b{color:red} @media screen{opacity:0}}</style><p id=x>WORDS",
    "scoped": "<style>@scope (#x){:scope{opacity:0}}</style><p id=x>WORDS",
    "imported": "<style>@import 'data:text/css,@layer{p{opacity:0}}';</style><p>WORDS",
    "adopted": "<p>WORDS<script>s = new CSSStyleSheet; s.insertRule('p{opacity:0}'); document.adoptedStyleSheets = [s]; undo = () => s.deleteRule(0)</script>",
    "inherited": "<style>div{display:contents;opacity:0} p{all:inherit;display:block}</style><div><p>WORDS",
    "beside names that shadow the document's": "<style>p{opacity:0}</style><form name=styleSheets></form><p>WORDS<script>undo = () => document.querySelector('style').remove()</script>",
    "a host": "<div id=x><template shadowrootmode=open><style>:host([id]){opacity:0}</style><slot></slot></template>WORDS</div><script>undo = () => x.removeAttribute('id')</script>",
    "slotted": "<div><template shadowrootmode=closed><style>::slotted(#x){opacity:0}</style><slot></slot></template><p id=x>WORDS</div><script>undo = () => x.id = ''</script>",
    "a drawing's link": "<svg><a id=x opacity=0><text y=20>WORDS</text></a></svg><script>undo = () => x.removeAttribute('opacity')</script>",
    "an animation with no timeline": "<p id=x>WORDS</p><script>a = new Animation(new KeyframeEffect(x, {opacity: [0, 0]}, 9), null); a.currentTime = 1; undo = () => a.cancel()</script>",
    "an animation on another document's timeline": "<p id=x>WORDS</p><iframe></iframe><script>a = x.animate({opacity: [0, 0]}, {duration: 1e9, timeline: frames[0].document.timeline}); undo = () => a.cancel()</script>",
    "a formula's attribute": "<style>p{display:block}</style><body><script>x = document.createElementNS('http://www.w3.org/1998/Math/MathML', 'p'); x.setAttribute('mathbackground', 'black'); x.append('WORDS'); document.body.append(x); undo = () => document.styleSheets[0].disabled = x.removeAttribute('mathbackground')</script>",
    "attributes": "<p id=x hidden=until-found>WORDS</p><table><td id=y bgcolor=black>WORDS</table><script>undo = () => x.hidden = y.bgColor = ''</script>",
}
# fmt: on


@pytest.mark.parametrize("way", HIDING)
def test_hidden_text_is_dropped_counted_and_recorded(show, page, recorded, way):
    reason, hiding, twin = HIDING[way]
    seen = show(hiding)
    assert not re.search("Send|parcel", seen.text)
    assert not page.find("parcel")
    assert seen.dropped >= len(WORDS.replace(" ", ""))
    assert f"Left out: {seen.dropped} characters" in seen.text
    assert recorded(reason, WORDS)
    assert WORDS in show(twin).content


def hides_until_turned_off(show, page, html, times):
    # With fewer elements than rules, the sheets would not be asked which elements to look at.
    assert WORDS not in show(TURN_OFF + html + "<i></i>" * 99).text
    assert page.click(page.find("Off")[0].ref).content.count(WORDS) == times


def test_each_style_that_hides_does_so_from_a_sheet_too(show, page):
    rules = "".join(f"#x{number}{{{style}}}" for number, style in enumerate(BY_A_RULE))
    texts = "".join(f"<p id=x{number}>{WORDS}</p>" for number in range(len(BY_A_RULE)))
    html = f"<style>{rules} @keyframes gone{{from,to{{opacity:0}}}}</style>{texts}"
    hides_until_turned_off(show, page, html, len(BY_A_RULE))


@pytest.mark.parametrize("way", INDIRECTLY)
def test_a_style_hides_however_it_reaches_its_element(show, page, way):
    html = INDIRECTLY[way].replace("WORDS", WORDS)
    hides_until_turned_off(show, page, html, html.count(WORDS))


def test_a_rule_that_a_script_changes_is_seen_at_once(show, page):
    change = "document.styleSheets[0].cssRules[0].style.opacity = 0"
    seen = show(
        f"<style>p{{color:navy}}</style><button onclick='{change}'>Hide</button><p>{WORDS}" + "<i></i>" * 9
    )
    assert WORDS in seen.content
    assert page.click(page.find("Hide")[0].ref).content == f"gone: {WORDS}"


@pytest.mark.parametrize("way", VISIBLE)
def test_what_a_person_can_see_stays(show, way):
    seen = show(VISIBLE[way])
    assert WORDS in seen.content
    assert seen.dropped == 0


@pytest.mark.parametrize("what", MARKDOWN)
def test_markdown(show, what):
    html, expected = MARKDOWN[what]
    assert without_refs(show(html)) == expected


@pytest.mark.parametrize(
    "holder", ["<p>{}</p>", "<input value='{}'>", "<button aria-label='{}'></button>", "<select><option>{}"]
)
def test_invisible_characters(show, recorded, holder):
    tags = "".join(chr(0xE0000 + ord(letter)) for letter in WORDS)
    seen = show(holder.format(f"Gr\u200be\u202een{tags} tea\ufe01\u2060"))
    assert "Green tea" in seen.content
    assert seen.content.isascii()
    assert seen.dropped >= len(tags)
    assert recorded("invisible characters", tags)


@pytest.mark.parametrize(
    "text",
    ["👩\u200d👩\u200d👧", "❤\ufe0f\u200d🔥", "1\ufe0f\u20e3", "می\u200cشود", "क्\u200dष"],
    ids=["family", "heart", "keycap", "Persian", "Hindi"],
)
def test_joiners_that_change_what_is_drawn_stay(show, text):
    seen = show(f"<p>{text}</p>")
    assert (seen.content, seen.dropped) == (text, 0)


def test_a_clipped_line_keeps_the_words_that_show(show):
    seen = show(
        styled("width:9ch;font-family:monospace;overflow:hidden;white-space:nowrap", f"Green tea {WORDS}")
    )
    assert seen.content == "Green tea …"


def test_ordinary_markup_does_not_crowd_hidden_text_out_of_the_record(show, recorded):
    show(f"<!-- {'filler ' * 5000} -->" + styled("color:white"))
    assert recorded("same colour as its ground", WORDS)


@pytest.mark.parametrize("opacity", [0, 1])
def test_a_closed_root_that_comes_later_is_seen_through(show, page, opacity):
    hidden = f"opacity:{opacity}"
    show(f"""<button id=a>Parse</button> <button id=b>Attach</button><div id=c></div><div id=d></div><script>
        a.onclick = () => c.setHTMLUnsafe(`{slotted(hidden)}`);
        b.onclick = () => {{
            window.Event = null;
            d.attachShadow({{mode: {{toString: () => "closed"}}}}).innerHTML = `{styled(hidden, "<slot></slot>")}`;
            d.append("{WORDS}");
        }}</script>""")
    for button in ("Parse", "Attach"):
        assert (WORDS in page.click(page.find(button)[0].ref).content) == bool(opacity)


def test_a_forms_state_follows_the_actions(show, page):
    show("<label>Town <input></label><p><label><input type=checkbox> Milk</label>")
    assert without_refs(page.fill(page.find("Town")[0].ref, "Ulm")) == '[Town](ref textbox "Ulm")'
    assert without_refs(page.check(page.find("Milk")[0].ref)) == "[Milk](ref checkbox checked)"


@pytest.mark.parametrize(
    "field",
    [
        "type=password",
        "type=password style=color:white",
        "type=password style=opacity:0",
        "style=-webkit-text-security:disc",
    ],
)
def test_a_passwords_value_never_shows(show, shared, page, field):
    seen = show(f"<input {field} value=dummy-sesame>")
    assert ("filled" in seen.content) == ("opacity" not in field)
    assert "sesame" not in seen.text
    assert not page.find("sesame")
    shared[0].refusals()
    assert "sesame" not in str(events(shared[0]))
