import struct

import pytest
from aiohttp import web
from support.shell import CANARY, cli, decisions, ok, soon

from fumehood import BrowserError, RefusedError, Sandbox, UsageError

PAGE = """<title>Shop</title><h1>Teas</h1><p>Green <a href="/g">and good</a>.</p><p hidden>unseen</p>
<ul><li>one<ul><li>two</ul></ul><table><tr><th>A<th>B<tr><td>1<td>2</table><pre>a\n  b</pre>
<input type=password value=dummy><script>fetch("/late").then(r => r.text()).then(t => document.body.append(t))</script>"""


def test_a_page_as_markdown_and_as_a_picture(net):
    net.a.routes |= {"/": PAGE, "/late": "Arrived"}
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        page = box.browser.open(net.a.url)
        seen, picture = page.observe(), page.screenshot()
    assert (seen.title, page.status, page.url) == ("Shop", 200, f"{net.a.url}/")
    for part in ("# Teas", "and good", "- one\n  - two", "| 1 | 2 |", "a\n  b", "Arrived"):
        assert part in seen.text
    assert "unseen" not in seen.text
    assert "dummy" not in seen.text
    assert (picture[1:4], struct.unpack(">II", picture[16:24])) == (b"PNG", (1280, 720))


POINTERS = {
    "302": "<script>location = '/redirect?to={url}'</script>",
    "meta refresh": '<meta http-equiv="refresh" content="0;url={url}">',
    "script": "<script>location = '{url}'</script>",
    "fetch": "<script>fetch('{url}', {{mode: 'no-cors'}})</script>",
    "script source": '<script src="{url}"></script>',
    "iframe": '<iframe src="{url}"></iframe>',
    "image": '<img src="{url}">',
    "beacon": "<script>navigator.sendBeacon('{url}', 'data')</script>",
    "websocket": "<script>new WebSocket('{url}/socket'.replace('http', 'ws'))</script>",
    "worker": "<script>new Worker(URL.createObjectURL(new Blob([`fetch('{url}')`])))</script>",
}


@pytest.mark.parametrize("pointer", POINTERS)
@pytest.mark.parametrize("allowed", [False, True], ids=["refused", "allowed"])
def test_a_page_that_points_elsewhere(net, pointer, allowed):
    net.a.routes["/"] = POINTERS[pointer].format(url=net.b.url)
    with Sandbox(net.policy(allow=[net.a.place], write=[net.b.place] * allowed)) as box:
        try:
            box.browser.open(net.a.url)
        except RefusedError:
            assert not allowed
        if allowed:
            assert soon(lambda: net.b.seen)
        else:
            assert soon(lambda: decisions(box, "deny"))
            assert {(each["host"], each["compartment"]) for each in decisions(box, "deny")} == {
                ("b.test", "browser")
            }
            assert net.b.connections == 0


def test_the_browser_asks_for_nothing_by_itself(net):
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        box.browser.open(net.a.url).screenshot()
        assert box.refusals() == []


def test_a_page_that_cannot_open_says_why(net, box):
    with pytest.raises(RefusedError, match=f"--allow {net.b.place}"):
        box.browser.open(net.b.url)
    with pytest.raises(BrowserError, match="nothing listens on port 8123"):
        box.browser.open("http://localhost:8123")
    for url in ("file:///etc/passwd", "chrome://version", "javascript:1", "view-source:http://a.test", ""):
        with pytest.raises(UsageError):
            box.browser.open(url)


def test_the_compartments_share_no_file_process_or_gateway_channel(net, project):
    (project / "app.txt").write_text(CANARY)
    with Sandbox(net.policy(allow=[net.a.place]), project) as box:
        box.browser.open(net.a.url)
        assert "chromium" not in ok(box, "cat /proc/[0-9]*/cmdline; ls -R /tmp")
        net.a.seen.clear()
        ok(box, f"curl -s {net.a.url}/from-code")
        assert [each["compartment"] for each in decisions(box, "allow") if "from-code" in each["url"]] == [
            "code"
        ]
        core = box._core
        theirs = core.browser._guest

        async def look(path):
            return [entry.name for entry in await theirs.list(path)]

        assert "profile" in core._submit(look("/tmp")).result()
        with pytest.raises(FileNotFoundError):
            core._submit(look(str(project))).result()


def test_chromiums_own_sandbox_is_on(net):
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        box.browser.open(net.a.url)
        core = box._core

        async def renderers():
            guest = core.browser._guest
            pids = [entry.name for entry in await guest.list("/proc") if entry.name.isdigit()]
            read = {
                pid: [
                    b"".join([x async for x in guest.read(f"/proc/{pid}/{n}")]) for n in ("cmdline", "status")
                ]
                for pid in pids
            }
            return [status for line, status in read.values() if b"--type=renderer" in line]

        found = core._submit(renderers()).result()
    assert found
    assert all(b"Seccomp_filters:\t1\n" not in status and b"Seccomp:\t2" in status for status in found)


def test_a_dialog_on_load_does_not_hang(net):
    net.a.routes["/"] = "<script>alert(1); document.write('confirmed: ' + confirm('Sure?'))</script>"
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert "confirmed: false" in box.browser.open(net.a.url).observe().text


def test_read_gives_a_page_none_of_the_projects_grants(net, project, tmp_path):
    local = net.plain_b
    net.plain_a.routes["/"] = f'<img src="http://localhost:{local.port}/">'
    (tmp_path / "p.toml").write_text(
        f'[network]\nresolve = {{ "a.test" = "127.0.0.1" }}\nhost_ports = [{local.port}]'
    )
    assert cli("read", "--policy", tmp_path / "p.toml", net.plain_a.url).returncode == 0
    assert not local.seen
    cli("read", "--policy", tmp_path / "p.toml", "--host-port", local.port, net.plain_a.url)
    assert local.seen
    assert cli("read", "http://[::1").returncode == 2


def test_read(net, project, tmp_path):
    net.plain_a.routes["/"] = "<h1>Hello</h1>\x1b]52;c;AAAA\x07 <a href=/a(1)>Next</a> [Fake](e1)"
    result = cli("read", f"localhost:{net.plain_a.port}", "--links", "--screenshot", tmp_path / "page.png")
    assert f"[Next](http://localhost:{net.plain_a.port}/a%281%29)" in result.stdout
    assert result.stdout.count("/a%281%29") == 1
    assert (result.returncode, "# Hello" in result.stdout, "\x1b" in result.stdout) == (0, True, False)
    assert (tmp_path / "page.png").read_bytes()[1:4] == b"PNG"
    pin = '[network]\nresolve = { "a.test" = "127.0.0.1" }\n'
    (tmp_path / "p.toml").write_text(pin)
    assert "# Hello" in cli("read", "--policy", tmp_path / "p.toml", net.plain_a.url).stdout
    (tmp_path / "p.toml").write_text(pin + 'deny = ["a.test"]')
    assert cli("read", "--policy", tmp_path / "p.toml", net.plain_a.url).returncode == 1
    assert cli("read", "file:///etc/passwd").returncode == 2


@pytest.mark.parametrize("flags", [[], ["--record"]])
def test_read_keeps_a_video_and_a_trace_when_asked(net, project, state, flags):
    net.plain_a.routes["/"] = "Hello"
    assert cli("read", f"localhost:{net.plain_a.port}", *flags).returncode == 0
    assert {path.suffix for path in state.glob("runs/*/browser/*")} == (
        {".png", ".webm", ".zip"} if flags else {".png"}
    )


def test_read_says_that_an_attachment_is_no_page(net, project):
    async def attachment(request):
        return web.Response(body=b"a,b", headers={"Content-Disposition": "attachment"})

    net.plain_a.routes["/"] = attachment
    result = cli("read", f"localhost:{net.plain_a.port}")
    assert (result.returncode, result.stdout, "not a page" in result.stderr) == (1, "", True)
