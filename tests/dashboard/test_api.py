import os
import re
import signal
import subprocess

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers
from support.shell import FUMEHOOD, cli, ok, soon

from fumehood import Sandbox
from fumehood.dashboard.app import make_app
from fumehood.dashboard.guard import CONTENT_POLICY, refusal
from fumehood.record.store import Store


def test_every_route_wants_the_token_and_only_in_its_header(dashboard, api):
    paths = make_app().openapi()["paths"]
    routes = [
        (method, re.sub(r"{\w+}", "1", path)) for path in paths for method in paths[path] if path != "/"
    ]
    assert len(routes) > 15
    token = dashboard.token
    headers = {"Cookie": f"token={token}", "Authorization": "Bearer wrong"}
    with httpx2.Client(base_url=dashboard.address, headers=headers, params={"token": token}) as stranger:
        assert {stranger.request(*route).status_code for route in routes} == {401}
        replies = [stranger.get(path) for path in ("/", "/static/main.js", "/static/%2e%2e/app.py")]
    replies.append(api.get("overview"))
    assert [each.status_code for each in replies] == [200, 200, 401, 200]
    for reply in replies:
        assert reply.headers["Content-Security-Policy"] == CONTENT_POLICY
        assert not any(name.startswith(("set-cookie", "access-control")) for name in reply.headers)


def test_other_names_and_other_sites_get_nothing_even_with_the_token(dashboard, api):
    strangers = [
        {"Host": "rebound.test:4477"},
        {"Host": "localhost.rebound.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "fumehood-0123456789abcdef.localhost"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ]
    for url in ("overview", dashboard.address):
        assert {api.get(url, headers=each).status_code for each in strangers} == {403}
        assert api.get(url, headers={"Origin": dashboard.address, "Sec-Fetch-Site": "same-origin"}).is_success


@given(st.text(), st.text(st.characters(max_codepoint=255)))
def test_no_path_of_the_api_is_open_to_a_guess(path, guess):
    headers = Headers({"host": "localhost:4477", "authorization": f"Bearer {guess}"})
    assert refusal(f"/api/{path}", headers, "fumehood-1.localhost", "the-real-token")[0] == 401


def test_no_sandbox_reaches_it_even_with_the_port_listed(dashboard):
    port = int(dashboard.address.rpartition(":")[2])
    with Sandbox(host_port=[port]) as box:
        assert box.exec(f"curl -s {dashboard.address}").exit_code
        assert "fumehood itself listens" in box.refusals()[0].reason
    assert "<title>fumehood" in httpx2.get(dashboard.address).text
    assert f"cannot listen on port {port}" in cli("dashboard", "--port", port).stderr


def test_a_file_is_only_ever_bytes_to_save_and_only_the_runs_own(api, state):
    run = Store().create("b" * 12, "", None)
    (folder := Store().artifacts(run.id) / "downloads").mkdir(parents=True)
    (folder / "page.html").write_text("<script>alert(1)</script>")
    (folder / "link").symlink_to(state / "record.db")
    reply = api.get("runs/last/files/downloads/page.html")
    assert reply.text.startswith("<script>") and reply.headers["Content-Type"] == "application/octet-stream"
    assert (
        reply.headers["Content-Disposition"] == "attachment"
        and "sandbox" in reply.headers["Content-Security-Policy"]
    )
    for path in ("downloads/link", "downloads/..%2f..%2f..%2frecord.db", "%2e%2e/record.db", "downloads/%00"):
        assert api.get(f"runs/last/files/{path}").status_code in (404, 422)


@pytest.mark.parametrize("name", ["a b/c.txt", "b/b/é.txt"])
def test_a_diff_names_its_files_and_a_review_is_of_the_diff_that_was_shown(api, project, name):
    with Sandbox(workspace=project) as box:
        box.files.write(name, "+one\ndiff --git a/x b/x\n")
        ok(box, "mv app.txt moved.txt; printf '\\0' > z.bin")
        live = api.get("runs/last/changes").json()
    assert api.get("runs/last/changes").json() == live
    assert [(each["path"], each["kind"], each["added"], each["notes"]) for each in live["files"]] == [
        (name, "added", 2, []),
        ("app.txt → moved.txt", "renamed", 0, []),
        ("z.bin", "added", 0, ["Binary file"]),
    ]
    told = api.get("runs/last/review").json()
    assert api.post("runs/last/review/reject", json={"diff": "other", "flags": 0}).status_code == 409
    assert api.post("runs/last/review/reject", json={"diff": told["report"]["diff"], "flags": 0}).json()[
        "held"
    ]


def test_a_post_that_is_listed_as_a_read_counts_as_one(api, net, shop):
    with Sandbox(shop(read=["POST /list"], allow=["POST /set"])) as box:
        ok(box, f"curl -sd x {net.a.url}/list {net.a.url}/list {net.a.url}/set")
    (place,) = api.get("runs/last/places").json()["places"]
    assert (place["name"], place["reads"], place["writes"]) == (net.a.place, 2, 1)


def test_a_suspended_owner_is_marked_and_can_still_be_stopped(api, project):
    with subprocess.Popen([*FUMEHOOD, "exec", "sleep", "600"], stdin=subprocess.DEVNULL) as process:
        try:
            assert soon(lambda: api.get("runs/last").json().get("counts", {}).get("commands"), 60)
            os.kill(process.pid, signal.SIGSTOP)
            assert soon(lambda: api.get("overview").json()["live"][0]["silent"], 30)
            for _ in range(140):  # more than its socket's queue holds
                assert api.get("overview").json()["live"][0]["silent"]
            assert api.post("stop").is_success
            assert process.wait(60) == 137
        finally:
            process.kill()
    assert api.get("overview", params={"most": 9}).json()["ended"][0]["status"] == "stopped"


def test_bad_input_gets_its_cause(api):
    assert "there is no run" in api.get("runs/nothing").json()["error"]
    with Sandbox() as box:
        assert "query.count" in api.get("runs/last/timeline?count=9999").json()["error"]
        assert "no approval" in api.post("runs/last/approvals/1", json={"answer": "yes"}).json()["error"]
        assert "not opened its browser" in api.get("runs/last/browser").json()["error"]
    assert api.post(f"runs/{box.id}/approvals/1", json={"answer": "yes"}).json() == {
        "error": "the run has ended"
    }
    assert api.post("freeze", content=b" " * 300_000).status_code == 413
