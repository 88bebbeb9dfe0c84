"""Triton kernels, for any GPU that Triton supports and any model shape."""
