"""What is kept on the host, out of every sandbox's reach: runs, their events, and what is trusted."""
