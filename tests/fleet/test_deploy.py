"""What can be checked of the deployment files without a cluster or a container engine."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

TOP = Path(__file__).parents[2]


@pytest.mark.big
def test_the_manifest_gives_ray_start_what_it_takes_and_offers_what_sandboxes_ask_for():
    manifest = yaml.safe_load((TOP / "deploy/kuberay.yaml").read_text())
    manifest["metadata"]["namespace"], spec = "default", manifest["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    code = """
import json, ray, sys
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.scripts.scripts import start
from fumehood import Policy
from fumehood.fleet.cluster import needs_of
flags = [name for each in start.params for name in each.opts]
kinds = _derive_autoscaling_config_from_ray_cr(json.load(sys.stdin))["available_node_types"]
print(json.dumps([ray.__version__, flags, kinds, needs_of(Policy(limits={"memory": "2GiB"}), browser=True)]))
"""
    said = subprocess.check_output([sys.executable, "-c", code], input=json.dumps(manifest), text=True)
    version, flags, kinds, needs = json.loads(said)
    assert spec["rayVersion"] == version
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert "node-ip-address" in group["rayStartParams"]
        assert {f"--{name}" for name in group["rayStartParams"]} <= set(flags)
    roomy = [
        name
        for name, it in kinds.items()
        if all(it["resources"].get(each, 0) >= needs[each] for each in needs)
    ]
    assert roomy == ["sandboxes"], "the kinds of node that Ray's autoscaler would add for a sandbox"


def test_the_extra_takes_only_the_ray_whose_internals_are_tested():
    extra = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["optional-dependencies"]["fleet"]
    tested = re.search(r"ray\[default\]==(\d+)\.(\d+)", (TOP / "scripts/needs/fleet.sh").read_text())
    major, minor = map(int, tested.groups())
    assert f"ray[default]>={major}.{minor},<{major}.{minor + 1}" in extra


def test_the_container_file_copies_what_exists_and_installs_what_setup_would():
    text = (TOP / "deploy/Containerfile").read_text()
    copied = [name for line in re.findall("(?m)^COPY (.*)", text) for name in line.split()[:-1]]
    assert copied and all((TOP / name).exists() for name in copied)
    assert f"python:{(TOP / '.python-version').read_text().strip()}-" in text
    assert {"bubblewrap", "libseccomp2", "git", "chromium-headless-shell"} <= set(text.split())
