"""`fumehood serve`: sandboxes, runs and approvals on HTTP, for tenants that have a token."""
