# gVisor. Debian 12's build cannot restore memory, so there the tests take Debian 13's, unpacked and not installed.
need runsc:runsc
if ! runsc flags 2>&1 | grep -- -directfs >/dev/null; then
    export FUMEHOOD_TEST_RUNSC=$PWD/.venv/gvisor/usr/bin/runsc
    [ -x "$FUMEHOOD_TEST_RUNSC" ] || (
        cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT
        chmod 755 . && mkdir -p lists/partial
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main" >list
        apart=(-qq -o Dir::Etc::sourcelist="$PWD/list" -o Dir::Etc::sourceparts=- -o Dir::State::lists="$PWD/lists" -o Dir::Cache="$PWD")
        apt-get "${apart[@]}" update
        apt-get "${apart[@]}" download runsc/trixie 2>/dev/null
        dpkg --extract runsc_*.deb "${FUMEHOOD_TEST_RUNSC%/usr/bin/runsc}"
    )
fi
