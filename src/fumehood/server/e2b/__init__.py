"""E2B's wire over the server's sandboxes, so that its unmodified SDKs work."""
