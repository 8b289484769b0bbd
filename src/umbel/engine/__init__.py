"""Prefixes, their cache, and running a forest in bounded memory."""
