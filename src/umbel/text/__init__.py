"""Text to token ids. What a user wrote never becomes a control token."""
