"""Lets the owner sign in at the terminal, since the confined browser has no window."""

from collections.abc import Callable, Sequence

import click

from fumehood.browser.authority import action_at
from fumehood.browser.observation import Match
from fumehood.cli.output import say, show
from fumehood.cli.public_web import public_web
from fumehood.errors import BrowserError, UsageError
from fumehood.policy.model import Policy
from fumehood.policy.services import Url
from fumehood.record.masker import SHORTEST
from fumehood.sandbox.blocking import Page, Sandbox
from fumehood.text import one_line

_FIELDS = ("textbox", "password", "email", "tel", "number", "url", "date")
_INERT = ("text", "scrollable", "canvas", "draggable", "file")
_MOST_CONTROLS = 100
_SHOWN_CHARACTERS = 3000
_QUESTION = "A number, `enter` for the Enter key, nothing to look again, or `done` to save"


def policy_for(policy: Policy, origins: Sequence[str]) -> Policy:
    """Pages may read the public web, and post only to these origins. The record keeps no content."""
    return public_web(policy, [(url.host, url.port) for url in map(Url.parse, origins)]).widened(
        {"browser": {"sign_in": list(origins)}, "record": {"content": False}}
    )


def _ask(question: str, *, hidden: bool = False) -> str:
    return str(click.prompt(question, default="", show_default=False, hide_input=hidden))


class SignIn:
    def __init__(self, box: Sandbox, save: Callable[[], None]) -> None:
        self._box = box
        self._save = save
        self._asked: set[tuple[int, str]] = set()  # by tab and ref
        self._latest_field: str | None = None

    def run(self, url: str) -> None:
        self._box.browser.open(url)
        while pages := self._box.browser.pages():
            try:
                if self._turn(pages[-1], len(pages)):  # the newest, since a provider may use a popup
                    return
            except (BrowserError, UsageError) as error:
                say(str(error))
                # Without a question, a page that cannot be read would be tried for ever.
                if _ask("Nothing to go on, or `done` to save").strip().lower() == "done":
                    break
        self._save()

    def _turn(self, page: Page, tab: int) -> bool:
        """Whether the login has been saved."""
        show(f"\n--- {page.url} ---\n{page.observe(cap=_SHOWN_CHARACTERS).content}\n---")
        for field in self._controls(page):
            if field.role in _FIELDS and (tab, field.ref) not in self._asked:
                self._asked.add((tab, field.ref))
                self._fill(page, field)
        controls = {str(number): each for number, each in enumerate(self._controls(page), 1)}
        for number, control in controls.items():
            show(f"{number:>3}. {one_line(control.text, 70)} ({control.role})")
        while (answer := _ask(_QUESTION).strip().lower()) not in (*controls, "", "enter", "done"):
            say("that is not one of the choices")
        if answer == "done":
            self._save()
        elif answer == "enter":
            is_there = any(each.ref == self._latest_field for each in controls.values())
            self._tell(page.press("Enter", self._latest_field if is_there else None).events)
        elif answer:
            self._use(page, controls[answer])
        return answer == "done"

    def _controls(self, page: Page) -> list[Match]:
        return [each for each in page.find("", most=_MOST_CONTROLS) if each.role not in _INERT]

    def _use(self, page: Page, control: Match) -> None:
        if control.role in _FIELDS:
            self._fill(page, control)
        elif control.role == "select":
            page.select(control.ref, _ask("Which option"))
        else:
            self._tell(page.click(control.ref).events)

    def _fill(self, page: Page, field: Match) -> None:
        # The origin is ours to state: the page's own text could claim any.
        question = f"{one_line(field.text, 70) or field.role}, at {action_at(page.url).origin} (empty skips)"
        if text := _ask(question, hidden=field.role == "password"):
            if len(text) >= SHORTEST:  # the record keeps paths and errors, and a site may repeat it there
                self._box.job.masker.add(text.encode(errors="replace").decode())
            self._latest_field = field.ref
            self._tell(page.fill(field.ref, text).events)

    def _tell(self, events: Sequence[str]) -> None:
        for event in events:
            say(event)
        if any("refused by the policy" in event for event in events):
            say("if the sign-in must post there, start again and add that origin with --via")
