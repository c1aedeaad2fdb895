"""Test files, steps and variables, before anything runs."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shell import write

from fumehood import Policy, PolicyError, UsageError
from fumehood.agents import forms, origins, plan, sight
from fumehood.agents.driver import _json_body
from fumehood.agents.plan import Given
from fumehood.agents.testfile import read_test

CLEAN = "# Sign in\n\n- Open https://a.test/\n- Type 'qa' into 'User'\n- Click \"Don't wait\"\n"
STEPS = [("navigate", ("https://a.test/",)), ("type", ("qa", "User")), ("click", ("Don't wait",))]
SECRET = {"value": "Dummy p@ss/42", "secret": True}


def read(project, text, **more):
    write(project, {"a_test.md": text, **more})
    return read_test(project / "a_test.md", project)


def planned(project, text, policy=None, **given):
    write(project, {"a_test.md": text})
    return plan.of_test(project / "a_test.md", Given(policy or Policy(), **given))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("- Type", "-Type").replace("- Click", "\u200b- Click"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" into", "\ninto") + "a note\n",
        CLEAN.replace("- Open", "1.Open").replace("- Type", "-type").replace("- Click", "*Click")
        + "*A note*\n-v\n```",
        CLEAN.replace("'qa'", "\u2018qa\u2019").replace('"D', "\u201cD").replace('t"', "t\u201d"),
        CLEAN.replace("- Type", "  - Type").replace("- Click", "\t\t* Click"),
        CLEAN.replace("- Type", "- The form:\n    1. Type").replace("- Click", "    2) Click"),
        CLEAN.replace("- ", "    - [ ] ").replace("into ", "into\xa0"),
        CLEAN.replace(" into", "\n  into") + "\n* * *\n<!--\n- Click 'old'\n-->\n",
        "---\nversion: 2\n---\n```sh\n# not a title\n- not a step\n@import none.md\n```\n"
        + CLEAN
        + "\n  ~~~\n  - no\n  ~~~\n",
        CLEAN.replace("- Type 'qa' into 'User'\n- ", "\n@import ./helpers/user.md\n3. "),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_steps(project, text):
    test = read(project, text, **{"helpers/user.md": "\ufeff# Helper\r\n- Type qa into 'User'."})
    assert (test.title, [forms.parse(each)[:2] for each in test.steps]) == ("Sign in", STEPS)


def test_a_helper_can_be_imported_twice_and_a_cycle_is_named(project):
    assert read(project, "@import b.md\n- @import b.md", **{"b.md": "- Press Tab"}).steps == ["Press Tab"] * 2
    with pytest.raises(UsageError, match=r"cycle: b\.md -> c\.md -> b\.md"):
        read(project, "@import b.md", **{"b.md": "@import c.md", "c.md": "@import b.md"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("@import ../outside.md", "outside the project"),
        ("@import link.md", "outside the project"),
        ("@import app.txt", "not a Markdown file"),
        ("@import 0.md", "at most 1,000 imports"),
        ("- Press Tab\n```\ncode\n- Press End", "``` is never closed"),
        ("- Press Tab\n<!-- note\n- Press End\n", "<!-- note is never closed"),
        ("- Press Tab\n@import", "not a Markdown file"),
        ("# Only a title", "has no steps"),
        ("---\nversion: 9\n---\n- Press Tab", "version"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(project, text, cause):
    write(project.parent, {"outside.md": "- Press Tab"})
    (project / "link.md").symlink_to("../outside.md")
    doubling = {f"{number}.md": f"@import {number + 1}.md\n" * 2 * (number < 20) for number in range(21)}
    with pytest.raises(UsageError, match=cause):
        read(project, text, **doubling)


@pytest.mark.parametrize(
    ("text", "kind", "arguments"),
    [
        ("OPEN {{base}}/login.", "navigate", ("{{base}}/login",)),
        ("Open <https://a.test/a?b=c>", "navigate", ("https://a.test/a?b=c",)),
        ("Open example.com", "navigate", ("example.com",)),
        ("delete example.com/a", "request", ("delete", "example.com/a", "")),
        ("Click 'Don't save'", "click", ("Don't save",)),
        ('type two words into "Search"', "type", ("two words", "Search")),
        ("Select 'Peru' in 'Country'", "select", ("Peru", "Country")),
        ("Press Control+a", "press", ("Control+a",)),
        ('post /api with body {"a": 1}', "request", ("post", "/api", '{"a": 1}')),
        ("Expect status 201, store $.a[0].b as 'k'", "expect", ("201", "$.a[0].b", "k")),
        ("Verify that the 'Pay' button is visible", "role", ("Pay", "button")),
        ("Verify `li > a` count is 3", "count", ("3", "li > a")),
        ("Verify 3 elements match `li > a`", "count", ("3", "li > a")),
        *[
            (text, "model", ())
            for text in (
                "Open the menu",
                "Open settings",
                "Delete everything",
                "Delete example.com",
                "Open 'report.pdf'",
                "Press 'Sign in'",
                "Click 'a' and then click 'b'",
                "Type 'a' into 'x' and 'b' into 'y'",
                "Verify 'Error' is not visible",
            )
        ],
    ],
)
def test_step_forms(text, kind, arguments):
    assert forms.parse(text)[:2] == (kind, arguments)


@given(
    st.text(st.characters(exclude_characters='"\u201c\u201d\u201e', codec="utf-8")),
    st.sampled_from([str.upper, str.lower]),
)
def test_any_quoted_value_is_kept_as_it_is(value, case):
    assert forms.parse(f"{case('type')} \"{value}\" {case('into')} 'x'")[:2] == ("type", (value, "x"))


def test_a_nested_item_keeps_the_heading_that_gives_it_its_meaning(project):
    text = "- Verify that none of these shows:\n  - Oops\n  - Verify 'a' is visible\n- Later:\n  - Sign out"
    assert read(project, text).steps == [
        "Verify that none of these shows: Oops",
        "Verify 'a' is visible",
        "Sign out",
    ]


def test_a_variable_that_holds_no_address_is_not_requested(project):
    steps = planned(project, "- Delete {{a}}\n- Delete {{b}}", variables={"a": "Milk", "b": "/milk"}).steps
    assert [each.kind for each in steps] == ["model", "request"]


@pytest.mark.parametrize(
    ("page", "shown", "not_shown"),
    [
        ("Invalid code", "invalid", "valid"),
        ("10 groups", "10 group", "0 groups"),
        ("Total: 50.00", "Total: 50", "Total: 5"),
        ("[home](e1)[about](e2) checkSaved", "about", "out"),
        ("checkSaved", "saved", "aved"),
        ("Terms | Privacy", "Terms | Privacy", "Terms | Help"),
        ("\u4fdd\u5b58\u3057\u307e\u3057\u305f", "\u5b58\u3057", "\u524a\u9664"),
    ],
)
def test_a_text_is_not_found_inside_another_word_or_number(page, shown, not_shown):
    assert sight.shows(page, shown) and not sight.shows(page, not_shown)


def test_no_text_makes_a_pattern_take_for_ever():
    assert forms.parse("Open " + "{{a}}" * 200 + " x").kind == "model"
    assert sight.shows('[Note](e1 textbox "a"b") ' + '"x ' * 200 + "The end", "the end")


@given(st.text())
def test_no_value_can_add_to_a_json_body(value):
    body = json.loads(_json_body('{"a": "<{{v}}>", "b": {{v}}}', lambda _: value, ["v"]))
    assert body == {"a": f"<{value}>", "b": value}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("See (https://A.test:443/x), then localhost:3000.", ["https://a.test", "http://localhost:3000"]),
        ("Open news.a.test and mail bob@b.test about c.test", ["https://news.a.test"]),
        ("Open report.zip from https://a.test@b.test/", ["https://b.test"]),
        ("Open https://{{host}}/", []),
    ],
)
def test_which_origins_a_text_names(text, found):
    assert origins.origins_of(origins.addresses_in(text)) == found


def test_later_variables_win_and_files_are_read_as_saved(project):
    saved = "\ufeff{\u201ca\u201d: \u201cfolder\u201d,\r\n\u201cb\u201d: 1, \u201cc\u201d: 1, \u201cprice\u201d: 1.50}"
    write(project, {".browserbash/variables/a.json": saved, "more.json": '{"b": "file", "c": "file"}'})
    values = planned(
        project, "- Press Tab", variables_file="more.json", variables={"c": "flag", "p": SECRET}
    ).values
    assert values.shown("{{a}} {{ b }} {{c}} {{price}} {{p}}") == "folder file flag 1.50 *****"


@pytest.mark.parametrize(
    ("step", "variables", "cause"),
    [
        ("Type {{nope}} into 'x'", {}, "no variable nope"),
        ("Press Tab", "{'a': 1}", "not valid JSON"),
        ("Press Tab", {"p": {"value": "Dummy p@ss/42", "secert": True}}, "is not a variable"),
        ("Type {{p}} into 'x'", {"p": {"value": "abc", "secret": True}}, "too few to mask"),
        ("Verify '{{p}}' is visible", {"p": SECRET}, "can only be typed"),
        ("Expect status 200", {}, "no request comes before"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(project, step, variables, cause):
    with pytest.raises(UsageError, match=cause):
        planned(project, f"- {step}", variables=variables)


def test_a_secret_stays_one_when_a_later_source_gives_bare_text(project):
    write(project, {".browserbash/variables/a.json": json.dumps({"p": SECRET})})
    values = planned(project, "- Press Tab", variables={"p": "the real one"}).values
    assert (values.shown("{{p}}"), values.hidden) == ("*****", ["the real one"])


def test_the_start_takes_the_owners_variables_and_not_the_projects(project):
    write(project, {".fumehood/variables/a.json": '{"base": "https://b.test"}'})
    with pytest.raises(UsageError, match="put base in a step"):
        planned(project, "- Press Tab", url="{{base}}/in")
    given = planned(project, "- Press Tab", url="{{base}}/in", variables={"base": "https://a.test"})
    assert given.url == "https://a.test/in"


def test_a_project_grants_nothing_until_it_is_trusted(project, state):
    text = "---\nauth: work\nsign_in: https://id.test\n---\n- Open {{base}}.b.test\n- Type {{p}} into 'x'\n"
    given = {"variables": {"base": "https://a.test", "p": SECRET}}
    with pytest.raises(PolicyError, match=r"(?s)at https://a\.test\.b\.test\n.*id\.test.*saved login work"):
        planned(project, text, **given)
    assert "a.test.b.test" in planned(project, text, trust=True, **given).policy.network.write
    with pytest.raises(PolicyError):
        planned(project, text, trust=lambda *_: False, **given)
    planned(project, text, trust=lambda *_: True, **given)
    kept = planned(project, text, **given)
    assert set(kept.policy.secrets["p"].origins) == {
        "https://a.test",
        "https://a.test.b.test",
        "https://id.test",
    }
    with pytest.raises(PolicyError, match=r"localhost:22\n"):
        planned(project, text + "- GET http://localhost:22", **given)


def test_an_objective_owns_its_origins_but_not_those_of_the_projects_variables(project, state):
    write(project, {".fumehood/variables/a.json": '{"base": "http://localhost:5432"}'})
    assert plan.of_objective("Look at http://localhost:3000", Given(Policy())).policy.network.host_ports == (
        3000,
    )
    with pytest.raises(PolicyError, match="localhost:5432"):
        plan.of_objective("Look at {{base}}", Given(Policy()))
    plan.trust_path(".")
    assert plan.of_objective("Look at {{base}}", Given(Policy())).policy.network.host_ports == (5432,)


def test_a_policys_secret_keeps_its_own_places(project):
    secrets = {
        "FREE": {"env": "A"},
        "BOUND": {"env": "A", "origins": ["https://b.test"]},
        "KEY": {"env": "A"},
    }
    policy = Policy(
        secrets=secrets, services={"api": {"url": "https://c.test", "headers": {"Key": "{{KEY}}"}}}
    )
    text = "".join(f"- Type {{{{{name}}}}} into 'x'\n" for name in secrets)
    bound = planned(project, text, policy, url="https://a.test").policy.secrets
    assert [each.origins for each in bound.values()] == [("https://a.test",), ("https://b.test",), ()]


def test_a_linked_variables_file_cannot_bring_in_the_owners_own(project):
    write(project.parent, {"config.json": '{"token": "canary"}'})
    Path(".fumehood/variables").mkdir(parents=True)
    Path(".fumehood/variables/a.json").symlink_to(project.parent / "config.json")
    with pytest.raises(UsageError, match="outside the project"):
        planned(project, "- Type {{token}} into 'x'")
