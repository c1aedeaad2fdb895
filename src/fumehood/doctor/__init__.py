"""Prepares a machine, checks it, and shows on it that confinement holds."""
