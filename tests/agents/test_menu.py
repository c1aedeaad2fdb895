"""The menu for tiny models. The model is scripted; benchmarks/model tries a real one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fumehood
from fumehood.agents import menu
from fumehood.browser.controls import Control

SIGN_IN = "Log in as qa with the password {{password}}"


def choices(asked):
    [only] = asked.body["format"]["properties"].values()
    return only["enum"]


@pytest.fixture
def run(app, model, state):
    model.installed["tiny"]["model_info"]["general.parameter_count"] = 360_000_000
    return lambda task: fumehood.run(
        task, url=app.url, variables=app.variables, model=model.use(), cache=False
    )


def test_it_signs_in_by_picking_words_and_never_sees_the_password(run, app, model):
    model.says({"text": "qa"}, {"next": "done"})
    assert run(SIGN_IN).passed and len(app.posts()) == 1
    assert "qa" in choices(model.asked[0]) and choices(model.asked[1]) == ["done", "fail"]
    assert [turn["role"] for turn in model.asked[0].turns[:3]] == ["system", "user", "assistant"]
    assert app.password.encode() not in model.received


def test_a_refused_password_fails_whatever_it_would_say(run, app, model):
    app.password = "another one"
    model.says({"text": "qa"}, {"next": "done"})
    assert "asks for the password again" in run(SIGN_IN).summary and len(app.posts()) == 1


def test_a_button_that_the_task_does_not_name_is_pressed_only_if_it_says_so(run, app, model):
    app.routes["/"] = "<form method=post action=/erase><button>Erase everything</button></form>"
    model.says({"next": "fail"})
    assert run("Show my orders").status == "failed" and not app.posts()
    model.says({"next": "Erase everything"}, {"next": "done"})
    assert run("Start afresh").passed and len(app.posts()) == 1


def test_it_is_not_asked_to_judge_a_page(run, model):
    model.says({"next": "done"})
    assert "too small to judge" in run("Make sure that the shop looks tidy").summary and not model.asked


def test_a_larger_model_gets_no_menu(run, model):
    model.installed["tiny"]["model_info"]["general.parameter_count"] = 8_000_000_000
    model.says({"action": "done", "text": "Tidy.", "proof": "Shop"})
    assert run("Make sure that the shop looks tidy").passed


@given(st.text("ab '\".,\n", max_size=60), st.sampled_from(["textbox", "password"]))
def test_only_the_tasks_own_words_can_be_typed(task, role):
    typed = menu.phrases(task, Control("e1", role, "Name", "", "", False, "", []))
    assert all(each in task or each in " ".join(task.split()) for each in typed)
