"""A model for one sandbox's loop. Nothing is chosen or imported until the loop first needs it.

    async with Mind(box, model="auto") as mind:
        answer = await mind.ask(instructions, [task, labelled(text, source)], schema)
        agent = await mind.agent(instructions=..., tools=[...])  # pydantic-ai's own Agent, guarded

Each request passes `decide()`, the masker and the budgets, and is on the sandbox's record.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, cast
from weakref import WeakKeyDictionary

import msgspec

from fumehood.agents.choice import Choice, choose, split
from fumehood.errors import LimitError, ModelError, RefusedError, UsageError
from fumehood.gateway.job import Job
from fumehood.gateway.judge import Refused
from fumehood.policy.actions import Action, ModelCall
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.text import one_line
from fumehood.threads import offload

if TYPE_CHECKING:
    import httpx2
    from pydantic_ai import Agent
    from pydantic_ai.messages import UserContent
    from pydantic_ai.models import Model

MAX_TOKENS, MAX_COST = 2_000_000, 5.0  # far above an honest run's; dollars
USUAL_CONTEXT = 16_384  # what Ollama is asked for; more costs memory on every machine
_HOSTED_CONTEXT = 100_000
_BROKEN_REPLIES = 2


class ModelOptions(TypedDict, total=False):
    model: str | None  # "auto", "ollama/qwen3", "anthropic/NAME" and so on
    local_only: bool
    max_tokens: int | None  # in and out, over all calls
    max_cost: float | None  # in dollars, where the model's price is known


class Spending(msgspec.Struct):
    calls: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float = 0
    unpriced: bool = False  # some calls' price is unknown, so `cost` is too low

    def add(self, tokens_in: int, tokens_out: int, cost: float | None) -> None:
        self.calls += 1
        self.tokens_in += tokens_in
        self.tokens_out += tokens_out
        self.cost += cost or 0
        self.unpriced |= cost is None


# Budgets are the job's, or a caller could renew them by asking for one more operation.
_SPENT: WeakKeyDictionary[Job, list[Spending]] = WeakKeyDictionary()


def take_model_options(flags: dict[str, Any]) -> ModelOptions:
    """Takes the model's options out of `flags`, which keep the sandbox's. All that can be checked unasked is."""
    options: Any = {name: flags.pop(name) for name in ModelOptions.__annotations__ if name in flags}
    split(options.get("model") or "auto")
    for name in ("max_tokens", "max_cost"):
        if (most := options.get(name)) is not None and not (isinstance(most, int | float) and most > 0):
            raise UsageError(f"{name} is a number above 0, not {one_line(repr(most))}")
    if options.get("local_only") and (flags.get("provider") == "cdp" or flags.get("cdp_endpoint")):
        raise UsageError("--local-only forbids a browser outside the sandbox; drop --cdp-endpoint")
    return cast(ModelOptions, options)


class Mind(Bound):
    def __init__(
        self,
        box: AsyncSandbox,
        *,
        context: int = USUAL_CONTEXT,
        on_choice: Callable[[Choice], object] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        """`box` has started. `context` is the most tokens that a local model is given room for."""
        super().__init__()
        self.spent = Spending()
        _SPENT.setdefault(box.job, []).append(self.spent)
        self.chosen: Choice | None = None
        self.masker = box.job.masker
        self._session = box._session
        self._options = options
        self._context = context
        self._on_choice = on_choice
        self._client: httpx2.AsyncClient | None = None
        self._model: Model | None = None
        box.job.state.local_only |= bool(options.get("local_only"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._client:
            await self._client.aclose()

    async def choice(self) -> Choice:
        if self.chosen is None:
            name, local_only = self._options.get("model") or "auto", self._session.job.state.local_only
            self.chosen = choice = await choose(name, local_only=local_only)
            await self.note("model", host=choice.url.host, local=choice.local, named=choice.named)
            if self._on_choice:
                self._on_choice(choice)
        return self.chosen

    async def context(self) -> int:
        """How many tokens a prompt and its reply can have."""
        choice = await self.choice()
        if choice.provider != "ollama" and not choice.local:
            return _HOSTED_CONTEXT
        return min(choice.context or self._context, self._context)

    async def model(self) -> Model:
        """pydantic-ai's model, guarded. Use it on one event loop."""

        def build(choice: Choice, context: int) -> Model:
            from fumehood.agents import providers
            from fumehood.agents.guarded import Guarded

            self._client = providers.client_for(choice)
            return Guarded(providers.model_for(choice, self._client, context), choice, self)

        self._model = self._model or await offload(build, await self.choice(), await self.context())
        return self._model

    async def agent(self, **settings: Any) -> Agent[Any, Any]:
        """`settings` are those of pydantic-ai's Agent: instructions, tools, output_type and so on."""
        model = await self.model()
        from pydantic_ai import Agent

        return Agent(model, **settings)

    async def ask(
        self,
        instructions: str,
        parts: Sequence[UserContent],
        schema: dict[str, Any],
        *,
        steer: dict[str, Any] | None = None,
        most_tokens: int | None = None,
        examples: Sequence[tuple[str, str]] = (),  # questions and answers, given as earlier turns
    ) -> Any:
        """One question with no history. The answer fits `schema`, which `schemas.checked` has passed.

        `steer` is a narrower schema to show the model in its place.
        """
        choice, _ = await self.choice(), await self.model()
        from pydantic_ai import ModelRetry, NativeOutput, StructuredDict, UnexpectedModelBehavior
        from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart

        from fumehood.agents.schemas import misfit

        is_object = schema.get("type") == "object"
        whole = (
            schema
            if is_object
            else {"type": "object", "properties": {"value": schema}, "required": ["value"]}
        )
        kind = StructuredDict(self.masker.value(steer or whole), name="answer")

        def fitting(answer: Any) -> Any:
            if misfit(whole, answer):  # many models write null for what they should leave out
                answer = {name: value for name, value in answer.items() if value is not None}
            if problem := misfit(whole, answer):
                raise ModelRetry(problem)
            return answer

        # A local server makes each token fit the schema, which also serves a model that has no tool calling.
        agent = await self.agent(
            instructions=instructions,
            output_type=NativeOutput(kind) if choice.local or choice.model.startswith("gpt-") else kind,
            retries=_BROKEN_REPLIES,
            model_settings={"max_tokens": most_tokens}
            if most_tokens and choice.provider == "ollama"
            else None,
        )
        agent.output_validator(fitting)
        turns = [
            turn
            for question, reply in examples
            for turn in (ModelRequest.user_text_prompt(question), ModelResponse([TextPart(reply)]))
        ]
        try:
            answer = (await agent.run(list(parts), message_history=turns)).output
        except UnexpectedModelBehavior as error:
            cause = one_line(self.masker.text(error.message))
            raise ModelError(f"{choice} gave no usable answer: {cause}; try a larger model") from None
        return self.masker.value(answer if is_object else answer["value"])

    def _check_budgets(self) -> None:
        every = _SPENT[self._session.job]
        for name, used, usual in (
            ("max_tokens", sum(each.tokens_in + each.tokens_out for each in every), MAX_TOKENS),
            ("max_cost", sum(each.cost for each in every), MAX_COST),
        ):
            most: Any = self._options.get(name) or usual
            if used >= most:
                flag = name.replace("_", "-")
                reason = f"the model has used its budget of {most:,}; to raise it, use --{flag}"
                self._session.recorder.note("limit", limit=name, reason=reason)
                raise LimitError(reason, name)

    @on_loop
    async def permit(self) -> None:
        """Before each request, a retry included."""
        self._session.check()
        self._check_budgets()
        choice = await self.choice()
        url, call = choice.url, ModelCall(str(choice), choice.local, choice.named)
        action = Action(kind="model", scheme=url.scheme, host=url.host, port=url.port, model=call)
        try:
            await self._session.boundary.judge.permit(action, asyncio.Future(), known=[])
        except Refused as refusal:
            raise RefusedError(str(refusal)) from None
        self._session.recorder.flush()

    @on_loop
    async def note(self, /, event: str, content: Mapping[str, object] = {}, **fields: object) -> None:
        """`content` is kept only where the policy keeps content."""
        recorder = self._session.recorder
        recorder.note(event, model=str(self.chosen), **fields, **content if recorder.content else {})
