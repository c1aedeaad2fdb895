"""Neither half of a secret reaches another user, and both go."""

import os

import pytest

from fumehood.record import escrow
from fumehood.record.masker import Masker


@pytest.fixture
def following(tmp_path, monkeypatch):
    monkeypatch.setattr(escrow, "MEMORY", memory := tmp_path / "memory")
    memory.mkdir()
    (held := escrow.Escrow(tmp_path)).follow(masker := Masker())
    masker.add("first-secret")
    (pad,) = memory.iterdir()
    return held, masker, pad


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_pad_whose_name_another_user_has_taken_gets_nothing(following, monkeypatch, is_foreign):
    held, masker, pad = following
    user = os.geteuid()
    with pad.open("rb") as file, monkeypatch.context() as patch:
        file.read()
        patch.setattr(os, "geteuid", lambda: user + is_foreign)
        masker.add("second-secret")
        assert bool(file.read()) != is_foreign
    recovered = held.recover()
    assert (recovered and recovered.text("second-secret")) == (None if is_foreign else "*****")


def test_a_pipe_in_the_pads_place_does_not_hold_the_owner_up(following):
    held, masker, pad = following
    pad.unlink()
    os.mkfifo(pad)
    masker.add("second-secret")
    assert held.recover() is None


def test_both_halves_go_and_no_later_secret_brings_them_back(following, tmp_path):
    held, masker, pad = following
    assert [each.stat().st_mode & 0o777 for each in (pad, tmp_path / "escrow")] == [0o600] * 2
    held.drop()
    masker.add("second-secret")
    assert [each.name for each in tmp_path.rglob("*")] == ["memory"]
