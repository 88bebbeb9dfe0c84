"""Makes v41-nano, the demonstration model. See docs/nano.md."""
