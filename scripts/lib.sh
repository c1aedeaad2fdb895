# Shared by the scripts beside it. Sourced from the checkout's top.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    echo "Installing $*" >&2
    [ -n "${lists_are_fresh:-}" ] || as_root apt-get update --quiet >&2
    lists_are_fresh=yes
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends "$@" >&2
}

# need PACKAGE:PROGRAM...: install each package whose program is missing.
need() {
    local missing=() pair
    for pair in "$@"; do
        PATH="$PATH:/usr/sbin:/sbin" command -v "${pair#*:}" >/dev/null || missing+=("${pair%%:*}")
    done
    [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

# find_python VERSION: one that is installed where every user can run it comes first.
find_python() {
    local candidate
    for candidate in {/usr/local/bin/,/usr/bin/,}"python$1"; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    return 1
}

# is_at_least PYTHON VERSION: false, too, if it no longer runs.
is_at_least() {
    "$1" -c 'import sys; sys.exit(sys.version_info < tuple(map(int, sys.argv[1].split("."))))' "$2" 2>/dev/null
}

# make_environment: .venv, with the locked versions and this checkout in it.
make_environment() {
    local wanted python
    wanted=$(cat .python-version)
    if [ ! -x .venv/bin/uv ] || ! is_at_least .venv/bin/python "$wanted"; then
        python=$(find_python "$wanted" || find_python 3.15 || uv python find --no-project "$wanted" 2>/dev/null) ||
            { echo "fumehood needs Python $wanted or newer. One way to get it: uv python install $wanted" >&2; exit 2; }
        "$python" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
        "$python" -m venv --clear .venv
        .venv/bin/python -m pip install --quiet "$(grep -o '^uv==[^ ]*' requirements.lock)"
    fi
    local install=(.venv/bin/uv pip install --quiet --python .venv --compile-bytecode "$@")
    "${install[@]}" --offline 2>/dev/null || "${install[@]}" # so that only the first time needs the internet
}

# set_up_machine: asks first, unless nobody is there to answer.
set_up_machine() {
    if [ -t 0 ]; then .venv/bin/fumehood setup; else .venv/bin/fumehood setup --yes; fi
}
