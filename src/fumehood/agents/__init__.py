"""Model loops that run outside the sandbox: browser runs, Markdown tests and coarse operations."""
