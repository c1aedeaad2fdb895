"""Runs one target under atheris, or lists them all. It goes on after a finding, and keeps one input for each."""

import importlib
import os
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris
from targets import TARGETS

_MODULES = {
    "streams": "frames websocket http ninep",
    "texts": "patterns policy settings markdown variables skill ignore locks",
    "archives": "image delta patch",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}
_SLOW_SECONDS = 2  # of CPU, for an input of a few kilobytes


def _cpu() -> float:
    return sum(os.times()[:4])


class Campaign:
    def __init__(self, name: str, seconds: float, folder: Path) -> None:
        self._name = name
        self._folder = folder
        self._ends = _cpu() + seconds
        self._inputs = 0
        self._found: set[str] = set()

    def attempt(self, data: bytes) -> None:
        began = _cpu()
        try:
            TARGETS[self._name].check(data)
            assert _cpu() - began < _SLOW_SECONDS, "slow"
        except Exception as error:  # noqa: BLE001
            self._keep(error, data)
        self._inputs += 1
        if began > self._ends:
            print(f"{self._name}: {self._inputs:,} inputs, {len(self._found)} findings", flush=True)
            os._exit(bool(self._found))

    def _keep(self, error: Exception, data: bytes) -> None:
        ours = [each for each in traceback.extract_tb(error.__traceback__) if "/lib/" not in each.filename]
        place = f"{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}"
        if place not in self._found:
            self._found.add(place)
            (path := self._folder / f"{self._name}-{place}").write_bytes(data)
            print(f"{path}: {str(error)[:200]!a}", flush=True)
            traceback.print_exception(error)


def main(name: str, seconds: str, inputs: str) -> None:
    if name not in _MODULE_OF:
        print(f"there is no target {name}; choose from {', '.join(_MODULE_OF)}")
        sys.exit(2)
    with atheris.instrument_imports(include=["fumehood"]):
        importlib.import_module(_MODULE_OF[name])
    warnings.simplefilter("error")  # one would reach the user's terminal
    target, folder = TARGETS[name], Path(inputs)
    (corpus := folder / name).mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = {*target.words, *re.findall(rb"[\w.-]{3,30}", b" ".join(target.seeds))}
    dictionary = Path(tempfile.mkdtemp(), "words")
    dictionary.write_text("".join(f'"{"".join(f"\\x{byte:02x}" for byte in word)}"\n' for word in words))
    flags = [f"-dict={dictionary}"] * bool(words) + [f"-artifact_prefix={folder}/{name}-"]
    flags += ["-max_len=4096", "-len_control=0", "-timeout=300", "-rss_limit_mb=1024"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], Campaign(name, float(seconds), folder).attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else print(*_MODULE_OF)
