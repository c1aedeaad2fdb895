# QEMU, and a guest for the VM tier's tests. They accept emulation, since few CI machines have KVM.
need qemu-system-x86:qemu-system-x86_64
export FUMEHOOD_TEST_VM=$PWD/.venv/vm
prepared=$(sha256sum src/fumehood/isolation/vm/kit.py)
if [ "$(cat "$FUMEHOOD_TEST_VM/.prepared" 2>/dev/null)" != "$prepared" ]; then
    FUMEHOOD_VM=$FUMEHOOD_TEST_VM .venv/bin/fumehood setup --yes --vm --emulate
    echo "$prepared" >"$FUMEHOOD_TEST_VM/.prepared"
fi
