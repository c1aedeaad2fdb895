"""Files that outlive a sandbox: snapshots, templates, named workspaces, and what a run leaves to resume."""
