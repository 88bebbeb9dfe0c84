"""Drafting tokens, and verifying them in one forward."""
