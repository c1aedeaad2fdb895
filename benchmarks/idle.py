"""Holds idle sandboxes until it is ended."""

import sys

from fumehood import Sandbox

boxes = [Sandbox(allow="bench.test") for _ in range(int(sys.argv[1]))]
assert all(box.exec(["true"]).exit_code == 0 for box in boxes)
print("ready", flush=True)
sys.stdin.read()
