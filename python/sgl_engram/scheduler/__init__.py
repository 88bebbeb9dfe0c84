"""A rank's process: the event loop, and the scheduler that decides each step."""
