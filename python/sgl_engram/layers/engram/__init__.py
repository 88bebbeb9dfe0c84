"""Engram, the hashed n-gram memory."""
