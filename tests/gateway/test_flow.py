"""Private data, budgets and packages."""

import json

import pytest
from aiohttp import web
from support.shell import cli, decisions, events, ok, soon, write
from support.shop import STATUS

from fumehood import Job, Sandbox
from fumehood.policy.packages import package
from fumehood.policy.units import Size
from fumehood.workspace.lockfiles import locked
from fumehood.workspace.survey import Surveyor


def test_once_a_private_service_has_answered_all_else_asks(net, shop):
    network = {
        "write": [net.b.place],
        "tunnel": [f"c.test:{net.plain_b.port}"],
        "host_ports": [net.plain_a.port],
    }
    ways = [
        net.b.url,
        f"-d x {net.b.url}",
        f"--noproxy '*' c.test:{net.plain_b.port}",
        f"localhost:{net.plain_a.port}",
    ]
    with Sandbox(shop(None, network)) as box:
        assert [ok(box, STATUS + way) for way in ways] == ["200"] * 4
        ok(box, f"curl -sf {net.a.url}/orders")
        net.forget()
        assert "200" not in [box.exec(STATUS + way).stdout for way in ways]
        assert ok(box, STATUS + net.a.url) == "200"
        assert {each["rule"] for each in decisions(box, "deny")} == {"flow"}
        assert box.job.private == [net.a.url]
    assert net.b.connections == net.plain_b.connections == net.plain_a.connections == 0


@pytest.mark.parametrize(
    ("sections", "service"),
    [({"flow": {"share_with": ["b.test"]}}, {}), (None, {"private": False}), (None, {"headers": {}})],
)
def test_what_may_be_shared(net, shop, sections, service):
    with Sandbox(shop(sections, **service)) as box:
        assert ok(box, f"curl -sf {net.a.url} | {STATUS} -d @- {net.b.url}") == "200"


def test_one_services_data_does_not_go_to_another(net, shop):
    policy = shop(None, {"write": []}).widened(
        {"services": {"mail": {"url": net.b.url, "allow": ["GET /**"], "private": True}}}
    )
    with Sandbox(policy) as box:
        assert [ok(box, STATUS + site.url) for site in (net.b, net.b, net.a)] == ["200", "200", "403"]


def test_the_browser_is_bound_too(net, shop):
    net.a.routes["/"] = f"<script>fetch('{net.b.url}/?orders', {{mode: 'no-cors'}})</script>"
    with Sandbox(shop()) as box:
        box.browser.open(net.b.url)
        net.b.seen.clear()
        box.browser.open(net.a.url)
        assert soon(box.refusals)
    assert not [seen for seen in net.b.seen if "orders" in seen.target]


@pytest.mark.parametrize("approved", [False, True])
@pytest.mark.parametrize("how", ["tunnel", "upload", "websocket"])
def test_a_connection_that_is_already_open_asks_too(net, shop, how, approved):
    arrived = bytearray()

    async def sink(reader, writer):
        if how == "websocket":
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")
        while data := await reader.read(1000):
            arrived.extend(data)

    port = net.raw(sink)
    starts = {
        "tunnel": "",
        "upload": "POST / HTTP/1.1\r\nContent-Length: 99\r\n\r\n",
        "websocket": "GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n",
    }
    asked = []
    network = {"tunnel" if how == "tunnel" else "write": [f"c.test:{port}"]}
    with Sandbox(
        shop(None, network), approver=lambda each: asked.append(each.action + each.not_shown) or approved
    ) as box:
        pipe = box.spawn(f"cat > /dev/tcp/c.test/{port}")
        pipe.write(starts[how] + "before")
        assert soon(lambda: b"before" in arrived)
        ok(box, f"curl -sf {net.a.url}")
        pipe.write("orders")
        assert soon(lambda: b"orders" in arrived if approved else box.refusals())
    assert (b"orders" in arrived, len(asked), "already open" in asked[0] and "from now on" in asked[0]) == (
        approved,
        1,
        True,
    )


def test_a_job_shares_its_marks_and_budgets(net, shop):
    job, policy = Job(), shop(max_requests=2)
    with Sandbox(policy, job=job) as first:
        ok(first, f"curl -sf {net.a.url}")
    with Sandbox(policy, job=job) as second, Sandbox(policy) as unrelated:
        assert [ok(box, STATUS + net.b.url) for box in (second, unrelated)] == ["403", "200"]
        assert [ok(second, STATUS + net.a.url) for _ in range(2)] == ["200", "403"]


def test_the_mark_stays_with_the_changes(net, shop, project):
    with Sandbox(shop(), project) as box:
        ok(box, f"curl -sf {net.a.url} > orders")
    assert events(box, "changes")[0]["private"] == events(box, "run.end")[0]["private"] == [net.a.url]
    assert "may hold private data" in cli("apply", box.id).stderr


@pytest.mark.parametrize(
    ("private", "network", "status"),
    [(True, [], "403"), (None, ["*"], "403"), (False, ["*"], "200"), (None, [], "200")],
)
def test_a_private_workspace(net, project, private, network, status):
    with Sandbox(
        net.policy({"workspace": {"private": private}}, allow=[net.b.place, *network]), project
    ) as box:
        assert ok(box, STATUS + net.b.url) == status


@pytest.mark.parametrize("where", ["service", "run"])
def test_a_budget_of_requests_holds_under_a_burst(net, shop, where):
    with Sandbox(shop(max_requests=10) if where == "service" else shop(None, {"max_requests": 10})) as box:
        codes = ok(
            box, f"curl -s -Z --parallel-immediate -o /dev/null -w '%{{http_code}} ' '{net.a.url}/[1-40]'"
        )
        assert "max_requests" in box.refusals()[0].rule
    assert (codes.count("200"), len(net.a.seen)) == (10, 10)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("where", ["service", "run"])
def test_budgets_of_bytes(net, shop, chunked, where):
    async def sized(request):
        response = web.Response(body=bytes(int(request.query["n"])))
        if chunked:
            response.enable_chunked_encoding()
        return response

    net.a.routes["/get"] = sized
    budget, lists = {"max_bytes_in": "1MiB", "max_bytes_out": "1MiB"}, {"allow": ["GET /get", "PUT /put"]}
    with Sandbox(shop(**lists, **budget) if where == "service" else shop(None, budget, **lists)) as box:
        put = (
            "head -c {} /dev/zero > f; curl -sf -T f "
            + "-H 'Transfer-Encoding: chunked' " * chunked
            + f"{net.a.url}/put"
        )
        get = f"curl -s {net.a.url}/get?n={{}} | tr -cd '\\0' | wc -c"
        assert box.exec(put.format("600K")).exit_code == 0
        assert int(ok(box, get.format(600_000))) == 600_000
        if where == "service":
            assert box.exec(put.format("600K")).exit_code != 0
            assert [len(seen.body) for seen in net.a.seen if seen.method == "PUT"] == [600 << 10]
        else:
            assert int(ok(box, get.format(600_000))) <= (1 << 20) - 600_000
            assert ok(box, f"{STATUS} {net.a.url}/get?n=1") == "403"


def test_a_tunnels_bytes_count(net):
    with Sandbox(net.policy(tunnel=[net.plain_b.place], max_bytes_out="10KiB")) as box:
        ok(box, f"curl -sf -p -d small {net.plain_b.url}")
        assert (
            box.exec(f"head -c 20K /dev/zero | curl -sf -p --data-binary @- {net.plain_b.url}").exit_code != 0
        )
    assert [seen.body for seen in net.plain_b.seen] == [b"small"]


def lock_file(url):
    return json.dumps(
        {"packages": {"node_modules/tiny": {"version": "1.0.0", "resolved": f"{url}/tiny/-/tiny-1.0.0.tgz"}}}
    )


def test_locked_packages_go_and_others_ask_and_each_is_recorded(net, project):
    write(project, {"package-lock.json": lock_file(net.b.url)})
    asked = []
    with Sandbox(
        net.policy(allow=[net.b.place], packages="locked"),
        project,
        approver=lambda each: asked.append(each.reason) or "extra" in each.reason,
    ) as box:
        ok(box, "sed -i s/1.0.0/2.0.0/g package-lock.json")
        files = ["tiny/-/tiny-1.0.0.tgz", "tiny/-/tiny-2.0.0.tgz", "extra/-/extra-1.0.0.tgz", "docs"]
        assert [ok(box, f"{STATUS} {net.b.url}/{file}") for file in files] == ["200", "403", "200", "200"]
    assert (len(asked), "tiny 2.0.0" in asked[0]) == (2, True)
    assert [(each["name"], each["version"], each["locked"]) for each in events(box, "package")] == [
        ("tiny", "1.0.0", True),
        ("extra", "1.0.0", False),
    ]


def test_with_private_data_a_locked_package_still_comes_and_carries_nothing(net, shop, project):
    write(project, {"package-lock.json": lock_file(net.b.url)})
    url = f"{net.b.url}/tiny/-/tiny-1.0.0.tgz"
    with Sandbox(shop(), project) as box:
        ok(box, f"curl -sf {net.a.url}")
        assert (
            ok(box, f"{STATUS} -H 'X-Data: orders' -H 'Accept: orders' -H 'If-None-Match: orders' {url}")
            == "200"
        )
        for other in (
            f"{url}?orders",
            f"{net.b.url}/orders/tiny/-/tiny-1.0.0.tgz",
            f"-X GET -d orders {url}",
        ):
            assert ok(box, STATUS + other) == "403"
    assert "orders" not in str(net.b.seen)


@pytest.mark.root
def test_with_private_data_a_preset_serves_what_is_locked(net, shop, project):
    """The registry's names are pinned to a loopback server of the test's own."""
    write(project, {"requirements.txt": "Tiny_Lib[x]==1.0 \\\n  --hash=sha256:00\nloose>=2\n"})
    net.site("pypi.org", "https", 443, "127.0.0.3")
    pins = {"a.test": "127.0.0.1"} | dict.fromkeys(("pypi.org", "files.pythonhosted.org"), "127.0.0.3")
    files = "files.pythonhosted.org/packages/ab/cd/" + "e" * 60
    urls = [
        "pypi.org/simple/tiny-lib/",
        f"{files}/tiny_lib-1.0-py3-none-any.whl",
        "pypi.org/simple/loose/",
        f"{files}/tiny_lib-2.0.tar.gz",
    ]
    with Sandbox(shop(None, {"presets": ["python"], "resolve": pins}), project) as box:
        ok(box, f"curl -sf {net.a.url}")
        assert [ok(box, f"{STATUS} https://{url}") for url in urls] == ["200", "200", "403", "403"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("uv.lock", '[[package]]\nname = "A_b"\nversion = "1.2"', ("python", "a-b", "1.2")),
        ("sub/poetry.lock", '\ufeff[[package]]\r\nname = "a"\r\nversion = "1.2"', ("python", "a", "1.2")),
        ("pylock.toml", '[[packages]]\nname = "a"\nversion = "1.2"', ("python", "a", "1.2")),
        ("requirements/dev.txt", "a == 1.2 ; python_version > '3'", ("python", "a", "1.2")),
        (
            "Pipfile.lock",
            '{"_meta": {"a": 1}, "default": {"a": {"version": "==1.2"}}}',
            ("python", "a", "1.2"),
        ),
        (
            "package-lock.json",
            '{"dependencies": {"a": {"version": "1", "dependencies": {"@s/b": {"version": "2.0.0"}}}}}',
            ("node", "@s/b", "2.0.0"),
        ),
        ("pnpm-lock.yaml", "packages:\n\n  '@s/b@2.0.0':\n    resolution: {}", ("node", "@s/b", "2.0.0")),
        ("yarn.lock", 'b@^2:\n  resolved "https://a.test/b/-/b-2.0.0.tgz#00"', ("node", "b", "2.0.0")),
        ("yarn.lock", '"b@npm:^2":\n  resolution: "b@npm:2.0.0"', ("node", "b", "2.0.0")),
        ("Cargo.lock", '[[package]]\nname = "serde"\nversion = "1.0.1"', ("rust", "serde", "1.0.1")),
        ("go.sum", "a.test/M v1.2.3 h1:x\na.test/M v1.2.3/go.mod h1:y", ("go", "a.test/M", "v1.2.3")),
    ],
)
def test_lock_files(project, tmp_path, name, text, expected):
    write(project, {name: text, "broken/uv.lock": "[[", "odd/package-lock.json": "[1]"})
    assert (
        package(*expected)
        in locked(Surveyor(str(project), tmp_path / "copy", [], set(), Size(1 << 30)).run()).packages
    )
