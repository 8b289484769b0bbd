"""Continuations of prompts: sampled, or scored. Both are trees for the one engine."""
