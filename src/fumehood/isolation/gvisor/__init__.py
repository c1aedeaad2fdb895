"""The gVisor tier: runsc, within the walls of the process tier."""
