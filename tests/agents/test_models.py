"""Real provider libraries against loopback servers; the model's words are scripted."""

import asyncio
import dataclasses

import pytest
from support.models import KEY, NAMES, Call, Fault
from support.shell import events, record_text

from fumehood import AsyncSandbox, Job, LimitError, ModelError, Policy, RefusedError, Sandbox, UsageError
from fumehood.agents import choice, schemas
from fumehood.agents.models import Mind
from fumehood.errors import ContextError
from fumehood.policy.actions import Action, ModelCall, State
from fumehood.policy.decide import decide

PRICE = {"type": "object", "properties": {"price": {"type": "number"}}, "required": ["price"]}
SECRET = "Dummy p@ss/42"


@dataclasses.dataclass
class Found:
    line: str


def thinking(work, policy=None, box=None, **options):
    async def whole():
        async with AsyncSandbox(policy, **box or {}) as sandbox, Mind(sandbox, **options) as mind:
            return await work(mind), sandbox

    return asyncio.run(whole())


def ask(policy=None, text="A kettle is 24.", schema=PRICE, **options):
    return thinking(lambda mind: mind.ask("Give the price.", [text], schema), policy, **options)


def chosen(name="auto", **options):
    return asyncio.run(choice.choose(name, **options))


@pytest.mark.parametrize("provider", NAMES)
def test_each_provider_answers_after_a_rate_limit_and_broken_replies(model, provider):
    model.says(Fault(429), Fault(200, '{"cut'), {"price": "dear"}, {"price": 24})
    answer, box = ask(model=model.use(provider))
    assert answer == {"price": 24}
    assert (KEY in str(model.asked[0].headers)) == (provider not in ("ollama", "compatible"))
    decisions = events(box, "decision")
    assert [(each["kind"], each["model"]) for each in decisions] == [("model", NAMES[provider])] * 4
    assert [each["tokens_in"] for each in events(box, "model.call")] == [100, 100]


@pytest.mark.parametrize("provider", ["openai", "openrouter"])
def test_the_owners_openai_account_is_sent_to_no_other_provider(model, monkeypatch, provider):
    monkeypatch.setenv("OPENAI_ORG_ID", "dummy-own-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "dummy-own-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: dummy-own-key\nauthorization: Bearer dummy-own-token")
    model.says({"price": 24})
    ask(model=model.use(provider))
    sent = str(model.asked[0].headers)
    assert sent.count("dummy-own") == 4 if provider == "openai" else "dummy-own" not in sent and KEY in sent


def test_openai_itself_is_asked_by_its_responses_protocol(model, monkeypatch):
    name = model.use("openai")
    monkeypatch.setitem(choice.HOSTED, "openai", choice.HOSTED["openai"]._replace(url=f"{model.url}/v1"))
    model.says({"price": 24})
    assert ask(model=name)[0] == {"price": 24}
    assert (model.asked[0].protocol, model.asked[0].body["store"]) == ("responses", False)


@pytest.mark.parametrize("provider", ["ollama", "anthropic"])
def test_no_secret_reaches_a_model_by_prompt_instructions_or_tool(model, provider):
    def read_file(name: str):
        return {name: Found(f"password={SECRET}")}

    async def work(mind):
        agent = await mind.agent(instructions=f"Never say {SECRET}", tools=[read_file])
        return (await agent.run(f"Is it {SECRET}?")).output

    model.says(Call("read_file", {"name": "notes"}), "I cannot tell.")
    policy = Policy(secrets={"PASSWORD": {"given": True}})
    said, box = thinking(work, policy, {"secrets": {"PASSWORD": SECRET}}, model=model.use(provider))
    assert said == "I cannot tell." and "password=*****" in model.asked[1].last
    assert "p@ss" not in model.received.decode() + record_text(box)


@pytest.mark.parametrize(
    ("reply", "calls"), [(Fault(503), 4), (Fault(401, f'{{"error": "{KEY}"}}'), 1), ("Hm.", 3)]
)
def test_retries_are_bounded_and_never_show_the_key(model, reply, calls):
    model.says(reply)
    with pytest.raises(ModelError) as raised:
        ask(model=model.use("openai"))
    assert len(model.asked) == calls and KEY not in str(raised.value)


@pytest.mark.parametrize("budget", [{"max_tokens": 200}, {"max_cost": 0.0005}])
def test_budgets_end_the_calls(model, budget):
    async def work(mind):
        for _ in range(5):
            await mind.ask("Give the price.", ["24"], PRICE)

    model.says({"price": 24})
    with pytest.raises(LimitError, match=f"--{next(iter(budget)).replace('_', '-')}"):
        thinking(work, model=model.use("anthropic"), **budget)
    assert len(model.asked) == 2


def test_auto_takes_ollama_first_and_a_hosted_model_only_with_its_key(model):
    with pytest.raises(ModelError, match="ollama serve"):
        chosen()
    model.use("google")
    assert str(chosen()) == NAMES["google"]
    with pytest.raises(ModelError, match="no local model"):
        chosen(local_only=True)
    model.use("ollama")
    relayed, embedding = {"remote_host": "https://ollama.test"}, {"capabilities": ["embedding"]}
    model.installed = {"big": relayed, "vectors": embedding} | model.installed
    assert str(chosen(local_only=True)) == "ollama/tiny"
    with pytest.raises(ModelError, match="ollama pull absent"):
        chosen("ollama/absent")


def test_local_only_forbids_what_is_hosted_or_relayed(model):
    model.installed["big"] = {"remote_host": "https://ollama.test"}
    for name in (model.use("anthropic"), model.use("openai"), model.use("ollama").replace("tiny", "big")):
        assert not chosen(name).local
        with pytest.raises(UsageError, match="local-only"):
            chosen(name, local_only=True)
    assert chosen(model.use("compatible"), local_only=True).local
    call = Action(kind="model", host="models.test", port=443, model=ModelCall("a/b", local=False, named=True))
    assert [decide([Policy()], State(local_only=each), call).verdict for each in (False, True)] == [
        "allow",
        "deny",
    ]


@pytest.mark.parametrize(
    ("setting", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("::", "http://[::1]:11434"),
        ('"gpu.test:80"', "http://gpu.test:80"),
        ("[::1]", "http://[::1]:11434"),
        ("https://gpu.test/", "https://gpu.test"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, setting, url):
    monkeypatch.setenv("OLLAMA_HOST", setting)
    assert choice._ollama_url() == url


def test_private_data_reaches_a_hosted_model_only_if_the_owner_named_it(model):
    def private():
        (job := Job()).state.private.add("https://bank.test")
        return {"job": job}

    name = model.use("anthropic")
    model.says({"price": 24})
    with pytest.raises(RefusedError, match=r"private data from https://bank\.test"):
        ask(box=private())
    assert model.asked == []
    ask()
    ask(box=private(), model=name)
    ask(Policy(flow={"share_with": ["127.0.0.1"]}), box=private())
    ask(box=private(), model=model.use("ollama"), local_only=True)
    assert len(model.asked) == 4


@pytest.mark.parametrize("way", ["host port", "private address"])
def test_what_is_not_on_the_public_web_reaches_a_hosted_model_only_if_the_owner_named_it(
    model, net, app, way, project
):
    policy = net.policy(allow=[net.a.place], host_ports=[app.port])

    def having_read(url):
        """Each way for another sandbox to come by what was read."""
        with Sandbox(policy, project, named_workspace=f"w{bool(url):d}", job=(job := Job())) as box:
            assert box.exec(f"curl -fs {url}" if url else "true").exit_code == 0
            snapshot = box.snapshot()
        return [
            {"job": job},
            {"resume": box.id},
            {"snapshot": snapshot},
            {"named_workspace": f"w{bool(url):d}"},
        ]

    name, url = model.use("anthropic"), app.url if way == "host port" else net.a.url
    model.says({"price": 24})
    heirs = having_read(url)
    for heir in heirs if way == "host port" else heirs[:1]:
        with pytest.raises(
            RefusedError, match=f"private data from .*:{url.rpartition(':')[2]}.* --model {name}"
        ):
            ask(policy, box=heir)
    assert model.asked == []
    for heir in having_read(None)[:2]:
        ask(policy, box=heir)
    ask(policy, box=heirs[1], model=name)
    assert len(model.asked) == 3


def test_ollama_gets_the_schema_and_may_not_cut_the_prompt(model, monkeypatch, net):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{net.plain_b.port}")
    model.says({"value": [1, 2]})
    assert ask(model=model.use(), schema={"type": "array", "items": {"type": "integer"}})[0] == [1, 2]
    body = model.asked[0].body
    assert (body["options"]["num_ctx"], body["truncate"], body["shift"]) == (8192, False, False)
    assert body["format"]["required"] == ["value"] and net.plain_b.connections == 0
    with pytest.raises(ContextError, match="8,192 tokens"):
        ask(model=model.use(), text="word " * 20_000)
    assert len(model.asked) == 1


@pytest.mark.parametrize(
    "schema", ["price", {"type": "money"}, {"$ref": "http://b.test/schema"}, {"items": {"$ref": "#"}}]
)
def test_a_schema_cannot_fetch_or_recurse(schema):
    with pytest.raises(UsageError, match="the schema cannot be used"):
        schemas.checked(schema)


def test_a_schema_with_references_and_a_slow_pattern_works():
    schema = schemas.checked(
        {"$defs": {"a": {"pattern": "^(a+)+$"}}, "properties": {"pattern": {"$ref": "#/$defs/a"}}}
    )
    assert schemas.misfit(schema, {"pattern": "aaa"}) is None
    assert "$.pattern" in schemas.misfit(schema, {"pattern": "a" * 80 + "b"})
