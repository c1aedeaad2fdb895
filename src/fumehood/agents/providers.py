"""pydantic-ai's model for a choice. Each provider's library takes up to a second to import, so only one is."""

import os
from typing import Any

import httpx2
import pydantic_ai
from pydantic_ai.models import Model

from fumehood.agents.choice import HOSTED, Choice, key_of

pydantic_ai.BANNER_ENABLED = False  # with its banner comes a daily call home, to look for a new version
_PATIENCE = httpx2.Timeout(600, connect=10)


def client_for(choice: Choice) -> httpx2.AsyncClient:
    """No proxy stands between us and this machine, and no redirect takes a prompt elsewhere."""
    url = choice.url
    return httpx2.AsyncClient(timeout=_PATIENCE, trust_env=not url.is_local, verify=url.scheme == "https")


def _only_key(key: str) -> dict[str, Any]:
    """OpenAI's library adds the owner's OpenAI account and headers from the environment, whoever it calls."""
    from openai import omit

    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    names = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in lines)]
    unwanted = {name: omit for name in names if name.lower() not in ("", "authorization")}
    return unwanted | {"Authorization": f"Bearer {key}"}


def model_for(choice: Choice, client: httpx2.AsyncClient, context: int) -> Model:
    name, url, key = choice.model, str(choice.url), key_of(choice.provider)
    if choice.provider == "ollama":
        from fumehood.agents.ollama import OllamaModel

        return OllamaModel(choice, client, context)
    if choice.provider == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(name, provider=AnthropicProvider(api_key=key, base_url=url, http_client=client))
    if choice.provider == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(name, provider=GoogleProvider(api_key=key, base_url=url, http_client=client))
    from openai import AsyncOpenAI

    if choice.provider == "openrouter":
        from pydantic_ai.models.openrouter import OpenRouterModel
        from pydantic_ai.providers.openrouter import OpenRouterProvider

        relay = AsyncOpenAI(api_key=key, base_url=url, http_client=client, default_headers=_only_key(key))
        return OpenRouterModel(name, provider=OpenRouterProvider(openai_client=relay))
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIResponsesModelSettings
    from pydantic_ai.providers.openai import OpenAIProvider

    # Given the address, pydantic-ai would drop the OPENAI_CUSTOM_HEADERS that the owner set for that server.
    provider = OpenAIProvider(
        openai_client=AsyncOpenAI(api_key=key or "none", base_url=url, http_client=client)
    )
    if url == HOSTED["openai"].url:  # its newer models cannot both reason and call tools in chat completions
        return OpenAIResponsesModel(
            name, provider=provider, settings=OpenAIResponsesModelSettings(openai_store=False)
        )
    return OpenAIChatModel(name, provider=provider)
