"""Runs the steps that need no model. Each returns its remark, or raises Failed."""

import functools
import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import unquote

from fumehood.agents import sight
from fumehood.agents.driver import Driver
from fumehood.agents.forms import CHECKS, ROLES, Form
from fumehood.agents.outcome import Failed
from fumehood.agents.variables import as_text
from fumehood.errors import UsageError
from fumehood.text import count, one_line


async def run(driver: Driver, step: Form, later: Sequence[Form]) -> str:
    if step.kind == "navigate":
        return await _open(driver, step, later)
    if step.kind == "request":
        return await _request(driver, step, later)
    arguments = [driver.filled(each) for each in step.arguments]
    if step.kind == "expect":
        return _expect(driver, *arguments)
    if step.kind == "stored":
        return _stored(driver, *arguments)
    if step.kind in CHECKS:
        await driver.page()
        return await sight.eventually(functools.partial(_CHECKS[step.kind], driver, *arguments))
    if step.kind == "press":
        return "; ".join(await driver.act("press", None, arguments[0]))
    action, secrets = "fill" if step.kind == "type" else step.kind, driver.values.secrets_in(step.text)
    await driver.page()
    ref = await sight.eventually(functools.partial(_locate, driver, arguments[-1], action))
    return "; ".join(await driver.act(action, ref, arguments[0] * (len(arguments) > 1), secrets.values()))


def _until_next(step: Form, later: Sequence[Form]) -> set[str]:
    """The kinds of the steps that can still see what this one brings."""
    return {each.kind for each in itertools.takewhile(lambda each: each.kind != step.kind, later)}


async def _open(driver: Driver, step: Form, later: Sequence[Form]) -> str:
    await driver.goto(await driver.address(step.address))
    if ((page := await driver.page()).status or 0) < 400:
        return f"now at {page.url}"
    if _until_next(step, later) <= {"request", "expect", "stored"}:
        raise Failed(f"the status is {page.status}; if that is right, follow this step with a Verify")
    return f"now at {page.url}, with status {page.status}"


async def _request(driver: Driver, step: Form, later: Sequence[Form]) -> str:
    status = (await driver.request(*step.arguments)).status_code
    is_gone_already = status == 404 and step.arguments[0].upper() == "DELETE"
    if status >= 400 and not is_gone_already and "expect" not in _until_next(step, later):
        raise Failed(
            f"the status is {status}; if that is right, follow this step with: Expect status {status}"
        )
    return f"status {status}"


async def _locate(driver: Driver, name: str, action: str) -> str:
    page = await driver.page()
    try:
        return sight.named(await page.controls(), name, action).ref
    except sight.Ambiguous:
        raise
    except Failed:
        # A page can make any text respond to a click.
        texts = await page.find(name, role="text") if action == "click" else []
        exact = [each.ref for each in texts if sight.folded(each.text) == sight.folded(name)]
        if len(exact) != 1:
            raise
        return exact[0]


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UsageError(f"{one_line(text)!r} is not a number")
    return int(text)


def _expect(driver: Driver, status: str, path: str, name: str) -> str:
    assert driver.reply is not None
    if driver.reply.status_code != _number(status):
        raise Failed(f"the status is {driver.reply.status_code}")
    if not name:
        return ""
    driver.values.stored[name] = as_text(driver.from_reply(path))
    return f"stored {name}"


def _stored(driver: Driver, name: str, wanted: str) -> str:
    if (value := driver.values.stored.get(name)) is None:
        raise Failed(f"nothing has been stored as {name!r}")
    if sight.straight(value) != sight.straight(wanted):
        raise Failed(f"it is {one_line(value)!r}")
    return ""


def _check_given(wanted: str) -> None:
    """Every page holds the empty text, so the check could not fail."""
    if not wanted:
        raise UsageError("the text to look for is empty; check its variable")


async def _url(driver: Driver, wanted: str) -> str:
    _check_given(wanted.strip())
    if wanted not in (url := (await driver.page()).url) and wanted not in unquote(url):
        raise Failed(f"the URL is {one_line(url)}")
    return ""


async def _title(driver: Driver, how: str, wanted: str) -> str:
    title = sight.straight((await (await driver.page()).observe()).title)
    wanted, is_whole = one_line(sight.straight(wanted), len(wanted)), how.lower() == "is"
    if not is_whole:
        _check_given(wanted)
    if not (title == wanted if is_whole else wanted in title):
        raise Failed(f"the title is {one_line(title)!r}")
    return ""


async def _text(driver: Driver, wanted: str) -> str:
    _check_given(sight.folded(wanted))
    if not sight.shows(await driver.content(), wanted):
        raise Failed(f"the page at {one_line((await driver.page()).url)} does not show it")
    return ""


async def _role(driver: Driver, name: str, role: str) -> str:
    _check_given(sight.folded(name))
    if (role := role.lower()) == "heading":
        names = [line for line in sight.readable(await driver.content()) if re.match("(- )?#+ ", line)]
    elif role == "image":
        names = re.findall(r"!\[([^]]*)\]", await driver.content())
    else:
        names = [each.name for each in await (await driver.page()).controls() if each.role in ROLES[role]]
    if not any(sight.holds(each, name) for each in names):
        raise Failed(f"the page shows {count(len(names), role)}, and none is called so")
    return ""


async def _count(driver: Driver, number: str, selector: str) -> str:
    if (found := await (await driver.page())._steps.count(selector)) != _number(number):
        raise Failed(f"the count is {found}")
    return ""


_CHECKS: dict[str, Callable[..., Awaitable[str]]] = {
    "url": _url,
    "title": _title,
    "text": _text,
    "role": _role,
    "count": _count,
}
