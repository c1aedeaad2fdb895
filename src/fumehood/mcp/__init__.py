"""The model's tools as an MCP server."""
