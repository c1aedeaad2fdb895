# The static scanners that do not come with fumehood.
need shellcheck:shellcheck
export FUMEHOOD_TEST_SCANNERS=$PWD/.venv/scanners
[ -x "$FUMEHOOD_TEST_SCANNERS/bin/zizmor" ] ||
    .venv/bin/uv pip install --quiet --python .venv --target "$FUMEHOOD_TEST_SCANNERS" zizmor==1.34.0
[ -x "$FUMEHOOD_TEST_SCANNERS/bin/oxlint" ] ||
    npm install --silent --global --prefix "$FUMEHOOD_TEST_SCANNERS" oxlint@1.101.0
