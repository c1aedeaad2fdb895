"""The short forms of benchmarks/limits and benchmarks/fuzz."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
_SEEDS = """
import archives, streams, texts, targets
for name, target in targets.TARGETS.items():
    if name != "ninep":  # it changes its root, which only benchmarks/fuzz/run may do
        print(name, len([target.check(seed) for seed in target.seeds]))
"""


def test_each_quick_limit_takes_what_is_under_it_and_refuses_what_is_far_over():
    tried = subprocess.run(
        [sys.executable, BENCHMARKS / "limits/check.py", "--quick"], capture_output=True, text=True
    )
    assert tried.returncode == 0 and "passed" in tried.stdout and "refused" in tried.stdout, tried


def test_the_fuzzers_properties_hold_for_its_seeds():
    said = subprocess.check_output([sys.executable, "-c", _SEEDS], cwd=BENCHMARKS / "fuzz", text=True)
    assert "patch 2" in said and " 0\n" not in said
