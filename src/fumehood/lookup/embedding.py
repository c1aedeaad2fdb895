"""Runs a sentence-embedding model, and remembers its results from one sandbox to the next."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fumehood.errors import LookupFailed
from fumehood.lookup.vectors import Vector, quantised
from fumehood.text import one_line

TOKENIZER = "tokenizer.json"
WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
CACHE = "embeddings-1.db"  # the number is its format
_MOST_TOKENS = 256
_MOST_THREADS = 8
_MOST_CACHED = 1_000_000  # about 500 MB; the oldest go first


class Embedder:
    def __init__(self, folder: Path, cache: Path | None) -> None:
        # As built by its makers, the runtime reports to them from the moment that it loads.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        import tokenizers

        weights = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
        if weights is None or not (folder / TOKENIZER).is_file():
            raise LookupFailed(f"{folder} holds no embedding model; it needs {TOKENIZER} and {WEIGHTS[1]}")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # whole passages side by side scale better, and need no padding
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(_MOST_TOKENS)
            self._model = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
            self.dimensions = len(self.embed("a"))
        except Exception as error:  # noqa: BLE001 - neither library has a base class for its errors
            raise LookupFailed(
                f"the model in {folder} does not run: {one_line(str(error))}; fetch it anew"
            ) from None
        self._cache = cache
        self._key = hashlib.sha256(weights.read_bytes() + (folder / TOKENIZER).read_bytes()).digest()

    def embed(self, text: str) -> Vector:
        tokens = np.array([self._tokenizer.encode(text).ids], np.int64)
        given = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        output = self._model.run(None, {each.name: given[each.name] for each in self._model.get_inputs()})[0][
            0
        ]
        return quantised(output.mean(axis=0) if output.ndim == 2 else output)

    def passages(self, texts: Sequence[str]) -> Vector:
        """Keys are made here, from the text itself, so no sandbox can plant a vector for another."""
        keys = [hashlib.blake2b(text.encode(), digest_size=16, key=self._key).digest() for text in texts]
        with (
            self._opened() as cache,
            ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool,
        ):
            known = dict(
                cache.execute(
                    f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(keys))})", keys
                )
            )
            missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
            fresh = {
                key: each.tobytes()
                for key, each in zip(missing, pool.map(self.embed, missing.values()), strict=True)
            }
            if fresh:
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", fresh.items())
                cache.execute(
                    "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?", (_MOST_CACHED,)
                )
        known |= fresh
        return np.frombuffer(b"".join(known[key] for key in keys), np.int8).reshape(
            len(keys), self.dimensions
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._cache or ":memory:", timeout=30)) as cache, cache:
                cache.execute("PRAGMA synchronous = NORMAL")
                cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
                yield cache
        except sqlite3.Error as error:
            raise LookupFailed(
                f"cannot use {self._cache}: {error}; it is only a cache, so remove it"
            ) from None
