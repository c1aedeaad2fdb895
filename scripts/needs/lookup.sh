# Language servers, and a small embedding model with its runtime.

export FUMEHOOD_TEST_LOOKUP=$PWD/.venv/lookup
.venv/bin/uv pip install --quiet --python .venv \
    huggingface-hub==2.10.0 onnxruntime==1.32.0 tokenizers==0.23.3 jedi-language-server==0.47.0

if [ "$(cat "$FUMEHOOD_TEST_LOOKUP/.fetched" 2>/dev/null)" != "$(sha256sum <scripts/needs/lookup.sh)" ]; then
    rm -rf "$FUMEHOOD_TEST_LOOKUP"
    for lookup_set in "pyright pyright@1.1.414" "typescript7 typescript@7.1.2" \
        "typescript5 typescript@5.9.3 typescript-language-server@6.1.0"; do
        read -ra lookup_words <<<"$lookup_set"
        npm install --silent --no-audit --global --prefix "$FUMEHOOD_TEST_LOOKUP/${lookup_words[0]}" "${lookup_words[@]:1}"
    done
    .venv/bin/hf download --quiet --cache-dir "$FUMEHOOD_TEST_LOOKUP/hub" \
        Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model_quantized.onnx
    sha256sum <scripts/needs/lookup.sh >"$FUMEHOOD_TEST_LOOKUP/.fetched"
fi
