"""A sandbox on another machine: what travels, and the client."""
