"""The VM tier: the process tier's compartments, inside a QEMU microvm that is itself confined."""
