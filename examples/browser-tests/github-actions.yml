# Copy to .github/workflows/. It expects fumehood among your development requirements, and the tests in browser-tests/.
name: Browser tests
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install -r requirements-dev.txt && fumehood setup --yes
      - name: Start the application
        run: |
          python manage.py runserver 8000 &
          curl --silent --retry 30 --retry-delay 1 --retry-connrefused http://localhost:8000/ >/dev/null
      # Only steps in English need the cache, and a model's key the first time.
      - uses: actions/cache@v4
        with:
          path: .fumehood/cache
          key: fumehood-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: fumehood-${{ matrix.shard }}-
      # There is no --trust, so a changed test can send the password nowhere but to $URL.
      - name: Run the tests
        env:
          URL: http://localhost:8000
          SHARD: ${{ matrix.shard }}/2
          TEST_USER: admin
          TEST_PASSWORD: ${{ secrets.TEST_PASSWORD }}
        run: |
          printf '[secrets.password]\nenv = "TEST_PASSWORD"\n' >"$RUNNER_TEMP/policy.toml"
          fumehood testmd run browser-tests --url "$URL" --shard "$SHARD" \
            --policy "$RUNNER_TEMP/policy.toml" --variables "{\"user\": \"$TEST_USER\"}" \
            --cache-dir .fumehood/cache --junit results/junit.xml --artifacts results
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.shard }}
          path: results
