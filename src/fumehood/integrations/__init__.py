"""Thin adapters that let agent frameworks use a sandbox. Each needs its own extra."""
