"""Scripts that run in a decoding sandbox. Nothing on the host imports them, and they import nothing of ours."""
