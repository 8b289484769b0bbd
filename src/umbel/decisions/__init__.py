"""Questions become a prompt tree, a read-out, and answers."""
