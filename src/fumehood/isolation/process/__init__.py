"""The process tier: Linux namespaces, bubblewrap, seccomp and cgroups, on the host's kernel."""
