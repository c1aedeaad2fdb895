# The real Claude Code, Codex and Opencode, at the versions that their presets say were tested.
export FUMEHOOD_TEST_HARNESSES=$PWD/.venv/harnesses
harnesses=$(for pair in claude:@anthropic-ai/claude-code codex:@openai/codex opencode:opencode-ai; do
    sed -n "s|^tested = \"\(.*\)\"|${pair#*:}@\1|p" "src/fumehood/harness/presets/${pair%%:*}.toml"
done)
if [ "$(cat "$FUMEHOOD_TEST_HARNESSES/.fetched" 2>/dev/null)" != "$harnesses" ]; then
    rm -rf "$FUMEHOOD_TEST_HARNESSES"
    # shellcheck disable=SC2086 # one word for each package
    npm install --prefix "$FUMEHOOD_TEST_HARNESSES" --no-audit --no-fund --loglevel error $harnesses
    echo "$harnesses" >"$FUMEHOOD_TEST_HARNESSES/.fetched"
fi
