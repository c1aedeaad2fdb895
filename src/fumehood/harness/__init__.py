"""Runs an agent's own command line, such as Claude Code or Codex, inside a sandbox."""

from fumehood.harness.running import AsyncHarness, Harness

__all__ = ["AsyncHarness", "Harness"]
