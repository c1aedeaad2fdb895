"""Ollama on this network's loopback, with SmolLM2 converted for it."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import requests

NAME = "smollm2-360m"
URL = "http://127.0.0.1:11434"
# The model's own chat format. Ollama would otherwise join the turns with nothing between them.
_MODELFILE = '''FROM {weights}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER num_thread {threads}
'''


def _wait() -> None:
    for _ in range(300):
        with contextlib.suppress(requests.ConnectionError):
            requests.get(f"{URL}/api/version", timeout=10)
            return
        time.sleep(0.1)
    raise SystemExit("Ollama did not start; see ollama.log")


@contextlib.contextmanager
def serving(peers: Path):
    program, env = peers / "ollama/bin/ollama", os.environ | {"OLLAMA_MODELS": str(peers / "models")}
    (peers / "Modelfile").write_text(
        _MODELFILE.format(weights=peers / "weights", threads=os.environ["THREADS"])
    )
    with (peers / "ollama.log").open("w") as log:
        server = subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log, process_group=0)
        try:
            _wait()
            subprocess.run([program, "create", NAME], cwd=peers, env=env, stdout=log, stderr=log, check=True)
            yield
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()
