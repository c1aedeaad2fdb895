# E2B's own SDKs, unmodified. They lie apart, so that nothing of fumehood's can come to depend on them.
export FUMEHOOD_TEST_E2B=$PWD/.venv/e2b
.venv/bin/uv pip install --quiet --python .venv --target "$FUMEHOOD_TEST_E2B/python" \
    --requirement scripts/needs/e2b.lock
e2b_packages="e2b@2.70.0 @e2b/code-interpreter@2.9.1"
if [ "$(cat "$FUMEHOOD_TEST_E2B/.fetched" 2>/dev/null)" != "$e2b_packages" ]; then
    # shellcheck disable=SC2086 # one word for each package
    npm install --prefix "$FUMEHOOD_TEST_E2B" --ignore-scripts --no-audit --no-fund --loglevel error $e2b_packages
    echo "$e2b_packages" >"$FUMEHOOD_TEST_E2B/.fetched"
fi
