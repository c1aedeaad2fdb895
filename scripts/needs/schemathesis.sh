# schemathesis, which fuzzes the server from its OpenAPI description.
export FUMEHOOD_TEST_SCHEMATHESIS=$PWD/.venv/schemathesis
[ -d "$FUMEHOOD_TEST_SCHEMATHESIS/schemathesis-4.32.5.dist-info" ] ||
    .venv/bin/uv pip install --quiet --python .venv --target "$FUMEHOOD_TEST_SCHEMATHESIS" --compile-bytecode \
        schemathesis==4.32.5
