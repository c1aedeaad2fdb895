"""Saved tools: JavaScript that an agent writes, run in a Worker whose every call passes the gateway."""
