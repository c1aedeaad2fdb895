"""Chromium in a compartment of its own, driven over a pipe."""
