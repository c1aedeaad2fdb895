"""A sandbox client for the OpenAI Agents SDK."""

from fumehood.integrations.openai_agents.client import FumehoodSandboxClient

__all__ = ["FumehoodSandboxClient"]
