"""Result.md, JUnit and a folder of artifacts. What a page said stays text in each."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from fumehood.agents.outcome import RunResult, Step, SuiteResult
from fumehood.errors import UsageError
from fumehood.record.home import write_whole
from fumehood.record.store import Store
from fumehood.sandbox.files import StrPath
from fumehood.text import count, harmless, one_line

_HEADING = "# Result:"
_JUDGES = {"check": "checked", "model": "judged by the model", "cache": "judged by the model earlier"}


def _text(value: str) -> str:
    return re.sub(r"([\\`<\[|])", r"\\\1", one_line(" ".join(value.split()), 5000))


def _assertion(step: Step) -> str:
    return f"| {step.step} | {_text(step.text)} | {step.status} | {_JUDGES[step.by]} |"


def markdown(result: RunResult) -> str:
    facts = {
        "Status": result.status,
        "Duration": f"{result.duration_ms / 1000:.1f}s",
        "Steps executed": str(len(result.steps)),
        "Test": result.test,
        "Run": result.run,
        "Model": f"{result.model}, {count(result.model_calls, 'call')}" if result.model_calls else "none",
    }
    steps = [f"{each.step}. {each.status}: {_text(each.remark)}" for each in result.steps]
    steps += [
        f"{number}. not run: {_text(each)}" for number, each in enumerate(result.not_run, len(steps) + 1)
    ]
    asserted = [_assertion(each) for each in result.steps if each.asserts]
    sections = {
        f"{_HEADING} {_text(result.title)}": [
            f"- **{name}:** {_text(fact)}" for name, fact in facts.items() if fact
        ],
        "## Summary": [_text(result.summary)],
        "## Steps": steps,
        "## Assertions": asserted and ["| Step | Assertion | Result | How |", "|---|---|---|---|", *asserted],
        "## Values": [f"- {_text(name)}: {_text(value)}" for name, value in result.values.items()],
        "## Denials": [f"- {_text(each)}" for each in result.denials],
    }
    return "\n".join(f"{title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items() if lines)


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", harmless(text))


def junit_xml(suite: SuiteResult) -> bytes:
    statuses = [each.status for each in suite.results]
    totals = {
        "name": "fumehood",
        "tests": str(len(statuses)),
        "failures": str(statuses.count("failed")),
        "errors": str(statuses.count("error") + statuses.count("timeout")),
        "time": f"{suite.duration_ms / 1000:.3f}",
    }
    top = ElementTree.Element("testsuites", totals)
    group = ElementTree.SubElement(top, "testsuite", totals)
    for result in suite.results:
        test, seconds = _xml(result.test), f"{result.duration_ms / 1000:.3f}"
        case = ElementTree.SubElement(
            group, "testcase", name=_xml(result.title), classname=test, file=test, time=seconds
        )
        if not result.passed:
            kind = "failure" if result.status == "failed" else "error"
            problem = ElementTree.SubElement(case, kind, message=_xml(result.summary), type=result.status)
            problem.text = _xml("\n".join([result.summary, *(f"refused {each}" for each in result.denials)]))
        ElementTree.SubElement(case, "system-out").text = _xml(markdown(result))
    ElementTree.indent(top)
    return bytes(ElementTree.tostring(top, encoding="utf-8", xml_declaration=True)) + b"\n"


def keep_artifacts(result: RunResult, folder: Path) -> None:
    """In a new folder named after the test and the run: the result, the record's events and the pictures."""
    name = "-".join(re.findall(r"\w+", result.test.removesuffix(".md")))[-150:] or "run"
    (own := folder / f"{name}-{result.run or os.urandom(6).hex()}").mkdir(parents=True)
    (own / "Result.md").write_text(markdown(result), encoding="utf-8")
    if result.run:
        store = Store()
        events = store.events(store.find(result.run))
        (own / "events.ndjson").write_bytes(msgspec.json.Encoder().encode_lines(events))
        if (pictures := store.artifacts(result.run) / "browser").is_dir():
            shutil.copytree(pictures, own, dirs_exist_ok=True)


def _write_named(path: StrPath, data: bytes) -> None:
    """The owner chose the name, but the project may have put a link there. /dev/stdout is none of its."""
    if os.path.islink(path) and not os.path.abspath(path).startswith(("/dev/", "/proc/")):
        raise OSError(errno.ELOOP, "it is a link", os.fspath(path))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def _joined(results: list[RunResult]) -> bytes:
    return "\n---\n\n".join(map(markdown, results)).encode()


@contextlib.contextmanager
def _writing(outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "name a place that can be written, with --result-path, --junit or --artifacts"
        raise UsageError(
            f"{outcome}; but {error.filename} cannot be written: {error.strerror}; {remedy}"
        ) from None


def check_places(tests: Iterable[Path]) -> None:
    """Results replace earlier ones, and never a file of the owner's that has the name."""
    for path in {test.parent / "Result.md" for test in tests}:
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(OSError), path.open("rb") as file:
                if file.read(len(_HEADING)) not in (b"", _HEADING.encode()):
                    raise UsageError(
                        f"{one_line(os.path.relpath(path))} is no test's result, and would be overwritten; "
                        "move it, or name another file with --result-path"
                    )


def write(
    suite: SuiteResult, result_path: StrPath | None, junit: StrPath | None, artifacts: StrPath | None
) -> None:
    """The tests of one folder share its Result.md, so that none overwrites another's."""
    folders: dict[Path, list[RunResult]] = {}
    for result in () if result_path else suite.results:
        folders.setdefault(Path(result.test).parent, []).append(result)
    with _writing(suite.summary):
        if junit:
            _write_named(junit, junit_xml(suite))
        for result in suite.results if artifacts else ():
            keep_artifacts(result, Path(artifacts or ""))
        if result_path:
            _write_named(result_path, _joined(suite.results))
        for folder, results in folders.items():
            write_whole(
                folder / "Result.md", _joined(results)
            )  # which replaces a link, and does not follow it
            (folder / "Result.md").chmod(0o644)


def write_one(result: RunResult, artifacts: StrPath) -> None:
    with _writing(f"the run's status is {result.status}"):
        keep_artifacts(result, Path(artifacts))
