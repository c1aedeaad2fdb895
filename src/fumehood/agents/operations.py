"""Three coarse operations for a caller that may be a hijacked model. What it names can only narrow the policy.

Each has a sandbox of its own. Pass `job=` to share private-data marks and budgets with the caller's other sandboxes.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Unpack, cast

import msgspec

from fumehood.agents import boxes, origins, prompts, search
from fumehood.agents.bounds import bounded
from fumehood.agents.documents import Document, Documents
from fumehood.agents.forms import LONGEST_STEP, Form
from fumehood.agents.models import Mind
from fumehood.agents.outcome import RunResult
from fumehood.agents.plan import Plan
from fumehood.agents.runs import LoopOptions, carry_out, take_manner
from fumehood.agents.search import Crawl, Hit
from fumehood.agents.variables import Values, Variable
from fumehood.browser.tab import check_url
from fumehood.errors import UsageError
from fumehood.policy import hosts
from fumehood.policy.hosts import HostPattern
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.options import Options, settings
from fumehood.text import one_line
from fumehood.workflows.toolkit.output import labelled

_MOST_DOMAINS, _MOST_PAGES = 100, 500
_CHARACTERS_A_TOKEN = 1.5  # of the context, which also holds the schema and the answer


class Extraction(msgspec.Struct, kw_only=True):
    data: Any  # fits the schema, and is as untrusted as the page
    url: str
    by: Literal["fetch", "browser"]
    cut: bool  # the page was longer than the model can read, and its middle was left out
    model: str  # empty where the reply already fitted the schema
    run: str


class Findings(msgspec.Struct, kw_only=True):
    hits: list[Hit]  # best first, and as untrusted as the site
    pages: int  # that were read
    complete: bool  # no link was left to follow
    run: str


class _Domains:
    """Hosts as in a policy, or addresses, which also say where to start."""

    def __init__(self, written: str | Sequence[str]) -> None:
        entries = [written] if isinstance(written, str) else written
        if not isinstance(entries, Sequence) or not 0 < len(entries) <= _MOST_DOMAINS:
            raise UsageError(
                f'allowed_domains is a list of 1 to {_MOST_DOMAINS} hosts, such as ["example.com"]'
            )
        self.patterns = [self._pattern(each) for each in entries]
        self.starts = [origins.with_scheme(each.strip()) for each in entries if "*" not in each]

    @staticmethod
    def _pattern(entry: str) -> HostPattern:
        url = (
            origins.origin_of(origins.with_scheme(entry)) if isinstance(entry, str) and "/" in entry else None
        )
        try:
            return HostPattern.parse(hosts.short_authority(url.host, url.port) if url else entry)
        except ValueError as error:
            raise UsageError(f"allowed_domains: {one_line(str(error))}") from None

    def cover(self, address: str) -> bool:
        url = origins.origin_of(address)
        return bool(url and any(each.covers(url.host, url.port) for each in self.patterns))

    def narrow(self, policy: Policy | None, flags: dict[str, Any]) -> None:
        """Adds the caller's policy: the owner's, kept to these domains. Both must allow each action."""
        whole = settings(policy, cast(Options, flags))
        flags["narrow"] = [*whole.owner.narrow, whole.policy.kept_to([str(each) for each in self.patterns])]


async def _in_sandbox(
    title: str,
    policy: Policy | None,
    options: LoopOptions,
    domains: _Domains | None,
    work: Callable[[AsyncSandbox, Mind], Awaitable[Any]],
) -> Any:
    flags: dict[str, Any] = {"title": one_line(title), **options}
    manner = take_manner(flags)
    if domains:
        domains.narrow(policy, flags)

    async def whole(box: AsyncSandbox) -> Any:
        async with Mind(box, on_choice=manner.on_choice, **manner.model) as mind:
            return await work(box, mind)

    async with AsyncSandbox(policy, **flags) as box:
        if manner.on_start:
            manner.on_start(box)
        return await bounded(box, manner.seconds, whole(box))


def _already_fitting(page: Document, schema: dict[str, Any]) -> Any:
    """A JSON reply with every field that the schema names needs no model."""
    from fumehood.agents.schemas import misfit

    try:
        whole, names = json.loads(page.text), schema["properties"]
        found = {name: whole[name] for name in names}
    except ValueError, LookupError, TypeError, RecursionError:
        return None
    is_flat = not any(isinstance(each, dict | list) for each in found.values())
    return found if found and is_flat and not misfit(schema, found) else None


async def extract_page_data(
    url: str, schema: dict[str, Any], *, policy: Policy | None = None, **options: Unpack[LoopOptions]
) -> Extraction:
    """A page's data, in the form of a JSON Schema. The policy must allow reading the page."""
    from fumehood.agents.schemas import checked

    check_url(url)
    schema = checked(schema)

    async def work(box: AsyncSandbox, mind: Mind) -> Extraction:
        page = await Documents(box).load(url)
        data, is_cut = _already_fitting(page, schema), False
        if data is None:
            room = int(await mind.context() * _CHARACTERS_A_TOKEN)
            text, is_cut = labelled(f"{page.title}\n{page.text}", page.url, cap=room), len(page.text) > room
            wanted = f"Extract the data for this JSON Schema: {json.dumps(schema)}"
            data = await mind.ask(prompts.EXTRACTING, [text, wanted], schema)
        return Extraction(
            data=data, url=page.url, by=page.by, cut=is_cut, model=str(mind.chosen or ""), run=box.id
        )

    found: Extraction = await _in_sandbox(f"extract {url}", policy, options, None, work)
    return found


async def search_site(
    query: str,
    allowed_domains: str | Sequence[str],
    *,
    policy: Policy | None = None,
    max_results: int = 10,
    max_pages: int = 40,
    **options: Unpack[LoopOptions],
) -> Findings:
    """The pages of these domains that best match the query. It needs no model."""
    terms, domains = search.terms_of(query), _Domains(allowed_domains)
    if not domains.starts:
        raise UsageError("a pattern gives nowhere to start; name at least one host in allowed_domains")
    if not all(isinstance(each, int) and 0 < each <= _MOST_PAGES for each in (max_results, max_pages)):
        raise UsageError(f"max_results and max_pages are numbers from 1 to {_MOST_PAGES}")

    async def work(box: AsyncSandbox, _: Mind) -> Findings:
        await (crawl := Crawl(Documents(box), query, domains.cover)).run(domains.starts, max_pages)
        hits = search.ranked(terms, list(crawl.pages.values()), max_results)
        return Findings(hits=hits, pages=len(crawl.pages), complete=not crawl.waiting, run=box.id)

    found: Findings = await _in_sandbox(f"search {query}", policy, options, domains, work)
    return found


async def run_browser_task(
    task: str,
    allowed_domains: str | Sequence[str],
    output_schema: dict[str, Any] | None = None,
    *,
    policy: Policy | None = None,
    **options: Unpack[LoopOptions],
) -> RunResult:
    """Has a model do a task in the browser. Unlike in an owner's objective, an address in it grants nothing."""
    from fumehood.agents.schemas import checked

    if not isinstance(task, str) or not task.strip() or len(task) > LONGEST_STEP:
        raise UsageError(f"give a task in words, of at most {LONGEST_STEP:,} characters")
    flags: dict[str, Any] = dict(options)
    manner, domains, policy = take_manner(flags), _Domains(allowed_domains), policy or Policy()
    manner = manner._replace(output_schema=None if output_schema is None else checked(output_schema))
    domains.narrow(policy, flags)
    if not (starts := [*filter(domains.cover, origins.addresses_in(task)), *domains.starts]):
        raise UsageError("a pattern gives nowhere to start; name an address in the task, or a host")
    values = Values(dict.fromkeys(policy.secrets, Variable(None, secret=True)), policy)
    chosen = Plan(task, "", [Form("model", (), task)], values, policy, starts[0])
    return await carry_out(chosen, manner, boxes.alone(chosen, flags))
