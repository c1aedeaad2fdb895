"""With a real embedding model."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from support.shell import ok, write

from fumehood import LookupFailed, Policy, Sandbox, WaitTimeout
from fumehood.isolation.process.machine import ProcessBackend

pytestmark = pytest.mark.big
FILES = {
    "auth.py": "def check(user, password):\n    return verify(hash(password), user.credentials)\n",
    "billing/cart.py": "def total(items):\n    return sum(item.price for item in items) + tax\n",
    "pets.md": "Dogs and cats need feeding twice a day.\n",
    "errors.py": "E4711 = 7\n",
}


@pytest.fixture
def hub():
    return Path(os.environ["FUMEHOOD_TEST_LOOKUP"], "hub")


@pytest.fixture
def model(hub):
    return next(hub.glob("*/snapshots/*"))


def paths(box, query, **options):
    return [hit.path for hit in box.search(query, **options)]


def test_meaning_finds_what_words_do_not_and_stays_current(project, model):
    with Sandbox(
        Policy(search={"model": str(model)}), write(project, FILES), backend=ProcessBackend(streams_only=True)
    ) as box:
        for query, path in [("login authentication", "auth.py"), ("shopping cost", "billing/cart.py")]:
            assert paths(box, query, mode="keyword") == []
            assert paths(box, query, mode="vector")[0] == paths(box, query)[0] == path
        assert paths(box, "E4711")[0] == "errors.py"
        assert paths(box, "animal food", path="billing") == ["billing/cart.py"]
        ok(box, "mv pets.md care.md; echo 'Rain and storms are forecast.' > auth.py")
        assert paths(box, "animal food", mode="vector")[0] == "care.md"
        assert paths(box, "weather", mode="vector")[0] == "auth.py"
        assert len(paths(box, "weather", mode="vector")) == 5
        ok(box, "kill -9 $(grep -l 'guest[.]index' /proc/[0-9]*/cmdline | cut -d/ -f3); rm app.txt")
        assert paths(box, "animal food", mode="vector")[0] == "care.md"


def test_a_long_first_reading_goes_on_where_it_stopped(model, state):
    with Sandbox(Policy(search={"model": str(model)})) as box:
        ok(box, "for i in $(seq 300); do echo $i > f$i; done; echo puppy > z")
        box.search("a", mode="keyword")
        with pytest.raises(WaitTimeout, match="yet to read 45 passages"):
            box.search("dog", timeout=0)
        assert paths(box, "dog", timeout=0)[0] == "z"


def test_vectors_are_kept_for_the_tenant_unless_the_record_keeps_no_content(project, model, state):
    def kept(content=True, **flags):
        with Sandbox(
            Policy(search={"model": str(model)}, record={"content": content}), project, **flags
        ) as box:
            assert paths(box, "single") == ["app.txt"]
        files = state.glob("embeddings/*/*.db")
        return sum(
            sqlite3.connect(each).execute("SELECT count(*) FROM vectors").fetchone()[0] for each in files
        )

    assert [kept(content=False), kept(), kept(), kept(tenant="other")] == [0, 1, 1, 2]


def test_a_model_that_the_sandbox_could_change_or_a_broken_one_is_refused(project, model, tmp_path):
    shutil.copytree(model, project / "model")
    write(tmp_path, {"broken/tokenizer.json": "{", "broken/model.onnx": ""})
    for folder, cause in [("./model", "move it out"), ("../broken", "does not run"), ("../none", "holds no")]:
        with Sandbox(Policy(search={"model": folder}), project) as box:
            with pytest.raises(LookupFailed, match=cause):
                box.search("one")
            assert paths(box, "one", mode="keyword")[0] == "app.txt"


def test_a_model_is_found_by_name_and_never_fetched(project, hub, tmp_path):
    code = """import fumehood
with fumehood.Sandbox(fumehood.Policy(search={"model": "Xenova/all-MiniLM-L6-v2"}), ".") as box:
    print(box.search("single")[0].path)"""

    def run(cache):
        environment = os.environ | {
            "HF_HUB_CACHE": str(cache),
            "HOME": str(write(tmp_path / "home", {"a": ""})),
        }
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
        )

    assert run(hub).stdout == "app.txt\n"
    assert "is not on this machine; fetch it with" in run(tmp_path / "empty").stderr
    assert os.listdir(tmp_path / "home") == ["a"]  # the runtime's telemetry would leave its identifier here
