"""The main job, from an install outside the checkout, on a real third-party project."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from support.servers import python_index
from support.shell import sh

CHECKOUT = Path(__file__).parents[1]
PACKAGES = os.environ.get("FUMEHOOD_TEST_PACKAGES", "")
UV = f"{os.path.dirname(sys.executable)}/uv"
OFFLINE = f"--quiet --offline --no-index --find-links {PACKAGES}"


@pytest.fixture(params=["wheel", "git URL"])
def installed(request, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    if request.param == "wheel":
        sh(f"{UV} build --wheel {OFFLINE} --python {sys.executable} --out-dir .. .", source)
        origin = next(tmp_path.glob("*.whl"))
    else:
        sh("git init -q; git add -A; git commit -qm all", source)
        origin = f"git+file://{source}"
    sh(
        f"{UV} venv -q --python {sys.executable} env; {UV} pip install {OFFLINE} --python env {origin}",
        tmp_path,
    )
    shutil.rmtree(source)
    return tmp_path / "env/bin/fumehood"


def test_a_third_party_suite_runs_and_the_browser_reads_a_dev_server(installed, net, state, tmp_path):
    with tarfile.open(next(Path(PACKAGES).glob("itsdangerous-*.tar.gz"))) as archive:
        sh(f"tar xf {archive.name} --no-same-owner", tmp_path)
    project = next(tmp_path.glob("itsdangerous-*"))
    net.a.folder = python_index(tmp_path / "index")
    rules = f'allow = ["{net.a.place}"]\nresolve = {{ "a.test" = "127.0.0.1" }}\nca_files = ["{net.ca_file}"]'
    (project / "fumehood.toml").write_text(f'[env]\nPIP_INDEX_URL = "{net.a.url}/simple"\n[network]\n{rules}')
    work = "python3 -m venv .venv && .venv/bin/pip install -q . pytest freezegun && .venv/bin/pytest -q"
    assert "297 passed" in sh(f"{installed} trust; {installed} exec -- sh -c '{work}'", project)
    assert not (project / ".venv").exists()
    assert "Assam" in sh(f"{installed} demo", tmp_path)
    assert (
        "userns"
        in next(installed.parents[1].glob("lib/*/site-packages/fumehood/doctor/*.profile")).read_text()
    )
