"""Finds the embedding model that a policy names. Nothing is ever downloaded here."""

import os
import shlex
from pathlib import Path

from fumehood.errors import LookupFailed
from fumehood.lookup.embedding import TOKENIZER, WEIGHTS
from fumehood.policy.model import Policy


def model_folder(model: str, policy: Policy) -> Path:
    if model.startswith(("/", ".", "~")):
        return Path(os.path.realpath(policy.path(model)))
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(model, TOKENIZER)
    except ValueError:
        raise LookupFailed(f"{model!r} is no model's name; write OWNER/NAME, or a folder as ./NAME") from None
    if not isinstance(found, str):
        command = shlex.join(["hf", "download", model, TOKENIZER, WEIGHTS[0]])
        raise LookupFailed(f"the model {model} is not on this machine; fetch it with `{command}`")
    return Path(found).parent
