# Inspect, deepagents and the OpenAI Agents SDK. They have an environment of their own, because they need
# older versions of some packages than requirements.lock has.
export FUMEHOOD_TEST_FRAMEWORKS=$PWD/.venv/frameworks/bin/python
[ -x "$FUMEHOOD_TEST_FRAMEWORKS" ] || .venv/bin/uv venv --quiet --python .venv/bin/python .venv/frameworks
.venv/bin/uv pip install --quiet --python "$FUMEHOOD_TEST_FRAMEWORKS" \
    --requirement scripts/needs/frameworks.lock --editable .

# The last version whose behaviour langchain-tests describes.
export FUMEHOOD_TEST_DEEPAGENTS_06=$PWD/.venv/frameworks/deepagents-0.6
.venv/bin/uv pip install --quiet --python "$FUMEHOOD_TEST_FRAMEWORKS" --target "$FUMEHOOD_TEST_DEEPAGENTS_06" \
    --no-deps deepagents==0.6.12
