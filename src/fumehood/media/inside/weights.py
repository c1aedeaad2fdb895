"""Puts a Whisper model's published weights into CTranslate2's layout. Its own converter needs PyTorch."""

import json
from pathlib import Path
from typing import Any

import numpy
from ctranslate2.specs import WhisperSpec
from safetensors.numpy import load_file
from tokenizers import Tokenizer


class _Weights:
    def __init__(self, path: Path) -> None:
        self.tensors = {name.removeprefix("model."): value for name, value in load_file(path).items()}

    def linear(self, spec: Any, *names: str) -> None:
        """Several are stacked into one. The keys' projection has no bias, so it gets zeros."""
        weights = [self.tensors[f"{name}.weight"] for name in names]
        zeros = numpy.zeros(len(weights[0]), weights[0].dtype)
        spec.weight = numpy.concatenate(weights)
        spec.bias = numpy.concatenate([self.tensors.get(f"{name}.bias", zeros) for name in names])

    def norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def attention(self, spec: Any, name: str, *groups: tuple[str, ...]) -> None:
        for linear, group in zip(spec.linear, (*groups, ("out",)), strict=True):
            self.linear(linear, *(f"{name}.{part}_proj" for part in group))
        self.norm(spec.layer_norm, f"{name}_layer_norm")

    def stack(self, spec: Any, side: str) -> None:
        spec.position_encodings.encodings = self.tensors[f"{side}.embed_positions.weight"]
        self.norm(spec.layer_norm, f"{side}.layer_norm")
        for number, layer in enumerate(spec.layer):
            name = f"{side}.layers.{number}"
            self.attention(layer.self_attention, f"{name}.self_attn", ("q", "k", "v"))
            if side == "decoder":
                self.attention(layer.attention, f"{name}.encoder_attn", ("q",), ("k", "v"))
            self.linear(layer.ffn.linear_0, f"{name}.fc1")
            self.linear(layer.ffn.linear_1, f"{name}.fc2")
            self.norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


def convert(source: Path, target: Path) -> None:
    shape = json.loads((source / "config.json").read_text())
    generation = json.loads((source / "generation_config.json").read_text())
    weights = _Weights(source / "model.safetensors")
    sides = ("encoder", "decoder")
    spec = WhisperSpec(*(shape[f"{side}_{key}"] for side in sides for key in ("layers", "attention_heads")))
    for side in sides:
        weights.stack(getattr(spec, side), side)
    weights.linear(spec.encoder.conv1, "encoder.conv1")
    weights.linear(spec.encoder.conv2, "encoder.conv2")
    embeddings = weights.tensors["decoder.embed_tokens.weight"]
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.config.alignment_heads = generation.get("alignment_heads", [])
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    # One token is the empty string, and CTranslate2 knows a multilingual model by it.
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    spec.register_vocabulary([tokens.get(number, f"<|{number}|>") for number in range(len(embeddings))])
    spec.validate()
    spec.optimize()
    target.mkdir()
    spec.save(str(target))
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (target / name).symlink_to(source / name)
