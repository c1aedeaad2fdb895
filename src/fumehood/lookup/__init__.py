"""Search, skills and inspection: the host's side. What reads the workspace runs inside the sandbox."""
