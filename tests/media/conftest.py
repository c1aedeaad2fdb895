import asyncio
import os
from pathlib import Path

import pytest

from fumehood import AsyncSandbox, media


@pytest.fixture
def attached(state):
    """Attaches files to a run, and gives its media and its id."""

    async def run(paths, policy, choices):
        async with AsyncSandbox(policy) as box:
            return await media.attach(paths, box, media.Choices(**choices)), box.id

    return lambda *paths, policy=None, **choices: asyncio.run(run(paths, policy, choices))


@pytest.fixture
def whisper(monkeypatch):
    """The model's name, with a hub cache that has it."""
    import huggingface_hub.constants

    monkeypatch.setenv("HF_HUB_CACHE", os.environ["FUMEHOOD_TEST_HUB"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.environ["FUMEHOOD_TEST_HUB"])
    return "openai/whisper-tiny"


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The same model as a folder in CTranslate2's layout, which starts sooner."""
    from fumehood.media.inside import weights

    [published] = Path(os.environ["FUMEHOOD_TEST_HUB"]).glob("*whisper-tiny/snapshots/*")
    weights.convert(published, folder := tmp_path_factory.mktemp("whisper") / "model")
    return folder
