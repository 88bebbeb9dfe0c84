"""Constrained output. Nothing here imports torch."""
