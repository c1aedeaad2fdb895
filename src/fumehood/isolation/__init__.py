"""The wall. Past this package there are only streams: no descriptor, pid or path into a sandbox."""
