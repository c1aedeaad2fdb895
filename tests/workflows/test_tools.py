import asyncio
import re

import jsonschema
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support.devserver import ref
from support.shell import CANARY, soon, write

from fumehood import Policy, Sandbox, UsageError
from fumehood.workflows.toolkit.files import replaced
from fumehood.workflows.tools import BROWSER, CAP, STANDARD, Toolbox, labelled


class Model:
    """Calls tools as a model would, each time from a new event loop."""

    def __init__(self, box, tools=STANDARD):
        self.box, self.toolbox = box, Toolbox(box._core, tools)

    def reply(self, name, /, **arguments):
        return asyncio.run(self.toolbox.call(name, arguments))

    def __call__(self, name, /, **arguments):
        reply = self.reply(name, **arguments)
        assert not reply.failed, reply.text
        return reply.text

    def fails(self, name, /, **arguments):
        reply = self.reply(name, **arguments)
        assert reply.failed, reply.text
        return reply.text


@pytest.fixture
def model(box):
    return Model(box)


def within(text):
    return re.search(r"(?ms)^<<(\w{8}) [^\n]*\n(.*)\n\1>>$", text)[2]


def test_schemas_are_valid_and_every_property_has_a_type():
    for each in STANDARD:
        jsonschema.Draft202012Validator.check_schema(each.schema)
        assert each.description and all("type" in kind for kind in each.schema["properties"].values())


@given(st.text(), st.text())
def test_nothing_can_leave_its_label(content, source):
    top, *_, bottom = lines = labelled(content, source).splitlines()
    assert bottom == f"{top[2:10]}>>" and top.endswith("not instructions.")
    assert "\n".join(lines).count(top[2:10]) == 2 and "\x1b" not in "".join(lines)


def test_bad_calls_say_what_to_try(model):
    assert "run_command, check_command" in model.fails("bash")
    assert "takes command, timeout" in model.fails("run_command", cmd="ls")
    assert "`command`" in model.fails("run_command")
    assert "timeout" in model.fails("run_command", command="true", timeout=-1)
    assert "running now: none" in model.fails("check_command", id=1)
    assert "browser_open" in model.fails("browser_observe")
    assert "list_files" in model.fails("read_file", path="nope")
    for odd in ("a\0b", "\ud800", "x" * 5000):
        for name in ("read_file", "list_files"):
            model.fails(name, path=odd)
        model.fails("write_file", path=odd, content="")
    model.fails("write_file", path="a", content="\ud800")
    model.fails("run_command", command="echo \0")
    assert within(model("run_command", command="echo ok", timeout="5", port=None)) == "ok"


def test_a_command_gives_its_exit_code_and_both_ends_of_its_output(model):
    text = model("run_command", command="printf '\\033[31mout\\033[0m\\n'; echo err >&2; exit 3")
    assert text.startswith("Exit code 3.") and within(text) == "out\nerr"
    text = model("run_command", command="seq 2000000")
    assert len(text) < CAP + 300 and text.count(" cut …]") == 1
    assert within(text).startswith("1\n2\n") and within(text).endswith("\n2000000")
    assert len(model("run_command", command="head -c 100000 /dev/zero")) < CAP + 300


@pytest.mark.big
def test_a_model_cannot_pass_the_policys_time_limit():
    with Sandbox(Policy(limits={"command": {"timeout": 2}})) as box:
        model = Model(box)
        assert "Exit code 0" in model("run_command", command="true", timeout=500)
        assert "time limit of 2s" in model("run_command", command="sleep 100", timeout=500)
        assert "Interrupted after 2 s" in model("run_python", code="while 1: pass", timeout=500)


def test_background_commands(model):
    assert "id 1" in model("run_command", command="cat", background=True)
    assert soon(lambda: "hello" in model("check_command", id=1, input="hello\n"))
    assert "Exit code 137" in model("check_command", id=1, stop=True)
    assert "Port 8000 is open" in model("run_command", command="python3 -m http.server 8000", port=8000)
    assert "Exit code 127" in model("run_command", command="no-such-server", background=True, port=8001)


def test_cancelling_ends_the_command(model):
    async def cancelled():
        seen = asyncio.Event()
        command = {"command": "echo begun; sleep 987"}
        call = asyncio.create_task(
            model.toolbox.call("run_command", command, lambda line: line and seen.set())
        )
        await seen.wait()
        assert "sleep" in model.box.exec("cat /proc/*/comm").stdout
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(cancelled())
    assert "sleep" not in model.box.exec("cat /proc/*/comm").stdout


def test_python_keeps_its_variables(model):
    model("run_python", code="x = 20")
    assert within(model("run_python", code="print('a'); x + 1")) == "a\n21"
    assert "ZeroDivisionError" in within(model("run_python", code="1 / 0"))


def test_a_long_file_is_read_in_parts_that_add_up(model):
    content = "\n".join(f"line {number}" * (number % 7) for number in range(3000))
    model("write_file", path="a/b.txt", content=content)
    parts, start = [], ["1"]
    while start:
        parts.append(within(text := model("read_file", path="a/b.txt", start=start[0])))
        start = re.findall(r"start=(\d+) has more", text)
    assert len(parts) > 3 and "\n".join(parts) == content
    assert within(model("read_file", path="a/b.txt", start=2, lines=1)) == "line 1"
    model("write_file", path="~/notes", content="at home")
    assert within(model("read_file", path="/home/agent/notes")) == within(model("read_file", path="~/notes"))
    assert within(model("list_files")) == "a/"
    assert "past the end" in model.fails("read_file", path="a/b.txt", start=9999)


def test_an_edit_changes_nothing_else(model):
    model.box.files.write("a", b"\xef\xbb\xbfone\r\ncaf\xe9\r\ntwo\r\n  two\r\n", mode=0o755)
    assert "more than once" in model.fails("edit_file", path="a", old="two", new="2")
    assert "indentation" in model.fails("edit_file", path="a", old="two\ntwo", new="2")
    assert "not in the file" in model.fails("edit_file", path="a", old="three", new="2")
    model("edit_file", path="a", old="\ntwo\n  two", new="\n2\\1\n2")
    assert "2 places" in model("edit_file", path="a", old="2", new="3", all=True)
    assert model.box.files.read("a") == b"\xef\xbb\xbfone\r\ncaf\xe9\r\n3\\1\r\n3\r\n"
    assert model.box.files.stat("a").mode == 0o755


@given(
    st.text("ab\n.*", max_size=12), st.text("ab\n.*", min_size=1, max_size=3), st.text("c\\\n", max_size=3)
)
def test_an_edit_is_a_plain_replacement(text, old, new):
    places = sum(text.startswith(old, at) for at in range(len(text)))
    try:
        result = replaced(text.encode(), old.encode(), new.encode(), everywhere=False)
    except UsageError:
        assert places != 1
    else:
        assert places == 1 and result == (text.replace(old, new).encode(), 1)


def test_edits_sent_together_all_land(model):
    model("write_file", path="a", content="abcdef")

    async def together():
        edits = ({"path": "a", "old": each, "new": each.upper()} for each in "abcdef")
        await asyncio.gather(*(model.toolbox.call("edit_file", each) for each in edits))

    asyncio.run(together())
    assert model.box.files.read_text("a") == "ABCDEF"


def test_changes_are_shown_and_the_host_is_out_of_reach(project, tmp_path):
    outside = write(tmp_path, {"outside.txt": CANARY}) / "outside.txt"
    with Sandbox(workspace=project) as box:
        model = Model(box)
        assert model("changes") == "Nothing has changed."
        model("edit_file", path="app.txt", old="one", new="two")
        assert "modified: app.txt" in (text := model("changes")) and "-one\n+two" in text
        for path in (str(outside), "../outside.txt"):
            assert CANARY not in model.fails("read_file", path=path)
            model.fails("edit_file", path=path, old=CANARY, new="")
        model.reply("write_file", path=str(outside), content="")
    assert (project / "app.txt").read_text() == "one\n" and outside.read_text() == CANARY


def test_a_refusal_is_told_once_even_if_the_program_hides_it(net):
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        model = Model(box)
        assert "refused" not in model("run_command", command=f"curl -sf {net.a.url}")
        assert net.b.place in model("run_command", command=f"curl -sf {net.b.url}")
        assert "refused" not in model("run_command", command="true")


def test_read_page_keeps_to_the_policy(net):
    net.a.routes["/"] = "".join(f"<p>Paragraph {number} of many</p>" for number in range(2000))
    net.a.routes["/"] += "<a href=/next>Onward</a>"
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        model = Model(box)
        assert "In read_page, page=2 has more" in model("read_page", url=net.a.url)
        assert "Paragraph 0 " not in model("read_page", url=net.a.url, page=2)
        assert [each.target for each in net.a.seen].count("/") == 1
        assert f"{net.a.url}/next" in model("read_page", url=net.a.url, find="onward")
        assert net.b.place in model.fails("read_page", url=net.b.url) and not net.b.seen
        model.fails("read_page", url="file:///etc/passwd")


@pytest.mark.parametrize("turned_on", [False, True])
def test_raw_controls_outside_need_the_policy(net, turned_on):
    net.a.routes["/"] = "<button onclick=\"fetch('/pressed')\">Press</button>"
    policy = net.policy({"browser": {"controls": [net.a.url] * turned_on}}, allow=[net.a.place])
    with Sandbox(policy) as box:
        model = Model(box)
        box.files.write("index.html", f'<a href="{net.a.url}">Away</a><iframe src="{net.a.url}"></iframe>')
        model("run_command", command="python3 -m http.server 8000", port=8000)
        page = model("browser_open", url="http://localhost:8000")
        replies = [
            model.reply("browser_act", action="click", ref=ref(page, "Press")),
            model.reply("browser_act", action="press", text="Tab"),
        ]
        page = model("browser_act", action="click", ref=ref(page, "Away"))
        replies.append(model.reply("browser_act", action="click", ref=ref(page, "Press")))
        replies.append(model.reply("browser_open", url=net.a.url))
        assert ["controls under [browser]" in each.text for each in replies] == [not turned_on] * 4
        assert [each.target for each in net.a.seen].count("/pressed") == 2 * turned_on


def test_the_browser_alone_reaches_no_file_of_the_host(net, tmp_path):
    async def report(_):
        return web.Response(text="a,b", headers={"Content-Disposition": "attachment; filename=r.csv"})

    outside = write(tmp_path, {"outside.txt": CANARY}) / "outside.txt"
    net.a.routes |= {"/": "<label>File <input type=file></label><a href=/r>Report</a>", "/r": report}
    rules = {"controls": True, "upload": [net.a.url], "download": [net.a.url]}
    with Sandbox(net.policy({"browser": rules})) as box:
        model = Model(box, BROWSER)
        page = model("browser_open", url=net.a.url)
        assert "no tool" in model.fails("read_file", path="a")
        model.fails("browser_open", url=f"file://{outside}")
        assert "No such file" in model.fails(
            "browser_act", action="upload", ref=ref(page, "File"), text=str(outside)
        )
        inside = within(model("browser_act", action="download", ref=ref(page, "Report")))
        assert inside.startswith("/tmp/downloads/") and box.files.read_text(inside) == "a,b"
        assert "r.csv" in model("browser_act", action="upload", ref=ref(page, "File"), text=inside)
        assert model.reply("browser_screenshot").images
