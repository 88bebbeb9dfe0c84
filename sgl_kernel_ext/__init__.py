"""Tensor operations and CUDA graph breaks. Nothing here knows of requests."""
