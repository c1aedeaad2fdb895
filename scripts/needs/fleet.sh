# Ray, and SeaweedFS as a real S3-compatible store.
export FUMEHOOD_TEST_WEED=$PWD/.venv/seaweedfs/bin/weed
need iproute2:ip strace:strace
.venv/bin/uv pip install --quiet --python .venv --compile-bytecode 'ray[default]==2.61.0' obstore==0.12.1
[ -x "$FUMEHOOD_TEST_WEED" ] ||
    micromamba create --yes --quiet --prefix "$PWD/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18 >&2
