"""Which model a name stands for, and which one `auto` takes."""

import os
from typing import Any, NamedTuple

from fumehood.errors import ModelError, UsageError
from fumehood.policy import hosts
from fumehood.policy.services import Url
from fumehood.text import one_line

_OLLAMA_PORT = 11434
_PROBE_SECONDS = 3
_TINY = 1_000_000_000  # parameters


class Provider(NamedTuple):
    keys: tuple[str, ...]  # the variables that can hold its key
    url_variable: str
    url: str
    usual_model: str


# In the order in which `auto` tries them.
HOSTED = {
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com", "claude-sonnet-5-6"
    ),
    "openai": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1", "gpt-6.2-sol"),
    "google": Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
        "gemini-3.8-flash",
    ),
    "openrouter": Provider(
        ("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1", "openrouter/auto"
    ),
}
_BY_PREFIX = {"claude-": "anthropic", "gpt-": "openai", "gemini-": "google"}


class Choice(NamedTuple):
    provider: str
    model: str
    url: Url
    local: bool  # the prompt stays on this machine
    named: bool  # by the owner, and not by `auto`
    context: int | None = None  # tokens, where the server says
    capabilities: tuple[str, ...] | None = None  # such as "vision" and "tools", where the server says
    is_tiny: bool = False  # it needs examples, and a menu

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}"


def key_of(provider: str) -> str:
    names = HOSTED[provider].keys if provider in HOSTED else ()
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _url(text: str, variable: str) -> Url:
    try:
        return Url.parse(text.strip().rstrip("/"))
    except ValueError as error:
        raise UsageError(f"{variable}: {error}") from None


def _ollama_url() -> Url:
    """OLLAMA_HOST is read as Ollama reads it: the scheme, the host and the port can each be left out."""
    variable = "OLLAMA_HOST" if os.environ.get("OLLAMA_HOST") else "OLLAMA_BASE_URL"
    text = os.environ.get(variable, "").strip(" \t\n\"'").rstrip("/").removesuffix("/v1")
    if "://" not in text:
        place, slash, path = text.partition("/")
        place = f"[{place}]" if place.count(":") > 1 and "[" not in place else place
        place = f"127.0.0.1{place}" if place[:1] in ("", ":") else place
        has_port = place.rpartition("]")[2].count(":") == 1
        text = f"http://{place}{'' if has_port else f':{_OLLAMA_PORT}'}{slash}{path}"
    return _url(text.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]"), variable)


def _hosted(provider: str, model: str, *, named: bool) -> Choice:
    keys, variable, usual_url, _ = HOSTED[provider]
    url = _url(os.environ.get(variable) or usual_url, variable)
    own_server = provider == "openai" and url != usual_url
    if not key_of(provider) and not own_server:
        raise ModelError(f"{provider}/{model} needs a key; set {keys[0]}")
    # Under a hosted model's name, a server on this machine is a relay.
    relayed = model.startswith(tuple(_BY_PREFIX)) and not model.startswith("gpt-oss")
    return Choice(provider, model, url, own_server and url.is_local and not relayed, named)


def split(name: str) -> tuple[str, str]:
    """The provider and its model; ("auto", "") for `auto`."""
    provider, _, model = str(name).strip().partition("/")
    if provider == "auto" and not model:
        return provider, ""
    if model and (provider == "ollama" or provider in HOSTED):
        return provider, model
    if not model and (known := [each for start, each in _BY_PREFIX.items() if provider.startswith(start)]):
        return known[0], provider
    raise UsageError(
        f"{one_line(repr(name))} names no model; write auto or PROVIDER/NAME, "
        f"where the provider is one of ollama, {', '.join(HOSTED)}"
    )


async def _ask_ollama(url: Url, path: str, body: object = None) -> dict[str, Any]:
    """Empty if no Ollama answers there, or it has no such model."""
    import httpx2

    try:
        async with httpx2.AsyncClient(
            timeout=_PROBE_SECONDS if body is None else 30,
            trust_env=not url.is_local,
            verify=url.scheme == "https",  # loading the roots would take longer than the request
        ) as client:
            reply = await client.request("GET" if body is None else "POST", f"{url}/api/{path}", json=body)
        found = reply.raise_for_status().json()
    except httpx2.HTTPError, ValueError:
        return {}
    return found if isinstance(found, dict) else {}


async def _installed(url: Url) -> dict[str, dict[str, Any]] | None:
    """None if no Ollama answers."""
    listed = await _ask_ollama(url, "tags")
    try:
        return {str(each["name"]): each for each in listed.get("models") or ()} if listed else None
    except KeyError, TypeError:  # something else has that port
        return None


async def _from_ollama(url: Url, model: str, listed: dict[str, Any], *, named: bool) -> Choice | None:
    if not (shown := listed | await _ask_ollama(url, "show", {"model": model})):
        return None
    sizes = [size for key, size in (shown.get("model_info") or {}).items() if key.endswith(".context_length")]
    relayed = bool(shown.get("remote_host")) or model.endswith(("-cloud", ":cloud"))
    able = tuple(shown["capabilities"]) if shown.get("capabilities") else None
    local = hosts.is_localhost(url.host) and not relayed
    is_tiny = (shown.get("model_info") or {}).get("general.parameter_count", _TINY) < _TINY
    return Choice("ollama", model, url, local, named, min(sizes, default=None), able, is_tiny)


async def _named_ollama(model: str, *, named: bool = True) -> Choice:
    url = _ollama_url()
    if (installed := await _installed(url)) is None:
        raise ModelError(f"no Ollama answers at {url}; start it with `ollama serve`, or set OLLAMA_HOST")
    listed = installed.get(model) or installed.get(f"{model}:latest", {})
    if choice := await _from_ollama(url, model, listed, named=named):
        return choice
    raise ModelError(f"Ollama has no model {one_line(model)}; run `ollama pull {one_line(model)}`")


async def _auto(*, local_only: bool) -> Choice:
    url = _ollama_url()
    installed = await _installed(url) or {}
    if installed and (pinned := os.environ.get("OLLAMA_MODEL")):
        return await _named_ollama(pinned, named=False)
    for name, listed in installed.items():
        choice = await _from_ollama(url, name, listed, named=False)
        can_write = choice and "completion" in (choice.capabilities or ("completion",))
        if choice and can_write and (choice.local or not url.is_local):  # never one that it relays
            return choice
    for provider in () if local_only else filter(key_of, HOSTED):
        return _hosted(provider, HOSTED[provider].usual_model, named=False)
    keys = f", or set one of {', '.join(each.keys[0] for each in HOSTED.values())}"
    raise ModelError(
        f"there is no {'local ' * local_only}model to ask: no Ollama with a model answers at {url}. "
        f"Run `ollama serve` and `ollama pull qwen3`{keys * (not local_only)}"
    )


async def choose(name: str = "auto", *, local_only: bool = False) -> Choice:
    provider, model = split(name)
    if provider == "auto":
        choice = await _auto(local_only=local_only)
    else:
        choice = await _named_ollama(model) if provider == "ollama" else _hosted(provider, model, named=True)
    if local_only and not choice.local:
        raise UsageError(f"{choice} is not on this machine, which --local-only forbids; use ollama/NAME")
    return choice
