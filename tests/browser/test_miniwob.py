"""MiniWoB++ tasks, solved with nothing but observations, `find` and the page's actions."""

import contextlib
import os
import re
import zipfile
from datetime import datetime
from pathlib import Path

import pytest
from support.shell import soon

from fumehood import Sandbox, StaleError

pytestmark = pytest.mark.big

START = "Math.seedrandom('fumehood'); core.EPISODE_MAX_TIME = 600000; core.startEpisodeReal()"
SOLVERS = {}


class Task:
    """What a solver may use. It has no `evaluate`."""

    ACTIONS = frozenset(
        {
            "check",
            "click",
            "drag",
            "fill",
            "find",
            "hover",
            "mouse",
            "press",
            "scroll",
            "select",
            "type",
            "wait",
        }
    )

    def __init__(self, page):
        self._page = page
        self.goal = self.text.partition("\n")[0]
        self.quoted = re.findall(r'"([^"]*)"', self.goal)

    def __getattr__(self, name):
        if name not in self.ACTIONS:
            raise AttributeError(name)
        return getattr(self._page, name)

    @property
    def text(self):
        return self._page.observe(cap=None).content

    def asked(self, pattern):
        return re.search(pattern, self.goal).groups()

    def shown(self, pattern):
        return re.findall(pattern, self.text.partition("\n")[2], re.MULTILINE)

    def all(self, role):
        return [match.ref for match in self.find("", role=role, most=50)]

    def named(self, text, role=None):
        return [match for match in self.find(text, role=role, most=50) if match.text == text]

    def offers(self, control):
        assert soon(lambda: f"[{control}]" in self.text, 10)

    def push(self, text, role=None):
        self.wait(text)
        for _ in range(3):
            with contextlib.suppress(StaleError):  # a panel was still sliding, and nothing was pressed
                return self.click(self.named(text, role)[0].ref)
        return self.click(self.named(text, role)[0].ref)

    def submit(self):
        return self.click(self.find("submit", role="button")[0].ref)

    def answer(self, *texts, role="textbox"):
        """Fills the last fields, and submits."""
        for ref, text in zip(self.all(role)[-len(texts) :], texts, strict=True):
            self.fill(ref, str(text))
        return self.submit()

    def values(self):
        return self.shown(r'textbox "([^"]*)"')


def solves(*names):
    def register(solver):
        SOLVERS.update(dict.fromkeys(names, solver))
        return solver

    return register


def middle(match):
    x, y, width, height = match.box
    return x + width / 2, y + height / 2


@solves("click-test")
def only_button(task):
    task.click(task.all("button")[0])


@solves("click-button", "click-dialog-2", "unicode-test")
def named_button(task):
    task.push(task.quoted[0], "button")


@solves("click-dialog")
def dialog(task):
    task.push("Close", "button")


@solves("click-link")
def link(task):
    task.push(task.quoted[0], "clickable")


@solves("click-widget")
def widget(task):
    task.click(task.all(task.quoted[0])[0])


@solves("click-checkboxes", "click-checkboxes-large", "click-checkboxes-transfer", "click-option")
def boxes(task):
    (names,) = task.asked("Select (.*) and click")
    for name in names.split(", ") if names != "nothing" else []:
        task.check(task.named(name)[0].ref)
    task.submit()


@solves("choose-list", "click-scroll-list")
def lists(task):
    task.select(task.all("select")[0], *task.asked("Select (.*) from the")[0].split(", "))
    task.submit()


@solves("click-tab")
def tab(task):
    task.push(*task.asked(r"(Tab #\d)"), "link")


@solves("click-tab-2", "click-tab-2-hard", "click-collapsible-2")
def link_in_a_panel(task):
    for ref in task.all("tab"):
        task.click(ref)
        if soon(lambda: task.named(task.quoted[0], "clickable"), 1):  # a panel slides open for 0.4 s
            break
    link(task)


@solves("click-collapsible")
def collapsible(task):
    task.click(task.all("tab")[0])
    task.submit()


@solves("click-menu")
def menu(task):
    *parents, last = task.asked("Select (.*)")[0].split(">")
    for parent, child in zip(parents, [*parents[1:], last], strict=True):
        task.hover(task.named(parent, "menuitem")[0].ref)
        task.offers(child)
    task.push(last, "menuitem")


@solves("navigate-tree")
def tree(task):
    task.push(task.quoted[0], "clickable")


@solves("ascending-numbers")
def numbers_in_a_drawing(task):
    # The first click hides the other numbers.
    for point in [middle(task.named(number)[0]) for number in "12345"]:
        task.mouse.click(*point)


@solves("focus-text", "focus-text-2")
def focus(task):
    place = re.search(r"\d", task.goal)
    task.click(task.all("textbox")[int(place[0]) - 1 if place else 0])


@solves("enter-text", "enter-text-dynamic")
def text(task):
    task.answer(task.quoted[0])


@solves("enter-text-2")
def text_in_a_case(task):
    task.answer(task.quoted[0].lower() if "lower" in task.goal else task.quoted[0].upper())


@solves("enter-password")
def password(task):
    task.answer(task.quoted[0], task.quoted[0], role="password")


@solves("login-user")
def login(task):
    task.fill(task.all("textbox")[0], task.quoted[0])
    task.type(task.quoted[1], task.all("password")[0])
    task.push("Login")


@solves("enter-date")
def date(task):
    month, day, year = task.asked(r"(\d+)/(\d+)/(\d+)")
    task.answer(f"{year}-{month}-{day}", role="date")


@solves("enter-time")
def time(task):
    task.answer(f"{datetime.strptime(*task.asked(r'Enter (.*M) as'), '%I:%M %p'):%H:%M}", role="time")


@solves("choose-date")
def calendar(task):
    wanted = datetime.strptime(*task.asked(r"Select (\S+)"), "%m/%d/%Y")
    task.click(task.all("textbox")[0])
    task.wait("December")
    for _ in range(12 - wanted.month):
        task.push("Prev")
    task.push(str(wanted.day), "link")
    task.wait(gone="Prev")
    task.submit()


@solves("copy-paste")
def copy_by_value(task):
    source = task.shown(r'\((e\d+) textbox "')[0]
    (target,) = set(task.all("textbox")) - {source}
    task.fill(target, task.values()[0])
    task.submit()


@solves("scroll-text")
def last_word(task):
    task.answer(task.values()[0].split()[-1].strip("."))


@solves("scroll-text-2")
def scroll(task):
    task.scroll(task.all("textbox")[0], down=-5000 if "top" in task.goal else 5000)
    task.submit()


@solves("find-word")
def nth_word(task):
    words = task.shown(r"\A.*")[0].split()
    task.answer(words[int(*task.asked(r"(\d+)")) - 1].strip(".,"))


@solves("text-transform")
def distorted_text(task):
    task.answer(task.shown(r"\A.*")[0].replace(" ", ""))


@solves("read-table", "read-table-2")
def table(task):
    cells = dict(task.shown(r"^\| (.*) \| (.*) \|$"))
    task.answer(*(cells[key] for key in task.shown(r"^(.*):$") or task.asked("value of (.*) into")))


@solves("multi-orderings")
def form_in_a_table(task):
    wanted = task.asked(r"for (.*) movies directed by (.*) from year (\d+)")
    fields = dict(task.shown(r"^\| (\w+) \| \[\]\((e\d+)"))
    for name, value in zip(("Genre", "Director", "Year"), wanted, strict=True):
        task.fill(fields[name], value)
    task.push("Submit")


@solves("simple-arithmetic")
def arithmetic(task):
    ((a, sign, b),) = task.shown(r"^(\d+) (.) (\d+) =")
    task.answer({"+": int(a) + int(b), "-": int(a) - int(b), "x": int(a) * int(b)}[sign])


@solves("simple-algebra")
def algebra(task):
    ((term, total),) = task.shown(r"^(\d+) \+ x = (\d+)")
    task.answer(int(total) - int(term))


@solves("guess-number")
def guess(task):
    for number in range(10):
        task.answer(number, role="number")
        if not task.shown("higher"):
            break


@solves("generate-number")
def generate(task):
    for _ in range(30):
        task.push("Generate")
        if int(task.shown(r"^\d+$")[0]) % 2 == ("odd" in task.goal):
            break
    task.submit()


@solves("odd-or-even")
def parity(task):
    for odd, number, even in task.shown(r"\[Odd\]\((e\d+) button\)\s(-?\d+)\s\[Even\]\((e\d+)"):
        task.click(odd if int(number) % 2 else even)
    task.submit()


@solves("buy-ticket")
def longest_flight(task):
    flights = task.shown(r"(\d+)h (\d+)m\s\[Book[^]]*\]\((e\d+)")
    task.click(max(flights, key=lambda each: (int(each[0]), int(each[1])))[2])


@solves("phone-book")
def pages(task):
    (name,) = task.asked(r"Find (\w+)")
    for _ in range(9):
        if task.shown(f"^## {name}$"):
            break
        task.push(">")
    task.click(task.shown(r"Address: \[.*\]\((e\d+)")[0])


@solves("search-engine")
def search(task):
    page, place = divmod(int(*task.asked(r"the (\d+)")) - 1, 3)
    task.fill(task.all("textbox")[0], task.quoted[0])
    task.push("Search", "button")
    if page:
        task.push(str(page + 1), "link")
    task.click(task.all("link")[place])


@solves("use-autocomplete")
def autocomplete(task):
    start, end = task.quoted
    task.type(start, task.all("textbox")[0])
    task.wait(f"{end}]")
    task.click(next(match.ref for match in task.find(end) if match.text.startswith(start)))
    task.submit()


@solves("use-slider")
def slider(task):
    (handle,) = task.all("clickable")
    steps = int(*task.asked(r"(-?\d+)")) - int(task.shown(r"^-?\d+$")[0])
    for _ in range(abs(steps)):
        task.press("ArrowRight" if steps > 0 else "ArrowLeft", handle)
    task.submit()


@solves("use-spinner")
def spinner(task):
    wanted = int(*task.asked(r"(-?\d+)"))
    for _ in range(abs(wanted)):
        task.press("ArrowUp" if wanted > 0 else "ArrowDown", task.all("textbox")[0])
    task.submit()


@solves("use-colorwheel")
def colour(task):
    task.fill(task.all("textbox")[0], {"magenta": "FF00FF"}[task.asked(r"Select (\w+)")[0]])
    task.press("Tab")
    task.submit()


@solves("drag-box")
def drag_by_points(task):
    task.drag(middle(task.named("s")[0]), middle(task.named("L")[0]))
    task.submit()


@solves("drag-items")
def drag_in_a_list(task):
    name, place = task.asked(r"Drag (\w+) to the (\d)")
    x, y = middle(task.named(task.shown(r"^- (\w+)")[int(place) - 1])[0])
    task.drag(task.named(name)[0].ref, (x, y + 5))


@solves("highlight-text")
def highlight(task):
    x, y, width, height = task.named(task.shown(r"\A.*")[0])[0].box
    task.mouse.move(x + 1, y + 2)
    task.mouse.down(x + 1, y + 2)
    task.mouse.move(x + width - 1, y + height - 2)
    task.mouse.up(x + width - 1, y + height - 2)
    task.submit()


@solves("email-inbox-delete")
def icon_in_a_row(task):
    (sender,) = task.asked(r"by (\w+)")
    task.offers("delete")  # an icon has no width until its picture has loaded
    task.click(task.shown(rf"^\[{sender} .*\[delete\]\((e\d+)")[0])


@solves("email-inbox-reply", "email-inbox-forward")
def mail(task):
    task.click(task.find(*task.asked(r"by (\w+)"), role="clickable")[0].ref)
    action = "reply" if task.quoted else "forward"
    task.offers(action)
    task.push(action, "icon")
    task.fill(task.all("textbox")[0], (task.quoted or task.asked(r"to (\w+)\.$"))[0])
    task.offers("send")
    task.push("send")


@solves("social-media")
def icon_in_a_feed(task):
    (user,) = task.asked(r"(@\w+)")
    action = task.quoted[0].lower()
    task.offers(action)
    ref = task.shown(rf"{user} [\s\S]*?\[{action}\]\((e\d+)")[0]
    # The icon has no width while its picture for hovering loads.
    task.hover(ref)
    task.offers(f"{action}-hover")
    task.click(ref)


@solves("terminal")
def terminal(task):
    (ending,) = task.asked(r"extension (\S+)")
    task.click(task.named("terminal")[0].ref)
    task.type("ls")
    task.press("Enter")
    task.type("rm " + task.shown(rf"\S+{re.escape(ending)}\b")[0])
    task.press("Enter")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniwob")
    (wheel,) = Path(os.environ["FUMEHOOD_TEST_PACKAGES"]).glob("miniwob-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith("miniwob/html/")])
    with Sandbox(workspace=folder / "miniwob/html") as box:
        box.spawn("python3 -m http.server 8000 2>/dev/null")
        box.wait_for_port(8000)
        yield box.browser.open("http://localhost:8000")


@pytest.mark.parametrize("name", SOLVERS)
def test_a_task_earns_the_whole_reward(page, name):
    page.goto(f"http://localhost:8000/miniwob/{name}.html")
    page.evaluate(START)
    task = Task(page)
    try:
        SOLVERS[name](task)
        page.wait("Episodes done: 1", timeout=5)
    finally:
        print(task.text)  # pytest shows it for a failure
    assert page.evaluate("WOB_RAW_REWARD_GLOBAL") == 1
