"""Markdown tests in a real browser, from Python and from the command line."""

import json
import signal
import subprocess
from xml.etree import ElementTree

import pexpect
import pytest
from aiohttp import web
from support.models import Fault
from support.shell import FUMEHOOD, cli, events, soon, write

import fumehood

SIGN_IN = "- Open /\n- Type {{user}} into 'User'\n- Type {{password}} into 'password'\n- Click 'Log in'\n"
FORM = """<title>Order form</title><h1>Order</h1><a href=/help>Save</a><img alt=Logo width=50 height=50>
<label>Country <select><option>Chile<option>Peru</select></label> <label><input type=checkbox> Gift</label>
<p>City<br><input name=f7 required onkeydown="if (event.key == 'Enter') said.textContent = 'To ' + value">
<button onclick="setTimeout(() => said.textContent = `Saved ${document.querySelector('select').value}`, 50)">Save</button>
<span id=more>More</span> <button>Twin</button> <button>Twin</button> <a href=/other target=_blank>Don\u2019t stay</a>
<p id=said></p><p hidden>Unseen</p><script>more.addEventListener('click', () => said.textContent = innerWidth + ' wide')</script>"""


def run_tests(app, files, **options):
    write(".", {f"{name}_test.md": text for name, text in files.items()})
    return fumehood.run_tests(".", **{"url": app.url, "variables": app.variables} | options)


def test_every_plain_form_runs_with_no_model(app, project):
    async def api(_):
        return web.json_response(
            {"items": [{"id": "a/b?c", "sent": json.loads(app.seen[-1].body)}]}, status=201
        )

    app.routes |= {"/": FORM, "/api": api, "/other": "<title>Other</title>"}
    steps = """
        Select 'Peru' in 'Country' | Check 'Gift' | Verify `input:checked` count is 1 | Click 'Save'
        Verify 'saved peru' is visible | Type Lima into 'City' | Press enter | Verify the text 'To Lima' is visible
        Click 'More' | Verify '390 wide' is visible | Verify the title is 'Order form' | Verify 2 elements match `a`
        Verify the 'Order' heading is visible | Verify the 'Save' link is visible | Verify the 'Logo' image is visible
        POST /api with body {"user": "{{user}}", "password": "{{password}}"}
        Expect status 201, store $.items[0].id as 'id' | Expect status 201, store $.items[0].sent.password as 'echo'
        Verify stored 'id' equals 'a/b?c' | Click "Don't stay" | Verify the title contains 'Other'
        Open /orders/{{id}} | Verify the URL contains '/orders/a/b%3Fc'
    """.strip()
    text = "".join(f"- {each.strip()}\n" for each in steps.replace("\n", "|").split("|"))
    (result,) = run_tests(app, {"a": f"# Forms\n{text}"}, viewport="390x844").results
    assert (result.status, result.model, result.verdict_by) == ("passed", "", "check"), result.summary
    assert result.values == {"id": "a/b?c", "echo": "*****"}
    assert json.loads(app.posts()[0].body) == {"user": "qa", "password": app.password}
    report = (project / "Result.md").read_text()
    assert (
        report.startswith("# Result: Forms\n") and "| passed | checked |" in report and "p@ss" not in report
    )


async def broken(request):
    return web.Response(status=int(request.query.get("status", 500)), text="Sorry")


def test_an_error_status_passes_only_if_a_step_looks_at_it(app):
    app.routes["/broken"] = broken
    looks = "- DELETE /broken?status=404\n- GET /broken\n- Expect status 500\n- Open /broken\n- Verify 'Sorry' is visible"
    first, second = run_tests(app, {"a": looks, "b": "- Open /broken\n- Open /"}).results
    assert first.passed, first.summary
    assert (second.status, second.not_run) == ("failed", ["Open /"]) and "status is 500" in second.summary


def test_results_replace_earlier_ones_and_no_other_file(app, project):
    assert run_tests(app, {"a": "- GET /"}).passed and run_tests(app, {}).passed
    with pytest.raises(fumehood.UsageError, match="would be overwritten"):
        fumehood.run_tests(write(project, {"Result.md": "My notes"}), url=app.url)
    assert run_tests(app, {}, result_path="r.md").passed and (project / "Result.md").read_text() == "My notes"


def test_each_check_can_fail(app):
    app.routes |= {"/": FORM, "/broken": broken}
    steps = {
        "Verify 'Unseen' is visible": "does not show",
        "Verify 'required' is visible": "does not show",
        "Verify the 'Order' button is visible": "none is called so",
        "Verify the title is 'Order'": "the title is 'Order form'",
        "Verify the URL contains '/done'": "the URL is",
        "Verify 3 elements match `a`": "the count is 2",
        "Click 'Twin'": "matches 2 controls",
        "Type x into 'Street'": "no field called 'Street'",
        "GET /\n- Expect status 404": "the status is 200",
        "POST /broken": "Expect status 500",
    }
    suite = run_tests(app, {number: f"- {step}\n- Press Tab" for number, step in enumerate(steps)})
    for result, cause in zip(suite.results, steps.values(), strict=True):
        assert (result.status, result.not_run) == ("failed", ["Press Tab"]) and cause in result.summary


def test_no_check_passes_on_an_empty_text_or_a_part_of_what_was_asked(app):
    title = "Long " * 30
    app.routes["/"] = f"<title>{title}end</title><button>Unsubscribe</button>"
    steps = {
        f"the title is '{title}end'\n- Verify the title contains 'end'": "passed",
        f"the title is '{title}other'": "failed",
        "the 'Subscribe' button is visible": "failed",
        "the URL contains '{{empty}}'": "error",
        "the title contains '{{empty}}'": "error",
        "the '{{empty}}' button is visible": "error",
    }
    suite = run_tests(app, {at: f"- Verify {step}" for at, step in enumerate(steps)}, variables={"empty": ""})
    assert [each.status for each in suite.results] == list(steps.values())


def test_a_stored_object_is_sent_on_with_its_numbers(app):
    app.routes["/"] = '\ufeff{"order": {"ids": [1, 2.5]}}'
    assert run_tests(
        app, {"a": "- GET /\n- Expect status 200, store $.order as 'o'\n- POST / with body {{o}}"}
    ).passed
    assert json.loads(app.posts()[0].body) == {"ids": [1, 2.5]}


@pytest.mark.parametrize("option", ["junit", "result_path"])
def test_a_report_is_not_written_through_the_projects_link(app, project, tmp_path, option):
    (project / "out").symlink_to(write(tmp_path, {"canary": "whole"}) / "canary")
    with pytest.raises(fumehood.UsageError, match="1 passed; but out cannot be written: it is a link"):
        run_tests(app, {"a": "- GET /"}, **{option: "out"})
    assert (tmp_path / "canary").read_text() == "whole"


def test_tests_of_one_pool_share_no_state(app, net, project):
    """The second would see the first's cookie, or be held back by its private data."""
    after = f"- Open /home\n- Verify 'Log in' is visible\n- Click 'Partner'\n- Verify the URL contains 'b.test'\n{SIGN_IN}"
    app.button = f"Log in</button><a href={net.b.url}>Partner</a>"
    suite = run_tests(app, {"a": after, "b": after}, policy=net.policy(allow=[net.b.place]), concurrency=1)
    assert suite.passed, suite.results
    assert (
        len({each.run for each in suite.results}) == 2
        and (project / "Result.md").read_text().count("# Result:") == 2
    )


def test_a_failure_is_reported_with_its_denial_and_page_text_stays_text(app, net, project, tmp_path):
    app.routes["/"] = (
        f"<title>&lt;b&gt;[x](y) ]]&gt;</title><form method=post action={net.b.url}><button>Send</form>"
    )
    (project / "Result.md").symlink_to(write(tmp_path, {"canary": "whole"}) / "canary")
    files = {
        "a": "- Click 'Send'",
        "b": "- Verify the title is 'x'",
        "c": "- Click '{{nope}}'",
        "d": "- GET /",
    }
    suite = run_tests(app, files, policy=net.policy(), junit="out/junit.xml", artifacts="out")
    assert [each.status for each in suite.results] == [
        "failed",
        "failed",
        "error",
        "passed",
    ] and suite.exit_code == 1
    report = (project / "Result.md").read_text()
    assert "## Denials\n\n- POST https://b.test" in report and r"\<b>\[x]" in report and net.b.seen == []
    assert (tmp_path / "canary").read_text() == "whole" and list(project.glob("out/a_test-*/*.*g"))
    cases = ElementTree.parse("out/junit.xml").findall("*/testcase")
    assert [each[0].tag for each in cases] == ["failure", "failure", "error", "system-out"]
    assert events(suite.results[3].run, "browser.start") == []


def test_front_matter_names_a_saved_login(app, state):
    app.routes["/"] = "<script>document.cookie = 'in=1'</script>"
    with fumehood.Sandbox(host_port=app.port) as box:
        box.browser.open(app.url)
        box.browser.save_login("shop", [app.url])
    files = {"a": "---\nauth: shop\n---\n- Open /home\n- Verify 'Welcome back' is visible"}
    assert "use your saved login shop" in run_tests(app, files).results[0].summary
    assert run_tests(app, files, auth="shop").passed


def test_a_dry_run_on_localhost_reads_and_signs_in_and_sends_nothing_else(app):
    text = f"{SIGN_IN}- Verify 'Welcome back' is visible\n- POST /orders"
    (result,) = run_tests(app, {"a": text}, dry_run=True).results
    assert "step 6" in result.summary and "dry run" in result.summary
    assert [each.target for each in app.posts()] == ["/session"]


def test_stopping_a_test_stops_its_suite(app, state):
    def stop(step):
        cli("stop", "--all")

    suite = run_tests(app, dict.fromkeys("abc", "- GET /\n- GET /"), on_step=stop, concurrency=1)
    assert [each.status for each in suite.results] == ["error"] * 3 and len(app.seen) == 1


def test_shards_cover_each_test_once(app):
    files = dict.fromkeys("abc", "- GET /")
    shards = [[each.test for each in run_tests(app, files, shard=f"{part}/2").results] for part in (1, 2)]
    assert shards == [["a_test.md", "c_test.md"], ["b_test.md"]]


def test_a_step_in_english_goes_to_the_model_and_is_marked(app, model, signs_in, project, net, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):  # it would see a call home
        monkeypatch.setenv(name, f"http://127.0.0.1:{net.plain_b.port}")
    model.script = signs_in
    model.use("ollama")
    write(
        project,
        {
            "a_test.md": "# Mixed\n- Sign in as qa with {{password}} and verify it\n- Verify the title is 'Home'"
        },
    )
    result = cli("testmd", "run", "a_test.md", *app.flags, "--agent", "--headless", "--result-path", "r.md")
    assert net.plain_b.connections == 0
    *steps, end = map(json.loads, result.stdout.splitlines())
    assert [(each["step"], each["status"]) for each in steps] == [(1, "running")] * 3 + [
        (1, "passed"),
        (2, "passed"),
    ]
    assert steps[3]["remark"] == "Sign in as qa with ***** and verify it: Signed in. (the model's verdict)"
    assert {
        "type": "run_end",
        "status": "passed",
        "steps_executed": 2,
        "provider": "local",
    }.items() <= end.items()
    assert "model: ollama/tiny, on this machine" in result.stderr
    assert "judged by the model" in (project / "r.md").read_text() and not (project / "Result.md").exists()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["GET /\nExpect status 200"], 0),
        (["GET /\nExpect status 404"], 1),
        (["GET /", "--local-only", "--upload"], 2),
        (["Verify 'Never' is visible", "--timeout", "0.5"], 3),
    ],
)
def test_the_four_exit_codes(app, arguments, code):
    result = cli("run", *arguments, *app.flags, "--agent")
    status = json.loads(result.stdout.splitlines()[-1])["status"]
    assert (result.returncode, status) == (code, ("passed", "failed", "error", "timeout")[code])


def test_an_interrupted_run_still_ends_with_run_end(app, model):
    model.says(Fault(503, wait=60))
    command = [*FUMEHOOD, "run", "Look around", *app.flags, "--agent", "--model", model.use("ollama")]
    with subprocess.Popen(["env", "--default-signal=INT", *command], stdout=subprocess.PIPE) as process:
        assert soon(lambda: model.asked, 60)
        process.send_signal(signal.SIGINT)
        end = json.loads(process.communicate()[0].splitlines()[-1])
    assert (end["type"], end["status"]) == ("run_end", "error")


def test_a_redirect_does_not_carry_a_secret_to_another_origin(app, net):
    async def onward(_):
        return web.Response(status=307, headers={"Location": net.b.url})

    app.routes["/"] = onward
    policy = net.policy({"flow": {"share_with": [net.b.place]}}, write=[net.b.place])
    files = {"a": '- POST / with body {"p": "{{user}}"}', "b": '- POST / with body {"p": "{{password}}"}'}
    assert [each.status for each in run_tests(app, files, policy=policy).results] == ["passed", "failed"]
    assert [each.body for each in net.b.seen] == [b'{"p": "qa"}']


def test_a_tests_origin_is_trusted_by_command_or_at_the_terminal(app, project, state):
    write(project, dict.fromkeys(("a_test.md", "b_test.md"), f"- GET {app.url}/"))
    refused = cli("testmd", "run", "a_test.md", start_new_session=True)
    assert (refused.returncode, app.seen) == (
        2,
        [],
    ) and "fumehood trust a_test.md" in refused.stdout + refused.stderr
    assert app.url in cli("trust", "a_test.md").stdout
    terminal = pexpect.spawn(
        FUMEHOOD[0], [*FUMEHOOD[1:], "testmd", "run", "."], timeout=120, encoding="utf-8"
    )
    terminal.expect(r"(?s)fumehood: b_test\.md would:.*Trust that")
    terminal.sendline("y")
    terminal.expect(r"PASSED \w+\.md: 1 step passed \(.* run \w{12}\)")
    terminal.expect("2 passed")
    assert terminal.wait() == 0
